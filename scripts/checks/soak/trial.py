"""Takes one run through its plan, and notes what was done to it and what was seen."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import psutil

from outlast.run.journal import events as ev

from .faults import CORRUPTION, KINDS, Aim, NoTarget
from .leaks import Reading, read_holdings
from .plan import NODE_SECONDS, Burst, Fault, Plan
from .sites import Missed, Site, Status

_POLL_SECONDS = 0.05
_LIVENESS_SECONDS = 1.0
_STUCK_SECONDS = 420
_EXIT_SECONDS = 90

interrupted = threading.Event()


@dataclass
class Hit:
    kind: str
    node: str | None
    company: str
    began: float
    ended: float
    on_home: bool
    """The supervisor ran on that node."""


@dataclass
class Notes:
    """Times are Unix times by the soak's own clock."""

    hits: list[Hit] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    asked: float = 0.0
    began: float = 0.0
    """The run's own clock starts between these two: `submit` takes seconds on a busy machine."""
    unfinished: float = 0.0
    finished: float = 0.0
    """It ends between these two looks."""
    idle_seconds: float = 0.0
    """In which the run was seen not to be training."""
    survivors: list[str] = field(default_factory=list)


class Trial:
    def __init__(self, plan: Plan, site: Site, say: Callable[[str], None]) -> None:
        self._plan, self._site, self._say, self.notes = plan, site, say, Notes()
        self._healers: list[threading.Timer] = []
        self._furthest = 0

    def run(self) -> None:
        with self._site.running() as self.notes.asked:
            self.notes.began = self._looked_at = self._moved_at = self._alive_at = time.time()
            try:
                for burst in self._plan.bursts:
                    status = self._until_training(max(burst.step, self._furthest + 3))
                    self.notes.readings += read_holdings(self._site, status)
                    self._strike(burst)
                self._until(lambda status: False)
            finally:
                for healer in self._healers:
                    healer.join()
            self._await_exit()
        self.notes.hits += [
            Hit(CORRUPTION, fired.device[0], "singly", fired.t, self.notes.finished, on_home=False)
            for fired in self._site.run.events(ev.FaultFired)
            if fired.device
        ]

    def _strike(self, burst: Burst) -> None:
        attempt = self._site.status()["attempt"]
        moments: dict[str, Callable[[Status], object]] = {
            "training": lambda status: True,
            "recovering": lambda status: (
                status["state"] in ("recovering", "starting")
                and any(node["role"] != "excluded" for node in status["nodes"])
            ),
            "restoring": lambda status: status["attempt"] > attempt and status["ranks"],
        }
        for moment, has_come in moments.items():
            faults = [fault for fault in burst.faults if fault.moment == moment]
            if not faults:
                continue
            # The moment never comes if only a spare or a standby was hit.
            passed = self._furthest + 15
            status = self._until(lambda now, c=has_come, p=passed: c(now) or now["step"] > p)
            landed = [self._cause(fault, status, fault is burst.faults[0]) for fault in faults]
            hits = [hit for hit in landed if hit]
            for hit in hits:
                if status["state"] == "training":
                    hit.company = "together" if len(hits) > 1 or self._is_ailing() else "singly"
                place = f" on {hit.node}" if hit.node else ""
                self._say(f"step {status['step']}, {hit.company}: {hit.kind}{place}")
            self.notes.hits += hits

    def _is_ailing(self) -> bool:
        """Whether an earlier fault still lasts, or may not have been noticed yet."""
        return any(
            hit.ended + NODE_SECONDS * KINDS[hit.kind].halts > time.time()
            for hit in self.notes.hits
        )

    def _cause(self, fault: Fault, status: Status, opens_burst: bool) -> Hit | None:
        # After the last step, a stall would hold back the very event that says when the run ended.
        is_ending = fault.kind == "stall the disk" and status["step"] > self._plan.steps - 10
        if status["state"] == "finished" or is_ending:
            return None
        aim = Aim(self._site, status, random.Random(fault.seed), spares_too=not opens_burst)
        began, lasting = time.time(), KINDS[fault.kind].cause(aim)
        try:
            node = next(lasting)
        except (NoTarget, psutil.NoSuchProcess, FileNotFoundError):
            return None
        self._heal_after(fault.seconds, lasting)
        on_home = node is not None and node == self._site.home()
        return Hit(fault.kind, node, "in recovery", began, time.time() + fault.seconds, on_home)

    def _heal_after(self, seconds: float, lasting: Iterator[object]) -> None:
        self._healers.append(threading.Timer(seconds, next, [lasting, None]))
        self._healers[-1].start()

    def _until_training(self, step: int) -> Status:
        return self._until(lambda now: now["state"] == "training" and now["step"] >= step)

    def _until(self, condition: Callable[[Status], object]) -> Status:
        """Or until the run has finished."""
        while (status := self._look())["state"] != "finished" and not condition(status):
            time.sleep(_POLL_SECONDS)
        return status

    def _look(self) -> Status:
        if interrupted.is_set():
            raise KeyboardInterrupt
        site, now = self._site, time.time()
        if over := now - self._alive_at > _LIVENESS_SECONDS:
            self._alive_at, over = now, site.is_over()
        status = site.status()
        if status["state"] == "finished":
            self.notes.finished = self.notes.finished or time.time()
            return status
        self.notes.unfinished = now
        if over:
            raise Missed(f"it ended as {status['state']}: {status['reason']}")
        journal_is_behind = site.is_stalled or (site.disk / "filler").exists()
        if status["state"] != "training" and not journal_is_behind:
            self.notes.idle_seconds += min(now - self._looked_at, 2 * _POLL_SECONDS)
        self._looked_at = now
        if status["step"] > self._furthest:
            self._furthest, self._moved_at = status["step"], now
        if now - self._moved_at > _STUCK_SECONDS:
            raise Missed(f"no new step in {_STUCK_SECONDS} s; it is {status['state']}")
        return status

    def _await_exit(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._site.run.processes() and time.monotonic() < deadline:
            time.sleep(_LIVENESS_SECONDS / 4)
        for process in self._site.run.processes():
            with contextlib.suppress(psutil.Error):
                self.notes.survivors.append(f"{process.status()}: {' '.join(process.cmdline())}")
