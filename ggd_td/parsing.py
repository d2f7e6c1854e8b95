"""Command-line values that tyro cannot parse: integers written as 1e6, and JSON."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from ggd_td.errors import check_range, exit_on_input_error, require, reraise_as_input_error


def convert_to_integer(text: str) -> int | str:
    """Returns malformed text unchanged, for check_integer to report."""
    with suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    return text


def check_integer(name: str, value: Any) -> int:
    require(isinstance(value, int), f"{name} must be an integer, not {value!r}")
    return value


def parse_integer(name: str, text: str) -> int:
    return check_integer(name, convert_to_integer(text))


def build_integer_spec(parse: Callable[[str], Any]) -> PrimitiveConstructorSpec:
    return PrimitiveConstructorSpec(1, "INT", lambda tokens: parse(tokens[0]), lambda _: True, lambda x: [str(x)])


Count = Annotated[int, build_integer_spec(convert_to_integer)]  # a tool's field. Validate it with check_count


def check_count(name: str, value: int, minimum: float, maximum: float) -> None:
    check_integer(name, value)
    check_range(name, value if abs(value) < 1e15 else float(value), minimum, maximum)  # 1e300 has 301 digits


def build_registry() -> ConstructorRegistry:
    """For every int field of a training script, which cannot import Count."""
    registry, spec = ConstructorRegistry(), build_integer_spec(lambda text: parse_integer("it", text))
    registry.primitive_rule(lambda type_info: spec if type_info.type is int else None)
    return registry


def parse_json_object(flag: str, text: str) -> dict[str, Any]:
    """No message quotes `text`, which may hold a credential."""
    with reraise_as_input_error(f"{flag} is not valid JSON. Quote a JSON object", ValueError, RecursionError):
        value = json.loads(text)
    require(isinstance(value, dict), f"{flag} must be a JSON object")
    return value


def build_flag_spec(flag: str, metavar: str, parse: Callable[[str, str], Any]) -> PrimitiveConstructorSpec:
    """An annotation for a field of Args."""

    def parse_tokens(tokens: list[str]) -> Any:
        with exit_on_input_error():  # tyro would catch the error, and print several lines
            return parse(flag, tokens[0])

    return PrimitiveConstructorSpec(1, metavar, parse_tokens, lambda _: True, lambda value: [json.dumps(value)])


def parse_command_line[T](args_class: type[T], description: str | None) -> T:
    args, unknown = tyro.cli(args_class, description=description, return_unknown_args=True)
    # After a misspelt flag or a quoting mistake, the other tokens may be parts of --env-kwargs.
    flags = [token.partition("=")[0] for token in unknown if token.startswith("--")]
    require(not flags, f"unknown flag {', '.join(flags)}. See --help")
    require(not unknown, "too many positional arguments. Quote any value that contains a space")
    return args
