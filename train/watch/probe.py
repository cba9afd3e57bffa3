"""Answers the watchdog from a thread, and leaves evidence for the people who come after it."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from ...run.directory import RunDirectory
from ...run.link.messages import CollectiveCounts, EvidenceKept, KeepEvidence, Probe, ProbeReply
from ...run.link.to_agent import AgentClient
from ...run.settings import Settings
from . import recorder
from .traffic import TrafficLog

_STORE_SECONDS = 0.4


def watch(
    link: AgentClient, settings: Settings, more_traffic: Callable[[], list[CollectiveCounts]] = list
) -> TrafficLog:
    traffic = TrafficLog()
    traffic.install()
    config, rank = link.assignment.config, link.assignment.rank
    # A connection of its own, since the main thread may be holding the usual one.
    store = dist.TCPStore(
        *config.store, timeout=timedelta(seconds=settings.watchdog.startup_seconds)
    )

    def on_beat() -> None:
        with contextlib.suppress(RuntimeError):  # after a CUDA error, which the main thread reports
            traffic.clock.poll()
        link.busy_seconds = traffic.busy_seconds

    def on_question(question: Probe | KeepEvidence) -> None:
        on_beat()  # which also puts this thread on the rank's GPU, whose events the recorder reads
        if isinstance(question, Probe):
            counted = traffic.report() + more_traffic()
            # Or a collective that a script has only just begun would look as old as the last one.
            link.on_beat()
            group = user_buffer_group(settings, rank)
            link.send(
                ProbeReply(link.beat(), counted, traffic.sequence_mismatch, _answers(store), group)
            )
        else:
            folder = RunDirectory.of(settings).evidence(config.attempt)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"rank-{rank}.flight.json").write_bytes(recorder.dump())
            link.send(EvidenceKept())

    link.on_beat, link.on_question = on_beat, on_question
    return traffic


def watch_script(link: AgentClient, settings: Settings) -> None:
    """A script's collectives count as progress: it may do much that it does not report."""
    traffic = watch(link, settings, recorder.recorded_traffic)
    on_beat, seen = link.on_beat, 0

    def count_collectives() -> None:
        nonlocal seen
        on_beat()
        total = recorder.total_enqueued() + sum(each.enqueued for each in traffic.report())
        if total != seen:
            link.moved_at, seen = time.monotonic(), total

    def on_step() -> None:
        if dist.is_initialized():
            traffic.end_step()
            traffic.begin_step()

    link.on_beat, link.on_step = count_collectives, on_step


def user_buffer_group(settings: Settings, rank: int) -> tuple[int, ...]:
    """This rank's tensor-parallel group, once Transformer Engine has set up user buffers for it."""
    engine = sys.modules.get("transformer_engine.pytorch.module.base")
    if engine is None or engine._ub_communicators is None or not settings.user_buffers:
        return ()
    first = rank - rank % settings.parallel.tensor
    return tuple(range(first, first + settings.parallel.tensor))


def _answers(store: dist.TCPStore) -> bool:
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(RuntimeError):
            store.check(["probe"])
            answered.set()

    threading.Thread(target=ask, daemon=True).start()
    return answered.wait(_STORE_SECONDS)
