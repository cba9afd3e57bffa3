"""Brings the ranks' times for a step to rank 0 through the store, under plain torchrun."""

import threading

import msgspec
from torch.distributed import Store

from ...run.breakdown.collector import BreakdownCollector
from ...run.link.messages import StepParts


class StoreRelay:
    """Stands in for the agents. Only rank 0 has a `collector`, and nobody waits for anybody."""

    def __init__(self, store: Store, rank: int, collector: BreakdownCollector | None) -> None:
        self._store = store
        self._rank = rank
        self._collector = collector
        self._unread: list[int] = []
        self._lock = threading.Lock()

    def send(self, parts: StepParts) -> None:
        line = msgspec.json.encode((self._rank, parts)).decode()
        self._store.append(f"parts/{parts.step}", f"{line}\n")  # type: ignore[attr-defined]
        if self._collector:
            with self._lock:
                self._read(self._collector)
                self._unread.append(parts.step)

    def ignore_through(self, step: int) -> None:
        if self._collector:
            with self._lock:
                self._collector.ignore_through(step)

    def finish(self) -> None:
        if self._collector:
            with self._lock:
                self._read(self._collector)
                self._collector.flush()

    def _read(self, collector: BreakdownCollector) -> None:
        """Passes on each earlier step that all the ranks have told of."""
        decoder = msgspec.json.Decoder(tuple[int, StepParts])
        for step in self._unread.copy():
            lines = self._store.get(f"parts/{step}")
            if lines.count(b"\n") == collector.layout.ranks:
                self._unread.remove(step)
                self._store.delete_key(f"parts/{step}")
                for rank, parts in decoder.decode_lines(lines):
                    collector.hear(rank, parts)
