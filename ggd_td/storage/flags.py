"""Converts between a script's Args and the flat dictionary of flags that args.json holds."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from ggd_td.errors import require, reraise_as_input_error
from ggd_td.storage.migrations import MIGRATED_FLAG_NAMES

Flags = dict[str, Any]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_flags(args: Any) -> Flags:
    """Every flag by name, as JSON holds it. The loss's flags have the values in use."""
    values = dict(vars(args))
    if hasattr(values.get("loss"), "settings"):
        values = values.pop("loss").settings | values
    with reraise_as_input_error("flags and env_kwargs must be JSON values, to be saved", TypeError, RecursionError):
        return json.loads(json.dumps(values, default=os.fspath))


def build_args(args_class: Any, flags: Flags) -> Any:
    """The inverse of get_flags. A flag that `flags` lacks has its default."""
    defaults, remaining, values = args_class(), dict(flags), {}
    for name, default in vars(defaults).items():
        if name == "loss" and dataclasses.is_dataclass(default):
            loss_flags = {key: remaining.pop(key) for key in vars(default) if key in remaining}
            values[name] = dataclasses.replace(defaults.loss, **loss_flags)
        elif name in remaining:
            value = remaining.pop(name)
            values[name] = type(default)(value) if isinstance(default, tuple | Path) else value  # JSON has neither
    unknown = sorted(remaining.keys() - MIGRATED_FLAG_NAMES)  # an edited copy of an older script lacks those
    require(not unknown, f"the script has no flag {', '.join(map(format_flag, unknown))}")
    return args_class(**values)
