"""The GPU paths. These tests are skipped where there is no GPU."""

import gc

import pytest
import torch
from helpers import (
    DISCRETE,
    MANY_UPDATES_FLAGS,
    SCRIPTS,
    get_script_name,
    import_edited_copy,
    parametrize_scripts,
    read_checkpoint,
    read_scalars,
    read_weights,
    train,
)

import sac_ggd_biev
from ggd_td.fast import FastUpdate
from ggd_td.seeding import fork_rng

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def train_on_gpu(script, flags):
    return train(script, f"{MANY_UPDATES_FLAGS[get_script_name(script)[:3]]} --activation tanh --cuda {flags}", "Cue")


@parametrize_scripts(SCRIPTS)
def test_cuda_graph_matches_eager_weights_and_logs(script):
    replayed, eager = train_on_gpu(script, ""), train_on_gpu(script, "--no-cuda-graph")
    torch.testing.assert_close(read_weights(replayed), read_weights(eager), atol=1e-5, rtol=0)
    for tag in (tag for tag in read_scalars(eager) if tag.startswith(("losses", "uncertainty"))):
        assert read_scalars(replayed)[tag][-1][1] == pytest.approx(
            read_scalars(eager)[tag][-1][1], rel=1e-3, abs=1e-5
        ), tag


def test_replays_continue_after_eager_updates_and_evaluations():
    flags = "--total-timesteps 600 --q-lr 1e-4 --policy-lr 1e-4"
    replayed, eager = (
        train_on_gpu(sac_ggd_biev, f"{flags} --eval-every 50"),
        train_on_gpu(sac_ggd_biev, f"{flags} --no-cuda-graph"),
    )
    torch.testing.assert_close(read_weights(replayed), read_weights(eager), atol=1e-4, rtol=0)


@parametrize_scripts(["sac_ggd_biev", "ppo_ggd_biev", "dqn_ggd_biev"])
def test_compiled_update_matches_eager(script):
    with torch._inductor.config.patch(fallback_random=True):  # or the graph draws other noise
        compiled = train_on_gpu(script, "--compile")
    torch.testing.assert_close(
        read_weights(compiled), read_weights(train_on_gpu(script, "--no-cuda-graph")), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("flags", ["--no-compile", "--compile"])
def test_each_replay_draws_new_noise(flags):
    args = sac_ggd_biev.parse_args(f"--env-id Pendulum-v1 --q-lr 1e-30 --policy-lr 1e-30 {flags}".split())
    env = sac_ggd_biev.make_env(args)
    agent = sac_ggd_biev.Agent(args, env.observation_space, env.action_space)
    batch = sac_ggd_biev.Batch(*(torch.rand(256, width, device="cuda") for width in (3, 1, 1, 3, 1, 1)))
    agent.update(batch)
    update = FastUpdate(agent, updates=6, batch_size=256)
    losses = [update(batch)["losses/actor_loss"].item() for _ in range(6)]
    assert update.graph
    assert len(set(losses)) == 6  # the weights are constant, so only the policy's noise moves the loss


@parametrize_scripts(SCRIPTS)
@pytest.mark.parametrize("devices", ["cuda cpu cuda", "cpu cuda cpu"])
def test_run_resumes_across_devices_and_loads_on_the_cpu(script, devices, capsys):
    env_id = "CartPole-v1" if get_script_name(script) in DISCRETE else "Pendulum-v1"
    for total, device in zip((64, 128, 192), devices.split(), strict=True):
        run = train(script, f"--run-dir run --total-timesteps {total}" + " --cuda" * (device == "cuda"), env_id)
        assert f"on {device}" in capsys.readouterr().out
    whole = read_checkpoint(train(script, "--total-timesteps 192", env_id))
    for name, optimizer in read_checkpoint(run)["optimizers"].items():
        assert optimizer["state"][0]["step"] == whole["optimizers"][name]["state"][0]["step"]
    score = script.evaluate(*script.load_agent(run), 1, 1).mean()
    assert score == pytest.approx(read_scalars(run)["eval/episodic_return"][-1][1], rel=0.01)


@pytest.mark.parametrize(
    "flags", ["--bf16", "--exact-nll --alpha-head", "--async-envs --num-envs 2", "--risk-aversion 0.5 --n-step 3"]
)
def test_other_flags_are_replayed_too(flags):
    replayed, eager = train_on_gpu(sac_ggd_biev, flags), train_on_gpu(sac_ggd_biev, f"{flags} --no-cuda-graph")
    torch.testing.assert_close(read_weights(replayed), read_weights(eager), atol=1e-5, rtol=0)


def test_second_capture_succeeds_before_garbage_collection():
    gc.disable()
    try:
        runs = [train_on_gpu(sac_ggd_biev, "") for _ in range(2)]
    finally:
        gc.enable()
    torch.testing.assert_close(*map(read_weights, runs), atol=1e-5, rtol=0)


def test_fork_rng_restores_every_gpu_generator():
    torch.cuda.init()
    before = torch.cuda.get_rng_state_all()
    with fork_rng(5):
        torch.rand(1, device=f"cuda:{torch.cuda.device_count() - 1}")
    torch.testing.assert_close(torch.cuda.get_rng_state_all(), before)


def test_cuda_graph_rejects_python_counter():
    line = "        target = self.td_target(batch)"
    copy = import_edited_copy("sac_counting", (line, f'        self.updates = getattr(self, "updates", 0) + 1\n{line}'))
    with pytest.raises(ValueError, match="needs --no-cuda-graph"):
        train_on_gpu(copy, "")
    assert read_checkpoint(train_on_gpu(copy, "--no-cuda-graph"))["step"] == 64


def test_init_from_resets_changed_units_on_the_gpu():
    train(sac_ggd_biev, "--cuda --run-dir source", "known_answer_envs:Target-v0")
    run = train(sac_ggd_biev, "--cuda --init-from source", "known_answer_envs:Target-v0", offset=1000)
    assert read_checkpoint(run)["agent"]["obs_normalizer.mean"].item() == pytest.approx(1000, abs=1)
