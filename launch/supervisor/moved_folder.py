"""Stops a run whose folder is moved while it trains, and takes its last checkpoint along.

The agents know the folder by its path. They would make it anew, and save where no journal is.
"""

import asyncio
import contextlib
import os

from ...run.directory import RunDirectory
from ...run.journal.reading import epochs
from ..waiting import in_thread
from .services import Services
from .shutdown import GracefulShutdown

_POLL_SECONDS = 1.0


class FolderWatch:
    """Holds the run's folder open, so that it can be found wherever it is moved to."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._descriptor = os.open(run.root, os.O_RDONLY | os.O_DIRECTORY)
        self._device = os.fstat(self._descriptor).st_dev
        self._moved = False

    async def stop_if_moved(self, services: Services, shutdown: GracefulShutdown) -> None:
        """Runs beside training, and returns once it has asked the run to stop."""
        while not await in_thread(self._is_gone):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        self._moved = True
        services.warn(f"{self._run.root} has been moved or deleted, so the run saves and stops")
        shutdown.request()

    def _is_gone(self) -> bool:
        """Whether the folder has gone. Storage that fails or is not mounted is waited out."""
        root = self._run.root
        with contextlib.suppress(OSError):
            if not epochs(self._run.journal):
                nearest = next(folder for folder in (root, *root.parents) if folder.exists())
                return nearest.stat().st_dev == self._device
        return False

    def take_checkpoints_along(self) -> str | None:
        """Moves what was saved under the old path to the run, or says why it cannot.

        Call it once nothing writes any more.
        """
        if not self._moved:
            return None
        checkpoints = self._run.checkpoints
        try:
            for step in checkpoints.steps():
                with contextlib.suppress(FileExistsError):
                    os.mkdir(checkpoints.folder.name, dir_fd=self._descriptor)
                inside = checkpoints.path(step).relative_to(self._run.root)
                os.rename(checkpoints.path(step), inside, dst_dir_fd=self._descriptor)
        except OSError as error:
            return (
                f"the last checkpoint is in {checkpoints.folder}, and cannot follow the run "
                f"({error.strerror}). Move it into the run's checkpoints folder before you resume"
            )
        return None

    def close(self) -> None:
        os.close(self._descriptor)
