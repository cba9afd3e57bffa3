"""File operations that hold on NFS and Lustre: atomic writes, and lookups that hide no error."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Buffer, Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import CannotList


def write_atomically(
    path: Path, content: Buffer, *, durable: bool = True, private: bool = False
) -> None:
    """Writes a file so that readers see all of it or none. A `durable` one is fsynced."""
    with replacing(path, durable=durable, private=private) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True, private: bool = False) -> Iterator[BinaryIO]:
    """Gives a hidden file to fill, which then becomes `path`. A private one has mode 600."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        if private:
            partial.touch(0o600)
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def link_or_copy(source: Path, target: Path) -> None:
    """Gives a file that is never written again a second name, or else makes a durable copy."""
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or another user's file
        with source.open("rb") as old, replacing(target) as new:
            shutil.copyfileobj(old, new)


def names_in(folder: Path) -> list[str]:
    """Lists a folder in order, or gives [] if there is none. Unlike a glob, it hides no error."""
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CannotList(f"cannot list {folder}: {error.strerror}") from None


def is_there(path: Path) -> bool:
    """Whether the path exists. It raises on a storage error, as `is_file` and `is_folder` do.

    From Python 3.14, pathlib's own methods take any error for a missing file.
    """
    return _mode(path) is not None


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path) or 0)


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path) or 0)


def _mode(path: Path) -> int | None:
    """Gives the file's type and permissions, or None if the path leads to nothing."""
    try:
        return path.stat().st_mode
    except ValueError:  # it holds a character that no name can
        return None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def is_same(path: Path, other: Path) -> bool:
    """Whether both name one file. False if either cannot be seen."""
    try:
        return path.samefile(other)
    except (OSError, ValueError):
        return False


def is_another(path: Path, other: Path) -> bool:
    """Whether both exist and are not one file, as an original and its copy are.

    False if that cannot be seen, since hosts may mount one folder in different places.
    """
    try:
        return not path.samefile(other)
    except (OSError, ValueError):
        return False


def look_again(folder: Path) -> None:
    """Opens the folder, which makes NFS forget that a name in it was missing a moment ago."""
    with contextlib.suppress(FileNotFoundError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def sync_folder(folder: Path) -> None:
    """Makes the folder's renames and new files survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
