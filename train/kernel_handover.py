"""Hands compiled kernels from node to node through the run's directory.

A spare has compiled nothing, and the whole job would wait while it did.
"""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from torch.distributed import Store

from ..run.directory import RunDirectory
from ..run.errors import UserError
from ..run.journal.events import Notice
from ..run.link.base import ControlClient
from ..run.link.messages import JournalEvent
from ..run.runtime import kernel_cache
from ..run.settings import Settings

# Beyond this, compiling is about as quick as waiting for the storage.
_FETCH_SECONDS = 15.0


class KernelHandover:
    """Does nothing on a CPU. An archive that cannot be read or written costs one warning."""

    def __init__(self, settings: Settings, link: ControlClient, store: Store) -> None:
        self._link, self._store = link, store
        config, rank = link.assignment.config, link.assignment.rank
        self._folder = Path(os.environ[kernel_cache.FOLDER]) if config.device == "cuda" else None
        per_node, per_stage = (
            settings.cluster.ranks_per_node,
            config.ranks // settings.parallel.pipeline,
        )
        # Inductor compiles for each GPU of a node apart, so an archive is a whole node's.
        stages = [
            (first // per_stage, (first + per_node - 1) // per_stage)
            for first in range(0, config.ranks, per_node)
        ]
        first, last = own = stages[rank // per_node]
        self._publishes = rank == stages.index(own) * per_node
        name = f"{kernel_cache.shape_key(settings)}-user-{os.getuid()}-stages-{first}-{last}.zip"
        self._archive = RunDirectory.of(settings).cache / "kernels" / name

    def fetch(self) -> None:
        """Before the warm-up: takes what a node in this place has compiled before."""
        if not (folder := self._folder):
            return
        # Again, because a site's cleaner may have removed the folder since the agent made it.
        if not kernel_cache.claim(folder):
            raise UserError(
                f"{folder} is not this user's alone, and ranks would run the kernels in it. Run "
                "the same command again, which takes another folder. If its file system keeps no "
                "owners or modes, set TMPDIR to one that does."
            )

        def unpack() -> None:
            if self._archive.exists():
                kernel_cache.unpack(self._archive, folder)

        reader = self._start(unpack, "read")
        reader.join(_FETCH_SECONDS)
        if reader.is_alive():
            self._warn("read", f"no answer in {_FETCH_SECONDS:g} s")

    def publish(self) -> None:
        """Once all ranks have warmed up. One node for each stage writes, in the background."""
        if (folder := self._folder) and self._publishes:
            self._start(lambda: kernel_cache.pack(folder, self._archive), "written")

    def _start(self, work: Callable[[], None], done: str) -> threading.Thread:
        def attempt() -> None:
            try:
                work()
            except Exception as error:  # zipfile raises many kinds for damage
                self._warn(done, str(error))

        thread = threading.Thread(target=attempt, name="kernels", daemon=True)
        thread.start()
        return thread

    def _warn(self, done: str, reason: str) -> None:
        if self._store.add("kernel-handover-warnings", 1) == 1:
            text = (
                f"the compiled kernels in {self._archive} could not be {done} ({reason}). "
                "Training goes on, and a node that lacks them compiles its own"
            )
            self._link.send(JournalEvent(Notice("warning", text)))
