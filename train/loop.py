"""The training loop."""

import gc
import math
import time
from dataclasses import dataclass

import torch

from ..run.checkpoint.snapshot import Counters
from ..run.control.rewinding import undo_steps_after
from ..run.directory import RunDirectory
from ..run.errors import UserError
from ..run.journal.events import Step
from ..run.link.base import ControlClient
from ..run.link.messages import Done, JournalEvent
from ..run.schedule import TrainingSchedule
from ..run.schedule.learning_rate import learning_rate
from .batches import Batches
from .checkpoint.saving import Saver
from .checkpoint.state import ShardedState
from .evaluation import Evaluator
from .failures import KnownFailure
from .faults import Rehearsal
from .known_answer import matmul_is_exact
from .norms import measure_norms
from .profiling import profiled
from .trainer import Trainer
from .vote import Usage, tally
from .watch.traffic import TrafficLog


@dataclass
class Loop:
    schedule: TrainingSchedule
    link: ControlClient
    trainer: Trainer
    state: ShardedState
    batches: Batches
    saver: Saver
    evaluator: Evaluator
    rehearsal: Rehearsal
    traffic: TrafficLog | None
    _norms_step: int = 0
    _timed_until: float = 0.0
    """Each step is timed from here, so that the time between two steps is in one of them."""

    def run(self, restored: int) -> None:
        link, settings = self.link, self.schedule.base
        # One rank's collection stalls them all, so they collect together, and skip what is old.
        gc.disable()
        gc.freeze()
        if restored > link.assignment.config.evaluated_step:  # a stop or a failure came first
            self.evaluator.run_if_due(restored)
        self._timed_until = time.perf_counter()
        for step in range(restored + 1, self.schedule.last_step + 1):
            with profiled(settings, link, step):
                stop = self._step(
                    step, first=step == restored + 1 or self.schedule.changes_at(step)
                )
            if stop:
                break
            self._evaluate(step)
            if step % settings.train.gc_every_steps == 0:
                gc.collect()
        self.saver.finish()
        link.enter("done")
        link.send(Done(link.step))

    def _evaluate(self, step: int) -> None:
        began = time.perf_counter()
        self.evaluator.run_if_due(step)
        self._timed_until += time.perf_counter() - began

    def _step(self, step: int, first: bool) -> bool:
        """Gives whether the ranks have agreed to stop after it."""
        link, schedule, attempt = (
            self.link,
            self.schedule,
            self.link.assignment.config.attempt,
        )
        settings = schedule.at(step)
        lr, tokens = learning_rate(settings, step), settings.tokens_per_step
        self.trainer.follow(settings)

        began = time.perf_counter()
        link.enter("data")
        batch = self.batches.training(schedule.samples(step), schedule.samples(step + 1))
        data_seconds = time.perf_counter() - began

        link.enter("first_step" if first else "training")
        if self.traffic:
            self.traffic.begin_step()
        self.rehearsal.during_step(step, batch)
        local_loss = self.trainer.compute_gradients(batch)
        self.saver.before_update()
        grad_norm = self.trainer.update(lr)
        self._check_hardware(step)
        ballot = self.saver.ballot(step)._replace(norms_due=self._norms_are_due(step))
        usage = Usage(data_seconds, self.saver.take_blocked_seconds(), self._peak_memory())
        loss_sum, vote, worst = tally(local_loss, ballot, usage)
        self._check_numbers(step, loss_sum / tokens, grad_norm)
        if self.traffic:
            self.traffic.end_step()
        if vote.norms_due:
            self._record_norms(step, grad_norm)

        link.step, plan = step, self.saver.plan(step, vote)
        # Every rank has waited for the slowest in the tally, so this is the slowest rank's time.
        seconds = time.perf_counter() - self._timed_until
        self._timed_until += seconds
        blocked = min(worst.save_seconds, seconds)
        link.record(
            Step(
                attempt=attempt,
                step=step,
                loss=loss_sum / tokens,
                seconds=seconds - blocked,
                grad_norm=grad_norm,
                lr=lr,
                data_seconds=min(worst.data_seconds, seconds - blocked),
                save_seconds=blocked,
                memory_bytes=int(worst.memory_bytes),
                snapshot=plan.to_buddy,
                tokens=None if tokens == schedule.base.tokens_per_step else tokens,
            )
        )
        self.saver.save(Counters(attempt, step, schedule.position(step)), plan)
        return vote.stop

    def _norms_are_due(self, step: int) -> bool:
        every = self.schedule.at(step).numerics.norms_every_steps
        return (every > 0 and step % every == 0) or self._norms_step <= self.link.wanted["norms"]

    def _record_norms(self, step: int, grad_norm: float) -> None:
        self._norms_step, settings = step, self.schedule.at(step)
        norms = measure_norms(self.state, settings, step, grad_norm, self.trainer.device)
        if self.link.assignment.rank == 0:
            self.link.send(JournalEvent(norms))

    def _check_hardware(self, step: int) -> None:
        """Before the vote, so that no rank saves a step that this device helped to compute."""
        settings = self.schedule.base
        every = settings.numerics.matmul_every_steps
        if every and step % every == 0 and not matmul_is_exact(self.trainer.device):
            text = "a matmul with a known answer came out wrong"
            try:
                undone = undo_steps_after(
                    RunDirectory.of(settings), step - every, settings.checkpoint.keep
                )
            except UserError as error:  # the node must be excluded all the same
                undone = f"The steps after {step - every} are in doubt, and stay: {error}"
            raise KnownFailure("gpu_hardware", f"{text}. {undone}")

    def _check_numbers(self, step: int, loss: float, grad_norm: float) -> None:
        if math.isfinite(loss) and math.isfinite(grad_norm):
            return
        here = self.trainer.nans.origin()
        origin = f", which began in this rank's {here} pass" if here else ""
        text = f"step {step} has loss {loss} and gradient norm {grad_norm}{origin}"
        raise KnownFailure("numerics", text, collateral=not here)

    def _peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated() if self.trainer.device.type == "cuda" else 0
