"""Small studies and curves, for the tests of the sweep and the report."""

from pathlib import Path

from helpers import ROOT, TINY_FLAGS

from ggd_td.plans import write_plan
from ggd_td.report import command as report
from ggd_td.report.comparisons import build_comparisons
from ggd_td.report.curves import DEFAULT_METRIC, Curve
from ggd_td.report.markdown import format_markdown
from ggd_td.report.tables import build_tables
from ggd_td.scripts import import_script
from ggd_td.sweep.planning import plan_study
from ggd_td.sweep.process import build_command
from ggd_td.sweep.study_filter import NO_FILTER

PUBLISHED = sorted(ROOT.glob("benchmarks/results/*.csv"), key=lambda file: (file.stem != "main-job", file.stem))
STUDY_DIRECTORY = Path("runs/study")
SMALL_FLAGS = f"{TINY_FLAGS['ppo']} --hidden-size 8 --no-cuda --no-compile"
STUDY = f"""
seeds = [1]
flags = "{SMALL_FLAGS} --total-timesteps 64 --eval-every 32 --eval-episodes 1"

[variants]
baseline = "--critic-loss mse --regularizer none"

[[tasks]]
script = "ppo_ggd_biev"
env_id = "toy_envs:Clock-v0"
"""


def write_study(*replacements):
    text = STUDY
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    Path("study.toml").write_text(text, encoding="utf-8")
    return Path("study.toml")


def plan_runs(file, study_filter=NO_FILTER, flags=""):
    return plan_study(file, STUDY_DIRECTORY, study_filter, flags.split()).runs


def train_study(file, study_filter=NO_FILTER, flags=""):
    """Like the sweep, but in this process, which is faster."""
    runs = plan_runs(file, study_filter, flags)
    write_plan(STUDY_DIRECTORY, runs, is_whole_study=study_filter == NO_FILTER and not flags)
    for run in runs:
        script = import_script(Path(run.script))
        script.train(script.parse_args(build_command(run)[2:]))
    return runs


def write_report(*paths, **options):
    """Returns the text of tables.md."""
    args = report.Args([Path(path) for path in paths], **options)
    report.write_report(args)
    return (args.out / "tables.md").read_text(encoding="utf-8")


def read_curves(paths, metric=DEFAULT_METRIC):
    return report.read_curves([Path(path) for path in paths], metric)[0]


def read_comparisons(*paths):
    return build_comparisons(read_curves(paths))


def make_curve(variant, seed, *values, status="finished", env_id="Toy-v0", interval=100, **flags):
    points = [(interval * (index + 1), float(value)) for index, value in enumerate(values)]
    return Curve("ppo_ggd_biev", env_id, variant, seed, flags, status, points)


def make_seeds(variant, *values, **options):
    """Three seeds with equal curves: the fewest that get an interval and a probability."""
    return [make_curve(variant, seed, *values, **options) for seed in (1, 2, 3)]


def format_tables(comparisons):
    return format_markdown(build_tables(comparisons))


def parse_rows(markdown):
    """The cells of each row, by its first cell."""
    rows = [line.strip("| ").split(" | ") for line in markdown.splitlines() if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows}
