"""A small file that the newest supervisor rewrites every second, to show that it is alive."""

import time
from pathlib import Path

import msgspec

from ..system.files import is_another, is_there, write_atomically
from ..system.outages import is_full
from ..system.processes import ProcessId
from ..system.small_files import read_json
from .reading import epoch_folder, epochs

PULSE = "pulse.json"
# Generous, since NFS caches attributes and hosts' clocks differ.
_REMOTE_SECONDS = 90
_FIRST_PULSE_SECONDS = 10

Ranks = dict[int, tuple[int, str]]
"""Each rank's last completed step and its phase."""


class Pulse(msgspec.Struct):
    """Who the supervisor is, when it last wrote, and where each of its ranks stands."""

    supervisor: ProcessId
    time: float
    ended: bool
    ranks: Ranks
    path: str = ""
    """Where it was written. A copy of it says nothing of the folder that it was copied to."""

    def is_live(self) -> bool:
        """Whether its supervisor still runs: by its process if that is here, or else by its age."""
        if self.ended:
            return False
        alive = self.supervisor.is_alive()
        return time.time() - self.time < _REMOTE_SECONDS if alive is None else alive


def read_pulse(journal: Path, epoch: int | None = None) -> Pulse | None:
    """Gives the pulse of this epoch, or else of the newest. None if it is missing or damaged."""
    return read_pulse_at(epoch_folder(journal, epoch or max(epochs(journal), default=0)) / PULSE)


def read_pulse_at(path: Path) -> Pulse | None:
    """Reads a pulse's file. A copy of one that was written elsewhere counts as ended."""
    try:
        pulse = read_json(path, Pulse)
    except (FileNotFoundError, ValueError):
        return None
    if pulse.path and is_another(Path(pulse.path).parent, path.parent):
        pulse.ended = True
    return pulse


def write_pulse(path: Path, writer: ProcessId, ended: bool, ranks: Ranks) -> None:
    """Replaces the pulse. On a full disk it overwrites the last in place, without the ranks."""
    pulse = Pulse(writer, time.time(), ended, ranks, str(path.absolute()))
    try:
        write_atomically(path, msgspec.json.encode(pulse), durable=False)
    except OSError as error:
        if not (is_full(error) and is_there(path)):
            raise
        pulse.ranks = {}
        with path.open("r+b") as file:
            file.write(msgspec.json.encode(pulse).ljust(path.stat().st_size))


def live_owner(journal: Path, epoch: int) -> str | None:
    """Describes the epoch's supervisor if it is still running."""
    pulse = read_pulse(journal, epoch)
    if pulse is None:
        age = time.time() - epoch_folder(journal, epoch).stat().st_mtime
        return "one that is just starting" if age < _FIRST_PULSE_SECONDS else None
    return f"pid {pulse.supervisor.pid} on {pulse.supervisor.host}" if pulse.is_live() else None
