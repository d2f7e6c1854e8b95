"""What the scripts learn, and what the loss's flags do to it."""

import functools
import itertools

import pytest
import torch
from helpers import (
    DISCRETE,
    METHOD,
    ONE_PER_ALGORITHM,
    SCRIPTS,
    get_script_name,
    make_agent,
    parametrize_scripts,
    read_checkpoint,
    read_scalars,
    read_weights,
    train,
)
from torch.utils._python_dispatch import TorchDispatchMode

import dqn_ggd_biev
import ppo_continuous
import ppo_ggd_biev
import sac_continuous
import sac_ggd_biev
from ggd_td.storage.run_directory import SavedRun
from ggd_td.td_errors.terminations import measure_terminations
from ggd_td.training.resuming import RESUMABLE_FLAGS

ABLATIONS = [
    "",
    *(f"--critic-loss {kind}" for kind in ("gaussian", "mse", "mae")),
    *(f"--risk-weighting {mode}" for mode in ("seeking", "none")),
    *(f"--regularizer {kind}" for kind in ("biv", "none")),
    *("--alpha-head", "--exact-nll", "--reg-loss mae", "--reduction released", "--reduction paper"),
    *("--reg-lambda 0.5", "--min-effective-batch 30", "--num-critics 4", "--no-loc-head"),
]


def draw_batch(script, num_critics=5):
    """The same 32 samples at every call."""
    obs, other = torch.randn(2, 32, 1, generator=torch.Generator().manual_seed(0))
    if get_script_name(script).startswith("ppo"):
        action = (other[:, 0] > 0).long() if "discrete" in get_script_name(script) else other
        return [obs, action, -torch.ones(32), other[:, 0], other + torch.arange(num_critics) * obs.square()]
    columns = [obs, other.sigmoid().round(), other, obs + 1, torch.zeros(32, 1), torch.full((32, 1), 0.99)]
    return script.Batch(*columns[: len(script.Batch._fields)])  # DQN's has no discount


@parametrize_scripts(SCRIPTS)
def test_learns_env_with_optimal_return_of_one(script):
    flags = {
        "sac": "--total-timesteps 600 --learning-starts 150 --batch-size 64 --tau 0.05 --q-lr 5e-3 --policy-lr 3e-3"
        " --ent-coef 0.05",
        "ppo": "--total-timesteps 4096 --num-envs 8 --num-steps 32 --update-epochs 8 --learning-rate 2e-2",
        "dqn": "--total-timesteps 600 --batch-size 64 --train-frequency 2 --learning-rate 5e-3",
    }[get_script_name(script)[:3]]
    run = train(script, f"{flags} --hidden-size 32 --eval-episodes 20", "Cue")
    assert read_scalars(run)["eval/episodic_return"][-1][1] > 0.8  # ignoring the cue earns 0, or 0.5 if discrete


@pytest.mark.parametrize(("method", "baseline"), [(sac_ggd_biev, sac_continuous), (ppo_ggd_biev, ppo_continuous)])
def test_mse_without_regularizer_matches_baseline(method, baseline):
    actual = read_checkpoint(train(method, "--critic-loss mse --regularizer none", "Pendulum-v1"))["agent"]
    del actual["error_scale"]  # which a baseline lacks
    torch.testing.assert_close(actual, read_checkpoint(train(baseline, "", "Pendulum-v1"))["agent"], rtol=0, atol=0)


@parametrize_scripts(METHOD)
def test_every_ablation_changes_the_update(script):
    gradients = {}
    for flags in ABLATIONS:
        torch.manual_seed(0)
        agent = make_agent(script, flags)
        agent.update(draw_batch(script, agent.args.num_critics))
        gradients[flags] = agent.critic.net[0].weight.grad.abs().sum().item()
    for a, b in itertools.combinations(gradients, 2):
        assert gradients[a] != pytest.approx(gradients[b], rel=1e-6), (a, b)


@parametrize_scripts(SCRIPTS)
def test_update_never_synchronizes_with_device(script):
    operations = set()

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.add(operation)
            return operation(*args, **kwargs or {})

    agent, batch = make_agent(script), draw_batch(script)
    with OperationRecorder():
        agent.update(batch)
    synchronizing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert any(torch.Tag.pointwise in operation.tags for operation in operations)
    assert not [operation for operation in operations if synchronizing_tags & set(operation.tags)]


@parametrize_scripts(SCRIPTS)
def test_weights_depend_on_seed_and_not_on_evaluation_or_saving(script):
    expected = read_weights(train(script, env="Cue"))
    frequent_evaluation = "--eval-every 10 --eval-episodes 3 --checkpoint-minutes 0"
    assert torch.equal(expected, read_weights(train(script, frequent_evaluation, "Cue")))
    assert not torch.equal(expected, read_weights(train(script, "--seed 2", "Cue")))


# A non-default value for each flag. ABLATIONS has those of the loss.
FLAG_CHANGES = {
    "all": "--time-feature, --seed 2, --num-envs 4, --num-critics 4, --hidden-size 6, --gamma 0.5, "
    "--no-norm-obs, --no-norm-reward",
    "sac": "--activation tanh, --bf16, --tau 0.5, --policy-lr 0.01, --q-lr 0.01, --ent-coef 0.1, --no-autotune, "
    "--batch-size 8, --buffer-size 20, --learning-starts 50, --gradient-steps 2, --n-step 3, "
    "--target-entropy-scale -2, " + ("--no-twin-critics" if sac_ggd_biev.Args.twin_critics else "--twin-critics"),
    "ppo": "--activation relu, --gae-lambda 0.1, --learning-rate 0.1, --no-anneal-lr, --num-steps 4, "
    "--num-minibatches 4, --update-epochs 2, --clip-coef 1e-4, --ent-coef 0.5, --vf-coef 5, --max-grad-norm 1e3, "
    "--no-norm-adv, --norm-adv-over minibatch, --clip-critic",
    "dqn": "--activation tanh, --learning-rate 0.1, --max-grad-norm 1e-3, --batch-size 8, --buffer-size 20, "
    "--learning-starts 32, --train-frequency 4, --gradient-steps 2, --target-network-frequency 40, --tau 0.5, "
    "--start-e 0, --end-e 1, --exploration-fraction 1, --no-layer-norm, --no-shared-argmax, "
    + ("--no-anneal-lr" if dqn_ggd_biev.Args.anneal_lr else "--anneal-lr"),
}


@parametrize_scripts(SCRIPTS)
def test_every_non_resumable_flag_changes_weights(script):
    name, is_discrete = get_script_name(script), get_script_name(script) in DISCRETE
    changes = f"{FLAG_CHANGES['all']}, {FLAG_CHANGES[name[:3]]}".split(", ")
    if is_discrete:
        changes += ["--no-noise", "--force-range 2 3"]
    if name in ("sac_ggd_biev", "dqn_ggd_biev"):
        changes.append("--risk-aversion 0.5")
    tested_flags = {change.split()[0].removeprefix("--no-").strip("-").replace("-", "_") for change in changes}
    tested_elsewhere = {"loss", "env_id", "env_kwargs", "env_wrappers", "init_from"}
    assert set(vars(script.Args())) - tested_flags - tested_elsewhere <= RESUMABLE_FLAGS

    @functools.cache
    def train_weights(flags, env):
        return read_weights(train(script, f"--eval-episodes 0 {flags}", env))

    def changes_weights(flags):
        env = "CartPole-v1" if is_discrete else "Pendulum-v1"
        if is_discrete and flags == "--no-norm-reward":
            env = "toy_envs:Gamble-v0"  # CartPole's rewards already have magnitude 1
        return not torch.equal(train_weights(flags, env), train_weights("", env))

    assert [change for change in changes if not changes_weights(change)] == []


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_regularizer_gradient_fraction_is_logged(script):
    def read_fraction(flags):
        return read_scalars(train(script, flags, "Cue"))["uncertainty/second_term_share"][0][1]

    assert read_fraction("--regularizer none") == 0
    small, large = read_fraction("--reg-lambda 0.01"), read_fraction("--reg-lambda 1")  # both at the first update
    assert large / (1 - large) == pytest.approx(100 * small / (1 - small), rel=1e-3)
    assert small > 0


@parametrize_scripts(METHOD)
def test_error_scale_is_exponential_moving_average_of_mean_abs_td_error(script):
    flags = "--no-twin-critics" if script is sac_ggd_biev else ""  # the metrics hold only the first twin's errors
    agent, batch = make_agent(script, flags), draw_batch(script)
    assert agent.error_scale == 0
    first_scale = agent.update(batch)["td_error"].abs().mean().item()
    assert agent.error_scale.item() == pytest.approx(first_scale)
    batch[4 if isinstance(batch, list) else 2].mul_(100)  # PPO's targets, or else the rewards
    second_scale = agent.update(batch)["td_error"].abs().mean().item()
    assert agent.error_scale.item() == pytest.approx(0.99 * first_scale + 0.01 * second_scale, rel=1e-5)
    assert not agent.error_scale.requires_grad
    assert "error_scale" in agent.state_dict()


@parametrize_scripts(ONE_PER_ALGORITHM)
@pytest.mark.parametrize("reduction", ["paper", "released"])
def test_error_scale_is_one_for_unscaled_reductions(script, reduction):
    agent = make_agent(script, f"--reduction {reduction}")
    agent.update(draw_batch(script))
    assert agent.error_scale == 1


def test_default_critic_is_accurate_at_rare_terminations_unlike_equation_4():
    """One step in 25 terminates. Its true value is 1, and no state's is above 23."""

    def measure_terminal_error(flags):
        flags += " --total-timesteps 1300 --learning-starts 100 --train-frequency 2 --target-network-frequency 20"
        flags += " --batch-size 128 --learning-rate 1e-2 --hidden-size 32"
        run = train(dqn_ggd_biev, flags, "known_answer_envs:FixedHorizon-v0")
        return measure_terminations(SavedRun.read(run), batch_count=10)["median_error"]

    assert measure_terminal_error("") < 0.5
    assert measure_terminal_error("--reduction paper --no-layer-norm --no-shared-argmax --no-norm-obs") > 5
