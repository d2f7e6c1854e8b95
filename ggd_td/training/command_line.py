"""A training script's command line."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import tyro

from ggd_td.errors import exit_on_input_error
from ggd_td.parsing import build_registry, parse_json_object
from ggd_td.storage.run_directory import SavedRun
from ggd_td.training.signals import exit_after_signal


def parse_args(args_class: Any, args: list[str] | None = None, **tyro_options: Any) -> Any:
    """As tyro.cli. If --run-dir holds a run, the flags that are left out keep its values."""
    argv = sys.argv[1:] if args is None else args
    check_env_kwargs_syntax(argv)
    parse = partial(tyro.cli, args_class, args=argv, registry=build_registry(), **tyro_options)
    parsed_args = parse()
    run_dir = Path(parsed_args.run_dir or "").expanduser()
    if parsed_args.run_dir and (run_dir / "args.json").exists():
        return parse(default=SavedRun.read(run_dir).build_args(args_class))
    return parsed_args


def check_env_kwargs_syntax(argv: list[str]) -> None:
    """Before tyro, whose errors quote the words that it cannot parse."""
    for word, next_word in itertools.pairwise([*argv, ""]):
        flag, equals_sign, value = word.partition("=")
        if flag.replace("_", "-") == "--env-kwargs":
            parse_json_object("--env-kwargs", value if equals_sign else next_word)


@contextmanager
def handle_exit() -> Iterator[None]:
    with exit_on_input_error(), exit_after_signal():
        yield
