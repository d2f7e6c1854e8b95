import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT
from study_helpers import STUDY_DIRECTORY, plan_runs, read_comparisons, read_curves, train_study, write_study

from ggd_td.errors import InputError
from ggd_td.plans import read_plan
from ggd_td.storage.run_directory import SavedRun
from ggd_td.variants import OUTPUT_FLAGS


def find_saved_run(run_format, algorithm):
    return min(ROOT.glob(f"tests/format_{run_format}/**/{algorithm}_*/args.json")).parent


def format_argv(flags):
    argv = []
    for name in flags.keys() - OUTPUT_FLAGS - {"seed", "env_id"}:
        flag, value = name.replace("_", "-"), flags[name]
        if isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            argv += [f"--{flag}", *(json.dumps(x).strip('"') for x in values)]
    return argv


def plan_saved_run(source, flags):
    """The run of a study that sets `flags`. Its directory is a copy of `source`."""
    saved = SavedRun.read(source)
    variants = f"[variants]\na = {json.dumps(shlex.join(format_argv(flags)))}"
    task = f"[[tasks]]\nscript = '{saved.script}'\nenv_id = '{saved.flags['env_id']}'"
    Path("study.toml").write_text(f"seeds = [{saved.flags['seed']}]\n{variants}\n{task}")
    [run] = plan_runs(Path("study.toml"))
    shutil.copytree(source, run.directory, dirs_exist_ok=True)
    return run


@pytest.mark.parametrize(
    ("algorithm", "flag"), [("sac", "--norm-obs"), ("ppo", "--clip-critic"), ("dqn", "--layer-norm")]
)
def test_format_1_run_matches_only_its_migrated_flags(algorithm, flag):
    source = find_saved_run(1, algorithm)
    with_defaults = plan_saved_run(source, json.loads((source / "args.json").read_text())["args"])
    assert with_defaults.read_status() == "made with other flags"
    assert flag in [change.split()[0] for change in with_defaults.find_changed_flags()]
    assert plan_saved_run(source, SavedRun.read(source).flags).read_status() == "finished"


@pytest.mark.parametrize("algorithm", ["sac", "ppo", "dqn"])
def test_plan_of_release_0_5_is_read(algorithm):
    source = find_saved_run(2, algorithm)
    shutil.copytree(source, STUDY_DIRECTORY / "first")
    metadata = json.loads((source / "args.json").read_text())
    flags = metadata["args"]
    entry = {"script": f"/old/{metadata['script']}.py", "variant": "a", "argv": [], "defaults": flags, "task_name": "T"}
    entries = [entry | {"flags": flags, "folder": "first"}, entry | {"flags": flags | {"seed": 99}, "folder": "second"}]
    (STUDY_DIRECTORY / "plan.json").write_text(json.dumps(entries))
    [comparison] = read_comparisons("runs")
    assert comparison.environment == "T"
    assert [curve.status for curve in comparison.variants["a"]] == ["finished", "missing"]


def test_plan_may_lack_optional_keys_and_hold_unknown_ones():
    train_study(write_study())
    file = STUDY_DIRECTORY / "plan.json"
    [entry] = json.loads(file.read_text())
    entry = {key: entry[key] for key in ("variant", "flags", "argv", "folder")}
    file.write_text(json.dumps([entry | {"script": "ppo_ggd_biev", "unknown": 1}]))
    assert [(curve.script, curve.status) for curve in read_curves(["runs"])] == [("ppo_ggd_biev", "finished")]


@pytest.mark.parametrize("text", ["{", "[1]", "[{}]", "null"])
def test_damaged_plan_is_rejected(text):
    Path("plan.json").write_text(text)
    with pytest.raises(InputError, match=r"plan\.json is damaged"):
        read_plan(Path())
