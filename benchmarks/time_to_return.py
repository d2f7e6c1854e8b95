"""speed.py's suite sac-return: how long each library's SAC takes, with its own defaults, to reach a return on Hopper.

One run goes at a time. Its clock starts at launch, so imports, compilation and evaluation all count.
"""

import importlib
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from isolation import isolate_process

OUR_SCRIPT, ENV_ID = "sac_ggd_biev", "Hopper-v4"
OnEvaluation = Callable[[int, float], bool]  # given the step and the mean return, says whether to stop


@dataclass(frozen=True)
class TimeToReturnConfig:
    seeds: tuple[int, ...] = (61, 62, 63)
    """sac-return: each library runs once with each"""
    goal: float = 3000
    """sac-return: a run ends at the first evaluation that reaches this return"""
    most_steps: int = 1_000_000
    """sac-return: a run that has not reached it ends here"""


DEFAULT_CONFIG = TimeToReturnConfig()


@dataclass(frozen=True)
class Result:
    reached: bool
    step: int
    minutes: float
    best_return: float


def train_ours(seed: int, steps: int, directory: str, on_evaluation: OnEvaluation) -> None:
    script = importlib.import_module(OUR_SCRIPT)
    args = script.Args(env_id=ENV_ID, seed=seed, total_timesteps=steps, cuda=False, run_dir=f"{directory}/run")
    script.train(args, on_evaluation)


def train_peer(package: str, seed: int, steps: int, on_evaluation: OnEvaluation) -> None:
    """Evaluated as our script evaluates itself: as often, as long, and from the same starting states."""
    import gymnasium as gym

    gym.logger.min_level = gym.logger.ERROR  # its notice that Hopper-v5 exists would break up the table
    script, env = importlib.import_module(OUR_SCRIPT), gym.make(ENV_ID)
    model = importlib.import_module(package).SAC("MlpPolicy", ENV_ID, seed=seed, device="cpu")

    def policy(obs: Any) -> Any:
        return model.predict(obs, deterministic=True)[0]

    def should_continue(*_: Any) -> bool:
        if model.num_timesteps % script.Args.eval_every and model.num_timesteps < steps:
            return True
        returns = script.evaluate(env, policy, script.Args.eval_episodes, seed)
        return not on_evaluation(model.num_timesteps, float(returns.mean()))

    model.learn(steps, callback=should_continue)


def run_case(name: str, seed: int, config: TimeToReturnConfig, pipe: Connection) -> None:
    best_return = -math.inf

    def on_evaluation(step: int, mean_return: float) -> bool:
        nonlocal best_return
        best_return = max(best_return, mean_return)
        is_finished = best_return >= config.goal or step >= config.most_steps
        if is_finished:
            pipe.send((step, best_return))
        return is_finished

    with isolate_process(threads=1, empty_cache=True) as directory:
        if name == OUR_SCRIPT:
            train_ours(seed, config.most_steps, directory, on_evaluation)
        else:
            train_peer(name, seed, config.most_steps, on_evaluation)


def time_run(name: str, seed: int, config: TimeToReturnConfig) -> Result:
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    process = context.Process(target=run_case, args=(name, seed, config, child_pipe))
    start_time = time.perf_counter()
    process.start()
    child_pipe.close()  # so that a crash in the child raises here
    step, best_return = pipe.recv()
    minutes = (time.perf_counter() - start_time) / 60
    process.join()
    return Result(best_return >= config.goal, step, minutes, best_return)


def format_median_minutes(results: Sequence[Result]) -> str:
    """A run that missed the goal would have taken longer than it ran, so it may leave only a bound."""
    lower_bound = statistics.median(result.minutes for result in results)
    upper_bound = statistics.median(result.minutes if result.reached else math.inf for result in results)
    return f"{lower_bound:.1f}" if lower_bound == upper_bound else f"at least {lower_bound:.1f}"


def measure_time_to_return(peers: Sequence[str], config: TimeToReturnConfig) -> None:
    """Prints each run's row as it ends, since all of them take hours."""
    results: dict[str, list[Result]] = {name: [] for name in (OUR_SCRIPT, *peers)}
    print(f"\n| sac-return | Seed | Reached {config.goal:,.0f} | Steps | Minutes | Best return |")
    print("|---" * 6 + "|", flush=True)
    for seed in config.seeds:
        for name, runs in results.items():
            result = time_run(name, seed, config)
            runs.append(result)
            cells = f"{result.step:,} | {result.minutes:.1f} | {result.best_return:.0f}"
            print(f"| `{name}` | {seed} | {'yes' if result.reached else 'no'} | {cells} |", flush=True)
    for name, runs in results.items():
        print(f"\n`{name}` takes a median of {format_median_minutes(runs)} minutes.")
