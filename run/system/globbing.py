"""Globs that raise on a storage error, which the standard library's take for no match."""

import errno
import fnmatch
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import CannotList
from .files import is_there

_NOTHING_TO_SEE = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


def matching(pattern: str) -> list[Path]:
    """Gives what `glob.glob(pattern, recursive=True)` does, sorted by name, or raises CannotList.

    A folder that this user may not list, such as `lost+found`, is passed over as it is there.
    """
    path = Path(pattern)
    parts = path.parts[1:] if path.anchor else path.parts
    try:
        return sorted(set(_below(Path(path.anchor), parts)), key=str)
    except OSError as error:
        raise CannotList(f"cannot list {error.filename}: {error.strerror}") from None


def matching_in(folder: Path, pattern: str) -> list[Path]:
    return matching(f"{glob.escape(str(folder))}/{pattern}")


def _below(path: Path, parts: Sequence[str]) -> Iterator[Path]:
    try:
        if not parts:
            yield from [path] if path.is_symlink() or is_there(path) else []
        elif parts[0] == "**":
            yield from _below(path, parts[1:])
            for name in _visible(path, "*"):
                yield from _below(path / name, parts)
        elif glob.has_magic(parts[0]):
            for name in _visible(path, parts[0]):
                yield from _below(path / name, parts[1:])
        else:
            yield from _below(path / parts[0], parts[1:])
    except OSError as error:
        if error.errno not in _NOTHING_TO_SEE:
            raise


def _visible(folder: Path, pattern: str) -> list[str]:
    names = fnmatch.filter((path.name for path in folder.iterdir()), pattern)
    return [name for name in names if pattern.startswith(".") or not name.startswith(".")]
