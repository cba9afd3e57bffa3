"""Hands compiled kernels from node to node through the run's directory.

A spare has compiled nothing, and the whole job would wait while it did.
"""

import os
from pathlib import Path

from torch.distributed import Store

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import Notice
from ...run.link.client import ControlClient
from ...run.link.messages import JournalEvent
from ...run.runtime import kernel_cache
from ...run.settings import Settings
from ...run.system.timeouts import TimeLimit, in_background

# Beyond this, compiling is about as quick as waiting for the storage.
_FETCH_SECONDS = 15.0


class KernelHandover:
    """Fetches and publishes the archive of kernels for this node's pipeline stages.

    It does nothing on a CPU. An archive that cannot be read or written costs one warning.
    """

    def __init__(self, settings: Settings, client: ControlClient, store: Store) -> None:
        self._client = client
        self._store = store
        config, rank = client.assignment.config, client.assignment.rank
        self._folder = Path(os.environ[kernel_cache.FOLDER]) if config.device == "cuda" else None
        per_node = settings.cluster.ranks_per_node
        per_stage = config.ranks // settings.parallel.pipeline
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
        """Unpacks what a node in this place has compiled before. Call it before the warm-up."""
        if not (folder := self._folder):
            return
        # The agent has made the folder, but a site's cleaner may have removed it since.
        if not kernel_cache.claim(folder):
            raise UserError(
                f"{folder} is not this user's alone, and ranks would run the kernels in it. Run "
                "the same command again, which takes another folder. If its file system keeps no "
                "owners or modes, set TMPDIR to one that does."
            )

        def unpack() -> None:
            if self._archive.exists():
                kernel_cache.unpack(self._archive, folder)

        try:
            TimeLimit("the storage", _FETCH_SECONDS)(unpack)
        except Exception as error:  # zipfile raises many kinds for damage
            self._warn("read", str(error))

    def publish(self) -> None:
        """Has one node of each stage write its archive, in the background, after the warm-up."""
        if (folder := self._folder) and self._publishes:
            in_background(lambda: self._pack(folder), "kernels")

    def _pack(self, folder: Path) -> None:
        try:
            kernel_cache.pack(folder, self._archive)
        except Exception as error:
            self._warn("written", str(error))

    def _warn(self, done: str, reason: str) -> None:
        """Journals a warning, unless another rank of the attempt has already."""
        if self._store.add("kernel-handover-warnings", 1) == 1:
            text = (
                f"the compiled kernels in {self._archive} could not be {done} ({reason}). "
                "Training goes on, and a node that lacks them compiles its own"
            )
            self._client.send(JournalEvent(Notice("warning", text)))
