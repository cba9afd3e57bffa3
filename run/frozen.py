"""A run's code and settings, frozen in a numbered folder so that later edits cannot reach them."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import msgspec

from .callbacks import users_modules
from .checkpoint.snapshot import VERSION as SNAPSHOT_VERSION
from .directory import RunDirectory
from .errors import UserError
from .journal.reading import read_state
from .link import messages as link
from .pretrained.copies import load_stored_settings
from .schedule.values import dotted
from .settings import Settings, store_settings
from .settings.loading import checked, read_tree, section_of
from .settings.stored import FROZEN, SETTINGS
from .system.files import is_file, write_atomically
from .system.software import CODE, PACKAGES, source_hashes
from .user_code.copies import write_copies

_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


class Origin(msgspec.Struct):
    """How a folder came to be frozen. It is private, since a script's arguments may hold tokens."""

    script: list[str]
    """The workload's command."""
    working_folder: str
    python: str
    software: dict[str, str]
    """The hashes of the frozen code, and of a user's script and modules."""
    interface: str
    """What `interface` gives in the frozen code."""
    replaces: int | None = None
    """For a restart, the folder whose settings it began with."""
    version: Literal[1] = 1

    @classmethod
    def here(cls, script: Sequence[str]) -> "Origin":
        """Describes what this process would freeze."""
        hashes = source_hashes(script)
        return cls(list(script), str(Path.cwd()), sys.executable, hashes, interface())


@dataclass(frozen=True)
class FrozenRun:
    """A numbered folder in `jobs/`, with Outlast's code, the settings and a user's code."""

    folder: Path

    @classmethod
    def numbered(cls, run: RunDirectory, number: int) -> Self:
        return cls(run.jobs / f"{number:04d}")

    @classmethod
    def next_of(cls, run: RunDirectory) -> Self:
        """Gives the run's next folder, which does not exist until it is frozen.

        The journal still names folders that were deleted, so their numbers are not used again.
        """
        named = read_state(run.journal).newest_submission or 0
        return cls.numbered(run, max([named, *(int(each.name) for each in run.frozen())]) + 1)

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def code(self) -> Path:
        """The folder that leads PYTHONPATH."""
        return self.folder / "code"

    @property
    def modules(self) -> Path:
        """The folder with the user's callbacks, and the modules that they or a script import."""
        return self.folder / "modules"

    def script_text(self, script: Sequence[str]) -> Path | None:
        """Gives where the copy of a user's script lies. A module that `-m` names has none."""
        if not script or script[0] == "-m":
            return None
        return self.folder / "script" / Path(script[0]).name

    def read_settings(self) -> Settings:
        return load_stored_settings(self.folder / SETTINGS)

    def read_known_settings(self) -> Settings:
        """Gives the settings without any that this code lacks, as a later submission's may have."""
        tree = read_tree(str(self.folder / SETTINGS))
        for name, known in Settings().model_dump(mode="json").items():
            if isinstance(known, dict):
                tree[name] = {k: v for k, v in section_of(tree, name).items() if k in known}
        return checked({name: tree[name] for name in tree.keys() & Settings.model_fields.keys()})

    def read_origin(self) -> Origin:
        try:
            return msgspec.json.decode((self.folder / FROZEN).read_bytes(), type=Origin)
        except (OSError, msgspec.MsgspecError) as error:
            raise UserError(f"{self.folder / FROZEN} cannot be read: {error}") from None

    def freeze(
        self, settings: Settings, script: Sequence[str], origin: Origin | None = None
    ) -> None:
        """Creates the folder, which only its owner can write to. A failure leaves nothing."""
        try:
            self.folder.mkdir(parents=True)
            try:
                self._fill(settings, origin or Origin.here(script))
                for path, found in self._contents():
                    if found.st_mode & _WRITABLE_BY_OTHERS:
                        path.chmod(stat.S_IMODE(found.st_mode) & ~_WRITABLE_BY_OTHERS)
            except BaseException:
                self.remove()
                raise
        except OSError as error:
            raise UserError(f"cannot freeze the code in {self.folder}: {error}") from None

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def refuse_unless_mine(self) -> None:
        """Raises UserError if anyone but this user could have put something in the folder."""
        for path, found in self._contents():
            # A link has every permission, and so is refused too.
            if found.st_uid != os.geteuid() or found.st_mode & _WRITABLE_BY_OTHERS:
                raise UserError(f"{path} can be written by others than the run's owner")

    def _fill(self, settings: Settings, origin: Origin) -> None:
        copy_code(self.code)
        store_settings(self.folder, settings)
        if (copy := self.script_text(origin.script)) and is_file(file := Path(origin.script[0])):
            copy.parent.mkdir()
            write_atomically(copy, file.read_bytes(), private=True)
        if (modules := users_modules(settings, origin.script)).found:
            write_copies(self.modules, modules.found)
            origin.software |= modules.software()
        write_atomically(self.folder / FROZEN, msgspec.json.encode(origin), private=True)

    def _contents(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in (self.folder, *self.folder.rglob("*")):
            yield path, path.lstat()


def remove_repeated_code(run: RunDirectory, newest: FrozenRun) -> None:
    """Removes earlier local starts' copies of the code that `newest` has too.

    So a run grows by one copy for each version of the code, and not for each start. A Slurm job's
    folder stays whole, since a job may still run it.
    """
    code = newest.read_origin().software["code"]
    for folder in set(run.frozen()) - {newest.folder, *run.submissions()}:
        earlier = FrozenRun(folder)
        with contextlib.suppress(UserError):  # another user's, or one that a kill cut short
            if earlier.read_origin().software.get("code") == code:
                shutil.rmtree(earlier.code, ignore_errors=True)


def copy_code(folder: Path) -> None:
    """Copies Outlast into a folder that can then lead PYTHONPATH."""
    copy = folder.resolve()

    def is_no_code(path: Path) -> bool:
        # Editors and Python write drafts under such names, which may be gone in a moment.
        is_draft = path.name.startswith(".") or ".pyc." in path.name
        # A run's folder may lie among the code, if it was started from there.
        is_a_run = path.is_dir() and is_file(path / SETTINGS) and (path / "journal").is_dir()
        return is_draft or is_a_run or (path.is_dir() and copy.is_relative_to(path.resolve()))

    def ignore(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if is_no_code(Path(parent, name))]

    for package in PACKAGES:
        shutil.copytree(CODE / package, folder / "outlast" / package, ignore=ignore)
    # A regular package hides the installed one, where a namespace would merge with it.
    (folder / "outlast/__init__.py").touch()


@functools.cache
def interface() -> str:
    """Gives a hash of what ranks and agents must agree on: messages, settings and snapshots."""
    _, types = msgspec.json.schema_components([link.FromRank, link.ToRank, link.Wake])
    messages = {name: {**each, "description": None} for name, each in types.items()}
    agreed = [messages, sorted(dotted(Settings())), SNAPSHOT_VERSION]
    return hashlib.sha256(json.dumps(agreed, sort_keys=True).encode()).hexdigest()[:12]
