"""Log files as a stream of blocks, whatever their compression and encoding."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from ...run.errors import UserError
from ...run.system.compression import UNREADABLE, decompressed
from ...run.system.encodings import as_utf8
from .clues import Clue
from .scanner import LogScanner

BLOCK_BYTES = 4 << 20
_OVERLAP_BYTES = 4096
# Found beside logs, and never logs themselves.
_NOT_LOGS = {
    *(".bin", ".distcp", ".idx", ".npy", ".pt", ".pyc", ".safetensors", ".so", ".sqsh"),
    *(".json", ".md", ".py", ".sbatch", ".sh", ".yaml", ".yml"),
}
_ZIP = b"PK\x03\x04"


def read_logs(paths: Iterable[Path]) -> tuple[list[Clue], list[str]]:
    """The clues in these files and folders, and a warning for each file not read to its end."""
    scanner, warnings = LogScanner(), []
    files = list(dict.fromkeys(chain.from_iterable(map(_files, paths))))
    for file in files:
        try:
            scanner.scan(str(file), _whole_lines(_chunks(file)))
        except UNREADABLE as error:
            reason = getattr(error, "strerror", None) or error
            warnings.append(f"could not read all of {file}: {reason}")
    clues = scanner.clues()
    if len(warnings) == len(files) and not clues:
        raise UserError("; ".join(warnings))
    return clues, warnings


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = sorted(p for p in path.rglob("*") if p.is_file() and p.suffix not in _NOT_LOGS)
    if not files:
        raise UserError(f"{path} holds no log files")
    return files


def _chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as raw:
        if raw.peek().startswith(_ZIP):
            raise OSError("it is a zip archive; unpack it first")
        yield from as_utf8(decompressed(raw), "replace")


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Blocks that end at a line's end. A line longer than a block comes in overlapping pieces."""
    pending = bytearray()
    try:
        for chunk in chunks:
            pending += chunk
            if len(pending) >= BLOCK_BYTES:
                end = pending.rfind(b"\n") + 1
                yield bytes(pending[: end or None])
                del pending[: end or -_OVERLAP_BYTES]
    except UNREADABLE:
        yield bytes(pending)
        raise
    yield bytes(pending)
