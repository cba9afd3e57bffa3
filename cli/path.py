from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from ..run.errors import UserError


def path(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Such as slurm/burn-in.sbatch.")
    ] = None,
) -> None:
    """Print where an installed batch script or recipe is. With no name, list them."""
    files = {
        f"{folder}/{file.name}": file
        for folder, pattern in [("slurm", "*.sbatch"), ("configs", "*.yaml")]
        for file in sorted(Path(str(resources.files(f"outlast.{folder}"))).glob(pattern))
    }
    if name is None:
        print(*files, sep="\n")
    elif name in files:
        print(files[name])
    else:
        raise UserError(f"{name!r} is not installed with Outlast. These are: {', '.join(files)}.")
