"""Answers the watchdog's probes from a thread, and keeps evidence of a hang for diagnosis."""

import contextlib
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from ...run.directory import RunDirectory
from ...run.link.client import AgentClient, DevicePeak
from ...run.link.messages import CollectiveCounts, EvidenceKept, KeepEvidence, Probe, ProbeReply
from ...run.settings import Settings
from ...run.system.timeouts import TimedOut, TimeLimit
from ..setup.peak import device_peak
from . import flight_recorder
from .collectives import CollectiveTracker

_STORE_SECONDS = 0.4


class RankMonitor:
    """Tracks a rank's collectives, and reports them to the agent. It is the client's `Monitor`."""

    def __init__(self, client: AgentClient, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self.collectives = CollectiveTracker()
        self.collectives.install()
        # It needs a connection of its own, since the main thread may be holding the usual one.
        timeout = timedelta(seconds=settings.watchdog.startup_seconds)
        self._store = dist.TCPStore(*client.assignment.config.store, timeout=timeout)

    def poll(self) -> float:
        with contextlib.suppress(RuntimeError):  # after a CUDA error, which the main thread reports
            self.collectives.clock.poll()
        return self.collectives.busy_seconds

    def answer(self, question: Probe | KeepEvidence) -> ProbeReply | EvidenceKept:
        self.poll()  # this also puts the thread on the rank's GPU, whose events the recorder reads
        if isinstance(question, KeepEvidence):
            self._dump_flight_recorder()
            return EvidenceKept()
        counts = self._counts()
        # A collective that a script has only just begun must not look as old as the one before.
        self.poll()
        return ProbeReply(
            beat=self._client.heartbeat(),
            traffic=counts,
            sequence_mismatch=self.collectives.sequence_mismatch,
            reaches_store=self._reaches_store(),
            user_buffer_group=user_buffer_group(self._settings, self._client.assignment.rank),
        )

    def next_step(self) -> None:
        if dist.is_initialized():
            self.collectives.end_step()
            self.collectives.begin_step()

    def device_peak(self) -> DevicePeak:
        device = torch.device("cpu")
        if torch.cuda.is_initialized():
            device = torch.device("cuda", torch.cuda.current_device())
        return device_peak(device, self._settings.train.precision, self._client.assignment.config)

    def _counts(self) -> list[CollectiveCounts]:
        return self.collectives.report()

    def _dump_flight_recorder(self) -> None:
        assignment = self._client.assignment
        folder = RunDirectory.of(self._settings).evidence(assignment.config.attempt)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"rank-{assignment.rank}.flight.json").write_bytes(flight_recorder.dump())

    def _reaches_store(self) -> bool:
        """Tests the rank's network, by whether the attempt's store answers at once."""
        try:
            TimeLimit("the store", _STORE_SECONDS)(lambda: self._store.check(["probe"]))
        except (RuntimeError, TimedOut):
            return False
        return True


class ScriptMonitor(RankMonitor):
    """Monitors a user's script, which may do much that it does not report.

    So every collective counts as progress, including those that only the flight recorder sees.
    """

    def __init__(self, client: AgentClient, settings: Settings) -> None:
        super().__init__(client, settings)
        self._enqueued = 0

    def poll(self) -> float:
        busy_seconds = super().poll()
        enqueued = sum(each.enqueued for each in self.collectives.report())
        enqueued += flight_recorder.total_enqueued()
        if enqueued != self._enqueued:
            self._client.progressed_at = time.monotonic()
            self._enqueued = enqueued
        return busy_seconds

    def _counts(self) -> list[CollectiveCounts]:
        return super()._counts() + flight_recorder.recorded_counts()


def user_buffer_group(settings: Settings, rank: int) -> tuple[int, ...]:
    """Gives this rank's tensor-parallel group, once Transformer Engine has user buffers for it."""
    engine = sys.modules.get("transformer_engine.pytorch.module.base")
    if engine is None or engine._ub_communicators is None or not settings.user_buffers:
        return ()
    first = rank - rank % settings.parallel.tensor
    return tuple(range(first, first + settings.parallel.tensor))
