"""Documents from JSON Lines, Parquet and text, in blocks that are parsed only when asked."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from io import BufferedReader
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import msgspec

from ...run.errors import UserError
from ...run.system.compression import UNREADABLE
from ...run.system.small_files import MALFORMED
from .streams import CHUNK_BYTES, line_blocks

Format = Literal["jsonl", "parquet", "text"]
TextUnit = Literal["file", "paragraph", "line"]

FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
# A text file or paragraph that grows past this goes on as a new document, to bound memory.
LONGEST_TEXT_BYTES = 4 << 20

_BLANK_LINES = re.compile(rb"\n(?:[ \t]*\n)+")


@dataclass(frozen=True)
class ReadOptions:
    """How to find the documents in a file. With no format, its name or content decides."""

    text_key: str = "text"
    format: Format | None = None
    text_unit: TextUnit = "file"


@dataclass
class Documents:
    """What one block of a file holds."""

    texts: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """One for each bad record, with its file and line."""


Block = Callable[[], Documents]


def format_by_name(path: Path) -> Format | None:
    name = re.sub(r"\.(gz|zstd?|bz2|xz)$", "", path.name.lower())
    return FORMATS.get(Path(name).suffix)


def read_blocks(path: Path, reading: ReadOptions) -> Iterator[tuple[Block, int]]:
    """Gives each block, and the file's bytes done after it. A file always gives the same blocks."""
    try:
        with path.open("rb") as file:
            kind = reading.format or format_by_name(path)
            if kind == "parquet" or (kind is None and file.peek(4).startswith(b"PAR1")):
                yield from _parquet_blocks(path, reading.text_key)
            else:
                for block in _line_based_blocks(path, file, kind, reading):
                    yield block, file.tell()
    except (*UNREADABLE, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or truncated ({error})"
        raise UserError(f"cannot read {path}: {reason}") from None


def _line_based_blocks(
    path: Path, file: BufferedReader, kind: Format | None, reading: ReadOptions
) -> Iterator[Block]:
    blocks = line_blocks(file)
    first = next(blocks, b"")
    if b"\0" in first[:64]:
        raise UserError(f"{path} has NUL bytes, so it is not text")
    if kind is None and first.strip() and not first.lstrip().startswith(b"{"):
        raise UserError(
            f"{path} is not JSON Lines or Parquet. If it is plain text, add --format text."
        )
    blocks = chain([first], blocks)
    if kind == "text":
        blocks = _whole_units(blocks, reading.text_unit)
        parse = _parse_text(reading.text_unit)
    else:
        _refuse_plain_json(path, first)
        parse = _parse_json_lines(reading.text_key)
    line = 1
    for block in blocks:
        yield partial(parse, block, path, line)
        line += block.count(b"\n") or block.count(b"\r")


def _refuse_plain_json(path: Path, start: bytes) -> None:
    if match := re.match(rb"\s*(\[\s*\{|\{[ \t]*[\r\n])", start):
        records = ".[]" if match[1].startswith(b"[") else "."
        raise UserError(
            f"{path} is JSON, but not JSON Lines, which has one whole object on each line. "
            f"`jq -c '{records}'` converts it."
        )


def _parse_json_lines(key: str) -> Callable[[bytes, Path, int], Documents]:
    record = msgspec.defstruct("Record", [("text", str)], rename={"text": key}, gc=False)
    decode: Callable[[bytes], Any] = msgspec.json.Decoder(record).decode

    def parse(block: bytes, path: Path, first_line: int) -> Documents:
        documents = Documents()
        lines = block.split(b"\n" if b"\n" in block else b"\r")
        for number, line in filter(itemgetter(1), enumerate(lines, first_line)):
            try:
                documents.texts.append(decode(line).text)
            except MALFORMED:
                try:
                    documents.texts += _decode_leniently(line, key)
                except ValueError as error:
                    documents.problems.append(f"{path}, line {number}: {error}")
        return documents

    return parse


def _decode_leniently(line: bytes, key: str) -> list[str]:
    """Takes blank lines, NaN, and the BOMs in files that were joined; explains everything else."""
    try:
        content = line.decode().lstrip("\ufeff").rstrip("\x1a").strip()
        if not content:
            return []
        record = json.loads(content, strict=False)
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 (byte 0x{line[error.start]:02x})") from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON: {problem} at column {error.colno}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"should be an object, such as {json.dumps({key: '...'})}")
    if key not in record:
        keys = [name[:40] for name in list(record)[:12]]
        raise ValueError(f"no {key!r} among the keys {keys}. --text-key picks another")
    text = record[key]
    if not isinstance(text, str):
        raise ValueError(f"{key!r} should be a string, not {json.dumps(text)[:40]}")
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{key!r} holds half of a surrogate pair, {half[0]!a}")
    return [text]


def _whole_units(blocks: Iterator[bytes], unit: TextUnit) -> Iterator[bytes]:
    """Regroups blocks so that none ends inside a document, and makes every line end LF."""
    pending = b""
    for block in blocks:
        pending += block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if unit == "line" or len(pending) > LONGEST_TEXT_BYTES:
            cut = len(pending)
        elif unit == "paragraph":
            cut = max((gap.end() for gap in _BLANK_LINES.finditer(pending)), default=0)
        else:
            continue
        yield pending[:cut]
        pending = pending[cut:]
    yield pending


def _parse_text(unit: TextUnit) -> Callable[[bytes, Path, int], Documents]:
    def parse(block: bytes, path: Path, first_line: int) -> Documents:
        documents = Documents()
        offset = 0
        if unit == "file":
            pieces = [block]
        else:
            split = block.split(b"\n") if unit == "line" else _BLANK_LINES.split(block)
            pieces = [piece.strip(b"\n") for piece in split]
        for piece in filter(bytes.strip, pieces):
            offset = block.index(piece, offset)
            try:
                documents.texts.append(piece.decode())
            except UnicodeDecodeError as error:
                line = first_line + block.count(b"\n", 0, offset + error.start)
                problem = f"not UTF-8 (byte 0x{piece[error.start]:02x})"
                documents.problems.append(f"{path}, line {line}: {problem}")
            offset += len(piece)
        return documents

    return parse


def _parquet_blocks(path: Path, key: str) -> Iterator[tuple[Block, int]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=CHUNK_BYTES, pre_buffer=False) as table:
            if key not in (columns := table.schema_arrow.names):
                raise UserError(f"{path}: no {key!r} among {columns}. --text-key picks another.")
            size = path.stat().st_size
            rows = table.metadata.num_rows
            row = 0
            # A batch is sized as if the text were compressed to a quarter.
            batch_rows = min(max(rows * CHUNK_BYTES // (4 * size), 1), 1024)
            for batch in table.iter_batches(batch_rows, columns=[key], use_threads=False):
                block = partial(_parse_column, batch.column(0), key, path, row + 1)
                row += len(batch)
                yield block, size * row // rows
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path}: it is damaged or truncated ({error})") from None


def _parse_column(column: Any, key: str, path: Path, first_row: int) -> Documents:
    documents = Documents()
    for row, cell in enumerate(column, first_row):
        try:
            value = cell.as_py()
            value = value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError:
            documents.problems.append(f"{path}, row {row}: not UTF-8")
            continue
        if isinstance(value, str):
            documents.texts.append(value)
        else:
            shown = json.dumps(value, default=str)[:40]
            documents.problems.append(f"{path}, row {row}: {key!r} should be a string, not {shown}")
    return documents
