import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import import_edited_copy
from study_helpers import STUDY_DIRECTORY, read_comparisons, read_curves, train_study, write_report, write_study

from ggd_td.errors import InputError
from ggd_td.plans import read_plan
from ggd_td.report.curves import RETURN
from ggd_td.storage.run_directory import SavedRun
from ggd_td.sweep.command import Args, main, run_sweep
from ggd_td.sweep.study_filter import StudyFilter


def test_dry_run_prints_summary_and_commands_on_request(capsys):
    file = write_study(("[1]", "[4, 5]"))
    run_sweep(Args(file, dry_run=True))
    summary = capsys.readouterr().out.splitlines()
    assert summary == [
        "ppo_ggd_biev on toy_envs:Clock-v0, 64 steps, 2 evaluations: 1 variant, 2 seeds (2 missing)",
        f"2 runs in {Path('runs/study')}, 2 to do",
    ]
    run_sweep(Args(file, commands=True))
    lines = capsys.readouterr().out.splitlines()
    assert [re.match(r"missing: .* --seed=(\d)", line)[1] for line in lines[:2]] == ["4", "5"]
    assert lines[2:] == summary
    assert not Path("runs").exists()


def test_plan_keeps_started_runs_of_removed_variants():
    train_study(write_study(("[variants]", "[variants]\nmine = '--reg-lambda 0.5'")))
    run_sweep(Args(write_study()))
    assert [run.variant for run in read_plan(STUDY_DIRECTORY)] == ["mine", "baseline"]
    assert [curve.variant for curve in read_curves(["runs"], RETURN)] == ["mine", "baseline"]


@pytest.mark.parametrize("flag", ["--eval-episodes 1", "--eval-every 32"])
def test_changed_evaluation_flag_is_rejected(flag):
    train_study(write_study())
    with pytest.raises(InputError, match=f"made with other flags: {flag.replace(' ', ' was ')}"):
        run_sweep(Args(write_study((flag, f"{flag}0"))))


def test_edited_script_warns_and_gives_another_variant(capsys):
    def get_warnings():
        run_sweep(Args(file, dry_run=True, study_filter=StudyFilter(seeds=(2,))))
        return capsys.readouterr().err

    import_edited_copy("mine", source="ppo_ggd_biev")
    file = write_study(("[1]", "[1, 2]"), ("ppo_ggd_biev", "mine.py"))
    train_study(file, StudyFilter(seeds=(1,)))
    Path("mine.py").write_bytes(Path("mine.py").read_text(encoding="utf-8").replace("\n", "\r\n").encode())
    assert not get_warnings()
    import_edited_copy("mine", ("def train(", "# Edited.\ndef train("), source="ppo_ggd_biev")
    assert re.search(r"mine.py has changed since it made 1 run here.*two variants", get_warnings())

    train_study(file, StudyFilter(seeds=(2,)))
    write_report("runs")
    for source in ("runs", "report/curves.csv"):
        [result] = read_comparisons(source)
        assert [re.sub(r"=\w{8}", "", label) for label in result.variants] == ["baseline source"] * 2
    assert "The runs come from 2 versions of mine" in Path("report/tables.md").read_text()


def test_changed_env_kwargs_are_named_by_key():
    def write_kwargs(value):
        flags = f"--env-kwargs '{json.dumps({'nan_observation_at': value, 'terminates': True})}'"
        return write_study(("script =", f"flags = {json.dumps(flags)}\nscript ="))

    train_study(write_kwargs(123456))
    with pytest.raises(InputError, match=r"other flags: --env-kwargs differs in nan_observation_at\. Move it"):
        run_sweep(Args(write_kwargs(654321)))


def test_raised_total_warns_and_extended_runs_are_another_variant(capsys):
    train_study(write_study())
    file = write_study(("[1]", "[1, 2]"), ("--total-timesteps 64", "--total-timesteps 96"))
    run_sweep(Args(file, dry_run=True))
    assert "1 run here had another --total-timesteps" in capsys.readouterr().err
    train_study(file)
    [comparison] = read_comparisons("runs")
    assert list(comparison.variants) == ["baseline extended-from=64", "baseline"]


def test_studies_of_one_name_cannot_have_one_default_directory():
    train_study(write_study())
    Path("other").mkdir()
    copy = Path(shutil.copy("study.toml", "other"))
    with pytest.raises(InputError, match=r"holds the runs of .*study\.toml\. Choose a directory with --out"):
        run_sweep(Args(copy))
    Path("study.toml").unlink()  # a moved file is the same study
    run_sweep(Args(copy))
    assert [run.study_file for run in read_plan(STUDY_DIRECTORY)] == [str(copy.resolve())]


@pytest.mark.parametrize("flags", ["--gamma 0.5 --critic-loss mae", "--no-norm-obs", "--gamma=0.5"])
def test_flags_option_adds_flags_and_changes_default_directory(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sweep.py", str(write_study()), "--flags", flags, "--commands"])
    main()
    output = capsys.readouterr().out
    assert f"--regularizer none {flags} " in output
    assert re.search(r"1 run in runs.study-flags-\w{8},", output)


@pytest.mark.parametrize("flags", ["--critic-loss mae", "--eval-episodes 2"])
def test_runs_with_added_flags_have_own_directories_and_table(flags):
    file = write_study()
    [own], [added] = train_study(file), train_study(file, flags=flags)
    assert own.directory != added.directory
    name, value = flags.split()
    assert str(SavedRun.read(added.directory).flags[name[2:].replace("-", "_")]) == value
    write_report("runs")
    for source in ("runs", "report/curves.csv"):
        tables = [(x.algorithm, x.baseline, len(x.finished_curves)) for x in read_comparisons(source)]
        assert tables == [("PPO", "baseline", 1), (f"PPO with {flags}", "baseline", 1)]


def test_report_omits_private_values_of_added_flags():
    train_study(write_study(), flags='--env-kwargs {"terminates":"s3cret"} --wandb-entity=s3cret --gamma 0.5')
    assert "PPO with --env-kwargs --wandb-entity --gamma 0.5 on" in write_report("runs")
    assert not [file for file in Path("report").iterdir() if b"s3cret" in file.read_bytes()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--seed 3", "--flags: --seed is set by the study"), ("'", "--flags: .*No closing"), ("--gama 1", "--gama")],
)
def test_invalid_added_flags_are_rejected(flags, message):
    with pytest.raises(InputError, match=message):
        run_sweep(Args(write_study(), flags=flags))
    assert not Path("runs").exists()
