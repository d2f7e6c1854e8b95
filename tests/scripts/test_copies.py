"""Each training script is self-contained, so the scripts share definitions by copy. The copies must stay identical."""

import ast
import difflib
import functools
import re

import pytest
from helpers import DISCRETE, METHOD, PPO, ROOT, SAC, SCRIPTS

DQN = SCRIPTS[5:]
BASELINES = tuple(script for script in SCRIPTS if script not in METHOD)
SHARED_DEFINITIONS = [
    (SCRIPTS, "JSON Normalizer evaluate seed_everything make_flat_env load_agent parse_args main"),
    (METHOD, "RISK_EXPONENTS ERROR_FUNCTIONS Tensors CriticLoss ggd_nll gaussian_nll risk_weights"),
    (METHOD, "mbbe_variance inverse_variance_weights gradient_fraction"),
    (METHOD, "StandaloneRun load_saved_agent"),
    (BASELINES, "StandaloneRun load_saved_agent"),
    (SAC + DQN, "EnsembleLinear step_optimizer"),
    (SAC, "build_mlp Actor Batch ReplayBuffer train make_env"),
    (PPO, "build_mlp Critic standardize train"),
    (PPO[:2], "Actor Rollout make_env"),
    (PPO[1:], "Agent"),
    (DISCRETE, "NoisyForce make_env"),
]
ALGORITHM_DEFINITIONS = {"SCRIPT", "Args", "Agent", "Actor", "Critic", "Batch", "Rollout", "ReplayBuffer", "train"}
# A line that the method adds to its baseline, outside the loss block, matches this.
METHOD_PATTERN = r"CriticLoss|args\.loss\b|risk_aversion|error_scale|\bheads\b"
# The baseline's lines that the method replaces: the squared TD error, and the absence of heads and loss flags.
BASELINE_PATTERN = r"td_error|outputs ?= ?1\b|value, _ = self\.predict|\[\"critic\"\], loss\)|flags = vars\(args\)"


@functools.cache
def read_source(script):
    return (ROOT / f"{script}.py").read_text(encoding="utf-8")


@functools.cache
def read_definitions(script):
    """The lines of each top-level function, class and constant, by name."""
    lines, definitions = read_source(script).splitlines(), {}
    for node in ast.parse(read_source(script)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            name = getattr(node, "name", None) or re.match(r"\w+", lines[node.lineno - 1])[0]
            first_line = min(x.lineno for x in [node, *getattr(node, "decorator_list", [])])
            definitions[name] = lines[first_line - 1 : node.end_lineno]
    return definitions


@pytest.mark.parametrize(("scripts", "names"), SHARED_DEFINITIONS, ids=[x.split()[0] for _, x in SHARED_DEFINITIONS])
def test_shared_definitions_are_identical(scripts, names):
    for name in names.split():
        for other in scripts[1:]:
            versions = read_definitions(scripts[0])[name], read_definitions(other)[name]
            diff = "\n".join(difflib.unified_diff(*versions, f"{scripts[0]}.{name}", f"{other}.{name}", lineterm=""))
            assert not diff, diff


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_definition_is_listed(script):
    shared = {name for scripts, names in SHARED_DEFINITIONS if script in scripts for name in names.split()}
    assert set(read_definitions(script)) - shared <= ALGORITHM_DEFINITIONS


@pytest.mark.parametrize("script", SCRIPTS)
def test_run_is_only_import_from_project(script):
    project_modules = {"ggd_td", *(path.stem for path in ROOT.glob("*.py"))}
    nodes = ast.walk(ast.parse(read_source(script)))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [x for x in imports if project_modules & set(re.findall(r"(?:^\w+|,) (\w+)", x))] == [
        "from ggd_td.training import Run"
    ]


@pytest.mark.parametrize("scripts", [SAC, PPO[:2]], ids=["sac", "ppo"])
def test_baseline_has_settings_of_its_method(scripts):
    baseline, method = (read_definitions(script)["Args"] for script in scripts)
    assert baseline == [line for line in method if not line.startswith(("    loss:", "    risk_aversion:"))]


@pytest.mark.parametrize("scripts", [SAC, PPO[:2]], ids=["sac", "ppo"])
def test_baseline_differs_only_by_method(scripts):
    baseline, method = map(read_definitions, scripts)
    assert list(baseline) == [name for name in method if name in baseline]
    loss_block = list(method)[list(method).index("RISK_EXPONENTS") : list(method).index("gradient_fraction") + 1]
    assert [name for name in method if name not in baseline] == loss_block
    for name in baseline.keys() - {"SCRIPT"}:
        diff = list(difflib.ndiff(baseline[name], method[name]))
        assert [line for line in diff if line[0] == "-" and not re.search(BASELINE_PATTERN, line)] == []
        assert [line for line in diff if line[0] == "+" and not re.search(METHOD_PATTERN, line)] == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_is_within_line_limit(script):
    assert len(read_source(script).splitlines()) <= (700 if script in METHOD else 500)
    assert len(read_definitions(script)["StandaloneRun"]) < 50
