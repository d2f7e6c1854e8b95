"""Invalid input is rejected with its cause, before a directory is made, and without the values of env_kwargs."""

import dataclasses
import json
import re
import traceback
from pathlib import Path

import pytest
from helpers import SCRIPTS, build_args, parametrize_scripts, run_main, train

import dqn_ggd_biev as dqn
import ppo_continuous
import ppo_discrete_noisy
import ppo_ggd_biev as ppo
import sac_continuous
import sac_ggd_biev as sac
from ggd_td.errors import InputError
from ggd_td.storage.flags import format_flag, get_flags
from ggd_td.training.validation import validate_args

SECRET = "sk-0123456789"  # not a real key
SPACES = "--env-id toy_envs:Spaces-v0 --env-kwargs"
INVALID_FLAGS = [
    (dqn, "--env-id Hoper-v4", "Did you mean: `Hopper`"),
    (dqn, "--env-id LunarLander-v2", "LunarLander-v3"),
    (dqn, "--env-id no_such_module:Env-v0", "no_such_module"),
    (dqn, '--env-kwargs {"color":1}', "color"),
    (dqn, "--env-kwargs [1]", "JSON object"),
    (dqn, "--env-kwargs", "JSON object"),
    (dqn, f'{SPACES} {{"actions":"box","observations":"sequence"}}', "cannot flatten"),
    (dqn, f'{SPACES} {{"actions":"box","observations":"custom"}}', "cannot flatten"),
    (dqn, "--eval-episodes -1", "--eval-episodes must be"),
    (dqn, "--env-id toy_envs:Endless-v0 --time-feature", "TimeLimit"),
    (dqn, "--gamma 1.5", "--gamma must be"),
    (dqn, "--gamma nan", "--gamma must be"),
    (dqn, "--seed -1", "--seed must be"),
    (dqn, "--eval-every 0", "--eval-every must be"),
    (dqn, "--eval-envs 0", "--eval-envs must be"),
    (dqn, "--total-timesteps 1.5", "must be an integer"),
    (dqn, "--num-envs 1e6", "--num-envs must be"),
    (dqn, "--hidden-size 1e6", "--hidden-size must be"),
    (dqn, "--num-critics 1e5", "--num-critics must be"),
    (dqn, "--eval-episodes 1e12", "--eval-episodes must be"),
    (dqn, '--env-kwargs {"a":' + "[" * 600 + "]" * 600 + "}", "nested"),
    (dqn, "--env-id toy_envs:ScalesObs-v0", "--norm-obs"),
    (dqn, "--env-id toy_envs:ScalesRewards-v0", "--norm-reward"),
    (dqn, "--env-wrappers gymnasium.wrappers:NormalizeReward", "--norm-reward"),
    (dqn, "--env-wrappers DoubleReward", "takes module:Class"),
    (dqn, "--env-wrappers no_such_module:Wrapper", "No module named 'no_such_module'"),
    (dqn, "--env-wrappers toy_envs:Missing", "no attribute 'Missing'"),
    (dqn, "--env-wrappers toy_envs:", "toy_envs:"),
    (dqn, "--env-wrappers toy_envs:ACTIONS", "not callable"),
    (dqn, "--env-wrappers builtins:str", "returned no environment"),
    (dqn, "--env-wrappers gymnasium.wrappers:TimeLimit", "max_episode_steps"),
    (dqn, "--env-wrappers gymnasium.wrappers:ClipAction", "cannot apply gymnasium.wrappers:ClipAction"),
    (dqn, "--init-from nowhere", "nowhere"),
    (dqn, "--loc-head --regularizer none", "--loc-head needs"),
    (dqn, "--batch-size 1e9", "--batch-size must be"),
    (dqn, "--max-grad-norm 0", "--max-grad-norm must be"),
    (dqn, '--env-kwargs {"actions":"vast"}', "combinations"),
    (dqn, "--force-range 2 1", "--force-range"),
    (dqn, "--force-range nan 1", "--force-range"),
    (dqn, "--num-critics 3", "biev needs --num-critics 4"),
    (dqn, "--num-critics 1 --regularizer biv", "biv needs --num-critics 2"),
    (dqn, "--critic-loss mse --alpha-head", "need --critic-loss ggd"),
    (dqn, "--critic-loss gaussian --exact-nll", "need --critic-loss ggd"),
    (dqn, "--critic-loss mse --risk-aversion 1", "--risk-aversion needs a head"),
    (dqn, "--reg-lambda inf", "--reg-lambda must be"),
    (dqn, "--tau 0", "--tau must be"),
    (dqn, "--buffer-size 4", "--buffer-size"),
    (sac, "--ent-coef 0", "--no-autotune"),
    (ppo, "--num-minibatches 17", "--num-minibatches"),
    *[(x, "--learning-starts 1e3", "--learning-starts") for x in (sac, dqn)],
    *[(x, "--buffer-size 1e15 --total-timesteps 1e15", "--buffer-size, or give features") for x in (sac, dqn)],
    *[
        (x, '--env-kwargs {"actions":"discrete"}', "ppo_discrete_noisy.py")
        for x in (sac, sac_continuous, ppo, ppo_continuous)
    ],
    *[(x, '--env-kwargs {"actions":"box"}', "sac_ggd_biev.py") for x in (dqn, ppo_discrete_noisy)],
    *[(x, '--env-kwargs {"actions":"unbounded"}', "finite action bounds") for x in (sac, sac_continuous)],
    (sac, '--env-kwargs {"actions":"huge"}', "finite action bounds"),
]


@pytest.mark.parametrize(("script", "flags", "cause"), INVALID_FLAGS, ids=lambda x: getattr(x, "__name__", x)[:40])
def test_invalid_flags_are_rejected_with_cause(script, flags, cause, capsys):
    status = run_main(script, flags)
    assert status
    assert "\n" not in str(status)
    assert cause in re.sub(r"[\s│]+", " ", f"{status} {capsys.readouterr().err}")  # tyro prints a box
    assert not list(Path().iterdir())


@parametrize_scripts(SCRIPTS)
def test_defaults_are_valid_and_integers_may_have_exponents(script):
    assert script.parse_args([]) == script.Args()
    validate_args(script.Args())
    total_timesteps = script.parse_args(["--total-timesteps", "2.5e6"]).total_timesteps
    assert (total_timesteps, type(total_timesteps)) == (2_500_000, int)


@parametrize_scripts(SCRIPTS)
def test_every_numeric_flag_has_range(script):
    for name, value in get_flags(script.Args()).items():
        if type(value) in (int, float):
            with pytest.raises(InputError, match=f"{format_flag(name)} must be"):
                validate_args(script.parse_args([f"--{name}", "-1" if type(value) is int else "nan"]))


def test_range_metadata_adds_or_replaces_limit():
    @dataclasses.dataclass
    class Args(dqn.Args):
        num_envs: int = dataclasses.field(default=2_000, metadata={"range": (1, 4_096)})
        bonus: float = dataclasses.field(default=0.0, metadata={"range": (0, 1)})

    validate_args(Args())
    with pytest.raises(InputError, match="--bonus must be from 0 to 1, not 2"):
        validate_args(Args(bonus=2))


def test_directory_that_cannot_be_made_is_named():
    Path("file").touch()
    assert re.match(r"error: .*file", run_main(dqn, "--run-dir file/run"))


@pytest.mark.parametrize(
    ("env", "env_kwargs", "expected"),
    [
        ("Clock", {"api_key": SECRET}, "api_key"),
        ("Clock", {"misspelled": 1, "terminates": {"api_key": SECRET}}, "misspelled"),
        ("ggd_td.tasks:NoisyRewards-v0", {"env_id": "Pendulum-v1", "misspelled": 1, "g": SECRET}, "misspelled"),
        ("ggd_td.tasks:NoisyRewards-v0", {"env_id": "Pendulum-v1", "noise_scale": SECRET}, "noise_scale"),
        ("Hopper-v4", {"xml_file": SECRET}, "xml_file"),
        ("Hopper-v5", {"xml_file": f"/{SECRET}"}, "<xml_file>"),
        ("Clock", {"max_episode_steps": -123456789}, "<max_episode_steps>"),
        ("Habit", {"habit": "typo", "terminates": SECRET}, "terminates"),
        ("Clock", {"actions": [], "terminates": SECRET}, "toy_envs.py"),  # a TypeError in the constructor
    ],
)
def test_traceback_has_no_env_kwargs_value(env, env_kwargs, expected):
    with pytest.raises((InputError, TypeError)) as caught:
        train(dqn, "", env, **env_kwargs)
    text = "".join(traceback.format_exception(caught.value))
    assert expected in text
    assert "123456789" not in text


@pytest.mark.parametrize(
    "argv",
    [
        ["--env-kwargs", f'{{"api_key": "{SECRET}",}}'],
        [f"--env_kwargs={{api_key: {SECRET}}}"],
        ["--env-kwargs", "{api_key:", f"{SECRET}}}"],  # as a shell splits it without quotes
        ["--env-kwargs", f'["{SECRET}"]'],
        ["--env-kwargs", f'{{"api_key": "{SECRET}"}}', "--no-such-flag"],
        ["--env-kwargs", f'{{"api_key": "{SECRET}"}}', "--seed", "x"],
    ],
)
def test_parse_error_has_no_env_kwargs_value(argv, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["dqn_ggd_biev.py", *argv])
    with pytest.raises(SystemExit) as caught:
        dqn.main()
    assert caught.value.code
    assert "123456789" not in f"{caught.value.code} {capsys.readouterr()}"


def test_resuming_prints_no_env_kwargs_value(capsys, recwarn):
    dqn.train(build_args(dqn, "--run-dir run", terminates=SECRET))
    dqn.train(dqn.parse_args(["--run-dir", "run", "--total-timesteps", "80"]))
    message = run_main(dqn, "--run-dir run", terminates=f"{SECRET}-new")
    assert message == "error: cannot resume run: --env-kwargs differs in terminates"
    assert SECRET not in f"{capsys.readouterr()} {[str(warning.message) for warning in recwarn]}"
    assert json.loads(Path("run/args.json").read_bytes())["args"]["env_kwargs"]["terminates"] == SECRET
