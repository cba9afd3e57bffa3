"""A resumed run keeps its course. What would change it is refused; other changes are announced."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..journal.events import Changed, Started
from ..journal.state import RunState
from ..settings import Settings
from ..settings.commands import COMMANDS
from ..settings.explain import explain_invalid, show
from ..settings.rules import broken_rules
from ..settings.stored import relocated
from .schedule import TrainingSchedule
from .values import CHANGEABLE, dotted

_COURSE = (
    "run.seed",
    "model.",
    "optimizer.",
    "train.seq_len",
    "train.global_batch",
    "train.mask_documents",
    "train.z_loss",
)


def check_schedule(
    past: RunState, settings: Settings, data: str, script: Sequence[str]
) -> list[str]:
    """Raises UserError if the course differs from the journal's. Gives the harmless changes."""
    if past.started is None or past.furthest_step == 0:
        return []
    if bool(script) != bool(past.started.script):
        raise UserError(
            f"{settings.run.dir} belongs to {'a script' if past.started.script else 'a recipe'}. "
            "Choose another run.dir."
        )
    before = journalled_settings(past.started, Path(settings.run.dir))
    old, new = _spelled_out(before), _spelled_out(settings)
    changes = {
        key: f"{key} was {show(old.get(key))} and is now {show(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    if script:
        return list(changes.values())
    refused = [change for key, change in changes.items() if key.startswith(_COURSE)]
    if "optimizer.schedule_steps" in changes and settings.optimizer.schedule_steps is None:
        refused.append(
            "the schedule follows train.steps: to change only where the run ends, add "
            f"optimizer.schedule_steps={before.schedule_steps}"
        )
    if data != past.started.data:
        named = [change for key, change in changes.items() if key.startswith("data.")]
        refused += named or ["the files in data.paths are not the ones that it trained on"]
    schedule = TrainingSchedule.of(settings, past)
    refused += [
        f"{changes[key]}, but the change at step {edit.step} has set it"
        for edit in past.edits
        if isinstance(edit, Changed)
        for key in edit.values.keys() & changes.keys()
        if not key.startswith((*_COURSE, "data."))
    ]
    refused += [
        f"from step {span.first_step}, {problem}"
        for span in schedule.spans[1:]
        if span.first_step > past.step or span.settings == schedule.at(past.step + 1)
        for problem in broken_rules(span.settings)
    ]
    if schedule.last_step < past.step:
        refused.append(f"train.steps is {schedule.last_step}, and the run is already beyond it")
    if refused:
        steerable = changes.keys() & set(CHANGEABLE)
        hint = " `outlast change` alters a course from a step on." if steerable else ""
        raise UserError(
            f"{settings.run.dir} is at step {past.step}, and resuming would change its course:\n  "
            + "\n  ".join(refused)
            + f"\nRestore these settings, or start a new run with another run.dir.{hint}"
        )
    return list(changes.values())


def journalled_settings(started: Started, root: Path) -> Settings:
    """Without the commands, and for `root`, where the run lies now."""
    try:
        return Settings.model_validate(relocated(started.settings, root))
    except ValidationError as error:
        raise UserError(
            "the settings in the run's journal are damaged, or from a newer Outlast:\n"
            + explain_invalid(error)
        ) from None


def _spelled_out(settings: Settings) -> dict[str, Any]:
    public = {key: value for key, value in dotted(settings).items() if key not in COMMANDS}
    return public | {"optimizer.schedule_steps": settings.schedule_steps}
