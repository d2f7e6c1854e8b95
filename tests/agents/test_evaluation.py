import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import DISCRETE, ROOT, SCRIPTS, get_script_name, parametrize_scripts, read_contents, read_scalars, train

import dqn_ggd_biev
import ggd_td
import ppo_discrete_noisy
import ppo_ggd_biev
from ggd_td.agents.evaluation import Args, evaluate_run, main
from ggd_td.errors import InputError

BRIGHTNESS_RAMP = "agent_envs:BrightnessRamp-v0"
RETURN_TAG = "eval/episodic_return"


def run_command(*argv):
    with mock.patch.object(sys, "argv", ["evaluate.py", *map(str, argv)]):
        main()


def get_error_message(*argv):
    with pytest.raises(SystemExit) as exit_info:
        run_command(*argv)
    return exit_info.value.code


@parametrize_scripts(SCRIPTS)
def test_restored_agent_reproduces_logged_return(script, capsys):
    flags = "--eval-episodes 2" + " --norm-obs" * get_script_name(script).startswith("ppo")
    run = train(script, flags, "CartPole-v1" if get_script_name(script) in DISCRETE else "Pendulum-v1")
    contents = read_contents(run)
    assert evaluate_run(Args(run)).mean() == pytest.approx(read_scalars(run)[RETURN_TAG][-1][1])
    assert "The latest agent, from step 64\n" in capsys.readouterr().out
    assert read_contents(run) == contents


@pytest.mark.parametrize("env_count", [1, 2, 10])
def test_logged_return_is_reproduced_for_any_eval_env_count(env_count):
    run = train(ppo_ggd_biev, f"--eval-episodes 3 --eval-envs {env_count}", "Pendulum-v1")
    assert evaluate_run(Args(run)).mean() == pytest.approx(read_scalars(run)[RETURN_TAG][-1][1])


def test_agent_file_is_used_when_checkpoint_is_older(capsys):
    """The state that a kill between two checkpoints leaves."""
    early_run, run = train(dqn_ggd_biev, "--total-timesteps 32"), train(dqn_ggd_biev)
    shutil.copy(early_run / "checkpoint.pt", run)
    evaluate_run(Args(run, export=Path("policy.pt2")))
    output = capsys.readouterr().out
    assert "Exported the deterministic policy from step 64" in output
    assert "The latest agent, from step 64" in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"run_dir": Path("runs")}, "holds no run"),
        ({"video": Path("video.txt")}, "--video"),
        ({"video": Path("video.mp4")}, "no rgb_array render mode"),
        ({"export": Path("policy.pt")}, "--export"),
        ({"run_dir": ROOT / "tests/format_1/0.3.0/dqn_ggd_biev", "best": True}, "no best.pt"),
    ],
)
def test_invalid_args_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        evaluate_run(Args(**{"run_dir": train(dqn_ggd_biev)} | overrides))


@pytest.mark.parametrize("flag", ["--episodes", "--seed"])
@pytest.mark.parametrize("value", ["1e16", "1e400", "nan", "-1", "1.5", "ten", "", "9" * 5000])
def test_invalid_integer_gives_one_line_error(flag, value, capsys):
    message = get_error_message("run", f"{flag}={value}")
    assert message.startswith(f"error: {flag} must be")
    assert "\n" not in message
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("value", ["0", "1e12"])
def test_episode_count_has_limits(value):
    assert get_error_message("run", "--episodes", value).startswith("error: --episodes must be from 1 to")


def test_integers_accept_scientific_notation(capsys):
    run_command(train(dqn_ggd_biev), "--episodes", "1e2", "--seed", "1e15")
    assert "over 100 episodes" in capsys.readouterr().out


@pytest.mark.parametrize(
    "argv",
    [
        ["--env-kwargs", '{"api_key": "hunter2"}'],
        ["--env-kwargs", '{"api_key": "hunter2"'],
        ["--env-kwargs", '["hunter2"]'],
        ["--env-kwargs", "[" * 100_000 + '"hunter2"'],
        ["--env-kwargs", "{api_key:", "hunter2}"],
        ["--env-kwargs", "{}", "hunter2"],
        ["--env-kwrags", '{"api_key": "hunter2"}'],
        ['--env-kwrags={"api_key": "hunter2"}'],
    ],
)
def test_errors_omit_env_kwargs_values(argv, capsys):
    message = get_error_message(train(dqn_ggd_biev), *argv)
    assert message.startswith("error: ")
    assert "hunter2" not in message + "".join(capsys.readouterr())


@pytest.mark.parametrize("is_inside_run", [False, True])
def test_code_in_run_directory_is_not_imported_implicitly(is_inside_run, monkeypatch, tmp_path):
    run = train(dqn_ggd_biev, "--run-dir runs/downloaded").resolve()
    marker_source = f"open({str(tmp_path / 'imported')!r}, 'w').close()"
    for name in ("custom.py", "dqn_ggd_biev.py"):
        (run / name).write_text(marker_source)
    monkeypatch.chdir(run if is_inside_run else tmp_path)
    assert evaluate_run(Args(run)).tolist() == [3]

    metadata = json.loads((run / "args.json").read_text())
    module = "custom" if is_inside_run else "runs.downloaded.custom"
    for overrides, message in (
        ({"args": metadata["args"] | {"env_id": f"{module}:Custom-v0"}}, "inside a run directory"),
        ({"script": "runs/downloaded/custom"}, "does not describe a run"),
        ({"script": "custom"}, "name it with --script"),
    ):
        (run / "args.json").write_text(json.dumps(metadata | overrides))
        with pytest.raises(InputError, match=message):
            evaluate_run(Args(run))
    assert not (tmp_path / "imported").exists()


def test_script_flag_accepts_saved_source():
    run = train(dqn_ggd_biev)
    contents = read_contents(run)
    assert evaluate_run(Args(run, script=run / "dqn_ggd_biev.py")).tolist() == [3]
    assert read_contents(run) == contents


def test_copy_of_release_0_5_0_script_supports_every_flag():
    run = ROOT / "tests/format_2/0.5.0/sac_ggd_biev"
    script_file = run / "sac_ggd_biev.py"
    returns = evaluate_run(Args(run, script=script_file, uncertainty=True, export=Path("policy.pt2")))
    assert returns.mean() == pytest.approx(read_scalars(run)[RETURN_TAG][-1][1], rel=1e-3)
    assert evaluate_run(Args(run, script=script_file, stochastic=True)).mean() != returns.mean()
    assert Path("uncertainty.png").exists()
    assert Path("policy.pt2").exists()

    old_agent, agent = ggd_td.load(run, best=True, script=script_file), ggd_td.load(run, best=True)
    obs = agent.observation_space.sample()
    assert old_agent.uncertainty(obs) == pytest.approx(agent.uncertainty(obs), rel=1e-3)


def test_best_agent_is_evaluated_on_held_out_episodes(capsys):
    run = train(ppo_ggd_biev, "--eval-every 16 --total-timesteps 128 --learning-rate 0.1", "Pendulum-v1")
    logged = read_scalars(run)[RETURN_TAG]
    step, best_return = max(logged, key=lambda point: point[1])
    assert best_return > logged[-1][1]
    assert evaluate_run(Args(run, best=True, seed=1)).mean() == pytest.approx(best_return)
    assert f"The best agent, from step {step}, on the episodes that selected it" in capsys.readouterr().out
    assert evaluate_run(Args(run, best=True)).mean() != pytest.approx(best_return)
    assert "on held-out episodes" in capsys.readouterr().out
    assert (ggd_td.load(run, best=True).step, ggd_td.load(run).step) == (step, 128)


def test_env_kwargs_are_merged_with_saved_ones(capsys):
    run = train(dqn_ggd_biev, env=BRIGHTNESS_RAMP, steps=5, reward=2)
    run_command(run, "--env-kwargs", '{"reward": 7}')
    assert "return 35 " in capsys.readouterr().out
    for env_kwargs, message in (({"obs_size": 2}, "observation_space from 1 to 2"), ({"wind": 2}, "wind")):
        with pytest.raises(InputError, match=message):
            evaluate_run(Args(run, env_kwargs=env_kwargs))


def test_constructor_that_mutates_kwargs_gets_saved_values():
    run = train(dqn_ggd_biev, env="known_answer_envs:PoppedConfig-v0", config={"wage": 5})
    assert evaluate_run(Args(run)).tolist() == [100]
    assert evaluate_run(Args(run, env_kwargs={"max_episode_steps": 20})).tolist() == [100]  # a second instance


def test_scalars_of_last_infos_are_printed(capsys):
    evaluate_run(Args(train(dqn_ggd_biev, env=BRIGHTNESS_RAMP), episodes=4))
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "  success_once: 0.25",
        "  is_success: 0.25",
        "  time: 3",
        "  rare: 7 (in 1 of the episodes)",
    ]


@pytest.mark.parametrize(
    ("env_name", "expected_text"),
    [
        ("TransientSuccess", "  success_once: 1\n  success: 0\n"),
        ("RawScore", "return 20 +- 0 over 1 episodes\n  raw_return: 1000\n"),
    ],
)
def test_derived_scalars_are_printed(env_name, expected_text, capsys):
    evaluate_run(Args(train(dqn_ggd_biev, env=f"known_answer_envs:{env_name}-v0")))
    assert capsys.readouterr().out.endswith(expected_text)


def test_small_return_is_printed_with_significant_digits(capsys):
    flags = "--total-timesteps 1000 --train-frequency 2 --batch-size 64 --gamma 0 --learning-rate 5e-3 --no-compile"
    evaluate_run(Args(train(dqn_ggd_biev, flags, "known_answer_envs:BasisPoints-v0")))
    assert "BasisPoints-v0: return 0.02 +- 0 " in capsys.readouterr().out


def test_stochastic_flag_samples_actions_reproducibly(capsys):
    run = train(ppo_discrete_noisy, env="known_answer_envs:Alternate-v0")
    assert evaluate_run(Args(run, episodes=5)).max() == 0
    returns = evaluate_run(Args(run, episodes=100, stochastic=True))
    assert returns.mean() == pytest.approx(9.5, abs=0.75)  # the standard error is 0.22
    assert "with stochastic actions" in capsys.readouterr().out
    assert evaluate_run(Args(run, episodes=5, stochastic=True)).tolist() == returns[:5].tolist()
