"""The variance of a trained agent's return, checked against Monte Carlo rollouts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ggd_td.errors import check_range, require
from ggd_td.parsing import Count, check_count
from ggd_td.scripts import import_run_script, make_run_env, restore_agent
from ggd_td.storage.run_directory import SavedRun
from ggd_td.variance import scoring
from ggd_td.variance.agent_figures import plot_episode, plot_scores
from ggd_td.variance.estimators import ESTIMATORS
from ggd_td.variance.results import write_results
from ggd_td.variance.simulator import Simulator, State, capture_state

if TYPE_CHECKING:  # torch is imported lazily, so that the other two commands start quickly
    from ggd_td.variance.networks import ReturnNetworks

N_STEP = 100  # steps in one TD error


@dataclass
class AgentVariance:
    """Neural estimators for a run's policy, scored against Monte Carlo rollouts if its states can be restored."""

    run_dir: Path
    """a run directory of any training script"""
    out: Path
    """output directory for results.json, the figures and the fitted networks"""
    steps: Count = 300_000
    """environment steps to collect; the paired rollouts from their states take about twice as many again"""
    rounds: Count = 40
    """times that each network's targets are recomputed, with 100 updates each time"""
    episodes: Count = 4
    """held-out episodes to score on; the first is plotted"""
    states: Count = 6
    """states in each of those episodes to start Monte Carlo rollouts from"""
    rollouts: Count = 128
    """rollouts from each state"""
    gamma: float | None = None
    """discount factor (default: the run's)"""
    deterministic: bool = False
    """use the deterministic policy instead of sampling; in a deterministic environment the variance is then 0"""
    num_envs: Count | None = None
    """environments per batched call of the policy (default: 32 on MuJoCo and classic control, or else 1)"""
    seed: int = 1
    """seeds the episodes, the policy and the networks"""
    script: Path | None = None
    """the run's script (default: the file of its name in the working directory, or else the built-in one)"""

    def run(self) -> dict[str, Any]:
        self.validate_flags()
        run = SavedRun.read(self.run_dir.expanduser())
        output_directory = self.out.expanduser()
        title = f"{run.script} on {run.flags['env_id']}"

        with self.open_simulator(run) as simulator:
            output_directory.mkdir(parents=True, exist_ok=True)
            networks = self.fit_estimators(simulator)
            networks.save(output_directory)  # before the rollouts, which take longest
            episodes = [simulator.run_episode() for _ in range(self.episodes)]
            results: dict[str, Any] = {"gamma": simulator.gamma, "monte_carlo": None, "scored": None, "accuracy": None}
            results |= networks.predict([state.obs for state in episodes[0]])
            if episodes[0][0].restore:
                results |= self.score_estimators(simulator, networks, episodes)
                print(scoring.format_table(results["scored"]))
                print(*scoring.format_summary(results["scored"]), sep="\n")
                plot_scores(results["scored"], title, output_directory)
            else:
                print(f"Cannot score against Monte Carlo: the state of {run.flags['env_id']} cannot be restored.")
                print("Both estimates are unchecked. The direct one includes the value's error, so it is biased high.")
        plot_episode(results, title, output_directory)
        write_results(output_directory, results)
        return results

    def validate_flags(self) -> None:
        check_count("--steps", self.steps, 2, 1e8)
        check_count("--rounds", self.rounds, 1, 1e5)
        check_count("--episodes", self.episodes, 1, 1e4)
        check_count("--states", self.states, 1, 1e6)
        check_count("--rollouts", self.rollouts, 2, 1e7)
        check_range("--episodes times --states times --rollouts", self.episodes * self.states * self.rollouts, 2, 1e8)
        if self.num_envs is not None:
            check_count("--num-envs", self.num_envs, 1, 1024)
        check_range("--seed", self.seed, 0)

    @contextmanager
    def open_simulator(self, run: SavedRun) -> Iterator[Simulator]:
        from ggd_td.seeding import fork_rng  # here, since it imports torch

        gamma = run.flags["gamma"] if self.gamma is None else self.gamma
        require(0 <= gamma < 1, f"--gamma must be at least 0 and below 1, not {gamma}")
        script = import_run_script(run, self.script)
        with ExitStack() as stack:
            env, agent, state = restore_agent(script, run)
            envs = [stack.enter_context(env)]
            print(f"Loaded the agent of {run.path} at step {state['step']:,}")
            env.reset()
            env_count = self.num_envs or (32 if capture_state(env) else 1)  # another simulator may allow one instance
            envs += [stack.enter_context(make_run_env(script, run)) for _ in range(env_count - 1)]

            for env, seed in zip(envs, np.random.SeedSequence(self.seed).generate_state(env_count), strict=True):
                env.reset(seed=int(seed))
            stack.enter_context(fork_rng(self.seed))
            is_stochastic = not self.deterministic
            yield Simulator(envs, lambda obs: agent.act(obs, is_stochastic), gamma, run.flags["time_feature"])

    def fit_estimators(self, simulator: Simulator) -> ReturnNetworks:
        from ggd_td.variance.fitting import fit_networks, refine_direct  # here, since it imports torch

        experience, states = simulator.collect_experience(self.steps, state_fraction=1 / N_STEP)
        networks = fit_networks(experience, simulator.gamma, N_STEP, self.rounds)
        if states[0].restore:
            pairs = simulator.collect_rollouts(states, 2, N_STEP, "pairs")
            refine_direct(networks, pairs, math.ceil(self.rounds / 4))  # more rounds would overfit the few pairs
        return networks

    def score_estimators(
        self, simulator: Simulator, networks: ReturnNetworks, episodes: list[list[State]]
    ) -> dict[str, Any]:
        """At evenly spaced states of each episode, including the initial state."""
        indices = [
            (episode_index, step)
            for episode_index, episode in enumerate(episodes)
            for step in np.unique(np.linspace(0, len(episode), self.states, endpoint=False).astype(int))
        ]
        states = [episodes[episode_index][step] for episode_index, step in indices]
        horizon = scoring.compute_horizon(simulator.gamma)
        rollouts = simulator.collect_rollouts(states, self.rollouts, horizon, "Monte Carlo")
        episode_indices, steps = np.transpose(indices)
        monte_carlo = {"step": steps, **scoring.compute_moments(rollouts.reward)}
        table = {"episode": episode_indices, **monte_carlo, **networks.predict([state.obs for state in states])}
        return {
            "monte_carlo": {name: column[episode_indices == 0] for name, column in monte_carlo.items()},
            "scored": table,
            "accuracy": scoring.compute_accuracies(table),
            **{f"{name}_rmse": np.sqrt(np.mean((table[name] - table["variance"]) ** 2)) for name in ESTIMATORS},
        }
