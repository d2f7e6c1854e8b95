"""Typical edits to a copy of a training script work, or are rejected with their cause."""

import json
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from helpers import (
    ONE_PER_ALGORITHM,
    ROOT,
    SCRIPTS,
    TINY_FLAGS,
    build_args,
    get_script_name,
    import_edited_copy,
    make_agent,
    parametrize_scripts,
    read_checkpoint,
    read_contents,
    read_scalars,
    read_weights,
    run_main,
    train,
)

import sac_ggd_biev
from ggd_td.agents import evaluation
from ggd_td.errors import InputError
from ggd_td.report import command as report
from ggd_td.storage.run_directory import SavedRun
from ggd_td.sweep import command as sweep
from ggd_td.td_errors import analysis, terminations
from ggd_td.variance.agent import AgentVariance

GAMMA_FIELD = f"    gamma: float = {sac_ggd_biev.Args.gamma}"
ACTOR_LOSS_METRIC = '            "losses/actor_loss"'


def evaluate_mean_return(run, script=None):
    return evaluation.evaluate_run(evaluation.Args(run, script=script)).mean()


@pytest.mark.parametrize("source", ["sac_ggd_biev", "ppo_ggd_biev"])
def test_edited_activation_reproduces_return_or_is_rejected(source):
    copy = import_edited_copy(source, ('"relu": nn.ReLU', '"relu": nn.SiLU'), source=source)
    run = train(copy, "--activation relu", "Pendulum-v1")
    logged = read_scalars(run)["eval/episodic_return"][-1][1]
    assert evaluate_mean_return(run) == pytest.approx(logged)  # the copy in the working directory takes precedence

    moved = Path(f"{source}.py").rename("elsewhere.py")
    with pytest.raises(ValueError, match=r"trained by other code.*other actions"):
        evaluate_mean_return(run)
    assert evaluate_mean_return(run, moved) == pytest.approx(logged)


def test_every_tool_accepts_renamed_copy():
    import_edited_copy("my agent")
    flags = f"{TINY_FLAGS['sac']} --total-timesteps 64 --hidden-size 8 --eval-episodes 1 --no-cuda"
    Path("studies").mkdir()
    study = f'seeds = [1]\nflags = "{flags}"\n[variants]\nmine = ""\n'
    Path("studies/a.toml").write_text(f'{study}[[tasks]]\nscript = "../my agent.py"\nenv_id = "Hopper-v4"')
    sweep.run_sweep(sweep.Args(Path("studies/a.toml")))
    [run] = Path("runs/a").glob("Hopper*")
    assert json.loads((run / "args.json").read_text())["script"] == "my agent"
    assert evaluate_mean_return(run) == pytest.approx(read_scalars(run)["eval/episodic_return"][-1][1])
    report.write_report(report.Args([Path("runs/a")]))
    assert re.search(r"(?s)SAC on Hopper-v4.*mine \| 1 of 1", Path("report/tables.md").read_text())
    assert [fit["step"] for fit in analysis.analyze_inputs(analysis.Args([run]))] == [64]
    assert len(json.loads(Path("analysis/terminations.json").read_text())) == 1
    variance_tool = AgentVariance(run, Path("variance"), steps=50, rounds=1, states=1, rollouts=2, gamma=0.5)
    assert len(variance_tool.run()["value"]) > 1

    Path("my agent.py").unlink()
    with pytest.raises(InputError, match=r"made by my agent\.py.*--script"):
        evaluate_mean_return(run)


def test_copy_with_extra_batch_field_is_checked_at_terminations():
    copy = import_edited_copy(
        "sac_weighted",
        ("    discount: Tensor", "    discount: Tensor\n    weight: Tensor"),
        (".split(self.widths, -1))", ".split(self.widths, -1), weight=torch.ones(batch_size, 1))"),
        ("batch.discount.T *", "batch.weight.T * batch.discount.T *"),
    )
    statistics = terminations.measure_terminations(SavedRun.read(train(copy, "--total-timesteps 60 --n-step 2")))
    assert statistics["share_of_samples"] == pytest.approx(0.4, abs=0.03)  # both steps of every other episode


@parametrize_scripts(SCRIPTS)
def test_script_in_notebook_cell_trains_only_when_called(script, monkeypatch):
    cell = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", cell)
    exec((ROOT / f"{get_script_name(script)}.py").read_text(encoding="utf-8"), vars(cell))
    assert not Path("runs").exists()
    run = cell.train(SavedRun.read(train(script)).build_args(cell.Args))
    assert evaluate_mean_return(run) == read_scalars(run)["eval/episodic_return"][-1][1]


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_standalone_copy_learns_same_weights(script, monkeypatch):
    run = train(script, "--eval-every 16")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ggd_td.training", None)
        copy = import_edited_copy(get_script_name(script), source=get_script_name(script))
    assert copy.Run is copy.StandaloneRun
    standalone_run = train(copy, "--eval-every 16")
    expected, actual = (torch.load(x / "agent.pt")["agent"] for x in (run, standalone_run))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="--compile needs the package"):
        train(copy, "--compile")


def test_added_layer_norm_normalizes_over_features():
    old = "linear(inputs, width), activation(),"
    copy = import_edited_copy("sac_norm", (old, "linear(inputs, width), nn.LayerNorm(width), activation(),"))
    critic, (obs, action) = make_agent(copy, "--hidden-size 16").critic, torch.randn(2, 16, 1)
    torch.testing.assert_close(critic(obs, action)[..., :1], critic(obs[:1], action[:1]))  # no dependence on the batch
    assert read_weights(train(copy, "--hidden-size 16")).isfinite().all()


@pytest.mark.parametrize("value", [0, -1.5])
def test_new_flag_may_be_zero_or_negative(value):
    copy = import_edited_copy("sac_flag", (GAMMA_FIELD, f"{GAMMA_FIELD}\n    bonus: float = 1.0"))
    assert json.loads((train(copy, f"--bonus {value}") / "args.json").read_text())["args"]["bonus"] == value


def test_range_metadata_limits_new_flag():
    new_field = 'bonus: float = field(default=1.0, metadata={"range": (0, 2)})'
    copy = import_edited_copy("sac_range", (GAMMA_FIELD, f"{GAMMA_FIELD}\n    {new_field}"))
    assert re.search(r"--bonus .*0.*2", run_main(copy, "--bonus 3"))
    assert not Path("runs").exists()
    assert run_main(copy, "--bonus 2") == 0


def test_resumable_metadata_lets_new_flag_change():
    new_field = 'bonus: float = field(default=1.0, metadata={"resumable": True})'
    copy = import_edited_copy("sac_resumable", (GAMMA_FIELD, f"{GAMMA_FIELD}\n    {new_field}"))
    train(copy, "--run-dir run")
    run = train(copy, "--run-dir run --total-timesteps 80 --bonus 2")
    assert (SavedRun.read(run).flags["bonus"], read_checkpoint(run)["step"]) == (2, 80)


def test_new_buffer_arrays_and_numbers_are_resumed():
    allocation, increment = "        capacity = min(", "        self.added += num_envs\n"
    copy = import_edited_copy(
        "sac_counts",
        (allocation, f"        self.calls, self.counts = 0, np.zeros(2)\n{allocation}"),
        (increment, f"{increment}        self.calls += 1\n        self.counts += [1, 2]\n"),
    )
    train(copy, "--run-dir run")
    state = read_checkpoint(train(copy, "--run-dir run --total-timesteps 80"))["buffer"]
    assert (state["calls"], state["counts"].tolist()) == (80, [80, 160])


def test_buffer_state_dict_replaces_automatic_saving():
    methods = """    def state_dict(self):
        return {"data": torch.tensor(self.rows[: self.added])}

    def load_state_dict(self, state):
        self.added = len(state["data"])
        self.rows[: self.added] = state["data"].numpy()

"""
    copy = import_edited_copy("sac_state", ("    def sample(self", f"{methods}    def sample(self"))
    earlier, last = (
        read_checkpoint(train(copy, f"--run-dir run --total-timesteps {total}"))["buffer"] for total in (64, 80)
    )
    assert list(last) == ["data"]
    assert len(last["data"]) == 80
    assert torch.equal(last["data"][:64], earlier["data"])


def test_earlier_run_gets_default_of_new_flag():
    before = read_contents(train(sac_ggd_biev, "--run-dir run"))
    copy = import_edited_copy("sac_ggd_biev", (GAMMA_FIELD, f"{GAMMA_FIELD}\n    bonus: float = 0.0"))
    assert "--bonus was 0.0" in run_main(copy, "--run-dir run --total-timesteps 80 --bonus 1")
    assert read_contents("run") == before
    assert run_main(copy, "--run-dir run --total-timesteps 80") == 0
    assert Path("run/sac_ggd_biev.py").read_bytes() == (ROOT / "sac_ggd_biev.py").read_bytes()
    assert "bonus" in Path("run/sac_ggd_biev.from-step-64.py").read_text(encoding="utf-8")


def test_per_sample_diagnostic_is_logged_and_saved():
    copy = import_edited_copy(
        "sac_logs",
        (ACTOR_LOSS_METRIC, f'"log_prob": log_prob, "flag": batch.obs[:, 0] > 0,\n{ACTOR_LOSS_METRIC}'),
    )
    run = train(copy)
    saved = np.load(run / "td_errors/64.npz")
    assert saved["log_prob"].shape == saved["flag"].shape == saved["td_error"].shape[1:]
    assert read_scalars(run)["uncertainty/log_prob_mean"][-1][1] == pytest.approx(saved["log_prob"].mean())


@pytest.mark.parametrize("optimizer", ["AdamW(", "SGD(", "Adam(weight_decay=0.1, params="])
def test_other_optimizer_trains_and_sgd_is_rejected_by_compile(optimizer):
    old = "Adam(self.critic.parameters(), args.q_lr, fused=True)"
    copy = import_edited_copy("sac_decay", (old, f"{optimizer}self.critic.parameters(), lr=args.q_lr)"))
    if optimizer == "SGD(":
        assert "--compile needs Adam" in run_main(copy, "--compile")
        assert not Path("runs").exists()
    assert not torch.equal(read_weights(train(copy)), read_weights(train(sac_ggd_biev)))


def test_every_parameter_group_is_updated():
    old = "Adam(self.actor.parameters(),"
    copy = import_edited_copy("sac_groups", (old, 'Adam([{"params": x} for x in self.actor.parameters()],'))
    torch.testing.assert_close(read_weights(train(copy)), read_weights(train(sac_ggd_biev)))


def test_frozen_layer_is_unchanged():
    old = "        self.to(self.device)"
    copy = import_edited_copy("sac_frozen", (old, f"{old}\n        self.actor.net[0].requires_grad_(False)"))
    early, late = (read_checkpoint(train(copy, f"--total-timesteps {total}"))["agent"] for total in (56, 64))
    assert torch.equal(early["actor.net.0.weight"], late["actor.net.0.weight"])
    assert not torch.equal(early["actor.net.2.weight"], late["actor.net.2.weight"])


def test_array_in_env_kwargs_is_rejected_before_training():
    args = build_args(sac_ggd_biev)
    args.env_kwargs["terminates"] = np.arange(3)
    with pytest.raises(ValueError, match=r"env_kwargs must be JSON values.*ndarray"):
        sac_ggd_biev.train(args)
    assert not Path("runs").exists()
