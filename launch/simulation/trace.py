"""Faults from a trace in InfiniteHBD's format (github.com/stepfun-ai/InfiniteHBD-Trace)."""

import hashlib
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ...run.errors import UserError
from ...run.journal.causes import Cause
from .faults import DAY, Fault, node_names, refuse_too_many

# A trace names only the servers that failed. The published one, known by its SHA-256, watched 400.
_SERVERS = {"5871b881b341c9526223c025eda3a9bd2f0f875cf8d53441688ccd953e11b80d": 400}
_CAUSES: dict[str, Cause] = {
    "GPU": "gpu_hardware",
    "NIC": "interconnect",
    "Parameter Plane Cable": "interconnect",
}


class _Kind(msgspec.Struct, rename="pascal"):
    part: str = msgspec.field(default="", name="Class")


class _Entry(msgspec.Struct):
    node_id: str | int
    event_time: Annotated[float, msgspec.Meta(ge=0, le=1e5)]
    """Days."""
    event_type: Literal["fault_start", "fault_end"]
    fault_type: _Kind = msgspec.field(default_factory=_Kind)


@dataclass(frozen=True)
class Trace:
    servers: list[list[tuple[float, Cause]]]
    """When each went out of service, and why."""
    seconds: float

    @property
    def outages(self) -> int:
        return sum(map(len, self.servers))

    def faults(self, nodes: int, seconds: float, seed: int) -> list[Fault]:
        """Each node follows a random server. Further copies of the trace are shifted in time."""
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
    try:
        content = path.read_bytes()
        entries = msgspec.json.decode(content, type=list[_Entry])
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise UserError(f"{path} is not a trace in InfiniteHBD's format: {error}") from None
    outages: dict[str | int, list[tuple[float, Cause]]] = defaultdict(list)
    still_open: Counter[str | int] = Counter()
    for entry in sorted(entries, key=lambda entry: entry.event_time):
        node, began = entry.node_id, entry.event_type == "fault_start"
        if began and not still_open[node]:  # a server that is out of service interrupts nobody
            cause = _CAUSES.get(entry.fault_type.part, "node_lost")
            outages[node].append((entry.event_time * DAY, cause))
        still_open[node] = max(still_open[node] + (1 if began else -1), 0)
    if not outages:
        raise UserError(f"{path} has no fault_start")
    servers = servers or _SERVERS.get(hashlib.sha256(content).hexdigest(), len(outages))
    if servers < len(outages):
        raise UserError(f"--trace-servers {servers}: {path} has faults on {len(outages)}")
    days = math.floor(max(entry.event_time for entry in entries)) + 1
    return Trace([*outages.values(), *([] for _ in range(servers - len(outages)))], days * DAY)
