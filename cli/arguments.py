"""Arguments that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

from ..run.errors import UserError
from ..run.system.paths import absolute


def local_path(text: str) -> Path:
    """Parses a place to write to. Typer's own would take s3://bucket for a folder named `s3:`."""
    try:
        return Path(absolute(text))
    except ValueError as error:
        raise UserError(f"{text}: {error}") from None


Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a recipe's name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value]...", help="Dotted settings, with YAML values."),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's directory.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Wait = Annotated[bool, typer.Option(help="Return only once a running run has done it.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would happen.")]
CoolDown = Annotated[
    int | None,
    typer.Option(min=1, metavar="STEPS", help="Decay the learning rate to 0 in these, and end."),
]
DropShard = Annotated[
    list[str] | None,
    typer.Option(metavar="PREFIX", help="Stop reading this shard. It may be given again."),
]
Price = Annotated[
    float | None, typer.Option(metavar="DOLLARS", help="Per GPU-hour, to show money too.")
]
Html = Annotated[
    Path | None,
    typer.Option(metavar="FILE", parser=local_path, help="Also write a self-contained page."),
]


def check_price(price: float | None) -> None:
    """Refuses a --price that is negative or not finite."""
    if price is not None and not 0 <= price < math.inf:
        raise UserError(f"--price {price}: should be dollars per GPU-hour, such as 2.5")
