"""A small file that the newest supervisor rewrites every second, to show that it is alive."""

import time
from pathlib import Path

import msgspec

from ..processes import ProcessId
from ..small_files import read_json
from .reading import epoch_folder, epochs

PULSE = "pulse.json"
# Generous, since NFS caches attributes and hosts' clocks differ.
_REMOTE_SECONDS = 90
_FIRST_PULSE_SECONDS = 10


class Pulse(msgspec.Struct):
    supervisor: ProcessId
    time: float
    ended: bool
    ranks: dict[int, tuple[int, str]]
    """Each rank's last completed step and its phase."""

    def is_live(self) -> bool:
        if self.ended:
            return False
        alive = self.supervisor.is_alive()
        return time.time() - self.time < _REMOTE_SECONDS if alive is None else alive


def read_pulse(journal: Path, epoch: int | None = None) -> Pulse | None:
    """Of this epoch, or of the newest."""
    folder = epoch_folder(journal, epoch or max(epochs(journal), default=0))
    try:
        return read_json(folder / PULSE, Pulse)
    except (FileNotFoundError, ValueError):
        return None


def live_owner(journal: Path, epoch: int) -> str | None:
    """Describes the epoch's supervisor if it is still running."""
    pulse = read_pulse(journal, epoch)
    if pulse is None:
        age = time.time() - epoch_folder(journal, epoch).stat().st_mtime
        return "one that is just starting" if age < _FIRST_PULSE_SECONDS else None
    return f"pid {pulse.supervisor.pid} on {pulse.supervisor.host}" if pulse.is_live() else None
