"""Checks that end an attempt before a step with wrong numbers can be reported or saved."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist

from ...run.journal import events as ev
from ...run.link.client import ControlClient
from ...run.settings import Settings
from ..failures import KnownFailure
from ..known_answer import matmul_is_exact
from ..model.nan_watch import NanWatch
from ..step import StepFlags, StepInfo, StepResult
from .base import Callback
from .replay import end_after_mismatch

_MOST_EVIDENCE = 4


@dataclass
class KnownAnswerCheck(Callback):
    """Looks for silent data corruption, with a matmul whose answer is known.

    It runs before the all-reduce, so that no rank saves a step that a bad device helped to compute.
    It is a weak test, so a pass vouches for the steps only where the real work is not checked.
    """

    settings: Settings
    client: ControlClient
    device: torch.device
    _is_wrong: bool = False
    _vouches: bool = False

    def after_update(self, step: StepInfo, flags: StepFlags) -> None:
        every = self.client.in_force(self.settings).numerics.matmul_every_steps
        if every and step.number % every == 0:
            self._is_wrong = not matmul_is_exact(self.device)
            flags.knew_answer, flags.wrong_answer = not self._is_wrong, self._is_wrong

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        self._vouches = result.flags.knew_answer and not result.flags.replay_on
        if not result.flags.wrong_answer:
            return
        nodes: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(nodes, self.client.assignment.node if self._is_wrong else None)
        wrong = {rank: node for rank, node in enumerate(nodes) if node}
        event = self._event(step.number - 1, "failed")
        event.nodes, event.rank = list(dict.fromkeys(wrong.values())), min(wrong)
        event.evidence = [
            f"rank {rank}: a matmul with a known answer came out wrong in step {step.number}"
            for rank in list(wrong)[:_MOST_EVIDENCE]
        ]
        self.client.record(event)
        end_after_mismatch(self.client, event)

    def after_step(self, step: StepInfo) -> None:
        if self._vouches:
            self.client.record(self._event(step.number, "passed"))

    def _event(self, step: int, outcome: Literal["passed", "failed"]) -> ev.Checked:
        attempt = self.client.assignment.config.attempt
        return ev.Checked(attempt, step, "known_answer", outcome, 0.0, by_peers=False)


@dataclass
class FiniteCheck(Callback):
    """Fails every rank on a NaN or infinite loss or gradient norm. Each says if it began there."""

    nans: NanWatch

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        if math.isfinite(result.loss) and math.isfinite(result.grad_norm):
            return
        text = f"step {step.number} has loss {result.loss} and gradient norm {result.grad_norm}"
        if origin := self.nans.origin():
            text += f", which began in this rank's {origin} pass"
        raise KnownFailure("numerics", text, collateral=origin is None)
