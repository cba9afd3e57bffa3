"""What a run's steps, starts and hand-overs have taken, from which it decides whether to move."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from . import events as ev

# A step's time follows about this many of the latest steps.
_STEPS_REMEMBERED = 50


@dataclass
class Pace:
    """The part of `RunState` that measures. All times are in seconds."""

    step_by_nodes: dict[int, float] = field(default_factory=dict)
    """A step's recent time, by the number of nodes that made it."""
    startup: float | None = None
    """From the last job's start to the end of its first step."""
    ending: float = 0.0
    """From the last step of the last job that saved and ended, to that end."""
    failed_moves: int = 0
    """The moves to a full-size job that were tried since the run last trained at full size."""
    full_nodes: int = 0
    nodes: int = 0
    steps_counted: int = 0
    """In this attempt."""
    tokens: int | None = None
    """The last step's `tokens`. Times at another batch of the ramp say nothing of this one."""
    started_at: float | None = None
    """When this job began, until its first step."""
    stepped_at: float | None = None
    """When the last step ended, unless a failure has come since."""

    def apply(self, event: ev.AnyEvent) -> None:
        """Takes in any event but a step."""
        match event:
            case ev.Started():
                self.started_at = event.t
                self.stepped_at = None
                self.full_nodes = event.settings.get("cluster", {}).get("nodes", 0)
            case ev.Launched():
                self.nodes = len(event.pids)
                self.steps_counted = 0
            case ev.Incident(planned=False):
                self.stepped_at = None
            case ev.Changed() | ev.Restarted():  # the batch, layout or code may be another
                self.step_by_nodes = {}
                self.steps_counted = min(self.steps_counted, 1)
            case ev.MoveQueued():
                self.failed_moves += 1
            case ev.Ended() if self.stepped_at is not None:
                self.ending = event.t - self.stepped_at

    def count_steps(self, steps: Sequence[ev.Step]) -> None:
        """Takes in one or more steps in a row."""
        if self.started_at is not None:
            self.startup = steps[0].t - self.started_at
            self.started_at = None
        if self.nodes >= self.full_nodes:
            self.failed_moves = 0
        counted, mean = self.steps_counted, self.step_by_nodes.get(self.nodes, 0.0)
        for step in steps:
            if step.tokens != self.tokens:
                self.tokens, self.step_by_nodes, counted = step.tokens, {}, min(counted, 1)
            if counted >= _STEPS_REMEMBERED:
                mean += (step.seconds - mean) / _STEPS_REMEMBERED
            elif counted:  # an attempt's first step has the warm-up in it
                mean += (step.seconds - mean) / counted
            counted += 1
        if counted > 1:
            self.step_by_nodes[self.nodes] = mean
        self.steps_counted = counted
        self.stepped_at = steps[-1].t
