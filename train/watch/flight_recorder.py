"""Reads torch's flight recorder of collectives. Its names are private, so a test pins them."""

import json
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ...run.link.messages import CollectiveCounts


def dump(entries: bool = True) -> bytes:
    """Gives the record as JSON, without stack traces, which take seconds and need the GIL."""
    on_nccl = dist.is_initialized() and "nccl" in dist.get_backend()
    recorded: bytes = getattr(c10d, "_dump_nccl_trace_json" if on_nccl else "_dump_fr_trace_json")(
        entries, False
    )
    return recorded


def total_enqueued() -> int:
    """Counts the collectives that this process has queued, in all groups."""
    statuses = json.loads(dump(entries=False)).get("pg_status", {})
    return sum(int(status["last_enqueued_collective"]) + 1 for status in statuses.values())


def recorded_counts() -> list[CollectiveCounts]:
    """Counts collectives by group, including those that Python never sees, such as DDP's."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for entry in json.loads(dump()).get("entries", []):
        if not entry["is_p2p"]:
            groups.setdefault(tuple(entry["process_group"]), []).append(entry)
    traffic = []
    for (name, description), entries in groups.items():
        enqueued = entries[-1]["collective_seq_id"]
        unfinished = [entry for entry in entries if not entry["retired"]]
        current = unfinished[0] if unfinished else entries[-1]
        completed = current["collective_seq_id"] - 1 if unfinished else enqueued
        channel = f"recorded {description} group {name}"
        operation = current["profiling_name"].partition(":")[2]
        traffic.append(
            CollectiveCounts(channel, enqueued, enqueued, completed, bool(unfinished), operation)
        )
    return traffic
