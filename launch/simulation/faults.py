"""What goes wrong in a simulation: at random, by a trace, or as the `faults` setting says.

Traces are in InfiniteHBD's format (github.com/stepfun-ai/InfiniteHBD-Trace).
"""

import hashlib
import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ...run.errors import UserError
from ...run.journal.causes import Cause
from ...run.settings.schema import Fault as FaultSetting
from ..policy.verdict import Verdict

DAY = 86_400
MOST_FAULTS = 200_000

# Llama 3's 419 unexpected interruptions (arXiv:2407.21783, Table 5), sorted into our causes.
CAUSE_COUNTS: dict[Cause, int] = {
    "gpu_hardware": 268,
    "crash": 56,
    "node_lost": 46,
    "interconnect": 42,
    "hang": 7,
}

# AEGIS (OSDI '26) found 18 GPUs that computed wrongly in 35 million GPU-hours.
CORRUPTION_GPU_SECONDS = 35e6 * 3600 / 18

NoticingCost = Literal["notice", "notice_hang", "notice_silence"]
"""How a fault shows, by the name of the cost of noticing it."""

_NOTICING_COSTS: dict[Cause, NoticingCost] = {
    "hang": "notice_hang",
    "interconnect": "notice_hang",
    "node_lost": "notice_silence",
}
_HANGS = ("hang", "freeze", "spin", "wrong_collective", "cut_off", "stuck_stream")
_INJECTED_CAUSES: dict[str, Cause] = {
    "kill": "crash",
    "error": "crash",
    "corrupt": "gpu_hardware",
    "kill_node": "node_lost",
    "freeze_node": "node_lost",
    **dict.fromkeys(_HANGS, "hang"),
}


@dataclass(frozen=True)
class Fault:
    """One failure of one node, `at` so many seconds into the run."""

    at: float
    node: str
    cause: Cause
    rank: int | None = None
    injected_kind: str | None = None
    """Its kind, if it comes from the `faults` setting."""
    is_silent: bool = False
    """The node computes wrongly from then on, which only a check shows."""

    @property
    def noticing_cost(self) -> NoticingCost:
        # A killed agent's connection closes, so nobody waits for it to fall silent.
        if self.injected_kind == "kill_node":
            return "notice"
        return _NOTICING_COSTS.get(self.cause, "notice")

    @property
    def is_hardware(self) -> bool:
        return self.cause not in ("crash", "hang")


def verdict_on(faults: Sequence[Fault]) -> Verdict:
    """Gives the verdict on the faults that ended one attempt. Every diagnosis is taken as right."""
    evidence = tuple(f"simulated {fault.cause} on {fault.node}" for fault in faults)
    if broken := [fault for fault in faults if fault.is_hardware]:
        nodes = tuple(dict.fromkeys(fault.node for fault in broken))
        return Verdict(broken[0].cause, evidence, None, nodes, "hardware")
    return Verdict(faults[0].cause, evidence, faults[0].rank, (faults[0].node,), "strike")


def node_names(count: int) -> list[str]:
    return [f"node{index}" for index in range(count)]


def random_faults(nodes: int, node_mttf: float, seconds: float, seed: int | str) -> list[Fault]:
    """Draws faults. Each node has its own stream, so adding spares changes no other's faults."""
    refuse_too_many(nodes * seconds / node_mttf)
    faults, causes, weights = [], list(CAUSE_COUNTS), list(CAUSE_COUNTS.values())
    for node in node_names(nodes):
        draw, at = random.Random(f"{seed} {node}"), 0.0
        while (at := at + draw.expovariate(1 / node_mttf)) < seconds:
            faults.append(Fault(at, node, draw.choices(causes, weights)[0]))
    return sorted(faults, key=lambda fault: fault.at)


def silent_faults(nodes: int, gpus_per_node: int, seconds: float, seed: int) -> list[Fault]:
    """Draws the GPUs that begin to compute wrongly, at the published rate."""
    faults = random_faults(nodes, CORRUPTION_GPU_SECONDS / gpus_per_node, seconds, f"{seed} silent")
    return [Fault(each.at, each.node, "gpu_hardware", is_silent=True) for each in faults]


def refuse_too_many(faults: float) -> None:
    if faults > MOST_FAULTS:
        raise UserError(f"that is about {faults:.3g} failures, over {MOST_FAULTS:,}: lower --days")


def injected_cause(setting: FaultSetting) -> Cause:
    """Gives what an injected fault is put down to, or refuses a kind that is not simulated."""
    if setting.kind not in _INJECTED_CAUSES:
        kinds = ", ".join(_INJECTED_CAUSES)
        raise UserError(f"a fault of kind {setting.kind} cannot be simulated; these can: {kinds}")
    return _INJECTED_CAUSES[setting.kind]


def injected_fault(
    setting: FaultSetting, at: float, active: Sequence[str], ranks_per_node: int
) -> Fault:
    """Gives the fault that an entry of the `faults` setting causes on these nodes."""
    place = min((setting.rank or 0) // ranks_per_node, len(active) - 1)
    cause = injected_cause(setting)
    node = setting.node or active[place]
    return Fault(at, node, cause, setting.rank, setting.kind, setting.kind == "corrupt")


# A trace names only the servers that failed. The published one, known by its SHA-256, watched 400.
_SERVERS = {"5871b881b341c9526223c025eda3a9bd2f0f875cf8d53441688ccd953e11b80d": 400}
_TRACE_CAUSES: dict[str, Cause] = {
    "GPU": "gpu_hardware",
    "NIC": "interconnect",
    "Parameter Plane Cable": "interconnect",
}


class _FaultType(msgspec.Struct, rename="pascal"):
    part: str = msgspec.field(default="", name="Class")


class _TraceEntry(msgspec.Struct):
    node_id: str | int
    event_time: Annotated[float, msgspec.Meta(ge=0, le=1e5)]
    """Days."""
    event_type: Literal["fault_start", "fault_end"]
    fault_type: _FaultType = msgspec.field(default_factory=_FaultType)


@dataclass(frozen=True)
class Trace:
    """The outages of a real cluster's servers, over so many seconds."""

    servers: list[list[tuple[float, Cause]]]
    """When each went out of service, and why."""
    seconds: float

    @property
    def outages(self) -> int:
        return sum(map(len, self.servers))

    def faults(self, nodes: int, seconds: float, seed: int) -> list[Fault]:
        """Has each node follow a random server. Further copies of the trace are shifted in time."""
        laps = math.ceil(seconds / self.seconds)
        refuse_too_many(self.outages * laps * max(nodes / len(self.servers), 1))
        draw, names, faults = random.Random(seed), node_names(nodes), []
        for first in range(0, nodes, len(self.servers)):
            shift = draw.uniform(0, self.seconds) if first else 0.0
            shuffled = draw.sample(self.servers, len(self.servers))
            for node, outages in zip(names[first:], shuffled, strict=False):
                faults += [
                    Fault(at, node, cause)
                    for began, cause in outages
                    for lap in range(laps)
                    if (at := (began + shift) % self.seconds + lap * self.seconds) < seconds
                ]
        return sorted(faults, key=lambda fault: fault.at)


def read_trace(path: Path, servers: int | None = None) -> Trace:
    """Reads a trace. `servers` is how many it watched, those that never failed included."""
    try:
        content = path.read_bytes()
        entries = msgspec.json.decode(content, type=list[_TraceEntry])
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise UserError(f"{path} is not a trace in InfiniteHBD's format: {error}") from None
    outages: dict[str | int, list[tuple[float, Cause]]] = defaultdict(list)
    still_open: Counter[str | int] = Counter()
    for entry in sorted(entries, key=lambda entry: entry.event_time):
        node, began = entry.node_id, entry.event_type == "fault_start"
        if began and not still_open[node]:  # a server that is out of service interrupts nobody
            cause = _TRACE_CAUSES.get(entry.fault_type.part, "node_lost")
            outages[node].append((entry.event_time * DAY, cause))
        still_open[node] = max(still_open[node] + (1 if began else -1), 0)
    if not outages:
        raise UserError(f"{path} has no fault_start")
    servers = servers or _SERVERS.get(hashlib.sha256(content).hexdigest(), len(outages))
    if servers < len(outages):
        raise UserError(f"--trace-servers {servers}: {path} has faults on {len(outages)}")
    days = math.floor(max(entry.event_time for entry in entries)) + 1
    return Trace([*outages.values(), *([] for _ in range(servers - len(outages)))], days * DAY)
