"""The commands work from a wheel, and from a clone whatever else is installed."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from helpers import ROOT, SCRIPTS, TINY_FLAGS

COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]
STUDY = f"""
seeds = [1]
flags = "{TINY_FLAGS["ppo"]} --total-timesteps 32 --eval-episodes 1"
variants = {{ baseline = "" }}
tasks = [{{ script = "ppo_discrete_noisy", env_id = "CartPole-v1" }}]
"""


def run_python(argv, path):
    env = os.environ | {"PYTHONPATH": str(Path(path).resolve())}
    return subprocess.run([sys.executable, *argv], env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_wheel_has_every_module_and_working_commands():
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*", "runs", "tests", "docs", "build", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-c", "from setuptools import build_meta as b; b.build_wheel('..')"], cwd="clone", check=True
    )
    shutil.rmtree("clone")
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    modules = {file.relative_to("site") for file in Path("site").rglob("*.py")}
    package = {file.relative_to(ROOT) for file in ROOT.glob("ggd_td/**/*.py")}
    assert modules == package | {Path(f"{name}.py") for name in SCRIPTS}  # and so not Hugging Face's name, evaluate
    for entry in COMMANDS.values():
        assert "\ndef main(" in Path("site", entry.removesuffix(":main").replace(".", "/") + ".py").read_text("utf-8")

    def run_command(name, *argv):
        return run_python(["-c", f"from {COMMANDS[name].replace(':', ' import ')}; main()", *argv], "site")

    Path("study.toml").write_text(STUDY)
    assert "ggd-td-report" in run_command("ggd-td-sweep", "study.toml")
    assert "site" in Path("runs/study/plan.json").read_text()
    assert "| baseline | 1 of 1 |" in run_command("ggd-td-report", "runs/study")


def test_sweep_in_clone_ignores_installed_copy():
    Path("installed/ggd_td").mkdir(parents=True)
    for file in ("ggd_td/__init__.py", "ppo_discrete_noisy.py"):
        Path("installed", file).write_text("raise SystemExit('this is the installed copy')")
    Path("study.toml").write_text(STUDY)
    listed = run_python([ROOT / "benchmarks/sweep.py", "study.toml", "--dry-run", "--commands"], "installed")
    assert str(ROOT.resolve() / "ppo_discrete_noisy.py") in listed


def test_lock_file_names_only_public_hosts():
    hosts = set(re.findall(r"https?://([^/]+)", (ROOT / "uv.lock").read_text(encoding="utf-8")))
    assert hosts == {"pypi.org", "files.pythonhosted.org"}
