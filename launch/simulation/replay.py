"""A run's life in simulated time. What to do about each failure is the real policy's decision."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ...run.journal import events as ev
from ...run.model.arithmetic import flops_per_token
from ...run.model.layout import Layout, slowdown
from ...run.settings import Settings
from ...run.workload import TRAINER
from ..policy.corruption import judge_check
from ..policy.moving import Prospects
from ..policy.recovery import RecoveryPolicy, has_progressed, incident_of
from ..policy.rules import Decision
from ..policy.verdict import Interruption, PlannedRestart
from .cluster import NO_PROCESS, RestorePoints, SimulatedNodes
from .costs import Costs
from .faults import Fault, injected_fault, node_names, verdict_on
from .moves import SimulatedMove
from .training import TrainingPeriod, check_interval, ramp_steps, tuner_for

_GROWING = PlannedRestart("enough nodes are back to grow again")
_MOVING = PlannedRestart("a full-size job has started", leaves_job=True)
_TIME_LIMIT = PlannedRestart("the job's time is nearly up", "time_limit")

type Events[Result] = Generator[ev.AnyEvent, None, Result]


@dataclass(frozen=True)
class Scenario:
    """One run to simulate: its settings, what each thing takes, and what goes wrong when."""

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
    """Yields the journal that the run would leave."""
    return _Replay(scenario).events()


class _Replay:
    """Keeps the simulated clock and the run's progress, through its jobs and their attempts."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._settings = settings = scenario.settings
        self._costs = scenario.costs
        self._faults = deque(scenario.faults)
        self._to_inject = deque(sorted(settings.faults, key=lambda fault: fault.step))
        self._tuner = tuner_for(settings, scenario.costs)
        self._restore_points = RestorePoints()
        self._names = node_names(settings.cluster.nodes + settings.cluster.spares)
        self._flops_per_token = flops_per_token(settings.model, settings.train.seq_len)
        self._now = 0.0
        self._trained_seconds = 0.0
        self._attempt = 0
        self._step = 0
        self._furthest_step = 0
        self._failures = 0
        self._mismatch: tuple[ev.Checked, int] | None = None
        """The check that has ended the attempt, and the last step that is beyond doubt."""
        self._pids: dict[str, list[int]] = {}

    def events(self) -> Iterator[ev.AnyEvent]:
        dumped = self._settings.model_dump(mode="json")
        eligible_at = 0.0
        jobs = 0
        while True:
            jobs += 1
            yield ev.Started(
                ev.VERSION, {}, NO_PROCESS, dumped, "", [], str(jobs), eligible_at, t=self._now
            )
            while self._faults and self._faults[0].at < self._now:
                self._faults.popleft()
            nodes = SimulatedNodes(self._settings, self._costs, self._names, self._faults)
            move = SimulatedMove(self._settings, self._costs)
            for event in self._run_job(nodes, move):
                just_before = math.nextafter(event.t, 0)
                yield from nodes.timeline.events_until(just_before)
                yield event
            assert isinstance(event, ev.Ended)
            if event.state == "finished" or self._now >= self._scenario.seconds:
                return
            if event.state == "failed":
                self._now += self._costs.operator
                move.withdraw()
            eligible_at = self._now
            # A full-size job that has been waiting keeps its place in the queue.
            self._now = max(self._now, min(move.queued_at, self._now) + self._costs.queue)

    def _run_job(self, nodes: SimulatedNodes, move: SimulatedMove) -> Iterator[ev.AnyEvent]:
        yield from (ev.NodeJoined(node, NO_PROCESS, t=self._now) for node in nodes.spares)
        ending, reason = yield from self._run_attempts(nodes, move)
        self._restore_points.flush_to_disk()
        self._now += self._costs.ending
        yield ev.Ended(ending, reason, t=self._now)

    def _run_attempts(
        self, nodes: SimulatedNodes, move: SimulatedMove
    ) -> Events[tuple[ev.Ending, str]]:
        """Runs attempts as the supervisor's loop does, and gives how the job ends, and why."""
        costs, last_step = self._costs, self._scenario.last_step
        policy = RecoveryPolicy(lambda: self._settings, can_requeue=True)
        limit = self._now + (costs.time_limit or math.inf) - costs.ending
        horizon = self._scenario.seconds - costs.ending
        end = min(limit, horizon)
        ready = self._now + costs.startup
        warm = ready
        while True:
            furthest, began = self._furthest_step, self._now
            if nodes.is_short:
                move.plan(self._now, partial(self._prospects, len(nodes.active), limit))
            else:
                move.withdraw()
            restart_at = min(grows_at := nodes.could_grow_at(self._now), move.starts_at)
            faults = yield from self._run_attempt(nodes, max(ready, warm), restart_at, end)
            if not faults and (self._now >= end or self._step == last_step):
                break
            progressed = has_progressed(TRAINER, furthest, self._furthest_step, self._now - began)
            policy.note_attempt(progressed=progressed)
            size = len(nodes.active)
            planned = _GROWING if restart_at == grows_at else _MOVING
            decision = yield from self._decide(policy, nodes, faults, planned)
            if decision.action in ("requeue", "stop"):
                return "queued" if decision.action == "requeue" else "failed", decision.reason
            ready = self._now + decision.pause_seconds + costs.restart
            # A run of another size can load only from disk.
            if len(nodes.active) != size and self._restore_points.flush_to_disk():
                ready += costs.write
        if self._step == last_step or horizon <= limit:
            return "finished", ""
        yield self._incident(_TIME_LIMIT, Decision("requeue"), injected=False)
        return "queued", "the time limit"

    def _prospects(self, nodes: int, limit: float, at: float) -> Prospects:
        """Gives what a run that stays on so many nodes would know at that time."""
        costs, scenario = self._costs, self._scenario
        ranks = nodes * self._settings.cluster.ranks_per_node
        step = costs.step * slowdown(self._settings, ranks) + costs.data
        steps_left = (scenario.seconds - at) / step
        if scenario.last_step is not None:
            steps_left = scenario.last_step - self._step - (at - self._now) / step
        handover = costs.ending + costs.startup + costs.nccl + costs.load
        return Prospects(step, costs.step + costs.data, handover, int(steps_left), limit - at)

    def _decide(
        self,
        policy: RecoveryPolicy,
        nodes: SimulatedNodes,
        faults: Sequence[Fault],
        planned: PlannedRestart,
    ) -> Events[Decision]:
        """Asks the policy about the faults, or else about the planned restart, and obeys it."""
        why: Interruption = planned
        if faults:
            mismatch = self._mismatch
            why = judge_check(mismatch[0], len(nodes.active)) if mismatch else verdict_on(faults)
            self._failures += 1
            self._restore_points.note_losses(faults)
        decision = policy.decide(why, nodes.summary(self._now), now=self._now, step=self._step + 1)
        incident = self._incident(why, decision, any(each.injected_kind for each in faults))
        policy.record(incident)
        yield incident
        nodes.apply(decision, incident)
        if self._mismatch:
            self._step = self._furthest_step = self._restore_points.disk
            sound, self._mismatch = self._mismatch[1], None
            yield ev.Rewound(self._step, self._attempt, spoiled_after=sound, t=self._now)
        return decision

    def _run_attempt(
        self, nodes: SimulatedNodes, ready: float, restart_at: float, until: float
    ) -> Events[list[Fault]]:
        """Gives the faults that ended the attempt. There are none if it saved and stopped.

        It does so at `until`, or at a planned restart, for which it makes at least one step.
        """
        settings, costs, scenario = self._settings, self._costs, self._scenario
        self._attempt += 1
        layout = Layout.of(settings, len(nodes.active) * settings.cluster.ranks_per_node)
        if list(self._pids) != nodes.active:  # sharing them saves memory on thousands of nodes
            self._pids = dict.fromkeys(nodes.active, [])  # noqa: RUF024
        yield ev.Launched(self._attempt, layout.ranks, self._pids, str(layout), t=self._now)
        step, source = self._restore_points.newest
        ready += costs.nccl + (costs.load if source == "disk" else 0.0)
        if fault := nodes.next_fault(min(ready, until)):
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
        self._restore_points.note_restored(nodes.active, nodes.spares)
        step_seconds = costs.step * slowdown(settings, layout.ranks)
        intervals = self._tuner.intervals(self._failures, self._trained_seconds)
        evaluate_every = settings.data.validate_every_steps if costs.evaluation else 0
        ramp = ramp_steps(settings, layout, step_seconds)
        check_every = check_interval(settings, costs, step_seconds)
        period = TrainingPeriod(
            ready, step, step_seconds, intervals, evaluate_every, costs, ramp, check_every
        )
        restart_at = max(restart_at, period.end_of(step + 1))
        return (yield from self._train(nodes, period, min(until, restart_at)))

    def _train(
        self, nodes: SimulatedNodes, period: TrainingPeriod, until: float
    ) -> Events[list[Fault]]:
        points, last_step = self._restore_points, self._scenario.last_step
        if last_step is not None:
            until = min(until, period.end_of(last_step))
        faults = []
        fault = self._first_fault(nodes, period, until)
        if fault and fault.is_silent and period.step_at(until) > period.step_at(fault.at):
            faults = self._catch(nodes, period, fault, until)
            until = period.end_of(self._step)
        elif fault:
            self._step = period.step_at(fault.at)
            until = fault.at
            faults = self._notice(nodes, fault)
            points.note_copies(period, faults)
        else:
            self._now = until
            self._step = points.disk = period.step_at(until)
        # A report dates a node's coming or going by the step before it, so that must be there too.
        marks = map(period.step_at, nodes.timeline.times_until(until))
        yield from period.events(self._attempt, [points.disk, points.memory, self._step, *marks])
        if self._mismatch:
            yield self._mismatch[0]
        self._trained_seconds += period.end_of(self._step) - period.began
        self._furthest_step = max(self._furthest_step, self._step)
        return faults

    def _catch(
        self, nodes: SimulatedNodes, period: TrainingPeriod, silent: Fault, until: float
    ) -> list[Fault]:
        """Trains on to the check that finds the fault. What else fails by then goes with it."""
        sound, self._step = period.checks_around(silent.at, until)
        self._now = period.end_of(self._step) + self._costs.check
        faults = [silent, *iter(partial(nodes.next_fault, self._now), None)]
        check = ev.Checked(self._attempt, self._step, "interval", "failed", self._costs.check)
        check.t, check.nodes = self._now, list(verdict_on(faults).nodes)
        check.evidence = [f"simulated silent corruption on {silent.node}"]
        self._mismatch = check, sound
        self._restore_points.keep_up_to(period, sound)
        return faults

    def _first_fault(
        self, nodes: SimulatedNodes, period: TrainingPeriod, until: float
    ) -> Fault | None:
        """Gives the first that interrupts the period. An injected one comes in mid-step."""
        while self._to_inject:
            step = max(self._to_inject[0].step, period.restored + 1)
            at = period.end_of(step) - period.seconds_of(step) / 2
            if at >= until:
                break
            if fault := nodes.next_fault(at):
                return fault
            per_node = self._settings.cluster.ranks_per_node
            fault = injected_fault(self._to_inject.popleft(), at, nodes.active, per_node)
            if nodes.suffer(fault):
                return fault
        return nodes.next_fault(until)

    def _notice(self, nodes: SimulatedNodes, first: Fault) -> list[Fault]:
        """Moves on to when it is noticed. Whatever else fails by then is the same incident."""
        faults = [first]
        self._now = first.at + getattr(self._costs, first.noticing_cost)
        while fault := nodes.next_fault(math.nextafter(self._now, math.inf)):
            faults.append(fault)
            self._now = min(self._now, fault.at + getattr(self._costs, fault.noticing_cost))
        return faults

    def _incident(self, why: Interruption, decision: Decision, injected: bool) -> ev.Incident:
        incident = incident_of(
            why,
            decision,
            attempt=self._attempt,
            step=self._step + 1,
            noticed=self._now,
            rehearsed=injected,
        )
        incident.t = self._now
        return incident
