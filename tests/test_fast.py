"""Compilation and bfloat16 give the eager update's numbers, and are used where they pay and work."""

import copy
import itertools
import os
import re
import subprocess
from dataclasses import replace

import pytest
import torch
from helpers import (
    MANY_UPDATES_FLAGS,
    ONE_PER_ALGORITHM,
    ROOT,
    SAC,
    build_args,
    build_command,
    get_script_name,
    import_edited_copy,
    make_agent,
    parametrize_scripts,
    read_checkpoint,
    read_weights,
    run_main,
    train,
)
from torch.utils._python_dispatch import TorchDispatchMode

import ppo_ggd_biev
import sac_ggd_biev
from ggd_td import fast


def assert_compiled_matches_eager(script, flags=""):
    flags = f"{MANY_UPDATES_FLAGS[get_script_name(script)[:3]]} --activation tanh {flags}"
    eager = train(script, flags, "Cue")
    with torch._inductor.config.patch(fallback_random=True):  # or the graph draws other noise
        compiled = train(script, f"{flags} --compile", "Cue")
    torch.testing.assert_close(read_weights(compiled), read_weights(eager), atol=1e-4, rtol=0)
    for name, optimizer in read_checkpoint(eager)["optimizers"].items():
        state = read_checkpoint(compiled)["optimizers"][name]["state"]
        torch.testing.assert_close(state, optimizer["state"], atol=1e-4, rtol=1e-3)


@pytest.fixture
def graphs(monkeypatch):
    """Collects the updates that torch.compile traces, and runs them without generating code, which is slow."""
    traced, compile = [], torch.compile

    def collect(graph, _):
        calls = []
        if len(graph.graph.nodes) > 10:  # and so not the trial of the compiler
            traced.append(calls)
        return lambda *inputs: calls.append(inputs) or graph(*inputs)

    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph)  # for acting
    monkeypatch.setattr(torch, "compile", lambda update, options=None, **rest: compile(update, **rest, backend=collect))
    return traced


@parametrize_scripts(ONE_PER_ALGORITHM)
def test_generated_code_matches_eager(script):
    assert_compiled_matches_eager(script)


@parametrize_scripts(["sac_continuous", "ppo_continuous", "ppo_discrete_noisy"])
def test_a_whole_run_needs_one_graph(script, graphs):
    assert_compiled_matches_eager(script)
    [calls] = graphs
    assert len(calls) > 1


@pytest.mark.parametrize(
    "flags", ["--critic-loss gaussian --regularizer biv --no-autotune", "--exact-nll --alpha-head --reduction released"]
)
def test_ablations_compile_too(flags, graphs):
    assert_compiled_matches_eager(sac_ggd_biev, flags)
    assert len(graphs) == 1


def test_a_short_last_rollout_with_whole_minibatches_needs_no_second_graph(graphs):
    assert run_main(ppo_ggd_biev, "--compile --total-timesteps 40") == 0
    assert len(graphs) == 1


def test_run_resumes_between_eager_and_compiled(graphs):
    def train_in_three_parts(run_dir, middle):
        for total, flags in ((32, ""), (64, middle), (96, "--no-compile")):
            train(ppo_ggd_biev, f"--run-dir {run_dir} --learning-rate 0.01 --total-timesteps {total} {flags}", "Cue")
        return read_weights(run_dir)

    torch.testing.assert_close(
        train_in_three_parts("mixed", "--compile"), train_in_three_parts("eager", ""), atol=1e-4, rtol=0
    )
    assert len(graphs) == 1


def test_missing_compiler_falls_back_to_eager_unless_compile_is_set(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]]))
    result = subprocess.run(build_command(ppo_ggd_biev, "--compile"), capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(r"error: --compile .*No working C\+\+ compiler", result.stderr)
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "runs").exists()

    words = build_command(ppo_ggd_biev, "--total-timesteps 1e6 --eval-every 32")
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(3)]
        process.kill()
    assert re.match(r"Using eager updates.*C\+\+ compiler", lines[1])
    assert lines[2].startswith("step 32: evaluation")


@parametrize_scripts(SAC[1:])
def test_bf16_is_close_to_float32_and_keeps_large_values_precise(script):
    eager, obs, action = make_agent(script, "--hidden-size 64").critic, torch.randn(64, 1), torch.randn(64, 1)
    eager.net[-1].bias.data += 300
    fast = copy.deepcopy(eager)
    fast.bf16 = True
    assert 0 < (fast(obs, action) - eager(obs, action)).abs().max() < 0.01
    gradients = [torch.autograd.grad(net(obs, action).sum(), net.net[2].weight)[0] for net in (fast, eager)]
    assert torch.cosine_similarity(*(x.flatten() for x in gradients), dim=0) > 0.999


@parametrize_scripts(SAC[1:])
def test_bf16_multiplies_in_bfloat16_and_saves_float32(script):
    matmul_types = set()

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten.baddbmm.default:
                matmul_types.add((args[1].shape[1] == 8, args[1].dtype))
            return operation(*args, **kwargs or {})

    with OperationRecorder():
        run = train(script, "--bf16")
    assert matmul_types == {(True, torch.bfloat16), (False, torch.float32)}  # hidden layers, and the last one
    moments = [x for entry in read_checkpoint(run)["optimizers"]["critic"]["state"].values() for x in entry.values()]
    assert {x.dtype for x in (read_weights(run), *moments)} == {torch.float32}


@pytest.mark.parametrize("present", [False, True])
def test_bf16_is_the_default_on_a_cpu_that_has_it_and_the_first_line_says_so(present, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": present}, raising=False)
    default = sac_ggd_biev.train(replace(build_args(sac_ggd_biev), bf16=None))
    assert ("in bfloat16" if present else "in float32") in capsys.readouterr().out.splitlines()[0]
    assert torch.equal(read_weights(default), read_weights(train(sac_ggd_biev, "--bf16"))) == present
    assert ("--bf16 may slow the run down" in capsys.readouterr().out) != present


@pytest.mark.parametrize(
    ("flags", "compiles"), [("", False), ("--total-timesteps 1e6", True), ("--total-timesteps 1e6 --no-compile", False)]
)
def test_a_long_run_compiles_by_default_and_says_so(flags, compiles, graphs, capsys):
    ppo_ggd_biev.train(build_args(ppo_ggd_biev, f"--eval-every 16 {flags}"), on_evaluation=lambda *_: True)
    assert ("Compiling" in capsys.readouterr().out) == bool(graphs) == compiles


TARGET = "        target = self.td_target(batch)\n"
ADAM = "Adam(self.critic.parameters(), args.learning_rate, fused=True)"


@pytest.mark.parametrize("optimizer", ["AdamW", "Adam"])
def test_weight_decay_and_amsgrad_compile(optimizer, graphs):
    changed = ADAM.replace("Adam", optimizer).replace("fused", "weight_decay=0.5, amsgrad=True, fused")
    assert_compiled_matches_eager(import_edited_copy("dqn_decay", (ADAM, changed), source="dqn_ggd_biev"))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ((TARGET, f"{TARGET}        if target.sum() > 0:\n            target = target * 2\n"), "failed"),
        (
            (TARGET, f"{TARGET}        self.n = getattr(self, 'n', 0) + 1\n        target *= self.n\n"),
            "counter",
        ),
        ((ADAM, ADAM.replace("Adam", "SGD")), "needs Adam"),
    ],
    ids=["branch", "counter", "optimizer"],
)
def test_uncompilable_update_falls_back_to_eager_unless_compile_is_set(change, cause, graphs, monkeypatch, capsys):
    monkeypatch.setattr(fast, "COMPILE_SECONDS", 0)
    copy = import_edited_copy("dqn_changed", change, source="dqn_ggd_biev")
    torch.testing.assert_close(read_weights(train(copy)), read_weights(train(copy, "--no-compile")))
    assert re.search(f"Using eager updates.*{cause}", capsys.readouterr().out)
    assert re.match(f"error: --compile .*{cause}", run_main(copy, "--compile"))


@pytest.mark.parametrize(
    "shapes", [((130, 140), (140, 150)), ((2, 130, 140), (2, 140, 150)), ((2, 3, 9), (2, 9, 5)), ((2, 9, 9), (2, 9, 1))]
)
def test_each_kernel_matches_matmul_for_any_layout(shapes, monkeypatch):
    from ggd_td import kernels

    monkeypatch.setattr(kernels, "USE_ONEDNN", torch.backends.mkldnn.is_available())

    def build_layouts(shape):
        return torch.randn(shape), torch.randn(shape).mT.contiguous().mT, torch.randn(*shape, 2)[..., 0]

    for a, b in itertools.product(*map(build_layouts, shapes)):
        matmul = kernels.choose_matmul(a, b) or torch.matmul
        torch.testing.assert_close(matmul(a, b).double(), a.double() @ b.double(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("flags", "tolerance"), [("--no-bf16", 1e-4), ("--bf16", 0.05)])
def test_generated_code_gives_sacs_gradients_at_full_size(flags, tolerance):
    """Only large matmuls take the other kernels. Adam's first moment is a mean of the gradients."""
    flags += " --hidden-size 256 --batch-size 256 --total-timesteps 59 --q-lr 1e-7 --policy-lr 1e-7"
    with torch._inductor.config.patch(fallback_random=True):
        runs = [
            read_checkpoint(train(sac_ggd_biev, f"{flags} {x}", "Pendulum-v1")) for x in ("--compile", "--no-compile")
        ]
    for name in ("critic", "actor"):
        for compiled, eager in zip(*(run["optimizers"][name]["state"].values() for run in runs), strict=True):
            assert (compiled["exp_avg"] - eager["exp_avg"]).norm() < tolerance * eager["exp_avg"].norm()
