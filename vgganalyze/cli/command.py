"""How every command parses its arguments, where that differs from Typer."""

import inspect
from enum import StrEnum
from functools import partial
from typing import Any, get_args

from typer.core import TyperCommand, TyperGroup, TyperOption

from vgganalyze.errors import InputError


class Command(TyperCommand):
    """Rejects a repeated option that takes one value. Typer would keep only the last."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _skip_validation(super().get_params(ctx), self.callback)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        remaining = super().parse_args(ctx, args)
        for option in given:
            is_single = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if is_single and (count := given.count(option)) > 1 and not ctx.resilient_parsing:
                raise InputError(
                    f"{option.opts[0]} is given {count} times, but takes one value. Keep one."
                )
        return remaining


class CommandGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _skip_validation(super().get_params(ctx), self.callback)


def _skip_validation(parameters: list[Any], function: Any) -> list[Any]:
    """Let the text, flags and choices of `function` bypass Typer's validation.

    That validation imports pydantic, which would be a third of a preset's time.
    """
    signature = inspect.signature(function).parameters
    for parameter in parameters:
        declared = signature.get(parameter.name)  # None for Typer's own flags, such as --help
        annotation = get_args(declared.annotation)[0] if declared else bool
        is_optional = type(None) in get_args(annotation)
        value_type = get_args(annotation)[0] if is_optional else annotation
        parameter.process_value = partial(_process_value, parameter, value_type)
    return parameters


def _process_value(parameter: Any, value_type: Any, context: Any, value: Any) -> Any:
    if isinstance(value_type, type) and issubclass(value_type, StrEnum) and value in value_type:
        value = value_type(value)
    elif value_type == list[str] and value:
        value = list(value)
    elif type(value) is not value_type and (value is not None or parameter.required):
        return type(parameter).process_value(parameter, context, value)
    return parameter.callback(context, parameter, value) if parameter.callback else value
