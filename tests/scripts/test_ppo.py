"""PPO's rollouts, advantages and updates, against reference implementations."""

import copy

import numpy as np
import pytest
import torch
from helpers import PPO, make_agent, parametrize_scripts, read_checkpoint, read_scalars, read_weights, train
from scipy import stats
from torch import distributions

import ppo_continuous
import ppo_discrete_noisy
import ppo_ggd_biev


def collect_rollout(script, flags, num_steps):
    """The agent after a run of one rollout, and that rollout."""
    calls, estimate = [], script.Agent.estimate_advantages
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.Agent, "estimate_advantages", lambda *inputs: calls.append(inputs) or estimate(*inputs))
        train(script, f"{flags} --num-steps {num_steps} --total-timesteps {2 * num_steps}")
    return calls[0]


@parametrize_scripts(PPO)
def test_rollouts_hold_real_transitions_only(script):
    obs, _, reward, next_obs, terminated, done = collect_rollout(script, "--no-norm-obs", 7)[1]
    assert obs[:, 1, 0].tolist() == [0, 1, 2, 0, 1, 0, 1]
    assert next_obs[:, 1, 0].tolist() == [1, 2, 3, 1, 2, 1, 2]
    assert terminated[:, 1].tolist() == [0, 0, 0, 0, 1, 0, 0]
    assert done[:, 1].tolist() == [0, 0, 1, 0, 1, 0, 0]
    assert (reward == 1).all()


@parametrize_scripts(PPO)
def test_gae_of_each_member_matches_loop(script):
    # Seven steps include a truncation, a termination and the rollout's end.
    agent, rollout = collect_rollout(script, "--gamma 0.9 --gae-lambda 0.8 --no-norm-reward", 7)
    rollout = rollout._replace(reward=torch.randn(7, 2))
    obs, _, reward, next_obs, terminated, done = rollout
    *_, advantage, target = agent.estimate_advantages(rollout)
    obs, next_obs = agent.obs_normalizer(obs), agent.obs_normalizer(next_obs)  # the values use the updated statistics
    expected, values = np.zeros((7, 2, 5)), np.zeros((7, 2, 5))
    for t, n in np.ndindex(7, 2):
        value, next_value = (agent.critic(x[:, n])[:, 0].detach().numpy() for x in (obs, next_obs))
        values[t, n] = value[:, t]
        for later in range(t, 7):
            bootstrap = 0 if terminated[later, n] else 0.9 * next_value[:, later]
            expected[t, n] += 0.72 ** (later - t) * (reward[later, n].item() + bootstrap - value[:, later])
            if done[later, n]:
                break
    np.testing.assert_allclose(advantage, stats.zscore(expected.mean(2).ravel(), ddof=1), atol=1e-5)
    np.testing.assert_allclose(target, (expected + values).reshape(14, 5), atol=1e-5)


def test_gaussian_policy_matches_torch():
    actor, obs = make_agent(ppo_ggd_biev, actions="lopsided").actor.requires_grad_(False), torch.randn(20_000, 1)
    actor.log_std.copy_(torch.tensor([-1, 0.5]))
    normal = distributions.Normal(actor.net(obs), actor.log_std.exp())
    action = actor.act(obs, explore=True)
    torch.testing.assert_close(actor(obs, action), (normal.log_prob(action).sum(1), normal.entropy()[0].sum()))
    np.testing.assert_allclose((action - actor.act(obs, explore=False)).std(0), normal.scale[0], rtol=0.03)


def test_softmax_policy_matches_torch():
    actor, obs = make_agent(ppo_discrete_noisy, actions="offset").actor.requires_grad_(False), torch.zeros(20_000, 1)
    actor.net[-1].bias.copy_(torch.tensor([0.1, 0.6, 0.3]).log())
    softmax, action = distributions.Categorical(logits=actor.net(obs)), actor.act(obs, explore=True)
    torch.testing.assert_close(actor(obs, action), (softmax.log_prob(action), softmax.entropy().mean()))
    np.testing.assert_allclose(action.bincount() / len(obs), [0.1, 0.6, 0.3], atol=0.015)


def test_clipped_objective():
    agent, obs, action = make_agent(ppo_continuous, "--no-norm-adv"), torch.randn(4, 1), torch.randn(4, 1)
    old_log_prob = agent.actor(obs, action)[0].detach() - torch.tensor([2, 2, 0.5, 0.5]).log()
    metrics = agent.update([obs, action, old_log_prob, torch.tensor([1.0, -1, 1, -1]), torch.zeros(4, 5)])
    assert metrics["losses/policy_loss"].item() == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4, abs=1e-6)


@parametrize_scripts(PPO)
@pytest.mark.parametrize("old_settings", [False, True])
def test_ppo_updates_match_reference(script, old_settings):
    discrete = script is ppo_discrete_noisy
    flags = "--critic-loss mse --regularizer none" * (script is not ppo_continuous)
    flags += " --clip-critic --norm-adv-over minibatch" * old_settings
    agent = make_agent(
        script, f"{flags} --learning-rate 0.01 --clip-coef 0.1 --ent-coef 0.3 --vf-coef 2 --max-grad-norm 0.7"
    )
    actor, critic = copy.deepcopy(agent.actor), copy.deepcopy(agent.critic.net)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, 0.01, eps=1e-5)
    for update in range(6):
        obs, action = torch.randn(16, 1), torch.randint(2, (16,)) if discrete else torch.randn(16, 1)
        if discrete:
            policy = distributions.Categorical(logits=actor.net(obs))
        else:
            policy = distributions.Independent(distributions.Normal(actor.net(obs), actor.log_std.exp()), 1)
        old_log_prob = policy.log_prob(action).detach() + 0.2 * torch.randn(16)
        advantage, returns = 3 + 5 * torch.randn(16), (1 + update) * torch.randn(16, 5)
        agent.update([obs, action, old_log_prob, advantage, returns])

        ratio = (policy.log_prob(action) - old_log_prob).exp()
        if old_settings:
            advantage = (advantage - advantage.mean()) / advantage.std()
        objective = torch.min(ratio * advantage, ratio.clip(0.9, 1.1) * advantage).mean()
        objective += 0.3 * policy.entropy().mean() - 2 * torch.nn.functional.mse_loss(critic(obs), returns)
        optimizer.zero_grad()
        (-objective).backward()
        torch.nn.utils.clip_grad_norm_(parameters if old_settings else actor.parameters(), 0.7)
        optimizer.step()
    torch.testing.assert_close(list(agent.parameters()), parameters)


def test_normalizers_track_observations_and_per_episode_discounted_returns():
    agent, _ = collect_rollout(ppo_ggd_biev, "--gamma 0.5", 50)
    assert agent.obs_normalizer.mean.item() == pytest.approx(np.mean([0, 1, 2, 0, 1]))
    assert agent.obs_normalizer.var.item() == pytest.approx(np.var([0, 1, 2, 0, 1]))
    assert agent.reward_scale.item() == pytest.approx(np.std([1, 1.5, 1.75, 1, 1.5]))


@pytest.mark.parametrize(("flags", "clipped"), [("--exact-nll", True), ("", False)])
def test_critic_gradient_is_clipped_only_for_exact_nll(flags, clipped):
    agent, (obs, action) = make_agent(ppo_ggd_biev, flags), torch.randn(2, 16, 1)
    agent.update([obs, action, -torch.ones(16), torch.randn(16), 1e4 * torch.randn(16, 5)])
    norm = torch.cat([x.grad.flatten() for x in agent.critic.parameters()]).norm().item()
    assert norm == pytest.approx(10, rel=1e-3) if clipped else norm > 100


@parametrize_scripts(PPO)
def test_normalizers_exclude_evaluation_and_resume(script):
    for total in (32, 64):
        run = train(script, f"--run-dir run --norm-obs --norm-reward --total-timesteps {total}")
        state = read_checkpoint(run)["agent"]
        for name in ("obs_normalizer", "return_normalizer"):
            assert state[f"{name}.count"] == total


@parametrize_scripts(PPO)
@pytest.mark.parametrize("flags", ["--num-steps 3 --total-timesteps 7", "--num-steps 512 --total-timesteps 1"])
def test_minibatches_of_one_and_runs_shorter_than_a_rollout_train(script, flags):
    run = train(script, f"--num-envs 1 {flags}")
    assert read_checkpoint(run)["step"] == int(flags.split()[-1])
    assert read_checkpoint(run)["optimizers"]["agent"]["state"][0]["step"] >= 1
    assert read_weights(run).isfinite().all()


@parametrize_scripts(PPO)
def test_learning_rate_schedule_resumes(script):
    flags = "--run-dir run --learning-rate 0.004 --eval-every 16 --total-timesteps"
    train(script, f"{flags} 32")
    run = train(script, f"{flags} 64")
    learning_rates = [x for _, x in read_scalars(run)["charts/learning_rate"]]
    assert learning_rates == pytest.approx([0.004, 0.002, 0.002, 0.001])
    assert read_checkpoint(run)["optimizers"]["agent"]["param_groups"][0]["lr"] == pytest.approx(0.001)


def test_snapshot_holds_each_sample_once():
    with np.load(train(ppo_ggd_biev, "--update-epochs 3") / "td_errors/64.npz") as snapshot:
        assert snapshot["td_error"].shape == (5, 64)


@parametrize_scripts(PPO)
def test_behavior_log_probabilities_use_statistics_from_before_rollout(script):
    agent, rollout = collect_rollout(script, "--learning-rate 0.05", 7)
    rollout = rollout._replace(obs=rollout.obs + 1)
    obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
    behavior_log_prob, _ = agent.actor(agent.obs_normalizer(obs), action)
    normalized_obs, _, log_prob, *_ = agent.estimate_advantages(rollout)
    assert torch.equal(log_prob, behavior_log_prob)
    assert agent.obs_normalizer.count == 28
    assert torch.equal(normalized_obs, agent.obs_normalizer(obs))
    assert not torch.allclose(log_prob, agent.actor(normalized_obs, action)[0])
