"""The `outlast` command. Each command imports what it needs when it runs, so all start at once."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import configure_logging, log

# Each is a function of that name in a module of that name.
COMMANDS = {
    "Before": ["plan", "simulate", "prepare", "index", "burn_in", "path"],
    "Train": ["run", "submit", "stop"],
    "Follow": ["status", "watch", "report", "publish", "dashboard"],
    "Steer": ["save", "swap", "change", "rewind", "fork"],
    "Investigate": ["diagnose", "batch", "norms", "health", "nodes", "topology"],
    "Weights": ["checkpoints", "export", "sample"],
}
# A host whose ranks run in containers may be installed without these.
_ONLY_IN_THE_IMAGE = {"torch", "megatron", "triton"}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"outlast {version('outlast')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Typer takes the options that precede a command from this signature."""


def main() -> None:
    configure_logging(times=False)
    app = typer.Typer(
        help="Pre-train a Llama on Megatron-Core, and keep it training while hardware fails.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for group, names in COMMANDS.items():
        for name in names:
            app.command(rich_help_panel=group)(
                getattr(import_module(f".{name}", __package__), name)
            )
    try:
        app(prog_name="outlast")
    except UserError as error:
        log.error(error)
        sys.exit(2)
    except ModuleNotFoundError as error:
        if error.name not in _ONLY_IN_THE_IMAGE:
            raise
        log.error(
            f"this command needs {error.name}, which {sys.executable} lacks. "
            "Run it from a full installation, or in the run's image."
        )
        sys.exit(2)
