"""A run's checkpoints folder: writing, committing, setting aside and retention."""

import os
import re
import secrets
import shutil
from collections.abc import Buffer
from pathlib import Path

import msgspec

from ..files import names_in, sync_folder, write_atomically
from ..settings.schema import Checkpoint
from .snapshot import CHECKSUM_BYTES, VERSION, Damaged, Header, checksum, is_intact
from .stored import (
    MANIFEST,
    Manifest,
    Shard,
    StoredCheckpoint,
    checkpoint_name,
    map_file,
    shard_name,
)

PIN = "pinned"
HOLD = "held"


def _listed(shard: Path) -> Shard:
    """Read, not mapped: a page fault on each of a thousand would hold the supervisor's GIL."""
    try:
        with shard.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            if size < CHECKSUM_BYTES:
                raise Damaged(f"{shard.name} is empty")
            file.seek(-CHECKSUM_BYTES, os.SEEK_END)
            return Shard(size, checksum(file.read(CHECKSUM_BYTES)))
    except FileNotFoundError:
        raise Damaged(f"{shard.name} is missing") from None


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pending = folder / "pending"

    def path(self, step: int) -> Path:
        return self.folder / checkpoint_name(step)

    def steps(self) -> list[int]:
        """Committed steps, oldest first."""
        names = (re.fullmatch(r"step-(\d+)", name) for name in names_in(self.folder))
        return sorted(int(name[1]) for name in names if name)

    def open(self, step: int) -> StoredCheckpoint:
        checkpoint = StoredCheckpoint(self.path(step))
        if checkpoint.manifest.step != step or not checkpoint.ranks:
            raise Damaged(f"{MANIFEST} does not describe step {step}")
        return checkpoint

    def pending_path(self, attempt: int, step: int) -> Path:
        """Each attempt writes to its own folders, so stale ranks cannot spoil a newer save."""
        return self._pending / f"attempt-{attempt}-step-{step}"

    def pending(self) -> list[tuple[int, int]]:
        """Attempt and step of each save that was begun and not committed."""
        names = (
            re.fullmatch(r"attempt-(\d+)-step-(\d+)", name) for name in names_in(self._pending)
        )
        return sorted((int(name[1]), int(name[2])) for name in names if name)

    def last_words(self, node: str = "*") -> Path:
        """Where an agent that has lost its supervisor leaves the steps that it could not report."""
        return self._pending / f"steps-{node}.json"

    def write_shard(self, attempt: int, step: int, rank: int, snapshot: Buffer) -> None:
        if not is_intact(snapshot):
            raise Damaged(f"rank {rank}'s snapshot of step {step} fails its checksum in memory")
        folder = self.pending_path(attempt, step)
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / shard_name(rank), snapshot)

    def commit(self, attempt: int, step: int, held: bool = False) -> int:
        """Makes a checkpoint of a complete save, and gives its bytes. Raises Damaged if not."""
        folder = self.pending_path(attempt, step)
        ranks = Header.parse(map_file(folder / shard_name(0))).index.ranks
        shards = tuple(_listed(folder / shard_name(rank)) for rank in range(ranks))
        if held:
            (folder / HOLD).touch()
        write_atomically(folder / MANIFEST, msgspec.json.encode(Manifest(VERSION, step, shards)))
        replaced = self._hide(self.path(step)) if self.path(step).exists() else None
        folder.rename(self.path(step))
        sync_folder(self.folder)
        if replaced:
            shutil.rmtree(replaced)
        return sum(shard.bytes for shard in shards)

    def discard(self, attempt: int, step: int) -> None:
        shutil.rmtree(self.pending_path(attempt, step), ignore_errors=True)

    def discard_all_pending(self) -> None:
        shutil.rmtree(self._pending, ignore_errors=True)

    def reject(self, step: int, reason: str) -> str:
        """Moves a damaged checkpoint to where nothing loads or removes it, and says so."""
        aside = self.folder / "damaged" / f"{checkpoint_name(step)}-{secrets.token_hex(3)}"
        aside.parent.mkdir(exist_ok=True)
        self.path(step).rename(aside)
        return f"the checkpoint of step {step} is damaged: {reason}. It was set aside as {aside}"

    def pin(self, step: int, reason: str) -> None:
        """Keeps a checkpoint from retention until the user removes the file."""
        write_atomically(self.path(step) / PIN, f"{reason}\n".encode())

    def unpin(self, step: int) -> None:
        (self.path(step) / PIN).unlink(missing_ok=True)

    def is_pinned(self, step: int) -> bool:
        return (self.path(step) / PIN).exists()

    def hold_path(self, step: int) -> Path:
        """While this file exists, a milestone's job needs the checkpoint."""
        return self.path(step) / HOLD

    def is_held(self, step: int) -> bool:
        return self.hold_path(step).exists()

    @property
    def rewound(self) -> Path:
        return self.folder / "rewound"

    def set_aside_after(self, step: int, name: str) -> Path | None:
        """Moves later checkpoints and saves to where nothing loads or removes them."""
        later = [self.path(each) for each in self.steps() if each > step]
        later += [self.pending_path(*save) for save in self.pending() if save[1] > step]
        if not later:
            return None
        aside = self.rewound / name
        aside.mkdir(parents=True, exist_ok=True)
        for path in later:
            taken = (aside / path.name).exists()
            path.rename(aside / (f"{path.name}-{secrets.token_hex(3)}" if taken else path.name))
        sync_folder(self.folder)
        return aside

    def prune(self, retention: Checkpoint, just_committed: int) -> list[int]:
        """Removes what retention no longer keeps. Only a fresh commit pushes older ones out."""
        older = [step for step in self.steps() if step <= just_committed][: -retention.keep]
        removed = [
            step
            for step in older
            if not (retention.is_kept(step) or self.is_pinned(step) or self.is_held(step))
        ]
        for step in removed:
            shutil.rmtree(self._hide(self.path(step)))
        return removed

    def _hide(self, checkpoint: Path) -> Path:
        """A kill halfway through a removal must not leave what looks like a checkpoint."""
        self._pending.mkdir(exist_ok=True)
        return checkpoint.rename(self._pending / f"removed-{secrets.token_hex(4)}")
