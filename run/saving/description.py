"""The files beside a checkpoint's shards that make it usable without its run.

They are `run.json`, with the settings that describe the model and its training, and the run's
`data.json`, `tokenizer/` and `init_from/`. Those three are hard links where the file system allows,
so they take no room until the checkpoint is copied.
"""

import contextlib
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..checkpoint.stored import DESCRIPTION
from ..data.record import RECORD
from ..errors import UserError
from ..journal.events import Changed, Skipped
from ..pretrained.checkpoints import reading_description, with_checksums
from ..pretrained.copies import Copy
from ..pretrained.files import description_in
from ..pretrained.tokenizer_files import find_tokenizer, needs_no_network
from ..schedule import TrainingSchedule
from ..settings import Settings
from ..settings.data import BYTES
from ..settings.stored import upgraded
from ..system.files import is_file, is_folder, is_there, link_or_copy, write_atomically

# Checkpoints get passed around, so what goes into one is listed, and not what stays out.
_PUBLIC: dict[str, Any] = {
    "version": True,
    "run": {"seed"},
    "model": True,
    "data": True,
    "train": True,
    "optimizer": True,
    "parallel": True,
    "cluster": {"nodes", "min_nodes", "ranks_per_node"},
}
# Opening a checkpoint runs no code that it names, and writes to no place that it names.
_NEVER = {"train": "callbacks", "data": "cache"}


class _Description(msgspec.Struct):
    """The content of `run.json`, but for its checksums."""

    model: dict[str, Any]
    """The `model` section as it held at the checkpoint's step, which follows from the rest."""
    settings: dict[str, Any]
    edits: list[Changed | Skipped]
    version: Literal[1] = 1


def describe(folder: Path, step: int, schedule: TrainingSchedule) -> None:
    """Writes the description into a save's folder. It can be repeated, and may raise OSError."""
    settings, run = schedule.base, Path(schedule.base.run.dir)
    if is_there(run / RECORD):
        link_or_copy(run / RECORD, folder / RECORD)
    name, kept = settings.data.tokenizer, Copy.of_tokenizer(run)
    if name != BYTES and kept.origin == name:
        Copy.of_tokenizer(folder).replace(name, find_tokenizer(str(kept.folder)), link=True)
    elif name != BYTES and needs_no_network(name):
        with contextlib.suppress(UserError):  # prepared data trains without it, as an export says
            is_ours = name == str(kept.folder) and kept.origin is not None
            Copy.of_tokenizer(folder).replace(name, find_tokenizer(name), link=is_ours)
    source, kept = settings.model.init_from, Copy.of_source(run)
    if source is not None and kept.origin == source:
        Copy.of_source(folder).replace(source, description_in(kept.folder), link=True)
    edits = [
        msgspec.structs.replace(edit, by="", request="") if isinstance(edit, Changed) else edit
        for edit in schedule.edits
    ]
    public = _public(settings.model_dump(mode="json", include=_PUBLIC))
    described = _Description(schedule.at(step).model.model_dump(mode="json"), public, edits)
    as_read = msgspec.json.decode(msgspec.json.encode(described))
    content = msgspec.json.encode(with_checksums(folder, as_read, carried_files(folder)))
    write_atomically(folder / DESCRIPTION, msgspec.json.format(content))


def carried_files(folder: Path) -> list[str]:
    """Lists the files that go with `run.json`, by their paths from the checkpoint's folder."""
    copies = Copy.of_tokenizer(folder).folder, Copy.of_source(folder).folder
    paths = [folder / RECORD, *(path for copy in copies for path in copy.rglob("*"))]
    return sorted(str(path.relative_to(folder)) for path in paths if is_file(path))


def read_schedule(folder: Path) -> TrainingSchedule:
    """Gives the settings and edits that a checkpoint describes, with its folder as `run.dir`."""
    with reading_description(folder) as content:
        described = msgspec.convert(content, _Description)
        tree = _public(described.settings)
        tree["run"] = {**tree["run"], "dir": str(folder)}
        if is_folder(tokenizer := Copy.of_tokenizer(folder).folder):
            tree["data"]["tokenizer"] = str(tokenizer)
        return TrainingSchedule(Settings.model_validate(upgraded(tree)), described.edits)


def _public(tree: dict[str, Any]) -> dict[str, Any]:
    public = {name: section for name, section in tree.items() if name in _PUBLIC}
    for section, key in _NEVER.items():
        public[section] = {**public[section]}
        public[section].pop(key, None)
    return public
