import importlib
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import METHOD, ROOT, SCRIPTS, import_edited_copy, train

import dqn_ggd_biev
import ppo_ggd_biev
from ggd_td.errors import InputError
from ggd_td.storage import arrays
from ggd_td.td_errors import analysis
from ggd_td.td_errors.figures import select_first_and_last
from ggd_td.td_errors.inputs import find_runs, list_file_snapshots, list_run_snapshots
from ggd_td.td_errors.table import format_table

ERRORS = np.random.default_rng(0).laplace(size=2400)


def run_tool(monkeypatch, *argv):
    monkeypatch.setattr(sys, "argv", ["td_error_analysis", *map(str, argv), "--out", "out"])
    analysis.main()
    return json.loads(Path("out/fits.json").read_text())


def read_errors(path, key=None, member_axis=None):
    return list_file_snapshots([Path(path)], key, member_axis)[0].read()[0]


def test_runs_of_all_scripts_are_analyzed(monkeypatch, capsys):
    scripts = map(importlib.import_module, SCRIPTS)
    runs = [train(x, f"--run-dir study/{i} --num-envs 1", "Habit", habit="draws") for i, x in enumerate(scripts)]
    fits = run_tool(monkeypatch, "study")
    checks = json.loads(Path("out/terminations.json").read_text())
    assert [check["source"] for check in checks] == [str(runs[i]) for i in (0, 1, 5)]  # those with a buffer
    assert [(fit["source"], fit["step"], fit["members"]) for fit in fits] == [(str(run), 64, 5) for run in runs]
    assert [fit["calibration"] is not None for fit in fits] == [name in METHOD for name in SCRIPTS]
    assert capsys.readouterr().err.count("too few values") == len(SCRIPTS)  # each first snapshot has 16 samples
    for name in ("histograms", "qq", "beta", "head_variation"):
        assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert Path(f"out/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_array_file_with_mathtext_in_name_is_analyzed(monkeypatch):
    np.save(r"cost $\nope$.npy", 1e-6 * ERRORS)
    (fit,) = run_tool(monkeypatch, r"cost $\nope$.npy")
    assert (fit["best"], fit["step"], fit["samples"]) == ("laplace", None, 2400)
    assert (fit["beta"], fit["alpha"]) == pytest.approx((1, 1e-6), rel=0.1)


def test_seeds_are_pooled_at_last_common_step():
    run_flags = ["--seed 1", "--seed 2 --total-timesteps 32", "--reg-lambda 2"]
    snapshots = list_run_snapshots(
        find_runs([train(ppo_ggd_biev, f"--eval-every 16 --reg-lambda 0.1 {x}") for x in run_flags])
    )
    seeds = [snapshot for snapshot in snapshots if snapshot.variant.endswith("Clock-v0 reg-lambda=0.1")]
    assert [[snapshot.step for snapshot in group] for group in select_first_and_last(seeds)] == [[16, 16], [32, 32]]
    assert len({snapshot.variant for snapshot in snapshots}) == 2


def test_numbered_files_form_a_series():
    files = [Path(name) for name in ("e_100.npy", "other.npy", "e_20.npy")]
    for file in files:
        np.save(file, ERRORS)
    labels = [(snapshot.file.name, snapshot.variant) for snapshot in list_file_snapshots(files)]
    assert labels == [("e_20.npy", "e_*.npy"), ("e_100.npy", "e_*.npy"), ("other.npy", "other.npy")]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ">f8", np.longdouble])
@pytest.mark.parametrize("shape", [(2400,), (2400, 1), (20, 30, 4)])
def test_any_shape_and_float_dtype_is_read(dtype, shape):
    errors = ERRORS.reshape(shape).astype(dtype)
    np.save("a.npy", np.asfortranarray(errors))
    np.savez_compressed("b.npz", errors)
    np.savez("c.npz", td_error=errors, step=3)
    for file in ("a.npy", "b.npz", "c.npz"):
        np.testing.assert_allclose(read_errors(file, None, "none" if len(shape) > 2 else None), ERRORS[None], atol=5e-3)


def test_key_and_member_axis_select_errors():
    np.savez("a.npz", td_error=ERRORS.reshape(4, 600), mine=ERRORS.reshape(800, 3))
    assert read_errors("a.npz").shape == (4, 600)
    np.testing.assert_array_equal(read_errors("a.npz", "mine", "-1"), ERRORS.reshape(800, 3).T)


@pytest.mark.parametrize(
    ("shape", "axis", "members"),
    [((480, 5), None, 5), ((2, 5, 240), None, 10), ((2, 5, 240), "1", 10), ((60, 40), "1", 40)],
)
def test_members_are_not_counted_as_samples(shape, axis, members):
    np.savez("a.npz", td_error=ERRORS.reshape(shape))
    assert read_errors("a.npz", None, axis).shape == (members, 2400 // members)


def test_ambiguous_member_axis_is_rejected():
    np.savez("a.npz", td_error=ERRORS.reshape(60, 40))
    with pytest.raises(InputError, match="Pass --member-axis"):
        read_errors("a.npz")


def test_torch_files_are_read_without_unpickling_objects():
    errors = torch.tensor(ERRORS).bfloat16().requires_grad_()
    torch.save(errors, "a.pt")
    torch.save({"td_error": errors.view(2, 5, 240), "effective_batch": torch.ones(2), "step": 3}, "b.pth")
    np.testing.assert_allclose(read_errors("a.pt"), ERRORS[None], rtol=0.01)
    np.testing.assert_allclose(read_errors("b.pth"), ERRORS.reshape(10, 240), rtol=0.01)
    torch.save(MaliciousPickle(), "c.pt")
    with pytest.raises(InputError, match="objects other than tensors"):
        read_errors("c.pt")
    assert not Path("unpickled").exists()


class MaliciousPickle:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


INVALID_FILE_WRITERS = {
    "too few values": lambda file: np.save(file, ERRORS[:10]),
    "too few values: 0": lambda file: np.save(file, []),
    "20% of the errors are exactly 0": lambda file: np.save(file, [*ERRORS, *[0] * 600]),
    "Pass --member-axis": lambda file: np.save(file, ERRORS.reshape(4, 600)),
    "constant": lambda file: np.save(file, np.ones(500)),
    "1 non-finite": lambda file: np.save(file, [*ERRORS, np.inf]),
    "not real numbers": lambda file: np.save(file, ERRORS + 1j),
    "not a .npy": lambda file: file.write(b"0.1,0.2\n"),
    "No data": lambda file: None,
    "zip": lambda file: file.write(b"PK\x03\x04 truncated"),
    "pickle": lambda file: pickle.dump(MaliciousPickle(), file),
    "Python objects": lambda file: np.savez(file, td_error=np.array([MaliciousPickle()])),
    "--key": lambda file: np.savez(file, a=ERRORS, b=ERRORS),
    "beta has shape": lambda file: np.savez(file, td_error=ERRORS, beta=np.ones(3)),
    "variance must be positive": lambda file: np.savez(file, td_error=ERRORS, variance=ERRORS),
}


@pytest.mark.parametrize("cause", INVALID_FILE_WRITERS)
def test_invalid_file_error_names_file_and_cause(cause, monkeypatch):
    np.save("good.npy", ERRORS)
    with open("bad.npy", "wb") as file:
        INVALID_FILE_WRITERS[cause](file)
    with pytest.raises(SystemExit, match=f"bad.npy.*{cause}"):
        run_tool(monkeypatch, "good.npy", "bad.npy")
    assert sorted(path.name for path in Path().iterdir()) == ["bad.npy", "good.npy"]


def test_invalid_directory_error_names_directory_and_cause(monkeypatch):
    shutil.rmtree(train(ppo_ggd_biev, "--run-dir runs/new") / "td_errors")
    Path("empty").mkdir()
    causes = {"runs/new": "has no snapshots.*without ggd_td", "empty": "holds no run", "nowhere": "does not exist"}
    for directory, cause in causes.items():
        with pytest.raises(SystemExit, match=f"{directory} {cause}"):
            run_tool(monkeypatch, directory)


@pytest.mark.parametrize("name", ["huge.npy", "huge.npz", "huge.pt"])
def test_8_gb_file_is_rejected_before_reading(name, monkeypatch):
    with open(name, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**9,)})
        file.truncate(file.tell() + 8 * 10**9)  # a sparse file, which uses no disk space
    with pytest.raises(SystemExit, match=f"{name} holds 8.00 GB.*sample"):
        run_tool(monkeypatch, name)


def test_file_that_unpacks_past_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(arrays, "MAX_BYTES", 10**6)
    np.savez_compressed("a.npz", np.zeros(10**6))
    torch.save(torch.zeros(1).expand(2 * 10**9), "a.pt")
    for name in ("a.npz", "a.pt"):
        with pytest.raises(InputError, match="the limit is"):
            read_errors(name)


def test_long_array_is_subsampled_with_members_and_heads_aligned(capsys):
    errors = np.arange(1, 600_001, dtype=np.float32)[:, None] + [0, 0.5]
    np.savez("a.npz", td_error=errors, variance=2 * errors)
    sampled, heads = list_file_snapshots([Path("a.npz")])[0].read(verbose=True)
    assert "a random 500,000 of its 600,000 samples" in capsys.readouterr().err
    assert sampled.mean() == pytest.approx(300_000, rel=0.01)
    np.testing.assert_array_equal(sampled[1], sampled[0] + 0.5)
    np.testing.assert_array_equal(heads["variance"], 2 * sampled)


def test_normalized_snapshots_are_labeled_and_not_pooled_with_raw_ones():
    run = shutil.copytree(ROOT / "tests/format_1/0.4.1/ppo_ggd_biev", Path("run"))
    ppo_ggd_biev.train(ppo_ggd_biev.parse_args(["--run-dir", "run", "--total-timesteps", "128"]))
    files = [run / "td_errors/64.npz", run / "td_errors/128.npz"]
    for old, new in (list_run_snapshots(find_runs([run]))[-2:], list_file_snapshots(files)):
        assert (old.normalized, new.normalized) == (True, False)
        assert old.variant != new.variant
        table = format_table([analysis.analyze_snapshot(snapshot) for snapshot in (old, new)])
        assert table.count("normalized rewards") == 1
    assert not any(x.normalized for x in list_run_snapshots(find_runs([ROOT / "tests/format_1/0.4.1/sac_ggd_biev"])))


@pytest.mark.parametrize(("flags", "family"), [("", "Laplace"), ("--exact-nll", "GGD")])
def test_calibration_family_follows_run_loss(flags, family):
    last = list_run_snapshots(find_runs([train(ppo_ggd_biev, flags, "Pendulum-v1")]))[-1]
    result = analysis.analyze_snapshot(last)
    assert (result["calibration"]["distribution"], set(result["heads"])) == (family, {"beta", "alpha", "loc"})


RENAMED_KEYS_BUFFER = """class ReplayBuffer(ReplayBuffer):
    def state_dict(self):
        return {"transitions": torch.from_numpy(self.rows), "count": self.added}

    def load_state_dict(self, state):
        self.rows, self.added = state["transitions"].numpy().copy(), state["count"]


"""


def check_fits_without_terminations(monkeypatch, capsys, argv, cause):
    assert [fit["step"] for fit in run_tool(monkeypatch, *argv)] == [64]
    assert json.loads(Path("out/terminations.json").read_text()) == []
    assert re.search(f"Skipped the check at terminations: .*{cause}", capsys.readouterr().err)


def test_buffer_with_other_keys_gives_fits_and_skips_terminations(monkeypatch, capsys):
    agent_class = "class Agent(nn.Module):"
    copy = import_edited_copy("dqn_edited", (agent_class, RENAMED_KEYS_BUFFER + agent_class), source="dqn_ggd_biev")
    run = train(copy, "", "Habit", habit="draws")
    check_fits_without_terminations(monkeypatch, capsys, [run], "'transitions'")
    check_fits_without_terminations(monkeypatch, capsys, [run, "--script", dqn_ggd_biev.__file__], "replay buffer")

    run = train(dqn_ggd_biev, "", "Habit", habit="draws")
    check_fits_without_terminations(
        monkeypatch, capsys, [run, "--script", "dqn_edited.py"], "lacks a key.*'transitions'"
    )


def test_run_without_checkpoint_gives_fits_and_skips_terminations(monkeypatch, capsys):
    run = train(dqn_ggd_biev, "", "Habit", habit="draws")
    (run / "checkpoint.pt").unlink()
    check_fits_without_terminations(monkeypatch, capsys, [run], "has no checkpoint.pt")
