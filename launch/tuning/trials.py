"""Starts a candidate's ranks once, watches them, and says what came of it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...run.link.messages import Device, Phase
from ...run.settings import Settings
from ...run.text import duration
from ...run.tuning.candidates import with_changes
from ...run.tuning.record import Changes, Outcome, Trial
from ...run.tuning.trial_files import Order, Progress, TrialFiles
from ..diagnosis import diagnose, read_logs
from ..policy.limits import HangLimits
from .nodes import AllocationLost, Nodes, Step
from .probe import NodeProbe

_POLL_SECONDS = 0.2
# After one node's ranks have failed, the others get this long to say what they saw.
_LAST_WORDS_SECONDS = 2.0
_EXIT_SECONDS = 30.0


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials of changes to `settings`, which are those of `trial_settings`."""

    settings: Settings
    device: Device
    nodes: Nodes
    probes: Mapping[str, NodeProbe]
    modules: Path | None

    def run(self, changes: Changes, folder: Path) -> Trial:
        """Raises `AllocationLost` for a failure that is the job's, and not the candidate's."""
        settings, files = with_changes(self.settings, changes), TrialFiles(folder)
        files.write_order(self._order(settings, int(folder.name)))
        step = self.nodes.start(files)
        try:
            hang = self._watch(step, files)
            if not hang:
                step.wait(_EXIT_SECONDS if files.progress().done else _LAST_WORDS_SECONDS)
            failure = None if files.progress().done else _explain(files, hang)
        finally:
            step.end()
        if failure:
            self.nodes.check(folder)
        (outcome, problem), seen = failure or ("timed", ""), files.progress()
        return Trial(
            changes, outcome, seen.steps, str(folder), problem, seen.memory_bytes, seen.peak_flops
        )

    def _order(self, settings: Settings, number: int) -> Order:
        names, store = self.nodes.arrange(settings, number)
        bound = {node: each.rank_cores for node, each in self.probes.items() if each.rank_cores}
        return Order(
            settings.model_dump(mode="json"),
            self.device,
            names,
            store,
            bound if self.device == "cuda" else {},
            str(self.modules) if self.modules else None,
        )

    def _watch(self, step: Step, files: TrialFiles) -> str | None:
        """Returns when the ranks are done, or a node's have ended. Describes a hang."""
        last, since = Progress(), time.monotonic()
        while not last.done and not any(map(step.has_exited, self.nodes.names)):
            step.wait(_POLL_SECONDS)
            if (progress := files.progress()) != last:
                last, since = progress, time.monotonic()
            elif time.monotonic() - since > (limit := self._limit(last)):
                return f"step {len(last.steps) + 1} had not ended after {duration(limit)}"
        return None

    def _limit(self, progress: Progress) -> float:
        watchdog = self.settings.watchdog
        if progress.indexing:
            return watchdog.storage_seconds
        phase: Phase = "training" if progress.steps else "starting"
        slowest = max((step.seconds for step in progress.steps), default=None)
        return HangLimits(lambda: watchdog).seconds([phase], len(progress.steps) + 1, slowest)


def _explain(files: TrialFiles, hang: str | None) -> tuple[Outcome, str]:
    failure = files.failure()
    if failure and failure.outcome != "died":
        return failure.outcome, failure.problem
    if hang and not failure:
        return "hung", hang
    problem = failure.problem if failure else "its processes ended without a word"
    # cuBLAS, NCCL and Slurm each have their own way to say that memory has run out.
    cause = diagnose(read_logs([files.folder])[0]).cause
    if cause == "gpu_hardware":
        raise AllocationLost(f"a GPU has failed, as `outlast diagnose {files.folder}` shows")
    return "out_of_memory" if cause in ("gpu_oom", "host_oom") else "died", problem
