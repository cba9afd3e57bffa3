"""Which checkpoints a run's settings, past and present, have kept for good."""

from collections.abc import Collection, Iterable

from ..journal import events as ev
from ..settings.schema import Checkpoint


def kept_by_history(events: Iterable[ev.AnyEvent], steps: Collection[int]) -> set[int]:
    """Gives those of `steps` that were kept for good by the settings of their time, or a later one.

    Checkpoints of format 1 may have no mark, so only the journal knows this. Settings that had
    been replaced before a step was made do not count for it.
    """
    policy, furthest, kept, wanted = Checkpoint(), 0, set[int](), set(steps)
    for event in events:
        match event:
            case ev.Step() | ev.Saved() | ev.Forked():
                furthest = max(furthest, event.step)
                if event.step in wanted and policy.is_kept(event.step):
                    kept.add(event.step)
            case ev.Started():
                policy = policy_of(event)
                kept |= {step for step in wanted if step <= furthest and policy.is_kept(step)}
            case ev.Rewound():
                furthest, kept = event.step, {step for step in kept if step <= event.step}
    return kept


def policy_of(started: ev.Started) -> Checkpoint:
    """Only the two settings that keep a checkpoint for good, which every release has had."""
    section = started.settings.get("checkpoint", {})
    keys = section.keys() & {"keep_every_steps", "keep_steps"}
    return Checkpoint.model_validate({key: section[key] for key in keys})
