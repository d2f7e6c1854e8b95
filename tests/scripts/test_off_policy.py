"""SAC's and DQN's networks, targets, updates and buffer, against reference implementations."""

import copy

import numpy as np
import pytest
import torch
import toy_envs
from helpers import SAC, make_agent, parametrize_scripts, read_checkpoint, read_scalars, read_weights, run_main, train
from torch import distributions, nn
from torch.utils.flop_counter import FlopCounterMode

import dqn_ggd_biev
import sac_continuous
import sac_ggd_biev

OFF_POLICY = (*SAC, "dqn_ggd_biev")


def split_ensemble(batched):
    """The members of a batched network, each with nn.Linear layers."""

    def extract_layer(layer, member):
        if not hasattr(layer, "bias") or layer.bias is None:
            return layer
        linear = nn.Linear(*reversed(layer.weight.shape[1:]))
        linear.load_state_dict({"weight": layer.weight[member], "bias": layer.bias[member, :, 0]})
        return linear

    return [nn.Sequential(*(extract_layer(layer, k) for layer in batched)) for k in range(len(batched[0].weight))]


def draw_batch(script, action, gamma=0.9):
    obs, reward, next_obs = torch.randn(3, len(action), 1)
    columns = [obs, action, reward, next_obs, torch.rand(len(action), 1).round()]
    if "discount" in script.Batch._fields:
        columns.append(torch.full_like(reward, gamma))
    return script.Batch(*columns)


@pytest.mark.parametrize(("flags", "twin_count"), [("--twin-critics", 2), ("--no-twin-critics", 1)])
def test_batched_critics_match_separate_networks(flags, twin_count):
    critic = make_agent(sac_ggd_biev, flags).critic
    obs, action = torch.randn(7, 1), torch.randn(7, 1)
    expected = torch.stack([net(torch.cat([obs, action], 1)).T for net in split_ensemble(critic.net)])
    torch.testing.assert_close(critic(obs, action), expected.view(twin_count, 5, 3, 7))


@pytest.mark.parametrize("inputs", [14, 256])
def test_ensemble_linear_is_initialized_like_linear(inputs):
    batched, linear = sac_ggd_biev.EnsembleLinear(10, inputs, 256), nn.Linear(inputs, 2560)
    assert batched.weight.std().item() == pytest.approx(linear.weight.std().item(), rel=0.02)
    assert batched.bias.std().item() == pytest.approx(linear.bias.std().item(), rel=0.05)
    assert not torch.equal(batched.weight[0], batched.weight[1])


@pytest.mark.parametrize(
    ("flags", "target_pairs", "actor_groups", "target_entropy"),
    [
        ("--twin-critics --num-critics 1 --target-entropy-scale 1", [(0, 1)] * 2, [[0], [1]], -1),
        (
            "--twin-critics --num-critics 3 --target-entropy-scale 1",
            [(0, 3), (1, 4), (2, 5)] * 2,
            [[0, 1, 2], [3, 4, 5]],
            -1,
        ),
        ("--no-twin-critics --num-critics 3 --target-entropy-scale 0.5", [(0, 2), (1, 0), (2, 1)], [[0, 1, 2]], -0.5),
    ],
    ids=["textbook SAC", "twins", "no twins"],
)
def test_sac_updates_match_reference(flags, target_pairs, actor_groups, target_entropy):
    """Critic i bootstraps from the minimum over target_pairs[i]. The actor uses the minimum of actor_groups' means."""
    flags += " --tau 0.1 --q-lr 0.01 --policy-lr 0.003 --gamma 0.9 --ent-coef 1"
    agent = make_agent(sac_continuous, flags).double()
    actor, log_coef = copy.deepcopy(agent.actor.net), nn.Parameter(torch.zeros((), dtype=torch.float64))
    critics = nn.ModuleList(split_ensemble(agent.critic.net)).double()
    targets = copy.deepcopy(critics)
    optimizers = [
        torch.optim.Adam(*x) for x in ((critics.parameters(), 0.01), (actor.parameters(), 0.003), ([log_coef], 0.01))
    ]

    def sample_action(obs):
        mean, log_std = actor(obs).chunk(2, 1)
        squash = distributions.TanhTransform(cache_size=1)
        squashed = distributions.TransformedDistribution(distributions.Normal(mean, log_std.exp()), squash)
        action = squashed.rsample()
        return action, squashed.log_prob(action)

    def step_optimizer(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for seed in range(4):
        batch = sac_continuous.Batch(*(x.double() for x in draw_batch(sac_continuous, torch.rand(16, 1))))
        obs, action, reward, next_obs, terminated, _ = batch
        torch.manual_seed(seed)
        agent.update(batch)
        torch.manual_seed(seed)
        with torch.no_grad():
            next_action, log_prob = sample_action(next_obs)
            q = [net(torch.cat([next_obs, next_action], 1)) for net in targets]
            next_values = [q[i].min(q[j]) - log_coef.exp() * log_prob for i, j in target_pairs]
            td_targets = [reward + 0.9 * (1 - terminated) * x for x in next_values]
        errors = [net(torch.cat([obs, action], 1)) - x for net, x in zip(critics, td_targets, strict=True)]
        step_optimizer(optimizers[0], torch.stack(errors).square().mean())
        action, log_prob = sample_action(obs)
        q = [net(torch.cat([obs, action], 1)) for net in critics]
        min_q = torch.stack([sum(q[i] for i in group) / len(group) for group in actor_groups]).amin(0)
        step_optimizer(optimizers[1], (log_coef.exp().item() * log_prob - min_q).mean())
        step_optimizer(optimizers[2], -(log_coef * (log_prob.detach() + target_entropy)).mean())
        for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
            target.data = 0.9 * target.data + 0.1 * source.data

    actual_networks = [agent.actor, *split_ensemble(agent.critic.net), *split_ensemble(agent.target_critic.net)]
    for actual, expected in zip(actual_networks, [actor, *critics, *targets], strict=True):
        torch.testing.assert_close(list(actual.float().parameters()), list(expected.float().parameters()))
    assert agent.log_ent_coef.item() == pytest.approx(log_coef.item())


@parametrize_scripts(SAC)
def test_member_without_twin_bootstraps_from_itself_and_previous_member(script):
    agent = make_agent(script, "--no-twin-critics --num-critics 5 --ent-coef 0 --no-autotune")
    output_layer = agent.target_critic.net[-1]
    output_layer.weight.zero_()
    output_layer.bias[:, 0, 0] = torch.tensor([3.0, 5, 1, 4, 2])
    batch = draw_batch(script, torch.rand(16, 1), gamma=0.5)
    expected = batch.reward.T + 0.5 * (1 - batch.terminated.T) * torch.tensor([2.0, 3, 1, 1, 2])[:, None]
    torch.testing.assert_close(agent.td_target(batch), expected)


@parametrize_scripts(SAC)
def test_target_entropy_is_scale_times_negative_action_count(script):
    """The gradient of log_ent_coef is the entropy minus its target. The environment has four actions."""
    gradients = []
    for scale in (0, 0.5, 1):
        torch.manual_seed(0)
        agent = make_agent(script, f"--target-entropy-scale {scale}", actions="matrix")
        agent.update(draw_batch(script, torch.rand(16, 4)))
        gradients.append(agent.log_ent_coef.grad.item())
    assert np.subtract(gradients, gradients[0]) == pytest.approx([0, 2, 4], abs=1e-5)


def test_actor_step_computes_no_critic_weight_gradients():
    agent = make_agent(sac_ggd_biev, "--hidden-size 256 --twin-critics")
    with FlopCounterMode(display=False) as counter:
        agent.update(draw_batch(sac_ggd_biev, torch.rand(16, 1)))
    # In passes over the ten critics: 1 for the target, 3 for their step and 2 for the actor's. Weight gradients add 1.
    assert 6 < counter.get_total_flops() / (2 * 10 * 256 * 256 * 16) < 6.8


@pytest.mark.parametrize("shared", [True, False])
def test_dqn_target_uses_shared_or_per_member_argmax(shared):
    agent = make_agent(dqn_ggd_biev, "--gamma 0.9" + " --no-shared-argmax" * (not shared), actions="offset")
    for parameter in agent.target_critic.parameters():
        parameter.normal_()
    batch = obs, action, reward, next_obs, terminated = draw_batch(dqn_ggd_biev, torch.randint(3, (16, 1)).float())
    networks, targets = split_ensemble(agent.critic.net), split_ensemble(agent.target_critic.net)
    assert agent.act(obs.numpy()).tolist() == sum(net(obs)[:, :3] for net in networks).argmax(1).tolist()
    metrics = agent.update(batch)
    for k, (net, target) in enumerate(zip(networks, targets, strict=True)):
        next_action = sum(x(next_obs)[:, :3] for x in (targets if shared else [target])).argmax(1, keepdim=True)
        td_target = reward + 0.9 * (1 - terminated) * target(next_obs).gather(1, next_action)
        torch.testing.assert_close(metrics["td_error"][k], (td_target - net(obs).gather(1, action.long()))[:, 0])
        beta = nn.functional.softplus(net(obs).gather(1, 3 + action.long())) + 1e-3
        torch.testing.assert_close(metrics["beta"][k], beta[:, 0])


def test_dqn_updates_match_reference():
    flags = "--critic-loss mse --regularizer none --gamma 0.9 --learning-rate 0.01 --max-grad-norm 0.3 --tau 0.25"
    agent = make_agent(dqn_ggd_biev, f"{flags} --no-shared-argmax", actions="offset")
    networks = nn.ModuleList(split_ensemble(agent.critic.net))
    targets, optimizer = copy.deepcopy(networks), torch.optim.Adam(networks.parameters(), 0.01)
    for update in range(6):
        batch = obs, action, reward, next_obs, terminated = draw_batch(dqn_ggd_biev, torch.randint(3, (16, 1)).float())
        reward[:] *= 10 ** (update % 2)  # so that clipping changes more than the scale, which Adam ignores
        agent.update(batch)
        optimizer.zero_grad()
        for net, target in zip(networks, targets, strict=True):
            td_target = reward + 0.9 * (1 - terminated) * target(next_obs).max(1, keepdim=True).values.detach()
            (nn.functional.mse_loss(net(obs).gather(1, action.long()), td_target) / 5).backward()
        nn.utils.clip_grad_norm_(networks.parameters(), 0.3)
        optimizer.step()
        if update % 2:
            agent.polyak_update()
            for old, new in zip(targets.parameters(), networks.parameters(), strict=True):
                old.data = 0.75 * old.data + 0.25 * new.data
    actual_networks = split_ensemble(agent.critic.net) + split_ensemble(agent.target_critic.net)
    for actual, expected in zip(actual_networks, [*networks, *targets], strict=True):
        torch.testing.assert_close(list(actual.parameters()), list(expected.parameters()))


def test_dqn_target_networks_are_copied_at_target_network_frequency():
    flags = "--target-network-frequency 24 --start-e 1 --end-e 1 --total-timesteps"
    earlier, last = (read_checkpoint(train(dqn_ggd_biev, f"{flags} {total}"))["agent"] for total in (48, 64))
    assert torch.equal(last["target_critic.net.0.weight"], earlier["critic.net.0.weight"])
    assert not torch.equal(last["target_critic.net.0.weight"], last["critic.net.0.weight"])


@parametrize_scripts(SAC)
def test_sac_update_count_and_fixed_entropy_coefficient(script):
    run = train(script, "--num-envs 2 --gradient-steps 3 --no-autotune --ent-coef 0.3")
    assert read_checkpoint(run)["optimizers"]["critic"]["state"][0]["step"] == 3 * len(range(56, 65, 2))
    assert read_scalars(run)["losses/alpha"][-1][1] == pytest.approx(0.3)


@parametrize_scripts(SAC)
def test_sac_trains_without_entropy_bonus(script):
    flags = "--ent-coef 0 --no-autotune --total-timesteps"
    earlier, last = (train(script, f"{flags} {total}") for total in (56, 64))
    assert read_scalars(last)["losses/alpha"][-1][1] == pytest.approx(0, abs=1e-20)
    assert read_weights(last).isfinite().all()
    assert not torch.equal(*(read_checkpoint(run)["agent"]["actor.net.0.weight"] for run in (earlier, last)))


@parametrize_scripts(OFF_POLICY[1:])
@pytest.mark.parametrize(("flags", "clipped"), [("--exact-nll", True), ("", False)])
def test_gradient_is_clipped_only_for_exact_nll(script, flags, clipped):
    agent, batch = make_agent(script, flags), draw_batch(script, torch.rand(16, 1).round())
    batch.reward.mul_(1e4)
    agent.update(batch)
    momenta = [state["exp_avg"].flatten() for state in agent.optimizers["critic"].state.values()]
    norm = 10 * torch.cat(momenta).norm().item()  # Adam's first momentum is a tenth of the gradient
    assert norm == pytest.approx(10, rel=1e-3) if clipped else norm > 100


def test_dqn_stochastic_policy_uses_final_epsilon():
    agent, obs = make_agent(dqn_ggd_biev, "--end-e 0.3", actions="offset"), np.zeros((20_000, 1))
    assert np.mean(agent.act(obs, explore=True) != agent.act(obs)) == pytest.approx(0.3 * 2 / 3, abs=0.015)


@pytest.mark.parametrize("num_envs", [1, 4])
@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
def test_dqn_training_takes_random_actions_with_probability_epsilon(epsilon, num_envs, monkeypatch):
    monkeypatch.setattr(dqn_ggd_biev.Agent, "act", lambda _, obs: np.zeros(len(obs), int))
    flags = f"--start-e {epsilon} --end-e {epsilon} --num-envs {num_envs} --eval-episodes 0"
    train(dqn_ggd_biev, f"{flags} --total-timesteps 4000 --learning-starts 4000", actions="offset")
    frequencies = np.bincount(np.add(toy_envs.ACTIONS, 5), minlength=3) / 4000  # the actions are -5, -4 and -3
    assert frequencies == pytest.approx([1 - 2 * epsilon / 3, epsilon / 3, epsilon / 3], abs=0.03)


@pytest.mark.parametrize("anneal", [True, False])
def test_dqn_anneal_lr_is_linear_in_step_and_resumes(anneal, monkeypatch):
    learning_rates, update = [], dqn_ggd_biev.Agent.update

    def record_learning_rate(agent, *args, **kwargs):
        learning_rates.append(agent.optimizers["critic"].param_groups[0]["lr"])
        return update(agent, *args, **kwargs)

    monkeypatch.setattr(dqn_ggd_biev.Agent, "update", record_learning_rate)
    flags = "--run-dir run --learning-rate 0.01 " + ("--anneal-lr" if anneal else "--no-anneal-lr")
    for total in (32, 64):
        train(dqn_ggd_biev, f"{flags} --total-timesteps {total}")
    progress = np.array([15 / 32, 23 / 32, 31 / 32, 39 / 64, 47 / 64, 55 / 64, 63 / 64])  # before each update's step
    assert learning_rates == pytest.approx(0.01 * (1 - anneal * progress))


def test_dqn_frequencies_count_environment_steps():
    run = train(dqn_ggd_biev, "--num-envs 16 --train-frequency 4 --gradient-steps 2")
    assert read_checkpoint(run)["optimizers"]["critic"]["state"][0]["step"] == 2 * len(range(16, 65, 4))


def test_epsilon_schedule_resumes():
    flags = "--run-dir run --exploration-fraction 1 --end-e 0 --eval-every 8 --total-timesteps"
    train(dqn_ggd_biev, f"{flags} 32")
    logged = read_scalars(train(dqn_ggd_biev, f"{flags} 64"))["charts/epsilon"]
    assert logged[-4:] == [(step, pytest.approx(1 - (step - 1) / 64)) for step in (40, 48, 56, 64)]


@parametrize_scripts(OFF_POLICY)
def test_truncation_bootstraps_from_final_observation(script):
    rows = read_checkpoint(train(script))["buffer"]["rows"]
    truncated, terminated = [[0, 1, 0], [1, 2, 0], [2, 3, 0]], [[0, 1, 0], [1, 2, 1]]  # obs, next_obs, terminated
    assert rows[:, [0, 3, 4]].tolist() == ((truncated + terminated) * 13)[:64]


@parametrize_scripts(OFF_POLICY[1:])
@pytest.mark.parametrize(
    ("flags", "heads", "expected_abs_error"),
    [
        ("", [np.log(np.expm1(0.999)), 7], 1 - np.euler_gamma),  # beta = 1, and digamma(1) = -euler_gamma
        ("--critic-loss gaussian", [np.log(np.expm1(3.999))], 2 * np.sqrt(2 / np.pi)),  # variance = 4
    ],
    ids=["ggd", "gaussian"],
)
@pytest.mark.parametrize("risk_aversion", [0.5, -2])
def test_risk_aversion_lowers_target_by_expected_abs_error(script, flags, heads, expected_abs_error, risk_aversion):
    agent, batch = make_agent(script, flags), draw_batch(script, torch.rand(16, 1).round())
    agent.error_scale.fill_(3)
    agent.reward_normalizer.update(np.array([10.0]))  # the penalty is in normalized units, as error_scale is
    with torch.no_grad():
        output_layer = agent.critic.net[-1]
        output_layer.weight.zero_()
        output_layer.bias.view(len(output_layer.bias), 1 + len(heads), -1)[:, 1:] = torch.tensor(heads)[:, None]
    targets = []
    for coefficient in (0, risk_aversion):
        agent.args.risk_aversion = coefficient
        torch.manual_seed(0)
        targets.append(agent.td_target(batch))
    np.testing.assert_allclose(targets[0] - targets[1], risk_aversion * 3 * expected_abs_error, rtol=1e-4)
    assert not targets[1].requires_grad


@parametrize_scripts(OFF_POLICY[1:])
def test_zero_risk_aversion_never_reads_heads_for_target(script, monkeypatch):
    default, averse = (read_weights(train(script, flags, "Cue")) for flags in ("", "--risk-aversion 0.5"))
    monkeypatch.delattr(script.CriticLoss, "expected_abs_error")
    assert torch.equal(read_weights(train(script, "--risk-aversion 0", "Cue")), default)
    assert not torch.equal(averse, default)


@parametrize_scripts(OFF_POLICY[1:])
@pytest.mark.parametrize("critic_loss", ["mse", "mae"])
def test_risk_aversion_without_head_is_rejected(script, critic_loss, tmp_path):
    assert "--risk-aversion needs a head" in run_main(script, f"--risk-aversion 0.5 --critic-loss {critic_loss}")
    assert not (tmp_path / "runs").exists()
