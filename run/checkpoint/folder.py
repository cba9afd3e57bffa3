"""A run's checkpoints folder: writing, committing, listing, setting aside and pruning.

Each rank's shard is written into `pending/`. A commit adds the manifest and renames the save to
`step-N`, so a checkpoint appears whole or not at all.
"""

import os
import re
import secrets
import shutil
from collections.abc import Buffer, Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ..journal.unchecked import Gap
from ..settings.schema import Checkpoint
from ..system.files import is_there, names_in, sync_folder, write_atomically
from .snapshot import CHECKSUM_BYTES, VERSION, Damaged, Header, NewerFormat, checksum, is_intact
from .stored import (
    MANIFEST,
    Manifest,
    ShardEntry,
    StoredCheckpoint,
    checkpoint_name,
    map_file,
    shard_name,
)

# The marks: files in a checkpoint's folder, each of which keeps retention from removing it.
PIN = "pinned"
HOLD = "held"
KEPT = "kept"
# This one is in a checkpoint that a rollback has set aside, and says why.
SPOILED = "spoiled"


def _manifest_entry(shard: Path) -> ShardEntry:
    """Gives a shard's size and checksum.

    It reads the file and does not map it: a page fault on each of a thousand shards would hold the
    supervisor's GIL.
    """
    try:
        with shard.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            if size < CHECKSUM_BYTES:
                raise Damaged(f"{shard.name} is empty")
            file.seek(-CHECKSUM_BYTES, os.SEEK_END)
            return ShardEntry(size, checksum(file.read(CHECKSUM_BYTES)))
    except FileNotFoundError:
        raise Damaged(f"{shard.name} is missing") from None


def _ranks_of(save: Path) -> int:
    return Header.parse(map_file(save / shard_name(0))).index.ranks


class CheckpointFolder:
    """The checkpoints on disk, and the one source of truth for which of them exist.

    It remembers nothing, so each call asks the disk. When to commit and what to keep is decided by
    `CheckpointStore`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pending = folder / "pending"

    @classmethod
    def of_run(cls, run_dir: Path) -> "CheckpointFolder":
        return cls(run_dir / "checkpoints")

    def path(self, step: int) -> Path:
        return self.folder / checkpoint_name(step)

    def steps(self) -> list[int]:
        """Lists the committed steps, oldest first. It does not verify them."""
        names = (re.fullmatch(r"step-(\d+)", name) for name in names_in(self.folder))
        return sorted(int(name[1]) for name in names if name)

    def open(self, step: int) -> StoredCheckpoint:
        """Reads a checkpoint's manifest. Raises Damaged or NewerFormat."""
        return StoredCheckpoint(self.path(step), step)

    def pending_path(self, attempt: int, step: int) -> Path:
        """Gives a save's folder. Each attempt has its own, so stale ranks spoil no newer save."""
        return self._pending / f"attempt-{attempt}-step-{step}"

    def pending(self) -> list[tuple[int, int]]:
        """Lists the attempt and the step of each save that was begun and not committed."""
        names = (
            re.fullmatch(r"attempt-(\d+)-step-(\d+)", name) for name in names_in(self._pending)
        )
        return sorted((int(name[1]), int(name[2])) for name in names if name)

    def unreported_steps(self, node: str = "*") -> Path:
        """Gives the file for the steps that an agent could not report to a dead supervisor."""
        return self._pending / f"steps-{node}.json"

    def write_shard(self, attempt: int, step: int, rank: int, snapshot: Buffer) -> None:
        """Writes one rank's snapshot into a pending save. Raises Damaged if it is not intact."""
        if not is_intact(snapshot):
            raise Damaged(f"rank {rank}'s snapshot of step {step} fails its checksum in memory")
        folder = self.pending_path(attempt, step)
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / shard_name(rank), snapshot)

    def is_complete(self, attempt: int, step: int) -> bool:
        """Whether a pending save has every rank's shard. A shard appears whole or not at all."""
        folder = self.pending_path(attempt, step)
        if shard_name(0) not in (names := set(names_in(folder))):
            return False
        try:
            return names.issuperset(map(shard_name, range(_ranks_of(folder))))
        except Damaged:
            return False

    def commit(self, attempt: int, step: int, marks: Mapping[str, str] | None = None) -> int:
        """Makes a checkpoint of a complete save, and gives its bytes. Raises Damaged if not.

        `marks` are the names and texts of the files that keep it, which appear along with it.
        """
        folder, path = self.pending_path(attempt, step), self.path(step)
        shards = tuple(
            _manifest_entry(folder / shard_name(rank)) for rank in range(_ranks_of(folder))
        )
        for name, text in (marks or {}).items():
            (folder / name).write_text(text)
        for name in {PIN, HOLD, KEPT}.intersection(names_in(path)):  # the step was saved twice
            shutil.copyfile(path / name, folder / name)
        write_atomically(folder / MANIFEST, msgspec.json.encode(Manifest(VERSION, step, shards)))
        replaced = self._hide(path) if is_there(path) else None
        try:
            folder.rename(path)
        except OSError:
            if replaced:
                replaced.rename(path)
            raise
        sync_folder(self.folder)
        if replaced:
            shutil.rmtree(replaced, ignore_errors=True)
        return sum(shard.bytes for shard in shards)

    def discard(self, attempt: int, step: int) -> None:
        shutil.rmtree(self.pending_path(attempt, step), ignore_errors=True)

    def discard_all_pending(self) -> None:
        shutil.rmtree(self._pending, ignore_errors=True)

    @property
    def damaged(self) -> Path:
        return self.folder / "damaged"

    def reject(self, step: int, reason: str) -> str:
        """Moves a damaged checkpoint to where nothing loads or removes it. Gives a warning."""
        if not is_there(self.path(step)):
            return f"the checkpoint of step {step} has vanished from {self.folder}"
        aside = self.damaged / f"{checkpoint_name(step)}-{secrets.token_hex(3)}"
        aside.parent.mkdir(exist_ok=True)
        self.path(step).rename(aside)
        return f"the checkpoint of step {step} is damaged: {reason}. It was set aside as {aside}"

    def pin(self, step: int, reason: str) -> None:
        """Keeps a checkpoint from retention until the user removes the file."""
        write_atomically(self.path(step) / PIN, f"{reason}\n".encode())

    def unpin(self, step: int) -> None:
        (self.path(step) / PIN).unlink(missing_ok=True)

    def is_pinned(self, step: int) -> bool:
        return is_there(self.path(step) / PIN)

    def keep(self, step: int) -> None:
        """Marks a milestone that stays for good, whatever the settings later say."""
        (self.path(step) / KEPT).touch()

    def is_kept(self, step: int) -> bool:
        return is_there(self.path(step) / KEPT)

    def hold_path(self, step: int) -> Path:
        """Gives the file that exists for as long as a milestone's job needs the checkpoint."""
        return self.path(step) / HOLD

    def is_held(self, step: int) -> bool:
        return is_there(self.hold_path(step))

    def holder(self, step: int) -> bytes:
        """Gives the hold's content, which names the job's command once that has started."""
        try:
            return self.hold_path(step).read_bytes()
        except FileNotFoundError:
            return b""

    @property
    def rewound(self) -> Path:
        return self.folder / "rewound"

    def set_aside_after(self, step: int, name: str, spoiled: str = "") -> Path | None:
        """Moves later checkpoints and saves to where nothing loads or removes them.

        `spoiled` says why they must not be used, if that is so, in a file that goes with each.
        """
        later = [self.path(each) for each in self.steps() if each > step]
        later += [self.pending_path(*save) for save in self.pending() if save[1] > step]
        if not later:
            return None
        aside = self.rewound / name
        aside.mkdir(parents=True, exist_ok=True)
        for path in later:
            if spoiled:
                (path / SPOILED).write_text(f"{spoiled}\n")
            taken = is_there(aside / path.name)
            path.rename(aside / (f"{path.name}-{secrets.token_hex(3)}" if taken else path.name))
        sync_folder(self.folder)
        return aside

    def mark_spoiled(self, name: str, step: int, why: str) -> list[Path]:
        """Marks the checkpoints after `step` that were set aside under `name`, and gives them."""
        aside = sorted((self.rewound / name).glob("step-[0-9]*/"))
        later = [path for path in aside if int(re.split(r"\D+", path.name)[1]) > step]
        for path in later:
            (path / SPOILED).write_text(f"{why}\n")
        return later

    def prune(
        self, retention: Checkpoint, just_committed: int, spared: Container[int] = ()
    ) -> list[int]:
        """Removes the checkpoints that retention no longer keeps, and gives their steps.

        It counts back from `just_committed`, so a later checkpoint, which may be damaged, never
        pushes out an older one.
        """
        older = [step for step in self.steps() if step <= just_committed][: -retention.keep]
        unwanted = [step for step in older if step not in spared and not retention.is_kept(step)]
        removed = [step for step in unwanted if not self._must_stay(step)]
        for step in removed:
            shutil.rmtree(self._hide(self.path(step)))
        return removed

    def _must_stay(self, step: int) -> bool:
        """Whether a mark keeps the checkpoint, or it is a newer release's and not ours to judge."""
        if self.is_kept(step) or self.is_pinned(step) or self.is_held(step):
            return True
        try:
            self.open(step)
        except (NewerFormat, Damaged) as error:
            return isinstance(error, NewerFormat)
        return False

    def _hide(self, checkpoint: Path) -> Path:
        """Moves a checkpoint into `pending/`, so that a removal cut short leaves no half of one."""
        self._pending.mkdir(exist_ok=True)
        return checkpoint.rename(self._pending / f"removed-{secrets.token_hex(4)}")


@dataclass
class ListedCheckpoint:
    """One checkpoint as `outlast checkpoints` shows it. Its fields are those of the JSON."""

    step: int
    path: str
    pinned: bool
    held: bool
    kept: bool
    valid: bool = False
    bytes: int = 0
    problem: str | None = None
    checked: bool = False
    """Every node has passed a check for silent corruption after its last step in it."""
    checked_by_peers: bool = False
    """In those checks, every device was compared with another."""
    unchecked: list[Gap] = field(default_factory=list)
    """If a check has passed at its step or later, the steps in it that are still not covered."""
    spoiled: bool = False
    """A check has failed, and the run's next start will set it aside."""
    for_rollback: bool = False
    """It is kept because a failed check would go back to it."""


def list_checkpoints(checkpoints: CheckpointFolder) -> list[ListedCheckpoint]:
    """Verifies every checkpoint, which reads all their bytes, and describes each."""
    listing = []
    for step in checkpoints.steps():
        listed = ListedCheckpoint(
            step,
            str(checkpoints.path(step)),
            pinned=checkpoints.is_pinned(step),
            held=checkpoints.is_held(step),
            kept=checkpoints.is_kept(step),
        )
        try:
            checkpoint = checkpoints.open(step)
            checkpoint.verify()
            listed.valid = True
            listed.bytes = sum(shard.bytes for shard in checkpoint.manifest.shards)
        except (Damaged, OSError) as error:
            listed.problem = str(error)
        if listed.valid or is_there(checkpoints.path(step)):  # a live run may have just pruned it
            listing.append(listed)
    return listing
