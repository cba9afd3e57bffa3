from typing import Annotated

import typer

from .arguments import Run, Wait


def swap(run: Run, node: Annotated[str, typer.Argument(metavar="NODE")], wait: Wait = True) -> None:
    """Replace a node with a spare at the next step boundary, for the rest of the job."""
    from ..run.directory import RunDirectory
    from ..run.requests import Swap
    from .asking import ask

    ask(RunDirectory.existing(run), Swap(node), wait)
