"""Rejects flags that cannot work, before a run directory exists."""

import dataclasses
import math
from typing import Any

from ggd_td.errors import check_range, require
from ggd_td.storage.flags import Flags, format_flag, get_flags

MAX_JSON_DEPTH = 50
RANGE_GROUPS = [
    (1, 1e15, "total_timesteps eval_every eval_cutoff buffer_size num_minibatches"),
    (1, 1e15, "train_frequency target_network_frequency"),
    (1, 1_024, "num_envs eval_envs num_critics n_step"),
    (1, 8_192, "hidden_size"),
    (1, 1e5, "batch_size gradient_steps"),
    (1, 1e6, "num_steps update_epochs"),
    (0, 1e6, "eval_episodes"),
    (0, 1e15, "seed ent_coef learning_starts checkpoint_minutes reg_lambda min_effective_batch"),
    (0, 1, "gamma gae_lambda start_e end_e exploration_fraction"),
    (1e-30, 1, "tau policy_lr q_lr"),
    (1e-30, 1e15, "learning_rate clip_coef vf_coef max_grad_norm"),
    (-1e3, 1e3, "risk_aversion target_entropy_scale"),
]
RANGES = {name: (minimum, maximum) for minimum, maximum, names in RANGE_GROUPS for name in names.split()}
MIN_CRITICS = {"biev": 4, "biv": 2}


def validate_args(args: Any) -> None:
    """Checks the flags that `args` has. A field's metadata={"range": (minimum, maximum)} replaces its range."""
    check_env_kwargs(args.env_kwargs)
    flags = get_flags(args)
    ranges = RANGES | {x.name: x.metadata["range"] for x in dataclasses.fields(args) if "range" in x.metadata}
    for name, (minimum, maximum) in ranges.items():
        if flags.get(name) is not None:
            check_range(format_flag(name), flags[name], minimum, maximum)
    check_loss_flags(args, flags)
    check_schedule_flags(flags)
    low, high = flags.get("force_range", (1, 1))
    require(0 <= low <= high < math.inf, "--force-range needs 0 <= LOW <= HIGH")


def check_env_kwargs(env_kwargs: Any) -> None:
    require(isinstance(env_kwargs, dict), "--env-kwargs must be a JSON object")
    level = [env_kwargs]
    for _ in range(MAX_JSON_DEPTH):
        children = [child for x in level for child in (x.values() if isinstance(x, dict) else x)]
        level = [child for child in children if isinstance(child, dict | list | tuple)]
    require(not level, f"--env-kwargs may be nested {MAX_JSON_DEPTH} levels deep at most")


def check_loss_flags(args: Any, flags: Flags) -> None:
    regularizer = flags.get("regularizer", "none")
    minimum = MIN_CRITICS.get(regularizer, 1)
    require(
        flags.get("num_critics", minimum) >= minimum,
        f"--regularizer {regularizer} needs --num-critics {minimum} or more",
    )
    if flags.get("risk_aversion"):
        require(args.loss.head_names, "--risk-aversion needs a head: use --critic-loss ggd or gaussian")
    require(not flags.get("autotune") or flags.get("ent_coef") != 0, "--ent-coef 0 needs --no-autotune")


def check_schedule_flags(flags: Flags) -> None:
    if flags.keys() >= {"buffer_size", "batch_size"}:
        require(flags["buffer_size"] >= flags["batch_size"], "--buffer-size must be at least --batch-size")
        window_rows = flags.get("n_step", 1) * flags["num_envs"]
        require(flags["buffer_size"] >= window_rows, f"--buffer-size must be at least {window_rows}, one step's window")
    if "learning_starts" in flags:
        last_update = flags["total_timesteps"] - flags["total_timesteps"] % flags.get("train_frequency", 1)
        require(max(flags["learning_starts"], 1) <= last_update, "--learning-starts is past the last update: lower it")
    if flags.keys() >= {"num_minibatches", "num_steps"}:
        check_range("--num-minibatches", flags["num_minibatches"], 1, flags["num_envs"] * flags["num_steps"])
