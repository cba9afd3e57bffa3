"""The bar. Each check gives what it found wrong with a run that has finished."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from outlast.run.journal import events as ev
from support.runs import Run

from .faults import CORRUPTION, KINDS
from .leaks import leaks
from .plan import NODE_SECONDS
from .sites import Site
from .trial import Hit, Notes
from .workloads import Workload

FINISHES = "finishes unaided"
# The longest that a fault takes to be noticed and judged.
_NOTICING_SECONDS = 6 * NODE_SECONDS
# Slurm's times are whole seconds, and the soak sees the start and the end a little late.
_CLOCK_SECONDS = 3.0


@dataclass(frozen=True)
class Undisturbed:
    workload: Workload
    run: Run


def same_training(site: Site, notes: Notes, undisturbed: Undisturbed) -> Iterator[str]:
    steps, last = site.run.steps(), site.status()["step"]
    losses = {step["step"]: step["loss"] for step in steps}
    expected = dict(enumerate(undisturbed.run.losses()[:last], 1))
    if wrong := [step for step in expected if losses.get(step) != expected[step]]:
        yield f"{len(wrong)} losses differ or are missing, from step {wrong[0]}"
    state = undisturbed.workload.state
    if state(site.run, last) != state(undisturbed.run, last):
        yield "the last checkpoint's weights or moments differ"


def fair_blame(site: Site, notes: Notes, undisturbed: Undisturbed) -> Iterator[str]:
    yield from unfair_exclusions(site.run.events(), notes.hits, site.excluded_for_good())


def unfair_exclusions(
    events: Iterable[ev.AnyEvent], hits: Sequence[Hit], in_history: Iterable[str]
) -> Iterator[str]:
    """A node is innocent unless it was harmed just before. Being paused briefly is no harm."""
    harms = [hit for hit in hits if hit.kind == CORRUPTION or KINDS[hit.kind].blames]
    guilty = {hit.node for hit in harms if hit.on_home}  # the sentinels report these
    unfair: list[ev.NodeExcluded] = []
    passing: list[ev.NodeExcluded] = []
    supervisor_began = 0.0
    for event in events:
        recent = [hit for hit in harms if hit.began <= event.t <= hit.ended + _NOTICING_SECONDS]
        harmed = {hit.node for hit in recent}
        if isinstance(event, ev.Incident):  # two strikes exclude it from later jobs
            guilty |= harmed & {event.suspect}
        elif isinstance(event, ev.Started):
            supervisor_began, passing = event.t, []
        elif isinstance(event, ev.Restored):
            unfair, passing = unfair + passing, []
        elif isinstance(event, ev.NodeReadmitted):
            unfair = [e for e in unfair if e.node != event.node or e.t < supervisor_began]
            passing = [e for e in passing if e.node != event.node]
        elif isinstance(event, ev.NodeExcluded) and "by the history" not in event.reason:
            if event.node in harmed:
                guilty.add(event.node)
            else:
                (passing if any(map(_costs_every_agent, recent)) else unfair).append(event)
    yield from (f"{event.node} was excluded: {event.reason}" for event in unfair)
    yield from (f"the history excludes {node}" for node in in_history if node not in guilty)


def _costs_every_agent(hit: Hit) -> bool:
    """Then all nodes are lost, which must end the job and leave no mark on the innocent."""
    return hit.kind == "cut a link" and hit.on_home


def every_second(site: Site, notes: Notes, undisturbed: Undisturbed) -> Iterator[str]:
    yield from unaccounted(site.run.report(), notes)


def unaccounted(report: dict, notes: Notes) -> Iterator[str]:
    wall, seconds, watched = report["wall_seconds"], report["seconds"], notes.finished - notes.began
    if min(seconds.values()) < 0 or abs(sum(seconds.values()) - wall) > 1e-3:
        yield f"the categories {seconds} do not make up {wall:.3f} s"
    least, most = notes.unfinished - notes.began, notes.finished - notes.asked
    if not least - _CLOCK_SECONDS <= wall <= most + _CLOCK_SECONDS:
        yield f"the report has {wall:.1f} s, and the soak's clock {least:.1f} to {most:.1f} s"
    if seconds["productive"] > (possible := watched - notes.idle_seconds) + _CLOCK_SECONDS:
        yield f"{seconds['productive']:.1f} s are productive, of {possible:.1f} s spent training"


def nothing_leaks(site: Site, notes: Notes, undisturbed: Undisturbed) -> Iterator[str]:
    yield from (f"still there, {command}" for command in notes.survivors)
    yield from leaks(notes.readings)
    pending = site.run.directory.checkpoints.folder.glob("pending/*")
    yield from (f"left on disk: {path.name}" for path in pending)


CHECKS: dict[str, Callable[[Site, Notes, Undisturbed], Iterator[str]]] = {
    "has the undisturbed run's losses and weights": same_training,
    "leaves no innocent node excluded": fair_blame,
    "accounts for every second": every_second,
    "leaks no process, file handle or memory": nothing_leaks,
}
