"""The `outlast` command. Each command imports what it needs when it runs, so all start at once."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import configure_logging, log
from . import before, evaluate, follow, investigate, nodes, steer, train, tune, weights

# The groups of `outlast --help`. Each has a module, and each command is a function in it.
COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Before": [
        before.plan,
        tune.tune,
        before.simulate,
        before.prepare,
        before.index,
        before.burn_in,
        before.path,
    ],
    "Train": [train.run, train.submit, train.stop],
    "Follow": [follow.status, follow.watch, follow.report, follow.publish, follow.dashboard],
    "Steer": [steer.save, steer.swap, steer.change, steer.restart, steer.rewind, steer.fork],
    "Investigate": [
        investigate.diagnose,
        investigate.stacks,
        investigate.profile,
        investigate.batch,
        investigate.norms,
    ],
    "Nodes": [nodes.health, nodes.nodes, nodes.topology],
    "Weights": [weights.checkpoints, weights.export, weights.sample, evaluate.eval, evaluate.score],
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
    """Runs the command that the arguments name. A user's mistake ends it with status 2."""
    configure_logging(times=False)
    app = typer.Typer(
        help="Pre-train a Llama on Megatron-Core, and keep it training while hardware fails.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for group, commands in COMMANDS.items():
        for command in commands:
            app.command(rich_help_panel=group)(command)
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
