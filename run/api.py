"""The public Python API: what a user's own script calls, to be recovered from memory and measured.

    from outlast.run.api import Tracker

    tracker = Tracker(state={"model": model, "optimizer": optimizer, "loader": loader})
    for step in range(tracker.restore() + 1, steps + 1):
        ...
        tracker.step(step, loss)  # last in each step, on every rank

Without `outlast run -- SCRIPT` these calls do nothing, so the script still runs anywhere.
"""

import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, SupportsFloat

from .errors import UserError
from .journal.events import LARGEST, Restored, Step
from .journal.metrics import storable
from .link.client import AgentClient
from .link.messages import NotFinite, Paused

__all__ = ["Tracker"]


class Tracker:
    """Has Outlast save and restore a script's state, and reports its steps. Each rank makes one."""

    def __init__(
        self,
        *,
        state: Mapping[str, Any] | None = None,
        steps: int | None = None,
        resizable: bool = False,
        tokens_per_step: int = 0,
        flops_per_token: float = 0,
    ) -> None:
        """Make it just before the first step, once the model is wrapped or sharded.

        Each of `state` has `state_dict` and `load_state_dict`, or is a `torch.Generator`. `steps`
        is the last step, if that is known. `resizable` says that the script can go on with another
        number of ranks. `tokens_per_step` counts all ranks.
        """
        counts = {"tokens_per_step": tokens_per_step, "flops_per_token": flops_per_token}
        for name, count in counts.items():
            if not 0 <= count <= LARGEST:
                raise ValueError(f"{name}={count}: should be from 0 (not known) to {LARGEST:.0e}")
        self._state = {} if state is None else _checked(state)
        self._last_step = None if steps is None else int(steps)
        self._resizable = resizable
        self._tokens = int(tokens_per_step)
        self._flops = float(flops_per_token)
        self._client = AgentClient.current
        self._is_first_step = True
        self._paused_seconds = 0.0
        if self._client:
            assert self._client.monitor, "a script's rank has one before the script starts"
            self._monitor = self._client.monitor
            self._client.enter("first_step")
            self._peak = self._monitor.device_peak()
        self._began = time.perf_counter()

    @property
    def is_supervised(self) -> bool:
        """Whether Outlast runs this script. Otherwise the tracker saves and reports nothing."""
        return self._client is not None

    def restore(self) -> int:
        """Loads the newest state and gives its step, or 0. Every rank calls it, once.

        The global random generators are set last, so nothing should draw from them between this and
        the first step.
        """
        if (client := self._client) is None or not self._state:
            return 0
        if client.keeper:
            raise UserError("a script can restore its state only once, through one Tracker")
        assert client.keep_state, "a script's rank has it before the script starts"
        client.enter("restoring")
        keeper = client.keeper = client.keep_state(
            objects=self._state, last_step=self._last_step, resizable=self._resizable
        )
        client.step = keeper.restored_step
        client.record(self._restored(client, keeper.restored_step, keeper.source))
        client.enter("first_step")
        return keeper.restored_step

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Encloses a save or an evaluation, so that it may take `watchdog.startup_seconds`.

        Its time counts as blocked on saves, and not as productive. No snapshot is being copied
        inside it, so there the script may also change its optimizer's state.
        """
        if (client := self._client) is None or client.phase == "paused":
            yield
            return
        if client.keeper:
            client.keeper.wait_for_copy()
        phase = client.phase
        began = time.perf_counter()
        client.enter("paused")
        # The agent must hear it now, since what follows may hold the GIL and stop the heartbeats.
        client.send(client.heartbeat())
        try:
            yield
        finally:
            client.enter(phase)
            client.send(client.heartbeat())
            self._paused_seconds += time.perf_counter() - began
            client.send(Paused(self._paused_seconds))

    def step(
        self,
        step: int,
        loss: SupportsFloat | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """Reports that `step`, counted from 1, is complete. With state, it may take a snapshot.

        With a NaN or infinite loss it does not return: the supervisor ends the ranks, so that
        nothing more is saved. With state, nor does it when the run stops or swaps a node.
        """
        if (client := self._client) is None:
            return
        value = None if loss is None else _number(loss, "the loss")
        figures = {name: _number(x, f"the metric {name!r}") for name, x in (metrics or {}).items()}
        stored = storable(figures)
        if not self._state:
            self._report(client, int(step), value, stored)
        elif client.keeper is None:
            raise UserError("call tracker.restore() before the first step, and go on from its step")
        elif step <= client.step:
            raise UserError(
                f"tracker.step({step}) cannot follow step {client.step}. Steps count from 1, and "
                "go on after the one that tracker.restore() gives."
            )
        else:
            client.keeper.end_step(int(step), value, figures)
        client.enter("training")
        self._monitor.next_step()

    def _report(
        self, client: AgentClient, step: int, loss: float | None, metrics: dict[str, float | None]
    ) -> None:
        """Reports a step of a script that saves by itself. Its first shows where that resumed."""
        seconds = time.perf_counter() - self._began
        if self._is_first_step:
            client.record(self._restored(client, step - 1, "script"), seconds_ago=seconds)
        if loss is not None and not math.isfinite(loss):
            client.send(NotFinite(step, str(loss)))
            threading.Event().wait()
        client.record(Step(client.assignment.config.attempt, step, loss, seconds, metrics=metrics))
        self._began += seconds
        self._is_first_step = False
        client.step = step

    def _restored(
        self, client: AgentClient, step: int, source: Literal["start", "memory", "disk", "script"]
    ) -> Restored:
        return Restored(
            attempt=client.assignment.config.attempt,
            step=step,
            source=source,
            device=self._peak.name,
            kernels="the script's own kernels",
            peak_flops=self._peak.flops,
            peak_source=self._peak.source,
            flops_per_token=self._flops,
            tokens_per_step=self._tokens,
            reports_suspensions=True,
        )


def _checked(state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise UserError('state should be a dict by name, such as {"model": model}')
    if "outlast" in state:
        raise UserError("state cannot have the name 'outlast', which an export uses for the step")
    for name, each in state.items():
        is_generator = (type(each).__module__, type(each).__name__) == ("torch._C", "Generator")
        if not (is_generator or (hasattr(each, "state_dict") and hasattr(each, "load_state_dict"))):
            raise UserError(
                f"state[{name!r}] has the type {type(each).__name__}, which lacks state_dict() or "
                "load_state_dict(). Put it in an object that has both."
            )
    return dict(state)


def _number(value: Any, what: str) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{what} should be one number: {error}") from None
