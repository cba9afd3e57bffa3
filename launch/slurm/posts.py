"""Keeps a few sentinels standing, whichever of them or of their nodes die."""

import math
import time
from collections.abc import Callable, Sequence

from ...run.system.logs import log
from ..waiting import in_thread
from .steps import JobStep

# One on the batch host, and three elsewhere.
_SENTINELS = 4
# A node whose sentinel keeps dying is tried ever more rarely.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 1800.0


class SentinelPool:
    def __init__(self, nodes: Sequence[str], home: str, start: Callable[[str], JobStep]) -> None:
        """`home` is the batch host, whose sentinel is there in case all the others die first."""
        self._nodes, self._home, self._start = nodes, home, start
        self._standing: dict[str, JobStep] = {}
        self._deaths = dict.fromkeys(nodes, 0)
        self._shunned_until = dict.fromkeys(nodes, 0.0)

    def give_up(self, node: str) -> None:
        if node != self._home:  # which is alive, whatever has become of its agent
            self._standing.pop(node, None)
            self._shunned_until[node] = math.inf

    async def fill(self) -> None:
        now = time.monotonic()
        for node in [node for node, step in self._standing.items() if step.has_exited(node)]:
            log.warning(f"the sentinel on {node} has died, and is replaced")
            del self._standing[node]
            pause = _FIRST_PAUSE_SECONDS * 2 ** min(self._deaths[node], 16)
            self._shunned_until[node] = now + min(pause, _LONGEST_PAUSE_SECONDS)
            self._deaths[node] += 1
        if len(self._standing) >= _SENTINELS:
            return
        usable = [node for node in self._nodes if self._shunned_until[node] <= now]
        away = [node for node in usable if node != self._home]
        # Far apart, so that the failure of one rack leaves some.
        spread = dict.fromkeys([*away[-1:], *away[len(away) // 2 :][:1], *away])
        free = sorted((n for n in spread if n not in self._standing), key=self._deaths.__getitem__)
        chosen = free[: _SENTINELS - 1 - len(self._standing.keys() - {self._home})]
        if self._home in usable and self._home not in self._standing:
            chosen.append(self._home)
        for node in chosen:
            step = await in_thread(self._start, node)  # it opens a log on shared storage
            if self._shunned_until[node] <= now:
                self._standing[node] = step
