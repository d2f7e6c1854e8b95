"""What a run directory holds, and how it is resumed."""

import errno
import os
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    ONE_PER_ALGORITHM,
    ROOT,
    SCRIPTS,
    build_args,
    call_at_step,
    get_script_name,
    import_edited_copy,
    parametrize_scripts,
    posix_only,
    read_agent_file,
    read_checkpoint,
    read_contents,
    read_metadata,
    read_scalars,
    run_main,
    train,
)

import dqn_ggd_biev as dqn
import ppo_ggd_biev as ppo
from ggd_td.storage.flags import get_flags

OTHER_RUN = '{"format": %d, "script": "mine", "args": {"env_id": "Env-v0", "seed": 1, "total_timesteps": 9}}'


@parametrize_scripts(SCRIPTS)
def test_run_directory_contents(script, capsys):
    run, name = train(script, "--eval-every 32 --exp-name ../a/b"), get_script_name(script)
    assert run.parent == Path("runs")
    assert run.name.startswith("toy_envs_Clock-v0__.._a_b__1__")
    metadata = read_metadata(run)
    assert (metadata["format"], metadata["script"], metadata["args"]["hidden_size"]) == (3, name, 8)
    assert metadata["versions"]["torch"] == torch.__version__
    assert read_checkpoint(run)["step"] == read_agent_file(run)["step"] == 64
    torch.testing.assert_close(read_agent_file(run)["agent"], read_checkpoint(run)["agent"])
    assert not read_agent_file(run).keys() & {"buffer", "optimizers"}
    assert (run / f"{name}.py").read_bytes() == (ROOT / f"{name}.py").read_bytes()
    assert [step for step, _ in read_scalars(run)["eval/episodic_return"]] == [32, 64]
    assert capsys.readouterr().err == ""  # no progress bar in a log file


def test_repeated_command_gets_new_directory():
    assert train(dqn) != train(dqn)


@parametrize_scripts(SCRIPTS)
def test_resuming_restores_all_state(script, monkeypatch):
    expected = read_checkpoint(train(script, "--run-dir run"))
    call_at_step(monkeypatch, 1, mock.Mock(side_effect=LookupError))  # so that the next save precedes any update
    with pytest.raises(LookupError):
        train(script, "--run-dir run --total-timesteps 128")
    actual = read_checkpoint("run")
    if "agent" in actual["optimizers"]:  # PPO has set the learning rate for the new total
        for state in (expected, actual):
            del state["optimizers"]["agent"]["param_groups"][0]["lr"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert read_metadata("run")["args"]["total_timesteps"] == 128


@parametrize_scripts(["sac_ggd_biev", "dqn_ggd_biev"])
def test_buffer_capacity_grows_with_total_timesteps(script):
    flags = "--run-dir run --buffer-size 1e15 --num-envs 3 --total-timesteps"
    before, after = (read_checkpoint(train(script, f"{flags} {total}"))["buffer"]["rows"] for total in (64, 100))
    assert (len(before), len(after)) == (66, 102)
    assert torch.equal(after[:66], before)


@parametrize_scripts([*ONE_PER_ALGORITHM, "sac_continuous"])
def test_omitted_flags_keep_saved_values(script):
    loss_flags = "--reduction paper --reg-lambda 0.7" if hasattr(script, "CriticLoss") else ""
    args = build_args(script, f"--run-dir run --gamma 0.5 {loss_flags}")
    contents = read_contents(script.train(args))
    assert get_flags(script.parse_args(["--run-dir", "run"])) == get_flags(args)
    assert read_contents(script.train(script.parse_args(["--run-dir", "run"]))) == contents
    assert read_checkpoint(script.train(script.parse_args(["--run-dir=run", "--total-timesteps", "80"])))["step"] == 80
    with pytest.raises(ValueError, match=r"--gamma was 0\.5"):  # a flag counts even at its default
        script.train(script.parse_args(["--run-dir", "run", "--gamma", str(script.Args.gamma)]))


def test_resumed_run_does_not_replay_its_first_actions():
    actions = []
    for total_timesteps in (64, 128):
        toy_envs.ACTIONS.clear()
        train(ppo, f"--run-dir run --learning-rate 1e-9 --total-timesteps {total_timesteps}")
        actions.append(np.ravel(toy_envs.ACTIONS[:16]))
    assert np.abs(actions[1] - actions[0]).mean() > 0.2


def test_finished_run_is_unchanged_and_changed_flags_are_rejected():
    contents = read_contents(train(dqn, "--run-dir run"))
    assert run_main(dqn, "--run-dir run --eval-episodes 5") == 0
    assert "--seed was 1, --gamma was 0.99" in run_main(dqn, "--run-dir run --total-timesteps 128 --gamma 0.5 --seed 2")
    assert read_contents("run") == contents


def test_each_previous_total_is_recorded():
    dqn.train(build_args(dqn, "--run-dir run --eval-every 32"), lambda step, _: step == 32)
    assert read_metadata(train(dqn, "--run-dir run"))["previous_total_timesteps"] == []
    assert read_metadata(train(dqn, "--run-dir run --total-timesteps 80"))["previous_total_timesteps"] == [64]
    assert read_metadata(train(dqn, "--run-dir run --total-timesteps 96"))["previous_total_timesteps"] == [64, 80]


def test_edited_source_gets_one_notice(capsys):
    copy = import_edited_copy("dqn_ggd_biev", ("\ndef main(", "\n# An edit.\ndef main("), source="dqn_ggd_biev")
    notices = []
    for script, total_timesteps in ((dqn, 64), (dqn, 96), (copy, 112), (copy, 128)):
        train(script, f"--run-dir run --total-timesteps {total_timesteps}")
        notices.append("The source of dqn_ggd_biev.py differs" in capsys.readouterr().out)
    assert notices == [False, False, True, False]
    assert "# An edit." in Path("run/dqn_ggd_biev.from-step-96.py").read_text(encoding="utf-8")


def test_field_with_resumable_metadata_may_change():
    new_field = '    verbosity: int = field(default=0, metadata={"resumable": True})\n'
    copy = import_edited_copy("dqn_copy", ("    seed: int = 1", f"{new_field}    seed: int = 1"), source="dqn_ggd_biev")
    train(copy, "--run-dir run")
    assert read_metadata(train(copy, "--run-dir run --total-timesteps 80 --verbosity 2"))["args"]["verbosity"] == 2


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("notes.txt", "mine", "holds no run"),
        ("td_errors/5.npz", "mine", "holds no run"),
        ("checkpoint.pt", "mine", "holds no run"),
        ("args.json", "[1, 2]", "does not describe a run"),
        ("args.json", "{", "args.json is damaged"),
        ("args.json", OTHER_RUN % 1, "a run of mine.py"),
        ("args.json", OTHER_RUN % 4, "format 1, 2 or 3"),
    ],
)
def test_directory_with_other_contents_is_unchanged(file, text, cause):
    path = Path("run", file)
    path.parent.mkdir(parents=True)
    path.write_text(text)
    assert cause in run_main(dqn, "--run-dir run")
    assert read_contents("run") == {path: text.encode()}


def corrupt_weight(file):
    weight = read_checkpoint(file.parent)["agent"]["critic.net.0.weight"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(weight, bytes(4) + weight[4:]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "holds no run to resume"),
        (lambda file: os.truncate(file, 5000), "checkpoint.pt is damaged"),
        (lambda file: file.write_bytes(b""), "checkpoint.pt is damaged"),
        (lambda file: torch.save({"step": Path()}, file), "checkpoint.pt is damaged"),
        (corrupt_weight, "checkpoint.pt is damaged"),
    ],
    ids=["deleted", "truncated", "empty", "objects", "corrupted"],
)
def test_run_with_damaged_checkpoint_is_not_restarted(damage, cause):
    damage(train(dqn, "--run-dir run") / "checkpoint.pt")
    contents = read_contents("run")
    assert cause in run_main(dqn, "--run-dir run --total-timesteps 128")
    assert read_contents("run") == contents


def test_locked_run_is_rejected():
    contents = read_contents(train(dqn, "--run-dir run"))
    with filelock.FileLock("run/run.lock"):
        assert "another process is training in run" in run_main(dqn, "--run-dir run --total-timesteps 128")
    assert read_contents("run") == contents


@posix_only
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_file_system_without_locks_trains_and_resumes(error_number, monkeypatch, capsys):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(error_number, "no locks")))
    train(dqn, "--run-dir run")
    Path("run/run.lock").write_text("4242\nanother-node\n")
    assert read_checkpoint(train(dqn, "--run-dir run --total-timesteps 80"))["step"] == 80
    assert "cannot be locked" in capsys.readouterr().out
