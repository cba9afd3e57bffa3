"""Checks that end an attempt before a step with wrong numbers can be reported or saved."""

import math
from dataclasses import dataclass

import torch

from ...run.control.rewinding import undo_steps_after
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.link.client import ControlClient
from ...run.settings import Settings
from ..failures import KnownFailure
from ..known_answer import matmul_is_exact
from ..model.nan_watch import NanWatch
from ..step import StepFlags, StepInfo, StepResult
from .base import Callback


@dataclass
class KnownAnswerCheck(Callback):
    """Looks for silent data corruption, with a matmul whose answer is known.

    It runs before the all-reduce, so that no rank saves a step that a bad device helped to compute.
    """

    settings: Settings
    client: ControlClient
    device: torch.device
    _last_checked: int | None = None
    """It is remembered, since the interval may change. None while the check is off."""

    def before_training(self, restored_step: int) -> None:
        if every := self.settings.numerics.matmul_every_steps:
            self._last_checked = restored_step - restored_step % every

    def after_update(self, step: StepInfo, flags: StepFlags) -> None:
        every = self.client.in_force(self.settings).numerics.matmul_every_steps
        if not every:
            self._last_checked = None
        if not every or step.number % every:
            return
        if matmul_is_exact(self.device):
            self._last_checked = step.number
            return
        last_checked = step.number - every if self._last_checked is None else self._last_checked
        run = RunDirectory.of(self.settings)
        try:
            undone = undo_steps_after(run, last_checked, self.settings.checkpoint.keep)
        except UserError as error:  # the node must be excluded all the same
            undone = f"The steps after {last_checked} are in doubt, and stay: {error}"
        raise KnownFailure("gpu_hardware", f"a matmul with a known answer came out wrong. {undone}")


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
