"""Notices that whole steps have slowed, tells people why, and has the links tested if that pays."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ...run.breakdown.collector import BreakdownCollector
from ...run.breakdown.summary import MeasuredStep
from ...run.journal import events as ev
from ..health.pair_test import PairTrial, Rounds
from ..policy import slow_links
from ..policy.slowdowns import (
    MEASURED_STEPS,
    MEASURED_TO_BLAME,
    Window,
    explain,
    has_recovered,
    is_new_best,
    is_slow,
    is_worth_stopping,
)
from ..policy.verdict import Interruption, PlannedRestart
from . import clock
from .cluster import ClusterInfo
from .connections import TICK_SECONDS
from .node_checks import NodeChecks
from .nodes import NodePool
from .pace import PaceMeter
from .services import Services
from .shutdown import GracefulShutdown

# Estimates for a round of pair tests, which imports torch and starts NCCL on each GPU in turn.
_ROUND_SECONDS = {"cpu": 4.0, "cuda": 45.0}


@dataclass(frozen=True)
class LinkTest(PlannedRestart):
    """A stop at a step boundary to time the links. What that finds decides whether it is a swap."""


@dataclass
class _Episode:
    """One slowdown, from when it was noticed until it has passed. It outlasts attempts."""

    work: str
    best: ev.StepTimes
    seconds: float = 0.0
    """What a step takes now."""
    lost_seconds: float = 0.0
    """What it has cost since it began, or since the run last stopped for it."""
    suspect: str | None = None
    """The node that the breakdown singles out now."""
    lost_to_suspect: float = 0.0
    """The part of `lost_seconds` since it has done so without a break."""
    counted_from: int = 0
    """The stretches that begin before this step are in `lost_seconds` already."""
    told: set[tuple[str, str | None]] = field(default_factory=set)
    """Each cause that people have been told, with its node."""
    tested_seconds: float = 0.0
    """What a step took when the tests last found nobody."""
    measured: list[MeasuredStep] = field(default_factory=list)
    """Its latest measured steps in this attempt. In a large layout, a window has only one."""

    @property
    def summary(self) -> str:
        return f"steps take {self.seconds:.3g} s, against {self.best.seconds:.3g} s at best"

    def add_measured(self, window: Window) -> None:
        by_step = {each.step: each for each in (*self.measured, *window.measured)}
        self.measured = list(by_step.values())[-MEASURED_STEPS:]

    def count(self, window: Window, suspect: str | None) -> None:
        """Adds the time that the window's new stretches have lost.

        A node does not answer for what was lost before it stood out. Otherwise a slowdown with
        another cause would soon pay for the swap of any node that is slowest for a moment.
        """
        new = [each for each in window.stretches if each.first_step >= self.counted_from]
        lost = sum(each.seconds - each.steps * self.best.seconds for each in new)
        self.lost_seconds += lost
        self.lost_to_suspect = lost + (self.lost_to_suspect if suspect == self.suspect else 0.0)
        self.suspect = suspect
        self.counted_from = window.stretches[-1].first_step + 1


class SlowdownMonitor:
    """Compares the steps of all a job's attempts with the best that the journal knows."""

    def __init__(
        self,
        services: Services,
        cluster: ClusterInfo,
        pool: NodePool,
        shutdown: GracefulShutdown,
        checks: NodeChecks,
        may_swap: Callable[[PlannedRestart], bool],
    ) -> None:
        self.swap: PlannedRestart | None = None
        """The swap of a node that the breakdown singles out, once that is worth a restart."""
        self.test: LinkTest | None = None
        """Set once the links are worth testing."""
        self._services = services
        self._pool = pool
        self._shutdown = shutdown
        self._checks = checks
        self._may_swap = may_swap
        self._test_seconds = slow_links.USUAL_ROUNDS * _ROUND_SECONDS[cluster.device]
        self._real_nodes = cluster.real_nodes
        self._episode: _Episode | None = None
        self._tests_in_vain = 0
        self._restart_seconds = math.inf
        """The shortest time that an attempt has taken to its first step."""

    def begin_attempt(self, breakdown: BreakdownCollector) -> None:
        self.swap = self.test = None
        self._meter = PaceMeter(self._services, breakdown)
        self._began = clock.monotonic()
        if self._episode:
            self._episode.counted_from, self._episode.measured = 0, []

    def ignore_through(self, step: int) -> None:
        """Leaves out the steps up to this one, which are not typical."""
        self._meter.ignore_through(step)

    def stepped(self, step: ev.Step) -> None:
        self._restart_seconds = min(self._restart_seconds, clock.monotonic() - self._began)
        if window := self._meter.add(step):
            self._review(window, self._meter.work)

    async def investigate(self, why: Interruption) -> Interruption:
        """Times the links if the attempt was ended for that, and gives what to record."""
        episode = self._episode
        if not episode or not isinstance(why, PlannedRestart):
            return why
        if why.cause == "straggler":
            episode.lost_seconds = episode.lost_to_suspect = 0.0
        if not isinstance(why, LinkTest):
            return why
        nodes = self._nodes_to_test()
        self._services.inform(f"the links of {len(nodes)} nodes are timed in pairs")
        began = clock.monotonic()
        if (rounds := await self._time_links(nodes)) is None:
            return why
        self._test_seconds = max(self._test_seconds, clock.monotonic() - began)
        found = slow_links.judge_links(nodes, rounds)
        evidence = (*why.details, found.evidence)
        self._tell(episode, "link" if found.node else None, found.node, evidence)
        if found.node not in self._pool.active:
            episode.tested_seconds = episode.seconds
            self._tests_in_vain += 1
            return PlannedRestart(why.reason, why.cause, details=evidence)
        swap = PlannedRestart(why.reason, why.cause, found.node, details=evidence)
        # A node that has failed during the tests needs the spare more.
        if self._may_swap(swap) and not self._pool.has_unfit_active_node():
            return swap
        kept = f"{found.node} is not swapped, since the run has lost a node meanwhile"
        return PlannedRestart(why.reason, why.cause, details=(*evidence, kept))

    def _review(self, window: Window, work: str) -> None:
        services, now = self._services, window.times()
        ratio, best = services.settings.watchdog.slowdown_ratio, services.state.best_steps.get(work)
        self.swap = self.test = None
        if episode := self._episode:
            episode.seconds = now.seconds
            if episode.work != work:
                self._end(episode, "these steps do other work than the best ones did")
            elif has_recovered(now, episode.best, ratio):
                self._end(episode)
        if best is None or is_new_best(now, best):
            services.journal.write(ev.BestSteps(work, now))
        elif is_slow(window, best.seconds, ratio):
            episode = self._episode = self._episode or _Episode(work, best, now.seconds)
            self._respond(episode, window)

    def _respond(self, episode: _Episode, window: Window) -> None:
        """Tells people of a new cause, and proposes a swap or a test that is worth its stop."""
        episode.add_measured(window)
        why = explain(replace(window, measured=episode.measured), episode.best, self._pool.active)
        episode.count(window, why.node)
        if why.node and len(episode.measured) < MEASURED_TO_BLAME:
            return
        obstacle = self._obstacle_to_tests() if why.needs_link_tests else None
        if (why.cause, why.node) not in episode.told:
            episode.told.add((why.cause, why.node))
            untested = [f"the links are not tested, since {obstacle}"] if obstacle else []
            self._tell(episode, why.cause, why.node, [why.evidence, *untested])
        if why.node and self._is_worth(episode, episode.lost_to_suspect, self._restart_seconds):
            reason = f"{episode.summary}: {why.evidence}"
            self.swap = PlannedRestart(reason, "straggler", why.node, why.rank)
        ratio = self._services.settings.watchdog.straggler_ratio
        is_news = is_slow(window, episode.tested_seconds, ratio)
        cost = self._restart_seconds + self._test_seconds
        pays = self._is_worth(episode, episode.lost_seconds, cost)
        if why.needs_link_tests and not obstacle and is_news and pays:
            self.test = LinkTest(episode.summary, "straggler", details=(why.evidence,))

    def _is_worth(self, episode: _Episode, lost: float, cost: float) -> bool:
        state = self._services.state
        return is_worth_stopping(
            episode.seconds,
            episode.best.seconds,
            lost=lost,
            left=state.recent.seconds_left(state.step),
            cost=cost,
            in_vain=self._tests_in_vain,
        )

    def _obstacle_to_tests(self) -> str | None:
        """Says why tests could not lead to a swap, if they could not."""
        active = self._pool.active
        if len(active) == 1 or not self._real_nodes:
            return "the run is on one machine"
        if not self._services.workload.has_snapshots:
            return "the script would lose the steps since it saved"
        if not self._may_swap(PlannedRestart("", "straggler", active[0])):
            return "no node can be swapped: there is no spare, or too many nodes are excluded"
        return None

    def _nodes_to_test(self) -> list[str]:
        """All the nodes take no longer than a few. Spares serve as partners in a small run."""
        active = self._pool.active
        return [*active, *self._pool.spares][: max(len(active), slow_links.ENOUGH_NODES)]

    async def _time_links(self, nodes: Sequence[str]) -> Rounds | None:
        """Gives the rounds' results, or None as soon as the run has to stop."""
        rounds: list[list[PairTrial]] = []
        while pairs := slow_links.next_round(nodes, rounds):
            trials = self._services.tasks.start(self._time_round(pairs, rounds))
            while not trials.done():
                if await self._shutdown.stops_within(TICK_SECONDS):
                    trials.cancel()
                    return None
        return rounds

    async def _time_round(
        self, pairs: Sequence[tuple[str, str]], rounds: list[list[PairTrial]]
    ) -> None:
        rounds.append(await asyncio.gather(*(self._checks.test_pair(*pair) for pair in pairs)))

    def _end(self, episode: _Episode, *evidence: str) -> None:
        self._episode = None
        self._tell(episode, "over", None, evidence)

    def _tell(
        self,
        episode: _Episode,
        cause: ev.SlowdownCause | None,
        node: str | None,
        evidence: Sequence[str],
    ) -> None:
        """Journals a finding. With no `cause`, the last one stands."""
        state = self._services.state
        cause = cause or (state.slowdown.cause if state.slowdown else "unknown")
        times = episode.seconds, episode.best.seconds
        self._services.journal.write(ev.Slowdown(state.step, *times, cause, node, list(evidence)))
