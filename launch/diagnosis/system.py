"""Evidence from the kernel and from Slurm's controller.

Those logs span months and many jobs, so a line counts only if something ties it to this failure.
That is usually its time: from the last step until five minutes after the failure. If no step ran,
an older line counts if a rank met a GPU error on that host and the driver was not reloaded since.
A line stamped only with uptime counts within an hour of its log's end.

The log may be in another time zone than the job, so a line from another time also counts if it is:

- a fatal Xid or an OOM kill that names the host and pid of a failed process;
- whole hours (or 5.5) away, and it names the job or a rank met a GPU error on that host;
- such hours away from an otherwise unexplained hang or crash, though it then excludes no node.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace

from ...run.journal.causes import Cause
from ..xid import RECOVERY_ACTION, Xid, parse_xid
from .clues import Clue, Role, was_killed
from .evidence import Explanation, JobEvidence

_CONTROLLER_DELAY = 900  # Slurm takes minutes to declare a node dead
_STALL_DELAY = 240  # the kernel takes up to two periods of 120 s to report a blocked task
_STALE_UPTIME = 3600
_DAY = 86400
APPLICATION_XIDS = {13, 31, 43}
CONTAINED_ECC = {94}
_XID_CAUSES: dict[int, Cause] = {
    **dict.fromkeys(APPLICATION_XIDS, "user_error"),
    **dict.fromkeys(CONTAINED_ECC, "gpu_hardware"),
}
_PID = re.compile(r"\bpid=(\d+)")
# A health event is taken as the cause from ten minutes before a failure to five minutes after.
_BEFORE, _AFTER = 600, 300
_LONGEST_TIMEOUT = 1800
_NEAR = 60
_CLOCK_SLACK = 5
_HOUR = 3600
# What two clocks differ by when one keeps UTC and the other local time: whole hours, or India's.
_ZONE_SHIFTS = [hours * _HOUR for hours in (*range(-12, 0), *range(1, 13), -5.5, 5.5)]


class SystemLogs:
    """Finds the kernel's and the controller's messages that concern this job's failure."""

    def __init__(self, job: JobEvidence) -> None:
        self._job = job
        self._timeline = job.timeline
        self._places = job.places
        everything = self._timeline.everything
        self._clues = [clue for clue in everything if clue.role is Role.SYSTEM]
        self._reloads = {c.file: c.line for c in everything if c.rule.name == "driver loaded"}
        self._uptimes = {
            c.file: c.number("uptime") for c in everything if c.rule.name == "last line"
        }
        self._no_job_log = not (job.failures or self._timeline.last_step or self._timeline.stops)
        self._no_job_log &= not self._timeline.named("finished", "steps done")
        self._window = FailureWindow(job)
        self._symptoms = job.symptoms + [c for c in job.hardware if c.rule.cause != "node_lost"]
        self._symptom_hosts = {self._places.host(clue) for clue in self._symptoms}
        self._processes = {(c.host, c.facts["pid"]) for c in job.failures if "pid" in c.facts}
        self._jobs = {c.facts["job"] for c in self._timeline.current if "job" in c.facts}

    def broken_gpus(self) -> Explanation | None:
        """Explains the failure by a fatal GPU error in a kernel log, if one caused it."""
        return self._judge_gpus([c for c in self._fatal() if self._caused_failure(c)])

    def in_another_zone(self) -> Explanation | None:
        """An event that would explain the failure, if its log is in another time zone.

        Only its minutes and seconds tie it to the job, which is too little to exclude a node.
        """
        if not self._window.is_known:
            return None
        fatal = [clue for clue in self._fatal() if self._hours_ahead(clue)]
        kills = [clue for clue in self._named("oom killer") if self._hours_ahead(clue)]
        stalls = [clue for clue in self._stalls() if self._hours_ahead(clue, _STALL_DELAY)]
        explanation = self._judge_gpus(fatal)
        if not explanation and kills and any(map(was_killed, self._job.exits)):
            explanation = Explanation("host_oom", kills, self._job.initiator(self._job.crashes))
        if not explanation and stalls and not (self._job.crashes or self._job.links):
            explanation = Explanation("storage", stalls + self._job.waits)
        if not explanation:
            return None
        hours = self._hours_ahead(explanation.clues[0], _STALL_DELAY) or 0
        note = (
            f"{explanation.note} It fits only if the clock of {explanation.clues[0].file} is "
            f"{abs(hours):g} h {'ahead of' if hours > 0 else 'behind'} the job's: check its zone."
        )
        return replace(explanation, nodes=[], note=note.strip())

    def stalled_storage(self) -> list[Clue]:
        return [clue for clue in self._stalls() if self._is_recent(clue)]

    def lesser_trouble(self) -> Explanation | None:
        """What the kernel saw go wrong, for when the job's own logs are missing or say nothing."""
        last_step = self._timeline.last_step
        for clue in filter(self._is_recent, self._clues):
            if last_step and self._timeline.precedes(clue, last_step):
                continue
            if (xid := _xid(clue)) and xid.code in _XID_CAUSES:
                return Explanation(_XID_CAUSES[xid.code], [clue], note=f"{xid}.")
            if clue.rule.name in ("kernel segfault", "blocked task", "lockup"):
                return Explanation(clue.rule.cause or "crash", [clue])
        return None

    def _judge_gpus(self, fatal: list[Clue]) -> Explanation | None:
        """Explains by the first fatal error on each host, since later ones are its effects."""
        first: dict[str | None, Clue] = {}
        for clue in sorted(fatal, key=_is_recovery_action):
            first.setdefault(self._places.host(clue), clue)
        if not first:
            return None
        gpus = {h: c for h, c in first.items() if _cause(c) == "gpu_hardware"}
        certain = {h: c for h, c in gpus.items() if not _is_recovery_action(c)}
        links = {h: c for h, c in first.items() if h not in gpus}
        chosen = certain or links or gpus
        alike = defaultdict(list)
        for host, clue in chosen.items():
            if host:
                alike[xid.code if (xid := _xid(clue)) else None].append(host)
        nodes = [host for hosts in alike.values() for host in self._places.singled_out(hosts)]
        clues = sorted(chosen.values(), key=lambda clue: self._places.host(clue) not in nodes)
        symptoms = [c for c in self._symptoms if self._places.host(c) in (*chosen, None)]
        note = f"{xid}." if (xid := _xid(clues[0])) else ""
        if chosen is links and len(links) > 1:
            nodes, note = [], "Several nodes lost NVLink at once: check their switch."
        elif alike and not nodes:
            note += " Several nodes show it at once: suspect the driver, the job or their power."
        rank = self._job.initiator(symptoms)
        if symptoms and all(clue.rank is None for clue in symptoms):
            death = self._job.death_after(symptoms[0])
            rank = death.rank if death and death.host in nodes else rank
        return Explanation(_cause(clues[0]), clues + symptoms, rank, nodes, note.strip())

    def _fatal(self) -> list[Clue]:
        """Gives the fatal GPU errors. A line that names an earlier Xid stands in for a lost one."""
        xids = {clue: parse_xid(clue.text) for clue in self._named("xid")}
        logged = {(c.file, xid.code) for c, xid in xids.items() if xid and self._is_recent(c)}
        echoes = {
            clue
            for clue, xid in xids.items()
            if xid and xid.previous and (clue.file, xid.previous.code) in logged
        }
        return [clue for clue in self._clues if clue not in echoes and _is_fatal(clue)]

    def _stalls(self) -> list[Clue]:
        """Gives the signs of a stalled file system, but not of a task blocked on a GPU's device."""
        blocked = [c for c in self._named("blocked task") if "filesystem" in c.facts]
        return self._named("file system stalled") + [c for c in blocked if "driver" not in c.facts]

    def xids(self, codes: set[int], host: str | None) -> list[Clue]:
        """This host's recent Xids with these codes."""
        return [
            clue
            for clue in self._clues
            if (xid := _xid(clue))
            and xid.code in codes
            and host in (None, self._places.host(clue))
            and self._is_recent(clue)
        ]

    def recent(self, name: str) -> list[Clue]:
        return [clue for clue in self._named(name) if self._is_recent(clue)]

    def oom_kills(self) -> list[Clue]:
        killed = any(map(was_killed, self._job.exits))
        return [
            clue
            for clue in self._named("oom killer")
            if self._ended_our_process(clue)
            or (self._is_recent(clue) and (killed or clue.time or self._no_job_log))
        ]

    def lost_nodes(self) -> tuple[list[Clue], list[str]]:
        """Gives the messages about this job's lost nodes, and their names.

        The controller speaks of the whole cluster, so messages about other hosts are left out.
        """
        clues = self.recent("host failed")
        nodes = [host for clue in clues for host in self._places.hosts(clue)]
        for clue in self._clues:
            if "hosts" not in clue.facts:
                continue
            this_job = clue.facts.get("job") in self._jobs
            shifted = this_job and self._hours_ahead(clue, _CONTROLLER_DELAY)
            if not (shifted or self._is_recent(clue, _CONTROLLER_DELAY)):
                continue
            hosts = self._places.hosts(clue)
            if not (this_job or self._no_job_log):
                # A mere "not responding" passes, as often as not.
                certain = "job" in clue.facts or not self._job.explained
                hosts = [host for host in hosts if certain and host in self._places.job_hosts]
            if hosts:
                clues.append(clue)
                nodes += hosts if "job" in clue.facts or not self._no_job_log else []
        return clues, nodes

    def _named(self, name: str) -> list[Clue]:
        return [clue for clue in self._clues if clue.rule.name == name]

    def _hours_ahead(self, clue: Clue, delay: float = 0) -> float | None:
        stamp = self._timeline.stamp(clue)
        if stamp is None or self._timeline.has_known_zone(clue):
            return None
        return self._window.hours_ahead(stamp, delay)

    def _ended_our_process(self, clue: Clue) -> bool:
        """Whether a deadly event names a process of the failed job, which proves it in any zone."""
        stamp, host = self._timeline.stamp(clue), self._places.host(clue)
        if stamp is None or host is None or abs(stamp - self._window.end) > _DAY:
            return False
        pid = match[1] if (match := _PID.search(clue.text)) else clue.facts.get("pid")
        return (host, pid) in self._processes

    def _caused_failure(self, clue: Clue) -> bool:
        if not self._is_recent(clue) and self._ended_our_process(clue):
            return True
        if self._places.host(clue) in self._symptom_hosts - {None} and not self._is_repaired(clue):
            # A broken GPU stays broken, but one that has since finished steps was not broken.
            stamp = self._timeline.stamp(clue)
            unused_since = self._timeline.last_step is None
            if unused_since and (stamp is None or stamp < self._window.end):
                return True
            return self._is_recent(clue) or bool(self._hours_ahead(clue))
        if not self._is_recent(clue):
            return False
        rivals = self._job.faults + self._job.exceptions
        if not self._job.failures:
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
        if stamp is not None and self._window.is_known:
            return self._window.holds(stamp, after)
        if self._is_repaired(clue) or not (
            self._job.failures or self._timeline.stops or self._no_job_log
        ):
            return False
        uptime, latest = clue.number("uptime"), self._uptimes.get(clue.file)
        return uptime is None or latest is None or latest - uptime < _STALE_UPTIME

    def _is_repaired(self, clue: Clue) -> bool:
        """Whether the host has since rebooted, or reloaded its driver."""
        return clue.line < self._reloads.get(clue.file, 0)


def _xid(clue: Clue) -> Xid | None:
    """The line's error, or the earlier one that it blames."""
    xid = parse_xid(clue.text) if clue.rule.name in ("xid", "off the bus") else None
    return xid and (xid.previous or xid)


def _is_fatal(clue: Clue) -> bool:
    if clue.rule.name == "xid":
        return bool((xid := _xid(clue)) and xid.meaning.excludes)
    return clue.rule.cause == "gpu_hardware"


def _is_recovery_action(clue: Clue) -> bool:
    xid = _xid(clue)
    return xid.code == RECOVERY_ACTION if xid else clue.rule.name == "reset required"


def _cause(clue: Clue) -> Cause:
    return xid.meaning.cause if (xid := _xid(clue)) else "gpu_hardware"


class FailureWindow:
    """The time in which a failure's cause must lie: from the last step to its first sign."""

    def __init__(self, job: JobEvidence) -> None:
        timeline = job.timeline
        first = min(map(timeline.when, job.failures + timeline.stops), default=math.inf)
        failed = (clue for clue in timeline.everything if clue.role is Role.DEATH)
        self._deaths = {stamp for clue in failed if (stamp := timeline.stamp(clue)) is not None}
        # Where exactly the job broke: at an error, or in the step after the last if it hung.
        self._moments = [] if job.waits else [(first - _NEAR, first + _NEAR)]
        if (last_step := timeline.last_step_time) is None:
            self.start = first - _BEFORE - (_LONGEST_TIMEOUT if job.waits else 0)
            self.end = first
        else:
            self.start = last_step - _NEAR
            # A log that just breaks off has no sign of failure.
            self.end = first if math.isfinite(first) else last_step + _LONGEST_TIMEOUT
            step = min(max(_NEAR, timeline.seconds_between_steps), _AFTER)
            self._moments.append((last_step - _CLOCK_SLACK, last_step + step))

    @property
    def is_known(self) -> bool:
        return math.isfinite(self.end)

    def holds(self, stamp: float, after: float = _AFTER) -> bool:
        return self.start <= stamp <= self.end + after

    def hours_ahead(self, stamp: float, delay: float = 0) -> float | None:
        """The difference of time zones that would put this time at the moment the job broke.

        `delay` is how long the message may take to appear. The fit must be close, because an
        unrelated message fits one of the zones by chance.
        """
        if any(abs(stamp - death) <= _NEAR for death in self._deaths):
            return None  # it belongs to an earlier attempt
        for shift in _ZONE_SHIFTS:
            if any(start <= stamp - shift <= end + delay for start, end in self._moments):
                return shift / _HOUR
        return None
