"""Sets a step's measured parts beside what `outlast plan` predicts for them."""

from dataclasses import dataclass
from typing import cast

from pydantic import ValidationError

from ...run.breakdown.summary import groups
from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.journal.parts import OWN_WORK, PARTS, TRAFFIC, Part
from ...run.model.layout import Layout
from ...run.plan.cards import find_card
from ...run.plan.speed import step_time
from ...run.settings import Settings
from ...run.settings.stored import upgraded
from ..ledger.breakdowns import Breakdowns
from .schema import BreakdownFields, SlowGroup, SlowRank
from .speed_advice import speed_advice

# The least share of a step by which a rank or a group must stand out to be named.
_WORTH_NAMING = 0.01


@dataclass(frozen=True)
class Setup:
    """How the measured steps were run."""

    settings: Settings
    layout: Layout
    device: str
    has_engine: bool

    @classmethod
    def of(cls, breakdowns: Breakdowns, measured: ev.Breakdown) -> "Setup | None":
        """Gives None if the settings are another release's and do not load, or do not fit."""
        started, restored = breakdowns.started, breakdowns.restored
        if not (started and restored):
            return None
        try:
            settings = Settings.model_validate(upgraded(started.settings))
        except (ValidationError, UserError):
            return None
        train, ranks = settings.train, breakdowns.ranks
        if ranks <= 0 or ranks % settings.parallel.replica_ranks:
            return None
        samples = max(measured.tokens // train.seq_len, 0) or train.global_batch
        layout = Layout.of(settings, ranks).for_batch(samples, train.micro_batch)
        return cls(settings, layout, restored.device, restored.kernels == "Transformer Engine")

    def predicted(self) -> dict[Part, float] | None:
        """Gives `plan`'s seconds for each part, or None on a device that it does not know."""
        try:
            time = step_time(self.settings, self.layout, find_card(self.device))
        except UserError:
            return None
        if time is None:
            return None
        parts = dict.fromkeys(PARTS, 0.0)
        parts |= {"forward": time.forward, "backward": time.backward}
        parts |= {"optimizer": time.optimizer, "bubble": time.bubble}
        return parts | {cast(Part, f"{kind}_parallel"): x for kind, x in time.exposed.items()}


def breakdown_fields(breakdowns: Breakdowns) -> BreakdownFields | None:
    """Gives the breakdown of the run's latest steps, or None if none was measured."""
    if (measured := breakdowns.current()) is None:
        return None
    setup = Setup.of(breakdowns, measured)
    stages = [dict.fromkeys(PARTS, 0.0) | stage for stage in measured.by_stage]
    parts = stages[measured.slowest_stage]
    fields: BreakdownFields = {
        "attempt": measured.attempt,
        "step": measured.step,
        "steps": measured.steps,
        "step_seconds": measured.seconds,
        "slowest_stage": measured.slowest_stage,
        "parts": parts,
        "unaccounted_seconds": measured.seconds - sum(parts.values()),
        "predicted": setup.predicted() if setup else None,
        "has_user_buffers": bool(setup and setup.has_engine and setup.settings.user_buffers),
        "stages": stages,
        "slowest_ranks": _slowest_ranks(measured, breakdowns),
        "slowest_groups": _slowest_groups(measured, setup.layout, breakdowns) if setup else [],
        "advice": None,
    }
    if setup:
        fields["advice"] = speed_advice(fields, setup.settings, setup.device, setup.has_engine)
    return fields


def _slowest_ranks(measured: ev.Breakdown, breakdowns: Breakdowns) -> list[SlowRank]:
    found: list[SlowRank] = [
        {
            "part": part,
            "rank": slow.rank,
            "node": breakdowns.node_of(slow.rank),
            "seconds": slow.seconds,
            "usual_seconds": slow.usual,
        }
        for part, slow in measured.slowest.items()
        if part in OWN_WORK and slow.seconds - slow.usual >= _WORTH_NAMING * measured.seconds
    ]
    return sorted(found, key=lambda each: each["usual_seconds"] - each["seconds"])


def _slowest_groups(
    measured: ev.Breakdown, layout: Layout, breakdowns: Breakdowns
) -> list[SlowGroup]:
    """Gives the groups in which even the shortest wait is longer than the stage's usual one."""
    found: list[SlowGroup] = []
    for part in TRAFFIC:
        slow, seconds = measured.slowest.get(part), measured.transfer.get(part, 0.0)
        if not slow or seconds - slow.usual < _WORTH_NAMING * measured.seconds:
            continue
        members = groups(layout, part)
        for ranks in members[(members == slow.rank).any(axis=1)].tolist():
            rank = measured.slow_links[part] if measured.slow_links.get(part) in ranks else None
            found.append(
                {
                    "part": part,
                    "ranks": ranks,
                    "seconds": seconds,
                    "usual_seconds": slow.usual,
                    "rank": rank,
                    "node": None if rank is None else breakdowns.node_of(rank),
                }
            )
    return sorted(found, key=lambda each: each["usual_seconds"] - each["seconds"])
