"""A run's life in simulated time. What to do about each failure is the real policy's decision."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from ...run.journal import events as ev
from ...run.model.arithmetic import flops_per_token
from ...run.model.layout import Layout
from ...run.settings import Settings
from ...run.system.processes import ProcessId
from ..policy.recovery import incident_of
from ..policy.rules import Decision, decide
from ..policy.verdict import Interruption, PlannedRestart
from .allocation import Allocation
from .copies import Copies
from .costs import Costs
from .faults import Fault, node_names, rehearsed_fault
from .stretch import Stretch, tuner_for

_NOBODY = ProcessId("simulation", 0, "", 0)
_GROWING = PlannedRestart("enough nodes are back to grow again")
_TIME_LIMIT = PlannedRestart("the job's time is nearly up", "time_limit")

type Events[Result] = Generator[ev.AnyEvent, None, Result]


@dataclass(frozen=True)
class Scenario:
    settings: Settings
    """Its `faults` happen too."""
    costs: Costs
    faults: Sequence[Fault]
    seconds: float
    last_step: int | None = None
    """Where the run finishes, if it gets there in time."""
    device: str = "simulated"
    peak_flops: float = 0.0


def replay(scenario: Scenario) -> Iterator[ev.AnyEvent]:
    return _Replay(scenario).events()


class _Replay:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._settings, self._costs = scenario, scenario.settings, scenario.costs
        self._faults = deque(scenario.faults)
        self._rehearsals = deque(sorted(self._settings.faults, key=lambda fault: fault.step))
        self._tuner, self._copies = tuner_for(self._settings, self._costs), Copies()
        self._now = self._trained = 0.0
        self._attempt = self._step = self._furthest = self._failures = 0
        settings = self._settings
        self._nodes = node_names(settings.cluster.nodes + settings.cluster.spares)
        self._first_pids: dict[str, list[int]] = dict.fromkeys(  # noqa: RUF024
            self._nodes[: settings.cluster.nodes], []
        )
        self._flops_per_token = flops_per_token(settings.model, settings.train.seq_len)

    def events(self) -> Iterator[ev.AnyEvent]:
        dumped, eligible, jobs = self._settings.model_dump(mode="json"), 0.0, 0
        while True:
            jobs += 1
            yield ev.Started(
                ev.VERSION, {}, _NOBODY, dumped, "", [], str(jobs), eligible, t=self._now
            )
            ending, reason = yield from self._job()
            self._copies.flush()
            self._now += self._costs.ending
            yield ev.Ended(ending, reason, t=self._now)
            if ending == "finished" or self._now >= self._scenario.seconds:
                return
            eligible = self._now + self._costs.operator * (ending == "failed")
            self._now = eligible + self._costs.queue

    def _job(self) -> Events[tuple[ev.Ending, str]]:
        costs, copies, pids = self._costs, self._copies, self._first_pids
        while self._faults and self._faults[0].at < self._now:
            self._faults.popleft()
        nodes = Allocation(self._settings, self._nodes, self._faults, costs.repair)
        yield from (ev.NodeJoined(node, _NOBODY, t=self._now) for node in nodes.spares)
        limit = self._now + (costs.time_limit or math.inf) - costs.ending
        horizon = self._scenario.seconds - costs.ending
        end = min(limit, horizon)
        warm = ready = self._now + costs.startup
        while True:
            faults = yield from self._try(nodes, pids, max(ready, warm), end)
            if not faults and (self._now >= end or self._step == self._scenario.last_step):
                break
            copies.suffer(faults)
            verdict, before = nodes.verdict(faults) if faults else _GROWING, nodes.active
            decision = decide(self._settings, verdict, nodes.situation(self._now, self._step + 1))
            incident = self._incident(verdict, decision, any(each.rehearsed for each in faults))
            self._failures += bool(faults)
            nodes.apply(decision, incident)
            yield incident
            yield from nodes.news(self._now)
            if decision.action == "stop":
                return "queued" if nodes.is_short(decision) else "failed", decision.reason
            # Only the disk can be cut for another layout.
            flushed = len(nodes.active) != len(before) and copies.flush()
            ready = self._now + costs.restart + costs.write * flushed
            if nodes.active is not before:
                pids = dict.fromkeys(nodes.active, [])  # noqa: RUF024
        yield from nodes.news(self._now)
        if self._step == self._scenario.last_step or horizon <= limit:
            return "finished", ""
        yield self._incident(_TIME_LIMIT, Decision("stop"), rehearsed=False)
        return "queued", "the time limit"

    def _try(
        self, nodes: Allocation, pids: dict[str, list[int]], ready: float, until: float
    ) -> Events[list[Fault]]:
        """One attempt. Gives the faults that ended it: none if it saved and stopped."""
        settings, costs, scenario = self._settings, self._costs, self._scenario
        self._attempt += 1
        layout = Layout.of(settings, len(nodes.active) * settings.cluster.ranks_per_node)
        yield ev.Launched(self._attempt, layout.ranks, pids, str(layout), t=self._now)
        step, source = self._copies.newest
        ready += costs.nccl + costs.load * (source == "disk")
        if fault := nodes.next_fault(min(ready, until)):
            nodes.stalls += 1
            return self._notice(nodes, fault)
        if ready >= until:
            self._now = max(self._now, until)
            return []
        yield ev.Restored(
            self._attempt,
            step,
            source,
            scenario.device,
            "simulated",
            scenario.peak_flops,
            f"the datasheet of {scenario.device}",
            self._flops_per_token,
            settings.tokens_per_step,
            t=ready,
        )
        self._copies.placed_on(nodes.active, nodes.spares)
        # A shrunken run keeps its batch, so each replica has more micro-batches.
        slowdown = layout.micro_batches / Layout.of(settings, settings.ranks).micro_batches
        intervals = self._tuner.intervals(self._failures, self._trained)
        evaluate_every = settings.data.validate_every_steps * bool(costs.evaluation)
        stretch = Stretch(ready, step, costs.step * slowdown, intervals, evaluate_every, costs)
        growing = max(nodes.could_grow_at(), stretch.end_of(step + 1))
        return (yield from self._train(nodes, stretch, min(until, growing)))

    def _train(self, nodes: Allocation, stretch: Stretch, until: float) -> Events[list[Fault]]:
        copies, faults, last_step = self._copies, [], self._scenario.last_step
        if last_step is not None:
            until = min(until, stretch.end_of(last_step))
        if fault := self._first_fault(nodes, stretch, until):
            self._step, faults = stretch.step_at(fault.at), self._notice(nodes, fault)
            copies.made_during(stretch, faults)
        else:
            self._now = until
            self._step = copies.disk = stretch.step_at(until)
        yield from stretch.events(self._attempt, [copies.disk, copies.memory, self._step])
        self._trained += stretch.end_of(self._step) - stretch.began
        nodes.stalls = 0 if self._step > self._furthest else nodes.stalls + 1
        self._furthest = max(self._furthest, self._step)
        return faults

    def _first_fault(self, nodes: Allocation, stretch: Stretch, until: float) -> Fault | None:
        while self._rehearsals:
            step = max(self._rehearsals[0].step, stretch.restored + 1)
            at = stretch.end_of(step) - stretch.step_seconds / 2
            if at >= until:
                break
            if fault := nodes.next_fault(at):
                return fault
            per_node = self._settings.cluster.ranks_per_node
            fault = rehearsed_fault(self._rehearsals.popleft(), at, nodes.active, per_node)
            if nodes.is_hit_by(fault):
                return fault
        return nodes.next_fault(until)

    def _notice(self, nodes: Allocation, first: Fault) -> list[Fault]:
        """Moves on to when it is noticed. Whatever else fails by then is the same incident."""
        faults, self._now = [first], first.at + getattr(self._costs, first.sign)
        while fault := nodes.next_fault(math.nextafter(self._now, math.inf)):
            faults.append(fault)
            self._now = min(self._now, fault.at + getattr(self._costs, fault.sign))
        return faults

    def _incident(self, verdict: Interruption, decision: Decision, rehearsed: bool) -> ev.Incident:
        incident = incident_of(
            verdict,
            decision,
            attempt=self._attempt,
            step=self._step + 1,
            noticed=self._now,
            rehearsed=rehearsed,
        )
        incident.t = self._now
        return incident
