"""Invalid input: the exception, the checks that raise it, and its conversion to an exit status."""

import io
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

ENV_CALLERS = ("gymnasium.", "ggd_td.training.environments")  # the modules that call an environment's code


class InputError(ValueError):
    """Input that cannot work. The message names the cause, and is printed without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def check_range(name: str, value: Any, minimum: float, maximum: float = 1e15, *, show_value: bool = True) -> None:
    """Pass show_value=False for a value from env_kwargs, which may be a credential."""
    is_valid = isinstance(value, int | float | np.number) and minimum <= value <= maximum
    suffix = f", not {value}" if show_value else ""
    require(is_valid, f"{name} must be from {minimum:g} to {maximum:g}{suffix}")


@contextmanager
def reraise_as_input_error(prefix: str, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        raise InputError(f"{prefix}: {str(error) or type(error).__name__}") from error


def is_user_env_error(error: BaseException | None) -> bool:
    """Whether the user's own environment or wrapper raised `error`. Then it needs its traceback."""
    if error is None:
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [name.partition(".")[0] for name in modules]
    callers = [index for index, name in enumerate(modules) if name.startswith(ENV_CALLERS)]
    callees = packages[callers[0] :] if callers else []
    libraries = {"gymnasium", "mujoco", "ggd_td", *sys.stdlib_module_names}
    return bool(set(callees) - libraries) or is_user_env_error(error.__context__)


def is_input_error(error: Exception) -> bool:
    """Whether the message of `error` is enough, without a traceback."""
    if isinstance(error, OSError):
        return not is_user_env_error(error)
    return isinstance(error, InputError | FloatingPointError)


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Wraps every command: prints an input error as one message, and exits with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # not every console can print λ
    try:
        yield
    except Exception as error:
        if not is_input_error(error):
            raise
        sys.exit(f"error: {error}")
