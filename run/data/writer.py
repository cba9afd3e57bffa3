"""Writes a shard in bounded memory. Its files get their names only once they are whole."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..system.files import is_there, sync_folder, write_atomically
from .checksums import whole_digest
from .shard import DTYPES, HEADER, MAGIC, NOTE, Note
from .tokenizer import Tokens

_CHUNK = 8192


class ShardWriter:
    """Appends to files in the folder `work`, after the documents and tokens that are kept there."""

    def __init__(
        self, work: Path, dtype: np.dtype[Any], documents: int = 0, tokens: int = 0
    ) -> None:
        self.documents, self.tokens = documents, tokens
        self._work = work
        self._dtype = dtype
        self._tokens = (work / "tokens").open("ab")
        self._lengths = (work / "lengths").open("ab")
        self._tokens.truncate(tokens * dtype.itemsize)
        self._lengths.truncate(documents * 4)

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        with self._tokens, self._lengths:
            pass

    def append(self, tokens: Tokens, lengths: NDArray[np.int32]) -> None:
        self._tokens.write(tokens.data)
        self._lengths.write(lengths.data)
        self.documents += len(lengths)
        self.tokens += len(tokens)

    def extend(self, other: Path) -> None:
        """Appends all that another writer left in its folder."""
        for name, file in (("tokens", self._tokens), ("lengths", self._lengths)):
            with (other / name).open("rb") as source:
                shutil.copyfileobj(source, file, 1 << 22)
        self.documents += (other / "lengths").stat().st_size // 4
        self.tokens += (other / "tokens").stat().st_size // self._dtype.itemsize

    def sync(self) -> None:
        for file in (self._tokens, self._lengths):
            file.flush()
            os.fsync(file.fileno())

    def seal(self, note: Note) -> None:
        """Adds the index and the note, after which `publish` can move the shard into place."""
        self.sync()
        code = next(code for code, dtype in DTYPES.items() if dtype == self._dtype.str)
        with (self._work / "index").open("wb") as index:
            index.write(HEADER.pack(MAGIC, 1, code, self.documents, self.documents + 1))
            for lengths in self._length_chunks():
                index.write(lengths.data)
            offset = 0
            for lengths in self._length_chunks():
                sizes = lengths.astype("<i8") * self._dtype.itemsize
                index.write((offset + sizes.cumsum() - sizes).data)
                offset += int(sizes.sum())
            for start in range(0, self.documents + 1, _CHUNK):
                stop = min(start + _CHUNK, self.documents + 1)
                index.write(np.arange(start, stop, dtype="<i8").data)
            index.flush()
            os.fsync(index.fileno())
        note = msgspec.structs.replace(note, checksum=whole_digest(self._work / "tokens"))
        write_atomically(self._work / "note", msgspec.json.format(msgspec.json.encode(note)))

    def _length_chunks(self) -> Iterator[NDArray[np.int32]]:
        with (self._work / "lengths").open("rb") as file:
            while chunk := file.read(4 * _CHUNK):
                yield np.frombuffer(chunk, "<i4")


def holds(work: Path, dtype: np.dtype[Any], documents: int, tokens: int) -> bool:
    """Whether at least this much was written there."""
    sizes = {work / "tokens": tokens * dtype.itemsize, work / "lengths": documents * 4}
    return all(is_there(path) and path.stat().st_size >= size for path, size in sizes.items())


def is_half_published(work: Path) -> bool:
    """Whether `publish` was killed after it had moved the tokens, and before the index."""
    return is_there(work / "index") and not is_there(work / "tokens")


def publish(work: Path, prefix: str) -> None:
    """Moves a sealed shard from `work` to its prefix.

    The old index goes first and the new one comes last, so old and new files never pass for one
    shard.
    """
    Path(f"{prefix}.idx").unlink(missing_ok=True)
    for name, suffix in (("tokens", ".bin"), ("note", NOTE), ("index", ".idx")):
        if is_there(work / name):
            (work / name).replace(prefix + suffix)
    sync_folder(Path(prefix).parent)
