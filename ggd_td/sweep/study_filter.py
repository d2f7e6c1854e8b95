"""Selects a subset of a study's runs, and shortens them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ggd_td.errors import require
from ggd_td.storage.flags import Flags
from ggd_td.sweep.study_file import TaskEntry, check_choice, normalize_spaces

MIN_EVALUATIONS = 10  # of a shortened run, which would otherwise give too few points for a curve


@dataclass(frozen=True)
class StudyFilter:
    """Run a subset of the study."""

    seeds: tuple[int, ...] = ()
    """only these seeds"""
    variants: tuple[str, ...] = ()
    """only these variants"""
    tasks: tuple[str, ...] = ()
    """only the tasks with these names or environment ids"""
    total_timesteps: float | None = None
    """shorten every longer run to this many steps"""

    def select_tasks(self, tasks: Sequence[TaskEntry]) -> list[TaskEntry]:
        """The selected tasks, each with only the selected variants and seeds."""
        self.check_choices(tasks)
        task_names, variant_names = (set(map(normalize_spaces, names)) for names in (self.tasks, self.variants))
        selected = []
        for task in tasks:
            seeds = [seed for seed in task.seeds if not self.seeds or seed in self.seeds]
            variants = [name for name in task.variants if not variant_names or name in variant_names]
            is_selected = not task_names or task.title in task_names or task.env_id in task_names
            if is_selected and seeds and variants:
                selected.append(dataclasses.replace(task, seeds=seeds, variants=variants))
        require(selected, "no run matches all of --tasks, --variants and --seeds")
        return selected

    def check_choices(self, tasks: Sequence[TaskEntry]) -> None:
        task_names = dict.fromkeys(name for task in tasks for name in (task.title, task.env_id))
        variants = dict.fromkeys(name for task in tasks for name in task.variants)
        seeds = dict.fromkeys(seed for task in tasks for seed in task.seeds)
        for name in self.tasks:
            check_choice(normalize_spaces(name), task_names, "task in --tasks")
        for name in self.variants:
            check_choice(normalize_spaces(name), variants, "variant in --variants")
        for seed in self.seeds:
            require(seed in seeds, f"--seeds {seed} is none of the study's: {', '.join(map(str, seeds))}")

    @property
    def max_steps(self) -> int | None:
        """--total-timesteps, which is a float only so that it can be written as 1e4."""
        if self.total_timesteps is None:
            return None
        is_valid = self.total_timesteps >= 1 and float(self.total_timesteps).is_integer()
        require(is_valid, f"--total-timesteps must be a positive integer, not {self.total_timesteps:g}")
        return int(self.total_timesteps)

    def build_shortening_argv(self, flags: Flags) -> list[str]:
        """The arguments that shorten a run with these flags. Empty if it is short enough."""
        total = self.max_steps
        if total is None or total >= flags["total_timesteps"]:
            return []
        max_interval = max(1, total // MIN_EVALUATIONS)
        argv = [f"--total-timesteps={total}", f"--eval-every={min(flags['eval_every'], max_interval)}"]
        if flags.get("learning_starts", 0) > total // 2:  # or the run would make few updates, or none
            argv.append(f"--learning-starts={total // 2}")
        if "num_steps" in flags and flags["num_envs"] * flags["num_steps"] > max_interval:
            num_steps = max(1, max_interval // flags["num_envs"])  # PPO evaluates only between rollouts
            argv.append(f"--num-steps={num_steps}")
            if "num_minibatches" in flags:  # fewer minibatches, not smaller ones
                argv.append(f"--num-minibatches={max(1, flags['num_minibatches'] * num_steps // flags['num_steps'])}")
        return argv


NO_FILTER = StudyFilter()
