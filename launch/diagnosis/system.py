"""Evidence from the kernel and from Slurm's controller.

Those logs span months and many jobs, so a line counts only if something ties it to this failure.
"""

import math
from dataclasses import replace

from ...run.causes import Cause
from ..xid import RECOVERY_ACTION, Xid, parse_xid
from .case import KILLED, Case, Finding, ending
from .clues import Clue, Role

# A health event is taken as the cause from ten minutes before a failure to five minutes after.
_BEFORE, _AFTER = 600, 300
_LONGEST_TIMEOUT = 1800
_NEAR = 60
_CONTROLLER_DELAY = 900  # Slurm takes minutes to declare a node dead
_STALE_UPTIME = 3600


class SystemLogs:
    def __init__(self, case: Case) -> None:
        self._case, self._timeline, self._places = case, case.timeline, case.places
        everything = self._timeline.everything
        self._clues = [clue for clue in everything if clue.role is Role.SYSTEM]
        self._reloads = {c.file: c.line for c in everything if c.rule.name == "driver loaded"}
        self._uptimes = {
            c.file: c.number("uptime") for c in everything if c.rule.name == "last line"
        }
        self._no_job_log = not (case.failures or self._timeline.last_step or self._timeline.stops)
        self._no_job_log &= not self._timeline.named("finished")
        self._start, self._end = self._window()
        self._symptoms = case.symptoms + [c for c in case.hardware if c.rule.cause != "node_lost"]
        self._symptom_hosts = {self._places.host(clue) for clue in self._symptoms}

    def broken_gpus(self) -> Finding | None:
        """On each host the first fatal error is the cause, and the later ones its effects."""
        first: dict[str | None, Clue] = {}
        fatal = [clue for clue in self._clues if _is_fatal(clue) and self._caused_failure(clue)]
        for clue in sorted(fatal, key=_is_recovery_action):
            first.setdefault(self._places.host(clue), clue)
        if not first:
            return None
        gpus = {h: c for h, c in first.items() if _cause(c) == "gpu_hardware"}
        certain = {h: c for h, c in gpus.items() if not _is_recovery_action(c)}
        links = {h: c for h, c in first.items() if h not in gpus}
        chosen = certain or links or gpus
        clues = list(chosen.values())
        symptoms = [c for c in self._symptoms if self._places.host(c) in (*chosen, None)]
        nodes = [host for host in chosen if host]
        note = f"{xid}." if (xid := parse_xid(clues[0].text)) else ""
        finding = Finding(
            _cause(clues[0]), clues + symptoms, self._case.initiator(symptoms), nodes, note
        )
        if chosen is links and len(links) > 1:
            return replace(
                finding, nodes=[], note="Several nodes lost NVLink at once: check their switch."
            )
        return finding

    def xids(self, codes: set[int], host: str | None) -> list[Clue]:
        """This host's recent Xids with these codes."""
        return [
            clue
            for clue in self._clues
            if (xid := parse_xid(clue.text))
            and xid.code in codes
            and host in (None, self._places.host(clue))
            and self._is_recent(clue)
        ]

    def recent(self, name: str) -> list[Clue]:
        return [c for c in self._clues if c.rule.name == name and self._is_recent(c)]

    def oom_kills(self) -> list[Clue]:
        killed = any(ending(death) in KILLED for death in self._case.exits)
        return [c for c in self.recent("oom killer") if killed or c.time or self._no_job_log]

    def lost_nodes(self) -> tuple[list[Clue], list[str]]:
        """The controller speaks of the whole cluster: keep what concerns this job or its hosts."""
        jobs = {c.facts["job"] for c in self._timeline.current if "job" in c.facts}
        clues = self.recent("host failed")
        nodes = [host for clue in clues for host in self._places.hosts(clue)]
        for clue in self._clues:
            if "hosts" not in clue.facts or not self._is_recent(clue, _CONTROLLER_DELAY):
                continue
            hosts = self._places.hosts(clue)
            if clue.facts.get("job") not in jobs:
                # A mere "not responding" passes, as often as not.
                ours = (
                    self._places.job_hosts
                    if "job" in clue.facts or not self._case.explained
                    else ()
                )
                hosts = [host for host in hosts if host in ours]
            if hosts:
                clues.append(clue)
                nodes += hosts
        return clues, nodes

    def _caused_failure(self, clue: Clue) -> bool:
        if self._places.host(clue) in self._symptom_hosts - {None} and not self._is_repaired(clue):
            # A broken GPU stays broken, but one that has since finished steps was not broken.
            stamp = self._timeline.stamp(clue)
            unused_since = self._timeline.last_step is None
            return self._is_recent(clue) or (unused_since and (stamp is None or stamp < self._end))
        if not self._is_recent(clue):
            return False
        rivals = self._case.faults + self._case.exceptions
        if not self._case.failures:
            rivals = [s for s in self._timeline.stops[:1] if not self._timeline.stalled_before(s)]
        if not rivals or None in self._symptom_hosts:
            return True
        # Against another explanation, it must lie between the last step and that explanation.
        stamp, last_step = self._timeline.stamp(clue), self._timeline.last_step_time
        rival = min(map(self._timeline.when, rivals))
        return (
            stamp is not None and last_step is not None and last_step <= stamp <= rival < math.inf
        )

    def _is_recent(self, clue: Clue, after: float = _AFTER) -> bool:
        stamp = self._timeline.stamp(clue)
        if stamp is not None and math.isfinite(self._end):
            return self._start <= stamp <= self._end + after
        if self._is_repaired(clue) or not (
            self._case.failures or self._timeline.stops or self._no_job_log
        ):
            return False
        uptime, latest = clue.number("uptime"), self._uptimes.get(clue.file)
        return uptime is None or latest is None or latest - uptime < _STALE_UPTIME

    def _is_repaired(self, clue: Clue) -> bool:
        """Whether the host has since rebooted, or reloaded its driver."""
        return clue.line < self._reloads.get(clue.file, 0)

    def _window(self) -> tuple[float, float]:
        """From the last step to the first sign of failure."""
        timeline = self._timeline
        signs = self._case.failures + timeline.stops
        first = min(map(timeline.when, signs), default=math.inf)
        if timeline.last_step_time is not None:
            # A log that just breaks off has no sign of failure.
            end = first if math.isfinite(first) else timeline.last_step_time + _LONGEST_TIMEOUT
            return timeline.last_step_time - _NEAR, end
        return first - _BEFORE - (_LONGEST_TIMEOUT if self._case.waits else 0), first


def _xid(clue: Clue) -> Xid | None:
    return parse_xid(clue.text) if clue.rule.name == "xid" else None


def _is_fatal(clue: Clue) -> bool:
    if clue.rule.name == "xid":
        return bool((xid := _xid(clue)) and xid.verdict.excludes)
    return clue.rule.cause == "gpu_hardware"


def _is_recovery_action(clue: Clue) -> bool:
    return bool((xid := _xid(clue)) and xid.code == RECOVERY_ACTION)


def _cause(clue: Clue) -> Cause:
    return xid.verdict.cause if (xid := _xid(clue)) else "gpu_hardware"
