"""Keeps the history on disk, as one file for each record. None changes, so writers need no lock."""

import os
import secrets
from pathlib import Path

import msgspec

from ...run.errors import UserError
from ...run.system.files import write_atomically
from ...run.system.paths import absolute
from ...run.system.small_files import read_json
from .records import NodeRecord


def default_history_folder() -> Path:
    """Gives OUTLAST_HISTORY, or else a folder in the user's state directory."""
    if chosen := os.environ.get("OUTLAST_HISTORY"):
        try:
            return Path(absolute(chosen))
        except ValueError as error:
            raise UserError(f"OUTLAST_HISTORY={chosen}: {error}") from None
    # The XDG specification says to ignore a relative path.
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local/state") / "outlast/nodes"


def write_record(folder: Path, record: NodeRecord) -> None:
    """Adds a record. Raises OSError, or ValueError for one that could not be read back."""
    content = msgspec.json.encode(record)
    try:
        msgspec.json.decode(content, type=NodeRecord)
    except msgspec.ValidationError as error:
        raise ValueError(f"not a valid record for node {record.node!r}: {error}") from None
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{record.time:.0f}-{record.node[:64]}-{record.kind}-{secrets.token_hex(6)}.json"
    write_atomically(folder / name, content + b"\n")


def read_records(folder: Path) -> tuple[list[NodeRecord], list[str]]:
    """Gives the records, and a line for each file that it skipped. May raise OSError."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix == ".json")
    except FileNotFoundError:
        return [], []
    records, skipped = [], []
    for path in paths:
        try:
            records.append(read_json(path, NodeRecord))
        except (OSError, ValueError) as error:
            skipped.append(f"skipped {path}, which is damaged or from a newer Outlast: {error}")
    return records, skipped
