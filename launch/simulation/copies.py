"""Which steps a simulated run could go back to."""

from collections.abc import Sequence
from typing import Literal

from ..policy.snapshots import choose_buddies
from .faults import Fault
from .stretch import Stretch


class Copies:
    def __init__(self) -> None:
        self.disk = self.memory = 0
        self._active: Sequence[str] = ()
        self._spares: Sequence[str] = ()
        self._lost: set[str] = set()

    @property
    def newest(self) -> tuple[int, Literal["start", "memory", "disk"]]:
        if self.memory and self.memory >= self.disk:
            return self.memory, "memory"
        return self.disk, "disk" if self.disk else "start"

    def placed_on(self, active: Sequence[str], spares: Sequence[str]) -> None:
        self._active, self._spares, self._lost = active, list(spares), set()

    def made_during(self, stretch: Stretch, faults: Sequence[Fault]) -> None:
        """An agent finishes its copies after its ranks have died, unless its node is lost too."""
        until, costs, every = faults[0].at, stretch.costs, stretch.intervals
        lost = any(fault.cause == "node_lost" for fault in faults)
        self.disk = max(self.disk, stretch.newest_copy(every.disk, until, costs.write * lost))
        if every.memory:
            lag = costs.buddy * lost
            made = [stretch.newest_copy(each, until, lag) for each in (every.memory, every.disk)]
            self.memory = max(self.memory, *made)

    def suffer(self, faults: Sequence[Fault]) -> None:
        self._lost.update(fault.node for fault in faults if fault.cause == "node_lost")
        if self.memory and len(self._lost) >= min(len(self._active), 2):
            switches = dict.fromkeys([*self._active, *self._spares])
            buddies = choose_buddies(self._active, self._spares, switches)
            holders = self._lost.intersection(self._active)
            if any(buddies.get(node, node) in self._lost for node in holders):
                self.memory = 0

    def flush(self) -> bool:
        """Moves the memory's step to the disk, and says whether there was anything to write."""
        newer = self.memory > self.disk
        self.disk, self.memory = max(self.disk, self.memory), 0
        return newer
