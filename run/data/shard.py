"""A shard is Megatron's PREFIX.bin and PREFIX.idx, and the note that `prepare` leaves beside them.

PREFIX.bin holds the tokens. PREFIX.idx holds a header, each document's length and byte offset, and
then a table that groups documents, for data that Megatron-LM split into sentences.
"""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
import numpy as np
import xxhash

from ..errors import UserError
from ..system.small_files import read_json
from .checksums import CheckedFile, Checksum
from .tokenizer import Vocabulary

NOTE = ".meta.json"
MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

# A shard's identity seeds the sample order, so how it is taken must never change.
_WINDOWS, _WINDOW_TOKENS = 4, 65_536
_ENDINGS_CHECKED = 8


class Provenance(msgspec.Struct, frozen=True):
    """What `prepare` read, and how. It is for people: a run does not depend on it."""

    file_count: int
    files: list[str]
    """Only the first ones, since every start of a run reads the note."""
    options: dict[str, str | None]
    versions: dict[str, str]


class Note(msgspec.Struct, frozen=True):
    """The content of PREFIX.meta.json: how `prepare` made a shard. Other tools leave none."""

    tokenizer: Vocabulary
    documents: int
    tokens: int
    skipped: int = 0
    job: str = ""
    """Identifies the inputs and options, so that the same command finds its work done."""
    made: Provenance | None = None
    """None in a note of version 0.1.0."""
    checksum: str | None = None
    """The digest of the whole of PREFIX.bin, as it was written."""
    version: Literal[1] = 1


class Shard(msgspec.Struct, frozen=True):
    """What a run knows of one shard, from its header, its note and a sample of its tokens."""

    prefix: str
    identity: str
    dtype: str
    documents: int
    tokens: int
    training_documents: int
    """The documents after these are held out."""
    training_tokens: int
    largest_token_seen: int
    closing_token: int | None
    """The token that documents end with, if they do so alike."""
    tokenizer: Vocabulary | None
    opening_token: int | None = None
    """For a shard with no note: the token that documents begin with, if they do so alike."""
    packaged: bool = False
    """It is the packaged text, whose files are made again when they are missing."""
    checksums: tuple[Checksum, Checksum] | None = None
    """The checksums of `files`, which are taken when a run begins to use the shard."""
    noted_checksum: str | None = None
    dropped: bool = False
    """From some step on it is not read, so its files may be damaged or gone."""

    def sequences(self, seq_len: int) -> int:
        """Counts the sequences in an epoch. A sequence's last token is the next one's first."""
        return max(self.training_tokens - 1, 0) // seq_len

    @property
    def files(self) -> tuple[Path, Path]:
        return Path(f"{self.prefix}.bin"), Path(f"{self.prefix}.idx")

    @property
    def size(self) -> int:
        """The bytes that its tokens take."""
        return self.tokens * np.dtype(self.dtype).itemsize

    def open(self) -> tuple[CheckedFile, CheckedFile]:
        """Opens its two files. Raises DataChanged unless they are those that the run began with."""
        assert self.checksums is not None
        tokens, index = map(CheckedFile, self.files, self.checksums)
        return tokens, index


def part_prefix(prefix: str, number: int, parts: int) -> str:
    return f"{prefix}-{number:05}-of-{parts:05}"


def read_note(prefix: str) -> Note | None:
    path = Path(prefix + NOTE)
    try:
        return read_json(path, Note)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise UserError(f"{path} is damaged, or from a newer version: {error}") from None


def read_shard(prefix: str, validation_fraction: float = 0) -> Shard:
    """Describes a shard, and checks that its files belong together, reading a little of each."""
    try:
        with Path(f"{prefix}.idx").open("rb") as index, Path(f"{prefix}.bin").open("rb") as data:
            return _inspect(prefix, index, data, validation_fraction)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or prefix}: {error.strerror}") from None


def _inspect(prefix: str, index: BinaryIO, data: BinaryIO, validation_fraction: float) -> Shard:
    dtype, documents, groups = _read_header(index)
    width = np.dtype(dtype).itemsize

    def start_of(document: int) -> int:
        if document == documents:
            return start_of(document - 1) + int(_read(index, "<i4", lengths_end - 4, 1)[0])
        return int(_read(index, "<i8", lengths_end + 8 * document, 1)[0]) // width

    lengths_end = HEADER.size + 4 * documents
    tokens, size = start_of(documents), os.fstat(data.fileno()).st_size
    if size != tokens * width:
        raise UserError(
            f"{prefix}.bin is truncated, or from other data: it has {size:,} bytes, "
            f"and {prefix}.idx describes {tokens * width:,}"
        )
    note = read_note(prefix)
    if note and (note.documents, note.tokens) != (documents, tokens):
        raise UserError(f"{prefix}{NOTE} describes other data than {prefix}.bin. Delete it.")

    starts = {max(tokens - _WINDOW_TOKENS, 0) * n // (_WINDOWS - 1) for n in range(_WINDOWS)}
    seen = np.concatenate([_read(data, dtype, n * width, _WINDOW_TOKENS) for n in sorted(starts)])
    lengths = _read(index, "<i4", HEADER.size, min(documents, _WINDOW_TOKENS))
    identity = xxhash.xxh3_64(f"{documents} {tokens}".encode() + lengths.tobytes() + seen.tobytes())

    if note:
        endings, openings = {note.tokenizer.end_of_text}, set()
    else:
        group_ends = _read(index, "<i8", lengths_end + 8 * documents, min(groups, _ENDINGS_CHECKED))
        ends = {tokens} | {start_of(int(n)) for n in group_ends if 0 < n < documents}
        endings = {int(_read(data, dtype, (end - 1) * width, 1)[0]) for end in ends if end}
        openings = {int(_read(data, dtype, n * width, 1)[0]) for n in {0, *ends} if n < tokens}
    training = documents - int(documents * validation_fraction)
    return Shard(
        prefix=prefix,
        identity=identity.hexdigest(),
        dtype=dtype,
        documents=documents,
        tokens=tokens,
        training_documents=training,
        training_tokens=start_of(training),
        largest_token_seen=int(seen.max(initial=0)),
        closing_token=endings.pop() if len(endings) == 1 else None,
        tokenizer=note.tokenizer if note else None,
        noted_checksum=note.checksum if note else None,
        opening_token=openings.pop() if len(openings) == 1 else None,
    )


def _read_header(index: BinaryIO) -> tuple[str, int, int]:
    header = index.read(HEADER.size)
    if len(header) < HEADER.size:
        raise UserError(f"{index.name} is truncated: it has only {len(header)} bytes")
    magic, version, code, documents, groups = HEADER.unpack(header)
    if (magic, version) != (MAGIC, 1) or code not in DTYPES:
        raise UserError(f"{index.name} is not an index of tokens in Megatron's format")
    size, expected = os.fstat(index.fileno()).st_size, HEADER.size + 12 * documents + 8 * groups
    if size < expected:
        raise UserError(f"{index.name} is truncated: it has {size:,} bytes of {expected:,}")
    if documents == 0:
        raise UserError(f"{index.name} holds no documents")
    return DTYPES[code], documents, groups


def _read(file: BinaryIO, dtype: str, offset: int, count: int) -> np.ndarray[Any, Any]:
    return np.frombuffer(os.pread(file.fileno(), count * np.dtype(dtype).itemsize, offset), dtype)
