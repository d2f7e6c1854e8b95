import csv
import re
from pathlib import Path

import pytest
from study_helpers import (
    make_curve,
    read_curves,
    write_report,
)

from ggd_td.errors import InputError
from ggd_td.report.csv_file import write_csv
from ggd_td.report.curves import RETURN, Curve


def test_names_are_not_formulas_and_round_trip():
    names = ["=SUM(A1)", "-1", "'quoted", "007", "NA", 'a,"b"', "a|b", "$\\nope{$", "_λ"]
    names += ["\t=1+1", "\r=1+1", "\n@a", "\N{NO-BREAK SPACE}=1", "\N{FULLWIDTH EQUALS SIGN}1", "a\r=1"]
    curves = [make_curve(name, 1, 1, 2) for name in names] + [make_curve("NA", 2, status="missing")]
    curves.append(Curve("=script", "+id", "a", 1, {}, "=status", [], task_name="\t=name", tag="@tag"))
    write_csv(Path("in.csv"), curves, RETURN)
    with open("in.csv", encoding="utf-8", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if re.match(r"\s*[-=+@\uff1d]", cell)]
    assert read_curves(["in.csv"]) == curves
    write_report("in.csv")
    assert "| a\\|b | 1 of 1 |" in Path("report/tables.md").read_text(encoding="utf-8")


def test_csv_resaved_by_spreadsheet_reads_equal():
    curves = [make_curve("λ", 1, 1, 2, gamma=0.9), make_curve("λ", 2, "nan")]
    write_csv(Path("in.csv"), curves, RETURN)
    header, *lines = (
        Path("in.csv").read_text(encoding="utf-8").replace("True", "TRUE").replace(",100,", ",1E+02,").splitlines()
    )
    Path("in.csv").write_text(
        "\r\n".join([header, *reversed(lines), ",,,,,,,,,", ""]), encoding="utf-8-sig", newline=""
    )
    broken, good = read_curves(["in.csv"], RETURN)
    assert good == curves[0]
    assert (list(dict(good.points)), broken.status) == ([100, 200], "not finite")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"script;env_id", "header on line 1 lacks variant"),
        (b"Results\nscript,env_id", "header on line 2 lacks variant"),
        (b"", "there is no header"),
        (b"Results\n\nHEADER\nppo,A,a,1,ten,1,True", "line 4: .*'ten'"),
        (b'HEADER\nppo,A,a,1,"10,000",1,True', "10,000 is ambiguous"),
        (b'HEADER\nppo,A,a,1,10,"1,234",True', "1,234 may be a decimal or a number of thousands"),
        (b'HEADER\nppo,A,a,1,10,"1,234.5",True', "decimal separator is ambiguous"),
        (b"HEADER\nppo,A,a,1,10,1,5,True", "more cells than the header"),
        (b"HEADER\nppo,A,a,1,ten,1,True", "line 2: .*'ten'"),
        (b"HEADER\nppo,A,a,1,2.5,1,True", "line 2: 2.5 is not an integer"),
        (b"HEADER\nppo,A,a,1,10,1,maybe", "line 2: finished must be True or False"),
        (b"HEADER\nppo,A,a,1,10,1,True\nppo,A,a,1,10,2,True", "line 3: .*step 10 twice"),
        (b"HEADER\nppo,A,caf\xe9,1,10,1,True", "in.csv: the file is not UTF-8. Save it as UTF-8"),
        ("script,env_id".encode("utf-16"), "Save it as UTF-8"),
        (b"HEADER\n", "hold no runs"),
    ],
)
def test_invalid_csv_is_rejected(text, message):
    Path("in.csv").write_bytes(text.replace(b"HEADER", b"script,env_id,variant,seed,step,return,finished"))
    with pytest.raises(InputError, match=message):
        read_curves(["in.csv"], RETURN)


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\r\nscript;env_id;variant;seed;step;return;finished\r\nppo;A;a;1;1000;-2,5;TRUE",
        "sep=|\nscript|env_id|variant|seed|step|return|finished\nppo|A|a|1|1000|-2.5|TRUE",
        'Curves; by "seed,step,\n,,\n\nscript,env_id,variant,seed,step,return,finished\nppo,A,a,1,1000,-2.5,TRUE',
        "script;env_id;variant;seed;step;return;finished\nppo;A;a;1;1,00E+03;-2,5;TRUE",
        "Script\tEnv ID\tVariant\tSeed\tStep\tReturn\tFinished\nppo\tA\ta\t1\t1000\t-2.5\tTRUE",
        "SCRIPT, ENV_ID , VARIANT, SEED, STEP, RETURN, FINISHED\n ppo , A, a ,1, 1000 , -2.5 , true ",
        '"script","env_id","variant","seed","step","return","finished"\n"ppo","A","a","1.0","1000","-2,5","True"',
    ],
)
def test_csv_dialects_read_equal(text):
    Path("in.csv").write_text(text)
    assert read_curves(["in.csv"], RETURN) == [Curve("ppo", "A", "a", 1, {}, "finished", [(1000, -2.5)])]


def test_capitalized_cell_does_not_split_run():
    Path("in.csv").write_text("script,env_id,variant,seed,step,return,finished\nppo,A,a,1,1,5,true\nPpo,a,A,1,2,6,true")
    assert read_curves(["in.csv"], RETURN) == [Curve("ppo", "A", "a", 1, {}, "finished", [(1, 5), (2, 6)])]


def test_study_parts_merge_in_study_order(tmp_path):
    missing = {seed: make_curve("a", seed, status="missing", gamma=0.9) for seed in (1, 2, 3)}
    other_flags = make_curve("a", 3, 7, gamma=0.5)
    write_csv(tmp_path / "here.csv", [make_curve("a", 1, 5, gamma=0.9), missing[2], missing[3]], RETURN)
    write_csv(
        tmp_path / "there.csv",
        [missing[1], make_curve("a", 2, status="failed", gamma=0.9), missing[3], other_flags],
        RETURN,
    )
    curves = read_curves([tmp_path / "here.csv", tmp_path / "there.csv"], RETURN)
    expected = [(1, "finished"), (2, "failed"), (3, "missing"), (3, "finished")]
    assert [(run.seed, run.status) for run in curves] == expected
