"""The code in the docs runs, and does what they say."""

import re
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
import torch
from helpers import ROOT, import_edited_copy, read_checkpoint, read_scalars, read_weights, train

import sac_ggd_biev


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_worked_example_shrinks_actions():
    changes = []
    for hunk in read_code_blocks("changing.md", "diff"):
        lines = hunk.splitlines()
        changes.append(["\n".join(line[1:] for line in lines if line[0] != sign) for sign in "+-"])
    copy = import_edited_copy("sac_smooth", *changes)
    unpenalized, penalized = (train(copy, f"--action-penalty {x} --policy-lr 0.03") for x in (0, 100))
    assert torch.equal(read_weights(unpenalized), read_weights(train(sac_ggd_biev, "--policy-lr 0.03")))
    tag = "uncertainty/squared_action_mean"
    assert read_scalars(penalized)[tag][-1][1] < 0.8 * read_scalars(unpenalized)[tag][-1][1]


@pytest.mark.parametrize(
    "settings",
    [{}, {"reduction": "paper", "exact_nll": True}, {"reduction": "released", "critic_loss": "gaussian"}],
    ids=str,
)
def test_loss_block_runs_with_only_documented_imports(settings):
    source = (ROOT / "sac_ggd_biev.py").read_text(encoding="utf-8")
    block = source[source.index("# The critic loss.") : source.index("\n\n\n", source.index("def gradient_fraction"))]
    [imports] = [x for x in read_code_blocks("changing.md", "python") if "import torch" in x]
    namespace = {"__name__": __name__}
    exec(imports + block, namespace)
    losses = namespace["CriticLoss"](**settings), sac_ggd_biev.CriticLoss(**settings)
    target, value, heads = torch.randn(5, 32), torch.randn(5, 32), torch.randn(5, len(losses[0].head_names), 32)
    torch.testing.assert_close(*(loss(target, value.requires_grad_(), heads, 0.99, diagnose=True) for loss in losses))
    torch.testing.assert_close(*(loss.expected_abs_error(loss.read_heads(heads)) for loss in losses))


def test_documented_sac_defaults_match_args():
    table = (ROOT / "docs/method.md").read_text(encoding="utf-8").split("### SAC's settings")[1].split("\n#")[0]
    rows = re.findall(r"^\| `--([\w-]+)` \| ([\w.-]+) \|", table, re.MULTILINE)
    documented = {flag.replace("-", "_"): float({"on": 1, "off": 0}.get(x, x)) for flag, x in rows}
    assert "twin_critics" in documented
    assert documented == {name: getattr(sac_ggd_biev.Args, name) for name in documented}


def test_optuna_search_prunes_and_continues_after_failed_trial():
    """The first trial has an invalid learning rate, and the pruner stops the others at their first evaluation."""
    [program] = read_code_blocks("python.md", "python")[-1:]
    for old, new in (
        ("total_timesteps=50_000", "total_timesteps=64, num_steps=8, num_minibatches=1, eval_every=32"),
        ("n_trials=10", "n_trials=2"),
        ("MedianPruner()", "ThresholdPruner(lower=1e9)"),
        ('"learning_rate", 1e-4, 1e-2, log=True)', '"learning_rate", 1e-4, 1e-2) * (trial.number != 0)'),
        ("study.best_params", "len(study.trials)"),
    ):
        assert old in program
        program = program.replace(old, new)
    Path("search.py").write_text(program)
    Path("ppo_discrete_noisy.py").write_bytes((ROOT / "ppo_discrete_noisy.py").read_bytes())
    subprocess.run([sys.executable, "search.py"], check=True)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("search.log"))
    states = [trial.state.name for trial in optuna.load_study(study_name="ppo", storage=storage).trials]
    assert states == ["FAIL", "PRUNED", "PRUNED", "PRUNED"]
    assert [read_checkpoint(run)["step"] for run in Path("runs").iterdir()] == [32] * 3


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor
