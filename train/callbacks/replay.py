"""The check for silent corruption: when it is made, and what follows from its verdict."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NoReturn

from torch import Tensor

from ...run.journal import events as ev
from ...run.link.client import AgentClient, ControlClient
from ...run.link.messages import JournalEvent, Phase
from ...run.model.layout import Layout
from ...run.replay.pace import Pace
from ...run.replay.spikes import Spike, SpikeDetector
from ...run.schedule import TrainingSchedule
from ..data.batches import Batches
from ..failures import KnownFailure
from ..replay.ballot import Ballot, Result
from ..replay.redo import Redo, step_values
from ..step import StepFlags, StepInfo, StepResult, StepTimer
from ..trainer import Trainer
from .base import Callback

type _Trigger = Literal["start", "interval", "spike", "end"]

_OUTCOMES: dict[str, Literal["passed", "doubtful", "failed", "undecided"]] = {
    "agreed": "passed",
    "outvoted": "failed",
    "tied": "undecided",
    "erred_once": "doubtful",
    "unrepeatable": "doubtful",
}


def end_after_mismatch(client: ControlClient, event: ev.Checked) -> NoReturn:
    """Waits for the supervisor, which acts on the event and ends the attempt. Else it raises."""
    if isinstance(client, AgentClient):
        threading.Event().wait()
    raise KnownFailure("gpu_hardware", "; ".join(event.evidence), final=True)


@dataclass
class CorruptionCheck(Callback):
    """Checks the devices as an attempt starts and ends, at intervals, and at a spike.

    It overwrites the gradients in `after_step`, so it must be the last callback. Make it before the
    state is restored, since the ranks may be told of new settings at different moments after that.
    """

    schedule: TrainingSchedule
    layout: Layout
    client: ControlClient
    trainer: Trainer
    batches: Batches
    timer: StepTimer
    during_check: Callable[[int], None]
    """Injects the faults that are meant for the middle of a check."""
    restored_from: int = 0
    """The attempt that made the restored state."""
    _pace: Pace = field(default_factory=Pace)
    _spikes: SpikeDetector = field(default_factory=SpikeDetector)
    _is_due: bool = False
    _checked_step: int | None = None
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._ballot = Ballot(self.trainer, self.batches, self.layout, self.client)
        self._redo = Redo(self.trainer)
        self._is_on = self._every != 0

    @property
    def _every(self) -> int | Literal["auto"]:
        return self.client.in_force(self.schedule.base).numerics.replay_every_steps

    @property
    def _phase(self) -> Phase:
        """The first check may compile, which the watchdog must allow even in mid-attempt."""
        return "first_step" if self._checked_step is None else "checking"

    def before_training(self, restored_step: int) -> None:
        self._first_step = restored_step + 1
        if self._is_on:
            self._check("start", restored_step)

    def before_clipping(self, step: StepInfo, local_loss: Tensor, norm: Tensor | float) -> None:
        if not self._is_on:
            return
        values = step_values(local_loss, norm, step.settings.tokens_per_step)
        if spikes := self._spikes.observe(step.number, values):
            with self.timer.paused():
                self._check_spike(step.number, spikes)
            self.client.enter("training")

    def after_update(self, step: StepInfo, flags: StepFlags) -> None:
        every = self._every
        flags.replay_on = every != 0
        flags.replay_due = self._pace.is_due(every, step.number, time.monotonic())

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        self._is_on, self._is_due = result.flags.replay_on, result.flags.replay_due

    def after_step(self, step: StepInfo) -> None:
        if self._is_due and step.number != self.schedule.last_step:
            with self.timer.paused():
                self._check("interval", step.number)

    def after_training(self, last_step: int) -> None:
        if self._is_on and last_step != self._checked_step:
            self._check("end", last_step)

    def _check(self, trigger: _Trigger, step: int) -> None:
        began = time.perf_counter()
        self.client.enter(self._phase)
        self._conclude(self._event(trigger, step, self._hold(trigger, step), began))

    def _check_spike(self, step: int, spikes: Sequence[Spike]) -> None:
        """Computes the step again, with each replica on another's samples, and then checks."""
        began = time.perf_counter()
        self.client.enter(self._phase)
        samples = list(self.schedule.samples(step))
        shift = self.layout.data // 2 * self.trainer.settings.train.micro_batch
        with self._redo.gradients_kept():
            self.client.enter(self._phase)
            again = self._redo.values(self._ballot.read(samples[shift:] + samples[:shift]))
            recurs = all(spike.recurs_in(again) for spike in spikes)
            result = self._hold("spike", step - 1, is_suspicious=not recurs)
        event = self._event("spike", step - 1, result, began)
        where = "on other devices" if shift else "on the same devices"
        found = " and ".join(f"{again[spike.name]:.4g}" for spike in spikes)
        text = f"step {step} has {', and '.join(map(str, spikes))}. Again {where}, it gave {found}"
        if event.outcome == "passed" and recurs:
            text += ". So it comes from the data or the model, and not from the hardware"
        elif not recurs and self.trainer.settings.train.callbacks:
            text += ". That left out the callbacks, which may be the cause"
        elif not recurs and event.outcome != "undecided":
            event.nodes = event.nodes if event.outcome == "failed" else []
            event.outcome = "failed"
            text += ". So the hardware has erred"
        event.evidence.append(text)
        if event.outcome == "passed":
            self._tell("info", text)
        self._conclude(event)

    def _hold(self, trigger: _Trigger, step: int, is_suspicious: bool = False) -> Result:
        attempt = self.client.assignment.config.attempt
        result = self._ballot.hold(
            (attempt if step >= self._first_step else self.restored_from, step),
            self.schedule.samples(min(step + 1, self.schedule.last_step)),
            is_mid_step=trigger == "spike",
            is_suspicious=is_suspicious,
            midway=(lambda: None) if trigger == "start" else partial(self.during_check, step),
        )
        self._checked_step = step
        return result

    def _event(self, trigger: _Trigger, step: int, result: Result, began: float) -> ev.Checked:
        verdict, seconds = result.verdict, time.perf_counter() - began
        cost = result.usual_seconds if trigger == "start" else seconds
        self._pace.note_check(cost, time.monotonic())
        ranks = (rank for rank, device in enumerate(result.devices) if device in verdict.devices)
        return ev.Checked(
            attempt=self.client.assignment.config.attempt,
            step=step,
            trigger=trigger,
            outcome=_OUTCOMES[verdict.finding],
            seconds=seconds,
            nodes=verdict.nodes,
            rank=next(ranks, None),
            evidence=list(verdict.evidence),
            by_peers=result.by_peers,
            answers=result.kept,
        )

    def _conclude(self, event: ev.Checked) -> None:
        """Reports a check. It returns only if training may go on."""
        self.client.record(event)
        if event.outcome == "doubtful" and event.evidence[0] not in self._warned:
            self._warned.add(event.evidence[0])
            text = f"the check for silent corruption at step {event.step} vouches for nothing"
            self._tell("warning", f"{text}: {'; '.join(event.evidence)}. Training goes on")
        if event.outcome not in ("passed", "doubtful"):
            end_after_mismatch(self.client, event)

    def _tell(self, level: Literal["info", "warning"], text: str) -> None:
        if self.client.assignment.rank == 0:
            self.client.send(JournalEvent(ev.Notice(level, text)))
