"""Writes that a reader sees whole or not at all, on NFS and Lustre too."""

import contextlib
import os
import secrets
from collections.abc import Buffer, Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import CannotList


def write_atomically(
    path: Path, content: Buffer, *, durable: bool = True, private: bool = False
) -> None:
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


def names_in(folder: Path) -> list[str]:
    """Sorted, and none if there is no such folder. A glob would take any error for no names."""
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CannotList(f"cannot list {folder}: {error.strerror}") from None


def is_there(path: Path) -> bool:
    """Like `Path.exists`, which from Python 3.14 takes a storage error for a missing file."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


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
    """NFS remembers for up to a minute that a name was missing, unless its folder is opened."""
    with contextlib.suppress(FileNotFoundError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def sync_folder(folder: Path) -> None:
    """Makes the folder's renames and new files survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
