"""What people did to a run: where they forked it from, their rewinds and their changes."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...run.journal import events as ev
from ...run.settings.explain import show
from ...run.text import duration, plural


@dataclass(frozen=True)
class Intervention:
    """A fork, a rewind, or a change of settings or code, with what it cost."""

    event: ev.Forked | ev.Rewound | ev.Changed | ev.Restarted
    at: float
    """The run's wall time when it was made."""
    steps_discarded: int = 0
    discarded_seconds: float = 0.0

    @property
    def by(self) -> str:
        return "" if isinstance(self.event, ev.Forked) else self.event.by

    def describe(self) -> str:
        match event := self.event:
            case ev.Forked():
                return f"forked from {event.source} at step {event.step:,}"
            case ev.Changed():
                drops = (f"--drop-shard {show(prefix)}" for prefix in event.dropped.values())
                given = " ".join([describe_values(event.values), *drops]).strip()
                return f"from step {event.step:,}: {given}"
            case ev.Restarted():
                given = describe_values({**event.software, **event.values})
                return f"restarted after step {event.step:,}: {given}"
            case ev.Rewound():
                steps, seconds = plural(self.steps_discarded, "step"), self.discarded_seconds
                text = f"rewound to step {event.step:,}: {steps} ({duration(seconds)}) discarded"
                if skip := event.skip:
                    text += f", skipping the batches of {skip.first_step:,} to {skip.last_step:,}"
                return text


def describe_values(values: Mapping[str, object]) -> str:
    """Gives changed settings as they would be typed on the command line."""
    return " ".join(f"{key}={_brief(value)}" for key, value in values.items())


def _brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else show(value)
