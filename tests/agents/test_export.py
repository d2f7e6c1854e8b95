import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, import_edited_copy, train
from trained_agents import SPACE_CASES, train_on_spaces

import dqn_ggd_biev
import ggd_td
import ppo_continuous
from ggd_td.agents.evaluation import Args, evaluate_run
from ggd_td.agents.export import export_policy
from ggd_td.errors import InputError


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_exported_policy_matches_agent_without_this_package(suffix):
    expected_actions = []
    for i, case in enumerate(SPACE_CASES[j] for j in (0, 3, 5, 7, 8)):
        run, agent, batch = train_on_spaces(*case)
        evaluate_run(Args(run, export=Path(f"out/{i}{suffix}")))
        np.save(f"{i}.npy", np.float32([gym.spaces.flatten(agent.observation_space, obs) for obs in batch]))
        expected_actions.append(agent.act(batch))
    assert len(list(Path("out").iterdir())) == len(expected_actions)  # no external weight files
    assert bytes(ROOT) not in Path(f"out/0{suffix}").read_bytes()

    library, expression = {
        ".pt2": ("torch", "torch.export.load(f'out/{i}.pt2').module()(torch.tensor(obs)).numpy()"),
        ".onnx": ("onnxruntime", "onnxruntime.InferenceSession(f'out/{i}.onnx').run(['action'], {'obs': obs})[0]"),
    }[suffix]
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["ggd_td", "gymnasium"]))  # importing either now fails
import numpy, {library}
for i in range({len(expected_actions)}):
    batch = numpy.load(f"{{i}}.npy")
    numpy.savez(f"{{i}}.npz", *[{expression} for obs in (batch, batch[:1])])
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    for i, expected in enumerate(expected_actions):
        batch, single = np.load(f"{i}.npz").values()
        assert (batch.dtype, batch.shape, single.shape) == (expected.dtype, expected.shape, expected[:1].shape)
        np.testing.assert_allclose(batch, expected, atol=1e-5)
        np.testing.assert_allclose(single, expected[:1], atol=1e-5)


def test_exported_policy_clips_actions_to_bounds():
    _, agent, _ = train_on_spaces(ppo_continuous, "lopsided", "scalar")
    agent.module.actor.net[-1].bias.data = torch.tensor([9.0, -9.0])
    export_policy(agent, Path("a.onnx"))
    assert onnxruntime.InferenceSession("a.onnx").run(None, {"obs": np.float32([[0]])})[0].tolist() == [[6, -30]]


def test_onnx_export_names_batch_axis_and_prints_no_warning():
    command = [sys.executable, ROOT / "evaluate.py", train(dqn_ggd_biev), "--export", "a.onnx"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
    session = onnxruntime.InferenceSession("a.onnx")
    shapes = {port.name: port.shape for port in session.get_inputs() + session.get_outputs()}
    assert shapes == {"obs": ["batch", 1], "action": ["batch"]}


def test_missing_onnx_extra_is_reported_and_existing_file_is_kept():
    Path("a.onnx").write_text("existing")
    program = "import sys; sys.modules['onnxscript'] = None; from ggd_td.agents.evaluation import main; main()"
    argv = [train(dqn_ggd_biev).resolve(), "--export", Path("a.onnx").resolve()]
    process = subprocess.run([sys.executable, "-c", program, *argv], cwd=ROOT, capture_output=True, text=True)
    assert process.stderr.startswith("error: ")
    assert "uv sync --inexact --extra onnx" in process.stderr
    assert Path("a.onnx").read_text() == "existing"


def test_custom_action_map_is_used_by_act_and_rejected_by_export():
    script = import_edited_copy("sac_constant", (" + half_range *", " + 0 *"))
    run = train(script, actions="lopsided")
    assert ggd_td.load(run).act([1.0]).tolist() == [4, -20]
    with pytest.raises(InputError, match="make_env"):
        evaluate_run(Args(run, export=Path("a.pt2")))


def test_documented_examples_give_same_actions():
    run = train(ppo_continuous, "--run-dir runs/pendulum", "Pendulum-v1")
    for file in ("policy.onnx", "policy.pt2"):
        evaluate_run(Args(run, export=Path(file)))
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(block, namespace)
    for actions in (namespace["from_onnx"], namespace["from_torch"]):
        np.testing.assert_allclose(actions, [namespace["agent"].act(namespace["obs"])], atol=1e-6)
