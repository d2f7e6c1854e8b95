"""Identifies the runs that are seeds of one variant, and labels variants by the flags in which they differ."""

import json
from collections import defaultdict
from collections.abc import Hashable, Sequence

from ggd_td.storage.flags import Flags
from ggd_td.storage.run_directory import SavedRun, compute_digest

# These change neither what a run learns nor how it is evaluated.
OUTPUT_FLAGS = {"exp_name", "run_dir", "checkpoint_minutes", "track", "wandb_project_name", "wandb_entity"}
PERFORMANCE_FLAGS = {"cuda", "cuda_graph", "compile", "async_envs"}
EVALUATION_FLAGS = {"eval_every", "eval_episodes", "eval_envs"}
# Runs that differ only in these are one variant.
NON_VARIANT_FLAGS = OUTPUT_FLAGS | PERFORMANCE_FLAGS | EVALUATION_FLAGS | {"seed", "total_timesteps"}
# With env_id, these identify the environment.
ENV_FLAGS = ("env_kwargs", "env_wrappers", "noise", "force_range")
# A variant's name implies these, so a label shows them only to distinguish variants of the same name.
IMPLIED_FLAGS = {"critic_loss", "risk_weighting", "alpha_head", "exact_nll", "regularizer", "reg_loss", "reg_lambda"}
IMPLIED_FLAGS |= {"min_effective_batch", "loc_head", "reduction", "script", "source"}
# Stored among the flags of an extended run: its earlier values of total_timesteps.
EXTENDED_FROM = "extended_from"


def get_variant(run: SavedRun) -> tuple[str, Flags]:
    """The variant's name and flags, for a run that no study lists."""
    return run.flags.get("exp_name", run.script), get_comparable_flags(run.flags) | get_provenance(run)


def get_provenance(run: SavedRun) -> Flags:
    """What distinguishes runs with equal flags: the script's source, and the schedule of an extended run."""
    extension = {EXTENDED_FROM: run.previous_total_timesteps} if run.previous_total_timesteps else {}
    return {"source": run.get_source_digest()} | extension


def get_comparable_flags(flags: Flags) -> Flags:
    """Omits the values that may hold a credential or a private path.

    A digest replaces env_kwargs. It reveals values that can be guessed, so output only its number from assign_numbers.
    """
    comparable = {name: x for name, x in flags.items() if name not in OUTPUT_FLAGS | {"env_id", "seed"}}
    if isinstance(kwargs := comparable.get("env_kwargs"), dict) and kwargs:
        comparable["env_kwargs"] = compute_digest(json.dumps(kwargs, sort_keys=True).encode())
    if "init_from" in comparable:
        comparable["init_from"] = bool(comparable["init_from"])
    if not comparable.get("env_wrappers"):
        comparable.pop("env_wrappers", None)  # an empty list is equivalent to a script without the flag
    return comparable


def assign_numbers(values: Sequence[Hashable]) -> list[str]:
    """#1, #2 and so on, in order of first appearance. They reveal only which values are equal."""
    numbers: dict[Hashable, int] = {}
    return [f"#{numbers.setdefault(value, len(numbers) + 1)}" for value in values]


def build_labels(variants: Sequence[tuple[str, Flags]]) -> list[str]:
    """For (name, flags) of runs that are shown together: each name, and the flags in which the runs differ."""
    kwargs_numbers = assign_numbers([str(flags.get("env_kwargs") or {}) for _, flags in variants])
    variants = [
        (name, flags | {"env_kwargs": number, "env_wrappers": format_list(flags.get("env_wrappers"))})
        for (name, flags), number in zip(variants, kwargs_numbers, strict=True)
    ]
    flags_by_name = defaultdict(list)
    for name, flags in variants:
        flags_by_name[name].append(flags)
    always_shown = find_differing_flags([flags for _, flags in variants]) - IMPLIED_FLAGS
    shown = {name: always_shown | find_differing_flags(group) for name, group in flags_by_name.items()}
    labels = []
    for name, flags in variants:
        parts = [name, *format_settings(flags, shown[name] - {EXTENDED_FROM})]
        if flags.get(EXTENDED_FROM):  # even if every run here is extended, since tables are pooled by label
            parts.append(f"extended-from={format_list(flags[EXTENDED_FROM])}")
        labels.append(" ".join(parts))
    return labels


def find_differing_flags(runs: Sequence[Flags]) -> set[str]:
    """A missing boolean flag counts as False. A run that lacks any other flag is not compared on it."""
    names = set()
    for name in {name for flags in runs for name in flags} - NON_VARIANT_FLAGS:
        values = [flags[name] for flags in runs if name in flags]
        if len(values) < len(runs) and isinstance(values[0], bool):
            values.append(False)
        if any(value != values[0] for value in values):
            names.add(name)
    return names


def format_settings(flags: Flags, names: set[str]) -> list[str]:
    return [f"{name.replace('_', '-')}={flags[name]}" for name in sorted(names) if name in flags]


def format_list(values: object) -> str:
    text = ",".join(map(str, values)) if isinstance(values, list | tuple) else str(values or "")
    return text or "none"
