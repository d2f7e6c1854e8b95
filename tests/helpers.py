import importlib.util
import json
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import toy_envs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ggd_td.scripts import SCRIPTS

ROOT = Path(__file__).parent.parent
SAC, PPO, DISCRETE = SCRIPTS[:2], SCRIPTS[2:5], SCRIPTS[4:]
METHOD = tuple(name for name in SCRIPTS if not name.endswith("continuous"))
ONE_PER_ALGORITHM = ("sac_ggd_biev", "ppo_ggd_biev", "dqn_ggd_biev")
# Every script uses the same ggd_td.training.Run, so its tests take only one script.
ONE_SCRIPT = ("dqn_ggd_biev",)
# Run directories as old releases wrote them, by format and algorithm. Never regenerate or edit them.
OLD_RUNS = {
    (1, "sac"): ROOT / "tests/format_1/0.4.1/sac_ggd_biev",
    (1, "ppo"): ROOT / "tests/format_1/0.4.1/ppo_ggd_biev",
    (1, "dqn"): ROOT / "tests/format_1/0.3.0/dqn_ggd_biev",
    (2, "sac"): ROOT / "tests/format_2/0.5.0/sac_ggd_biev",  # the only one that keeps its script
    (2, "ppo"): ROOT / "tests/format_2/0.5.0/ppo_discrete_noisy",
    (2, "dqn"): ROOT / "tests/format_2/0.5.0/dqn_ggd_biev",
}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, limits or shell scripts")
TINY_FLAGS = {
    "sac": "--num-envs 1 --no-bf16 --learning-starts 56 --batch-size 16 --buffer-size 1000",
    "ppo": "--num-envs 2 --num-steps 8 --num-minibatches 2 --update-epochs 1",
    "dqn": "--learning-starts 16 --batch-size 16 --train-frequency 8 --target-network-frequency 16",
}

# Enough updates, at a high enough learning rate, that a wrong step would show. PPO's last rollout is short and uneven.
MANY_UPDATES_FLAGS = {
    "sac": "--learning-starts 40 --q-lr 0.01 --policy-lr 0.003 --tau 0.1",
    "ppo": "--num-envs 1 --num-steps 16 --total-timesteps 59 --update-epochs 3 --learning-rate 0.01 --ent-coef 0.1",
    "dqn": "--train-frequency 2 --learning-rate 0.01 --max-grad-norm 0.1",
}


def parametrize_scripts(names):
    """Runs a test on each of these training scripts."""
    return pytest.mark.parametrize("script", [importlib.import_module(name) for name in names], ids=names)


def get_script_name(script):
    return Path(script.__file__).stem


def build_argv(script, flags="", env="Clock", **env_kwargs):
    """A run of 64 steps, on a toy env or on a full id. Later flags win."""
    if "-v" not in env:
        env_kwargs = {"actions": "discrete" if hasattr(script.Args, "force_range") else "box"} | env_kwargs
        env = f"toy_envs:{env}-v0"
    tiny_flags = TINY_FLAGS[get_script_name(script)[:3]]
    flags = f"--total-timesteps 64 --hidden-size 8 --eval-episodes 1 --no-cuda {tiny_flags} {flags}"
    return ["--env-id", env, "--env-kwargs", json.dumps(env_kwargs), *flags.split()]


def build_args(script, flags="", env="Clock", **env_kwargs):
    return script.parse_args(build_argv(script, flags, env, **env_kwargs))


def train(script, flags="", env="Clock", **env_kwargs):
    return script.train(build_args(script, flags, env, **env_kwargs))


def build_command(script, flags="", env="Clock", **env_kwargs):
    """The same run in a process of its own."""
    return [sys.executable, script.__file__, *build_argv(script, flags, env, **env_kwargs)]


def run_main(script, flags="", env="Clock", **env_kwargs):
    """The same run as from the command line. Returns the exit status, or the error's message."""
    with mock.patch.object(sys, "argv", [get_script_name(script), *build_argv(script, flags, env, **env_kwargs)]):
        try:
            script.main()
        except SystemExit as stop:
            return stop.code
    return 0


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.05)


def make_agent(script, flags="", env="Clock", **env_kwargs):
    args = build_args(script, flags, env, **env_kwargs)
    env = script.make_env(args)
    return script.Agent(args, env.observation_space, env.action_space)


def import_edited_copy(name, *changes, source="sac_ggd_biev"):
    """A copy of a script in the working directory, with each (old, new) replaced once, and imported."""
    text = (ROOT / f"{source}.py").read_text(encoding="utf-8")
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(f"{name}.py").write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(f"copy_of_{name}", f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call_at_step(monkeypatch, step, event):
    """Calls `event` at this step of each Clock environment."""
    monkeypatch.setattr(toy_envs, "on_step", lambda count: event() if count == step else None)


def read_checkpoint(run):
    return torch.load(Path(run) / "checkpoint.pt", "cpu", weights_only=True)


def read_agent_file(run, name="agent.pt"):
    return torch.load(Path(run) / name, "cpu", weights_only=True)


def read_metadata(run):
    return json.loads((Path(run) / "args.json").read_bytes())


def read_weights(run):
    """The networks' weights, without the normalizers' statistics."""
    return torch.cat([x.flatten() for name, x in read_checkpoint(run)["agent"].items() if "normalizer" not in name])


def read_scalars(run):
    """Each tag's (step, value) pairs."""
    log = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in log.Scalars(tag)] for tag in log.Tags()["scalars"]}


def read_contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
