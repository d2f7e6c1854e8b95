"""Splits a study's flags into arguments, and validates them with their script. No message has an env_kwargs value."""

import io
import re
import shlex
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from types import ModuleType
from typing import Any

from ggd_td.errors import InputError, require, reraise_as_input_error
from ggd_td.scripts import call_make_env
from ggd_td.training.validation import validate_args

RESERVED_FLAG = re.compile(r"--(seed|env.id|run.dir|exp.name)(?==|$)")
ENV_KWARGS_FLAG = re.compile(r"--env.kwargs(?==|$)")
PRIVATE_FLAG = re.compile(r"--(env.kwargs|init.from|wandb.[\w-]+)(?==|$)")  # the value is kept out of reports


def split_flags(text: str) -> list[str]:
    with reraise_as_input_error("cannot split the flags", ValueError):
        argv = shlex.split(text)
    for argument in argv:
        if reserved := RESERVED_FLAG.match(argument):
            raise InputError(f"{reserved[0]} is set by the study itself")
    return argv


def parse_script_args(script: ModuleType, argv: list[str]) -> Any:
    """The script's Args, once their values and their environment are known to be valid."""
    try:
        args = call_parse_args(script, argv)
    except InputError:
        args = None  # the parser's message may quote any argument
    if args is None:
        call_parse_args(script, mask_env_kwargs(argv))
        raise InputError("--env-kwargs must be a JSON object in single quotes, nested 50 deep at most")
    validate_args(args)
    try:
        call_make_env(script.make_env, args).close()
    except InputError as error:  # an edited copy of an older script passes on gymnasium's list of the values
        raise InputError(str(error).partition(" with kwargs (")[0]) from None
    return args


def call_parse_args(script: ModuleType, argv: list[str]) -> Any:
    stderr = io.StringIO()
    try:
        with redirect_stderr(stderr), redirect_stdout(io.StringIO()):
            return script.parse_args(argv)
    except SystemExit as error:
        require(error.code, "--help is not a flag for a run")
        raise InputError(error.code if isinstance(error.code, str) else f"\n{stderr.getvalue()}") from None


def mask_env_kwargs(argv: Sequence[str]) -> list[str]:
    """Empties every JSON object, since one may follow a misspelt flag."""
    masked: list[str] = []
    for group in group_by_flag(argv):
        has_json = ENV_KWARGS_FLAG.match(group[0]) or any("{" in argument for argument in group)
        masked += [re.split("[={]", group[0])[0], "{}"] if has_json else group
    return masked


def format_public_flags(argv: Sequence[str]) -> str:
    """The arguments as text for a report, without the values that may hold a credential or a private path."""
    public = []
    for group in group_by_flag(argv):
        private = PRIVATE_FLAG.match(group[0])
        public += [private[0]] if private else group
    return shlex.join(public)


def group_by_flag(argv: Sequence[str]) -> list[list[str]]:
    """Each flag with its values."""
    groups: list[list[str]] = []
    for argument in argv:
        if argument.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(argument)
    return groups
