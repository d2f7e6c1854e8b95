"""Times whole training steps beside Stable-Baselines3 and SBX, and shows how time and memory scale.

    uv run --extra peers python benchmarks/speed.py
    python benchmarks/speed.py --suites sac ppo --env-id Humanoid-v4
    python benchmarks/speed.py --suites sac-gpu
    python benchmarks/speed.py --suites sac-return

Each case trains in its own process, pinned to a core on Linux. The cases run in turn, so that a change in the
machine's speed affects them all, and ratios are taken round by round. Start-up and compilation are timed separately.
SBX is left out where it is not installed.

sac-return instead times whole runs of each library's own defaults, until they reach a return. It takes hours.
"""

import importlib.util
import multiprocessing
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
import tyro
from isolation import isolate_process
from time_to_return import DEFAULT_CONFIG, TimeToReturnConfig, measure_time_to_return
from tqdm import tqdm, trange

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this clone's scripts, not an installed copy

Suite = Literal["sac", "ppo", "dqn", "sac-growth", "ppo-growth", "dqn-growth", "sac-gpu", "sac-return"]
PEER_SUITES = ("sac", "ppo", "dqn", "sac-gpu", "sac-return")
PEERS = ["stable_baselines3", "sbx"] if importlib.util.find_spec("sbx") else ["stable_baselines3"]
DEFAULT_ENV_IDS = {"sac": "Hopper-v4", "ppo": "Hopper-v4", "dqn": "CartPole-v1"}
LEARNING_STARTS = 260
SAC_CRITIC_COUNT = 10  # networks in our default, which the peers get too
WARMUP_STEPS = {"sac": 300, "ppo": 4096, "dqn": 1500}
STEPS_PER_ROUND = {"sac": 250, "ppo": 2048, "dqn": 2500}
GPU_STEPS_PER_ROUND = 1250  # includes one of the eager updates that log more
# DQN explores as it does late in a run, since every library skips its network for a random action.
OUR_FLAGS = {"sac": f"--learning-starts {LEARNING_STARTS}", "ppo": "", "dqn": "--start-e 0.05"}


@dataclass(frozen=True)
class BenchmarkCase:
    command: str
    """one of our scripts with its flags, or a peer's package"""
    threads: int = 1
    full_buffer: bool = False

    def __str__(self) -> str:
        return (
            f"`{self.command}`" + f", {self.threads} threads" * (self.threads > 1) + ", full buffer" * self.full_buffer
        )


def list_cases(suite: Suite) -> list[BenchmarkCase]:
    """The first is the reference for the others."""
    import torch

    method, baseline = f"{suite[:3]}_ggd_biev", f"{suite[:3]}_continuous"
    eager, humanoid = f"{method} --no-compile", f"{method} --env-id Humanoid-v4"
    has_bf16 = any(x for name, x in torch.cpu.get_capabilities().items() if "bf16" in name)
    float32 = [f"{method} --no-bf16", f"{eager} --no-bf16"] if has_bf16 else []
    sizes = [method, f"{method} --num-critics 20", f"{method} --env-id Pendulum-v1", humanoid]
    two_threads = [BenchmarkCase(method, threads=2), BenchmarkCase(humanoid, threads=2)]
    suites: dict[Suite, list[Any]] = {
        "sac": [*PEERS, baseline, method, eager, *float32, f"{method} --no-twin-critics"],
        "ppo": [*PEERS, baseline, method, eager],
        "dqn": [*PEERS, method, eager],
        "sac-growth": [*sizes, *two_threads, BenchmarkCase(humanoid, full_buffer=True)],
        "ppo-growth": [*sizes, *two_threads],
        "dqn-growth": [*sizes[:2], f"{method} --env-id LunarLander-v3", two_threads[0]],
        "sac-gpu": [PEERS[0], method, eager, f"{eager} --no-cuda-graph"],
    }
    return [BenchmarkCase(x) if isinstance(x, str) else x for x in suites[suite]]


def get_peak_mebibytes() -> float:
    if sys.platform == "win32":
        return float("nan")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


class RoundTimer:
    """Called by a training loop after each iteration. At the end of a round, reports its time and waits."""

    def __init__(self, pipe: Connection, algorithm: str, cuda: bool) -> None:
        self.pipe, self.end_step = pipe, WARMUP_STEPS[algorithm]
        self.steps_per_round = GPU_STEPS_PER_ROUND if cuda else STEPS_PER_ROUND[algorithm]
        self.start_step, self.start_time = 0, time.perf_counter()

    def __call__(self, step: int, get_remark: Callable[[], str] = str) -> None:
        if step < self.end_step:
            return
        self.pipe.send((time.perf_counter() - self.start_time) / (step - self.start_step))
        if self.pipe.recv() == "stop":
            self.pipe.send((get_remark(), get_peak_mebibytes()))
            raise SystemExit
        self.start_step, self.end_step, self.start_time = step, step + self.steps_per_round, time.perf_counter()


def run_case(case: BenchmarkCase, suite: Suite, env_id: str, empty_cache: bool, pipe: Connection) -> None:
    with isolate_process(case.threads, empty_cache) as directory:
        algorithm, cuda = suite[:3], suite.endswith("gpu")
        name, *flags = case.command.split()
        module, timer = importlib.import_module(name), RoundTimer(pipe, algorithm, cuda)
        if name.startswith(algorithm):
            flags = ["--env-id", env_id, *flags, *OUR_FLAGS[algorithm].split(), "--cuda" if cuda else "--no-cuda"]
            train_ours(module, [*flags, "--run-dir", f"{directory}/run"], case.full_buffer, timer)
        else:
            train_peer(module, algorithm, env_id, "cuda" if cuda else "cpu", timer)


def train_ours(script: Any, flags: list[str], full_buffer: bool, timer: RoundTimer) -> None:
    class TimedRun(script.Run):
        def record_step(self, next_obs: np.ndarray, info: dict[str, Any]) -> None:
            if full_buffer and self.step == LEARNING_STARTS:
                fill_buffer(self.buffer)
            super().record_step(next_obs, info)
            timer(self.step, lambda: time_checkpoint(self) if full_buffer else time_evaluation(self))

    script.Run = TimedRun
    script.train(script.parse_args([*flags, "--eval-every", "1e9"]))


def fill_buffer(buffer: Any) -> None:
    for start in range(0, len(buffer.rows), 64):
        buffer.rows[start : start + 64] = buffer.rows[:64]
    buffer.added = len(buffer.rows)


def train_peer(package: Any, algorithm: str, env_id: str, device: str, timer: RoundTimer) -> None:
    """With our defaults' environments, sizes and updates per step. The peers' defaults match the rest."""
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    class TimerCallback(BaseCallback):
        def _on_step(self) -> bool:
            return True

        def _on_rollout_start(self) -> None:
            timer(self.model.num_timesteps)

    options: dict[str, Any]
    if algorithm == "sac":
        envs: Any = make_vec_env(env_id, n_envs=5)
        networks = {"n_critics": SAC_CRITIC_COUNT, "net_arch": [256, 256]}
        options = {"learning_starts": LEARNING_STARTS, "policy_kwargs": networks}
    elif algorithm == "ppo":
        envs = VecNormalize(make_vec_env(env_id, n_envs=4))
        options = {"n_steps": 512, "policy_kwargs": {"net_arch": [64, 64]}}
    else:
        envs = make_vec_env(env_id)
        options = {"learning_starts": 1000, "batch_size": 128, "train_freq": 10, "target_update_interval": 100}
        options |= {"exploration_initial_eps": 0.05, "buffer_size": 50_000, "policy_kwargs": {"net_arch": [64, 64]}}
    model = getattr(package, algorithm.upper())("MlpPolicy", envs, device=device, **options)
    model.learn(1_000_000, callback=TimerCallback())


def time_evaluation(run: Any) -> str:
    from ggd_td.episodes import evaluate_policy

    batch_sizes = []

    def act(obs: np.ndarray) -> Any:
        batch_sizes.append(len(obs))
        return run.agent.act(obs)

    start_time = time.perf_counter()
    evaluate_policy(run.eval_envs, act, run.args.eval_episodes, run.args.seed, run.args.eval_cutoff)
    return f"evaluation: {1000 * (time.perf_counter() - start_time) / sum(batch_sizes):.2g} ms per step"


def time_checkpoint(run: Any) -> str:
    start_time = time.perf_counter()
    run.save()
    seconds, size = time.perf_counter() - start_time, (run.path / "checkpoint.pt").stat().st_size
    return f"checkpoint: {size / 1e6:,.0f} MB in {seconds:.1f} s"


def time_steps(suite: Suite, rounds: int, env_id: str, empty_cache: bool) -> None:
    context, cases, pipes, startup_times = multiprocessing.get_context("spawn"), list_cases(suite), [], []
    for case in tqdm(cases, f"{suite}: starting", unit="case"):
        pipe, child_pipe = context.Pipe()
        start_time = time.perf_counter()
        context.Process(target=run_case, args=(case, suite, env_id, empty_cache, child_pipe)).start()
        child_pipe.close()  # so that a crash in the child raises here
        pipe.recv()
        startup_times.append(time.perf_counter() - start_time)
        pipes.append(pipe)

    def send_request(pipe: Connection, request: str) -> Any:
        pipe.send(request)
        return pipe.recv()

    progress = trange(rounds, desc=f"{suite}: timing", unit="round")
    seconds = np.array([[send_request(pipe, "go") for pipe in pipes] for _ in progress]).T  # (cases, rounds)
    print(f"\n| {suite} on {env_id} | ms per step | Speed against the first (quartiles) | Start-up, s | Peak MiB | |")
    print("|---" * 6 + "|")
    for case, pipe, times, startup_time in zip(cases, pipes, seconds, startup_times, strict=True):
        remark, memory = send_request(pipe, "stop")
        cells = f"{1000 * np.median(times):.3g} | {format_quartiles(seconds[0] / times)} | {startup_time:.0f}"
        print(f"| {case} | {cells} | {memory:.0f} | {remark} |", flush=True)
    print_ratios({case.command: times for case, times in zip(cases, seconds, strict=True)})


def print_ratios(times_by_command: dict[str, np.ndarray]) -> None:
    for command, times in times_by_command.items():
        if "continuous" in command:
            method = command.replace("continuous", "ggd_biev")
            ratio = format_quartiles(times_by_command[method] / times)
            print(f"\n`{method}` takes {ratio} times as long as its baseline.")
        if "sbx" in times_by_command and "ggd_biev" in command:
            print(f"\n`{command}` is {format_quartiles(times_by_command['sbx'] / times)} times as fast as SBX.")


def format_quartiles(ratios: np.ndarray) -> str:
    low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def main(
    suites: tuple[Suite, ...] = get_args(Suite)[:-2],
    rounds: int = 9,
    env_id: str | None = None,
    empty_cache: bool = True,
    config: Annotated[TimeToReturnConfig, tyro.conf.arg(name="")] = DEFAULT_CONFIG,
) -> None:
    """Print a table per suite.

    Args:
        suites: the comparisons to run
        rounds: timed rounds of each case
        env_id: the environment of the timed steps (default: each script's own)
        empty_cache: beside the peers, compile from an empty cache, so that start-up includes all of it
    """
    if rounds < 1:
        raise SystemExit(f"error: --rounds must be 1 or more, not {rounds}")
    if not config.seeds or min(config.seeds) < 0 or config.most_steps < 10_000:
        raise SystemExit("error: --seeds needs numbers from 0 up, and --most-steps 10,000 or more")
    if set(PEER_SUITES) & set(suites) and not importlib.util.find_spec("stable_baselines3"):
        raise SystemExit("error: the peers are not installed: uv sync --inexact --extra peers")
    if "sac-gpu" in suites and not importlib.import_module("torch").cuda.is_available():
        raise SystemExit("error: the suite sac-gpu needs a GPU, and torch finds none")
    for suite in suites:
        if suite == "sac-return":
            measure_time_to_return(PEERS, config)
        else:
            time_steps(suite, rounds, env_id or DEFAULT_ENV_IDS[suite[:3]], empty_cache and suite in PEER_SUITES)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
