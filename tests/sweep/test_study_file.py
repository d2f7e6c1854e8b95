import json
from pathlib import Path

import pytest
from study_helpers import STUDY, plan_runs, write_study

from ggd_td.errors import InputError
from ggd_td.sweep.command import Args, run_sweep
from ggd_td.sweep.study_filter import StudyFilter


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "unknown key in the study: seed. Did you mean seeds"),
        ("env_id", "envid", r"unknown key in \[\[tasks\]\]: envid"),
        ("[variants]", "[slurm]\npartion = 'a'\n[variants]", "partion. Did you mean partition"),
        ("ppo_ggd_biev", "mine/ppo.py", "there is no script at"),
        ("ppo_ggd_biev", "ppo_gdd_biev", "unknown script: ppo_gdd_biev"),
        ("--regularizer", "--regulariser", "(?s)variant baseline.*--regulariser"),
        ("--critic-loss mse", "--critic-loss msq", "(?s)variant baseline.*msq"),
        ("--regularizer none", "--num-critics 2", "--num-critics 4"),
        ("--regularizer none", "--seed 3", "--seed is set by the study"),
        ("--regularizer none", "--env-kwargs '{", "No closing quotation"),
        ("Clock-v0", "Clok-v0", "variant baseline: .*Clok"),
        ("script =", "variants = ['basline']\nscript =", "unknown variant: basline"),
        ("[1]", "3", r"seeds in the study must be list\[int\]"),
        ("[1]", "[]", "needs seeds"),
        ("[1]", "[-1]", "seeds must be 0 to"),
        ("[1]", "[1, 1]", "listed twice"),
        ("[variants]", "[variants]\nBaseline = ''", "listed twice"),
        ("[variants]", "[variants]\n'' = ''", "name is blank"),
        ("[variants]", "[variants]\nlambda-0.1 = ''", 'needs quotes: write "lambda-0.1"'),
        ("baseline =", f"{'x' * 300} =", "too long"),
        ("[variants]", "[variants", "study.toml: .*line 5"),
        ("script =", "name = ' '\nscript =", "task's name is blank"),
        ("script =", 'name = "a\\tb"\nscript =', "unprintable character"),
        pytest.param("[1]", "[" * 900 + "]" * 900, "nested too deeply", id="deep lists"),
        pytest.param("[1]", "{a = " * 900 + "1" + "}" * 900, "nested too deeply", id="deep tables"),
        pytest.param("seeds", "seeds" + ".a" * 900, r"must be list\[int\], not .{,80}$", id="deep keys"),
        pytest.param("--regularizer none", f"--env-kwargs {'[' * 5000}", "nested 50 deep at most", id="deep JSON"),
        pytest.param("[1]", "[1]" + " " * 10**6, "1,000,000 bytes at most", id="large file"),
    ],
)
def test_invalid_study_is_rejected_before_any_run_starts(old, new, message):
    with pytest.raises(InputError, match=message):
        run_sweep(Args(write_study((old, new))))
    assert not Path("runs").exists()


def test_oversized_study_is_rejected_before_planning():
    variants = "\n".join(f"v{i} = ''" for i in range(1000))
    tasks = "[[tasks]]\nscript = 'no such script'\nenv_id = 'A'\n" * 1000
    Path("study.toml").write_text(f"seeds = {list(range(1000))}\n[variants]\n{variants}\n{tasks}")
    with pytest.raises(InputError, match="more than 100,000 runs"):
        plan_runs(Path("study.toml"))


def test_study_with_bom_and_crlf_reads_equal():
    clean = plan_runs(write_study())
    Path("study.toml").write_text(STUDY, encoding="utf-8-sig", newline="\r\n")
    assert plan_runs(Path("study.toml")) == clean


def test_non_breaking_space_in_name_equals_space():
    def write_names(space):
        task = f"name = 'Toy{space}clock'\nvariants = ['my{space}loss']\nscript ="
        return write_study(("baseline =", f"'my{space}loss' ="), ("script =", task))

    expected = plan_runs(write_names(" "))
    file = write_names("\N{NO-BREAK SPACE}")
    assert plan_runs(file) == expected
    assert plan_runs(file, StudyFilter(tasks=("Toy\N{NO-BREAK SPACE}clock",), variants=("my loss",))) == expected


def test_study_in_other_encoding_is_rejected():
    Path("study.toml").write_text(STUDY, encoding="utf-16")
    with pytest.raises(InputError, match=r"study\.toml: the file is not UTF-8\. Save it as UTF-8"):
        plan_runs(Path("study.toml"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("""--env-kwargs '{"api_key": "s3cret"}'""", "api_key"),
        ("""--env-kwargs '{"api_key": "s3cret"'""", "must be a JSON object"),
        ("""--env-kwargs='["s3cret"]'""", "must be a JSON object"),
        ("""--env-kwargs {"api_key": "s3cret"}""", "must be a JSON object"),
        ("""--env-kwarg '{"api_key": "s3cret"}'""", "--env-kwarg"),
        ("""--env-kwargs '{"api_key": "s3cret"}' --gama 1""", "--gama"),
        (["--env-kwargs", """{"api_key": "s3cret"}"""], "must be str, not list"),
    ],
)
def test_errors_omit_env_kwargs_values(flags, message):
    with pytest.raises(InputError, match=message) as error:
        plan_runs(write_study(("script =", f"flags = {json.dumps(flags)}\nscript =")))
    assert "s3cret" not in str(error.value)
