import json
from pathlib import Path

import pytest
from helpers import ROOT, read_scalars
from study_helpers import PUBLISHED, plan_runs, read_curves, train_study

from ggd_td.report.curves import RETURN
from ggd_td.sweep.command import get_study_name
from ggd_td.sweep.summary import count_evaluations

STUDIES = sorted((ROOT / "benchmarks/studies").rglob("*.toml"))


# Where the paper's settings are not the scripts' defaults.
PAPER_PROTOCOL = {
    "sac": {"q_lr": 3e-4, "bf16": False},
    "ppo": {"num_steps": 2048, "norm_adv_over": "minibatch", "clip_critic": True},
    "dqn": {"layer_norm": False, "shared_argmax": False, "max_grad_norm": 10},
}


# The docs promise 100 evaluations, but for these.
FEWER_EVALUATIONS = {("ppo_discrete_noisy", "CartPole-v1"): 20, ("ppo_discrete_noisy", "LunarLander-v3"): 98}


@pytest.mark.parametrize("file", STUDIES, ids=[get_study_name(file) for file in STUDIES])
def test_shipped_studies_are_valid_and_set_reduction(file):
    runs = plan_runs(file)
    variants = {run.variant for run in runs}
    assert "baseline" in variants or len(variants) == 1  # a single variant needs no baseline
    for run in runs:
        assert {"--reduction", "--critic-loss"} <= set(run.argv)
        if file.parent.name == "paper":
            assert {"--num-critics", "--reg-lambda", "--min-effective-batch"} <= set(run.argv)
            assert run.flags["reduction"] != "stable"
            assert [run.flags[name] for name in ("num_envs", "min_effective_batch", "eval_episodes")] == [5, 16, 30]
            assert run.flags["time_feature"] == run.flags["env_id"].endswith("-v4")
            protocol = PAPER_PROTOCOL[run.script_name[:3]] | {"gamma": 0.99, "norm_obs": False, "norm_reward": False}
            assert {name: run.flags[name] for name in protocol} == protocol
            assert not run.flags["loc_head"]
            assert count_evaluations(run.flags) == FEWER_EVALUATIONS.get((run.script_name, run.flags["env_id"]), 100)


@pytest.mark.parametrize("file", PUBLISHED, ids=lambda file: file.stem)
def test_published_curves_match_their_study(file):
    published = [(curve.env_id, curve.variant, curve.seed) for curve in read_curves([file])]
    runs = plan_runs(ROOT / f"benchmarks/studies/{file.stem}.toml")
    listed = [(run.flags["env_id"], run.variant, run.flags["seed"]) for run in runs]
    assert sorted(published) == sorted(listed)


def test_shipped_studies_have_distinct_output_directories():
    names = [get_study_name(file) for file in STUDIES]
    assert {"ppo", "paper-ppo", "dqn", "paper-dqn", "quick"} <= set(names)
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(("total", "every"), [(64, 4), (70, 16), (70, 20), (64, 24), (33, 17), (10, 100)])
@pytest.mark.parametrize("script", ["ppo_ggd_biev", "sac_ggd_biev"])
def test_count_evaluations_matches_training(script, total, every):
    flags = f"--total-timesteps {total} --eval-every {every} --eval-episodes 1 --hidden-size 8 --no-cuda "
    flags += (
        "--num-envs 2 --num-steps 8 --num-minibatches 2"
        if script == "ppo_ggd_biev"
        else "--num-envs 3 --learning-starts 9"
    )
    task = f"script = '{script}'\nenv_id = 'toy_envs:Clock-v0'"
    Path("study.toml").write_text(f"seeds = [1]\n[variants]\na = {json.dumps(flags)}\n[[tasks]]\n{task}")
    [run] = train_study(Path("study.toml"))
    assert count_evaluations(run.flags) == len(read_scalars(run.directory)[RETURN])
