"""Files that are read whole, so their size is limited first."""

import errno
from pathlib import Path

import msgspec

from ..errors import UserError
from .encodings import as_text
from .files import look_again

MAX_TEXT_BYTES = 4_000_000
MAX_JSON_BYTES = 32_000_000

MALFORMED = (msgspec.MsgspecError, ValueError, RecursionError)
"""All that decoding raises for bad JSON, bad UTF-8 and deep nesting."""


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Reads a text file that the user gave, in any usual encoding, or raises UserError."""
    try:
        return as_text(_read(path, most_bytes))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def read_json[T](path: Path, kind: type[T]) -> T:
    """Reads a file that Outlast wrote. Raises OSError, or ValueError if it is not a `kind`."""
    try:
        return msgspec.json.decode(_read(path, MAX_JSON_BYTES), type=kind)
    except MALFORMED as error:
        raise ValueError(str(error)[:200]) from None


def read_stored[T](path: Path, kind: type[T], way_out: str) -> T | None:
    """Reads a record of any size that Outlast wrote, or gives None if there is none.

    Raises UserError, which ends with `way_out` if the record is damaged.
    """
    try:
        look_again(path.parent)  # another node may just have written it
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except MALFORMED as error:
        raise UserError(
            f"{path} is damaged, or from a newer Outlast: {str(error)[:200]}. {way_out}"
        ) from None


def _read(path: Path, most_bytes: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise OSError(errno.EFBIG, f"it has over {most_bytes:,} bytes")
    return content
