"""Finds the files to prepare, and shares them out."""

import bisect
import glob
from itertools import accumulate, pairwise
from pathlib import Path

from ...run.data.shard import NOTE
from ...run.errors import UserError
from ...run.system.globbing import matching
from .readers import format_by_name


def find_files(names: list[str]) -> list[Path]:
    """Lists the files in the order given, each once. A folder's or glob's are sorted by name."""
    files: dict[Path, Path] = {}
    for name in names:
        for path in _expand(Path(name).expanduser()):
            files.setdefault(path.resolve(), path)
    return list(files.values())


def _expand(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in _matches(f"{glob.escape(str(path))}/**") if _is_data(file)]
        if not found:
            raise UserError(f"{path} holds no JSON Lines, Parquet or .txt files")
        return found
    if path.exists():
        raise UserError(f"{path} is a pipe or a device. Resuming needs a file to read again.")
    if found := _matches(str(path)):
        return found
    raise UserError(f"{path} does not exist")


def _matches(pattern: str) -> list[Path]:
    return [path for path in matching(pattern) if path.is_file()]


def _is_data(path: Path) -> bool:
    is_ours = path.name.endswith(NOTE)
    return format_by_name(path) is not None and not is_ours and path.stem.upper() != "README"


def share_out(files: list[Path], shares: int) -> list[list[Path]]:
    """Splits the files into consecutive shares of about the same size, none of them empty."""
    ends = list(accumulate(file.stat().st_size for file in files))
    middles = [(start + end) / 2 for start, end in pairwise([0, *ends])]
    cuts = [0]
    for share in range(1, shares):
        even = bisect.bisect(middles, ends[-1] * share / shares)
        cuts.append(min(max(even, cuts[-1] + 1), len(files) - (shares - share)))
    return [files[start:stop] for start, stop in pairwise([*cuts, len(files)])]
