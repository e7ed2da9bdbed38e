"""The entry point. It imports only the requested command, and maps errors to exit codes."""

import sys
from importlib import import_module
from typing import Annotated

import typer

import vgganalyze
from vgganalyze.cli.command import Command, CommandGroup
from vgganalyze.cli.output import print_to_stderr, write_stdout
from vgganalyze.cli.streams import prepare_streams
from vgganalyze.errors import InputError
from vgganalyze.isolation.status import enable_status

COMMANDS = (
    "summary", "diagram", "compare", "stacks", "scales", "explain", "memory", "latency", "report",
    "check", "verify", "calibrate", "probe", "list",
)  # fmt: skip


def make_app(command_name: str | None = None) -> typer.Typer:
    app = typer.Typer(
        cls=CommandGroup,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_handle_global_options)
    for name in [command_name] if command_name in COMMANDS else COMMANDS:
        module = import_module(f"vgganalyze.cli.commands.{name}")
        app.command(name, cls=Command)(module.run_command)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    prepare_streams()
    try:
        with enable_status():
            make_app(arguments[0] if arguments else None)(arguments, prog_name="vgganalyze")
    except InputError as error:
        print_to_stderr(f"Error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as error:
        if isinstance(error.__context__, BrokenPipeError):  # Typer exits with 1, as a failed check
            sys.exit(141)
        raise


def _print_version(is_requested: bool) -> None:
    if is_requested:
        write_stdout(f"vgganalyze {vgganalyze.__version__}\n")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Show what a neural network costs, and why.

    \b
    Example:
      vgganalyze summary vgg16
    """
