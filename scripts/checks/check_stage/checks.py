"""What was seen of one rank, and whether it is what the tuned path promises."""

from collections import Counter
from dataclasses import dataclass

from outlast.run.plan.memory import memory
from outlast.run.plan.stage import Stage

MEMORY_TOLERANCE = 0.05
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Seen:
    """Lists hold a name for each occurrence."""

    rank: int
    kernels: str
    communicators: list[int]
    """Their sizes, in the order in which they were made."""
    late_communicators: int
    """Made after the warm-up."""
    waits: list[str]
    compiles: list[str]
    launches: int
    launches_with_gil: list[str]
    peak_bytes: int


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    wanted: str
    passed: bool


def judge(stage: Stage, seen: Seen) -> list[Check]:
    with_gil = seen.launches_with_gil
    return [
        _communicators(stage, seen),
        Check("host waits before the update", _count(seen.waits), "0", not seen.waits),
        Check("compiles after the warm-up", _count(seen.compiles), "0", not seen.compiles),
        Check(
            "launches that hold the GIL",
            _count(with_gil),
            f"0 of {seen.launches:,} launches",
            seen.launches > 0 and not with_gil,
        ),
        _memory(stage, seen),
    ]


def needed_communicators(stage: Stage) -> list[int]:
    """The most that the layout has a use for, by size."""
    layout, settings = stage.layout, stage.settings
    sizes = [layout.ranks, layout.data * layout.context, layout.pipeline]
    sizes += [size for size in (layout.tensor, layout.context) if size > 1]
    pairs = 2 * (layout.virtual_stages > 1)  # with the stages before and after
    pairs += 2 * (layout.context > 2)  # for ring attention
    pairs += settings.model.tied_embeddings and layout.pipeline > 1
    return sizes + [2] * pairs


def _communicators(stage: Stage, seen: Seen) -> Check:
    needed, made = needed_communicators(stage), seen.communicators
    late = f"; {seen.late_communicators} after the warm-up" if seen.late_communicators else ""
    return Check(
        "communicators",
        f"{len(made)}, of {', '.join(f'{size:,}' for size in made)} ranks{late}",
        f"at most {len(needed)}, {needed.count(stage.layout.ranks)} over all ranks",
        bool(made) and Counter(made) <= Counter(needed) and not late,
    )


def _memory(stage: Stage, seen: Seen) -> Check:
    planned = memory(stage).total
    gap = seen.peak_bytes / planned - 1
    return Check(
        "the allocator's peak",
        f"{seen.peak_bytes / 1e9:.2f} GB ({gap:+.1%})",
        f"within {MEMORY_TOLERANCE:.0%} of plan's {planned / 1e9:.2f} GB",
        abs(gap) <= MEMORY_TOLERANCE,
    )


def _count(names: list[str]) -> str:
    common = ", ".join(name for name, _ in Counter(names).most_common(_NAMES_SHOWN))
    return f"{len(names):,} ({common})" if names else "0"
