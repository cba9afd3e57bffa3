"""The supervisor's loop: run an attempt, judge how it ended, decide, and go again."""

import time
from dataclasses import replace

from ...run.control.loss_monitor import LossMonitor
from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.saving.intervals import IntervalTuner
from ...run.workload import Workload
from .. import protocol as wire
from ..policy.limits import HangLimits
from ..policy.recovery import incident_of
from ..policy.rules import Decision, Situation, decide, may_swap
from ..policy.verdict import Interruption, PlannedRestart, Verdict
from .assignment import assign_nodes, best_spares_first
from .attempt import Attempt, Experience
from .checkpoints import CheckpointCommitter
from .context import Context
from .milestones import Milestones
from .nodes import NodePool
from .outages import investigate, watch_idle_nodes
from .pauses import Pauses
from .requests import RequestHandler
from .script import KILLED_ADVICE


class Supervisor:
    def __init__(
        self,
        context: Context,
        pool: NodePool,
        handler: RequestHandler,
        milestones: Milestones,
        saved_steps: list[int],
    ) -> None:
        self._context, self._pool, self._state = context, pool, context.journal.state
        settings = context.settings
        with_buddies = settings.cluster.nodes + settings.cluster.spares > 1
        tuner = IntervalTuner(settings, context.snapshots, with_buddies)
        self._experience = Experience(
            tuner, LossMonitor(settings.numerics), HangLimits(settings.watchdog)
        )
        self._saves = CheckpointCommitter(context, tuner, milestones, saved_steps)
        self._handler = handler
        self._pauses = Pauses(
            context,
            pool,
            handler,
            self._saves,
            lambda verdict: may_swap(settings, verdict, self._situation()),
        )
        self._incidents: list[ev.Incident] = []
        self._stalls = 0
        self._attempt = self._next_attempt(self._state.attempt + 1)
        context.connections.on_message = self._hear

    async def run(self) -> ev.Ended:
        watching = self._context.tasks.start(watch_idle_nodes(self._context, self._pool))
        try:
            return await self._run_attempts()
        finally:
            watching.cancel()

    async def _run_attempts(self) -> ev.Ended:
        context = self._context
        while True:
            attempt = self._attempt
            verdict = await self._run_attempt(attempt)
            if verdict is None or self._has_reached_the_end(attempt):
                ended = await self._end(attempt)
                if ended.state == "failed":  # a node may have been lost during the last save
                    verdict = attempt.judge()
                if verdict is None or ended.state == "finished":
                    return ended
            verdict = await investigate(context, self._pool, verdict)
            decision = await self._decide(verdict)
            self._record(attempt, verdict, decision)
            if decision.action in ("requeue", "stop"):
                return await self._give_up(verdict, decision)
            if await context.changes.until(lambda: context.stop != "no", decision.pause_seconds):
                return await self._end(attempt)
            await self._steer()
            self._attempt = self._next_attempt(attempt.number + 1)

    def _has_reached_the_end(self, attempt: Attempt) -> bool:
        may_move = self._handler.has_edits and self._context.stop == "no"
        return attempt.complete and self._at_last_step() and not may_move

    async def _give_up(self, verdict: Interruption, decision: Decision) -> ev.Ended:
        state: ev.Ending = "queued" if decision.action == "requeue" else "failed"
        reason = decision.reason
        if not await self._secure():
            reason = f"{reason.rstrip('.')}; {self._saves.problem}"
            state = "failed" if self._context.stop_is_final else state
        return ev.Ended(
            state,
            reason,
            isinstance(verdict, Verdict) and verdict.final and verdict.cause == "user_error",
        )

    async def _decide(self, verdict: Interruption) -> Decision:
        if (
            verdict.nodes
            if isinstance(verdict, PlannedRestart)
            else verdict.blame in ("hardware", "outage")
        ):
            self._pool.use_reserves(len(self._pool.active), gone=verdict.nodes)
        context, situation = self._context, self._situation()
        sound = best_spares_first(context, situation.active, verdict.nodes, self._pool.sound_spares)
        spares = list(dict.fromkeys([*sound, *situation.spares]))
        decision = decide(context.settings, verdict, replace(situation, spares=spares))
        if decision.short_of_nodes and context.can_requeue:
            reason = "too few nodes are left in this job"
            if decision.strike:
                reason = f"it keeps failing on {decision.strike[0]}, which this job cannot spare"
            return replace(decision, action="requeue", reason=reason)
        size = len(situation.active)
        if len(decision.active) > size and not await self._secure(wait=False):
            # At its present size the run goes on from memory, and it grows when it can save.
            action = "restart" if decision.action == "grow" else decision.action
            reason = "it cannot grow until a checkpoint can be saved"
            return replace(decision, action=action, active=decision.active[:size], reason=reason)
        if decision.active and len(decision.active) != len(situation.active):
            active = await assign_nodes(context, decision.active, len(decision.active))
            return replace(decision, active=active)
        return decision

    async def _steer(self) -> None:
        experience, rewound = self._experience, self._state.rewound
        if self._handler.can_rewind and not await self._secure(wait=False):
            await self._handler.refuse_rewinds(
                f"{self._saves.problem}, and a rewind would drop it for good. "
                "Ask again once the run can save."
            )
        try:
            if self._handler.can_rewind:
                async with self._saves.at_rest():
                    await self._handler.steer()
            elif self._handler.has_edits:  # a change need not wait for the disk
                await self._handler.steer(rewinds=False)
        except UserError:  # it ends the run, and the agents with it
            await self._secure()
            raise
        if self._state.rewound is not rewound:
            experience.in_memory = ()
            experience.losses = LossMonitor(self._context.settings.numerics)

    def _next_attempt(self, number: int) -> Attempt:
        parts = self._context, self._pool, self._saves, self._pauses, self._experience
        return Attempt(*parts, number)

    async def _run_attempt(self, attempt: Attempt) -> Interruption | None:
        furthest, began = self._state.furthest_step, time.monotonic()
        verdict = await attempt.run()
        self._stalls = 0 if self._context.has_progressed(furthest, began) else self._stalls + 1
        if not self._context.job_is_ending:
            self._pool.drop_unfit_spares()
        return verdict

    def _at_last_step(self) -> bool:
        return bool(self._context.script) or self._state.step >= self._context.schedule.last_step

    def _situation(self) -> Situation:
        pool = self._pool
        answering = [n for each in self._incidents if each.cause != "node_lost" for n in each.nodes]
        return Situation(
            now=self._context.journal.now(),
            step=self._attempt.not_finite_step or self._state.step + 1,
            active=pool.active,
            spares=pool.spares,
            struck=pool.in_state("struck", "suspect", "expired", "probation", "excluded"),
            exclusions=len(pool.excluded.intersection(answering) - pool.unblamed),
            incidents=self._incidents,
            stalls=self._stalls,
            workload=Workload.of(self._context.script),
            strikes=pool.records.strikes(),
            clears=pool.records.clears(),
        )

    def _record(self, attempt: Attempt, verdict: Interruption, decision: Decision) -> None:
        rehearsed = attempt.rehearsed or bool(self._pool.rehearsed.intersection(verdict.nodes))
        kept = f"stacks and flight-recorder dumps: {self._context.run.evidence(attempt.number)}"
        log = f"log: {self._context.run.rank_log(attempt.number, verdict.rank or 0)}"
        pointers = [kept] if attempt.kept_evidence else [log] if verdict.rank is not None else []
        incident = incident_of(
            verdict,
            decision,
            attempt=attempt.number,
            step=attempt.not_finite_step or self._state.step_under_way,
            noticed=attempt.noticed,
            rehearsed=rehearsed,
            pointers=pointers,
        )
        self._context.journal.write(incident)
        self._incidents.append(incident)
        self._pool.apply(decision, verdict, incident.step or 1, rehearsed)

    async def _secure(self, *, wait: bool = True) -> bool:
        """Writes the newest snapshots to disk before they are dropped. False if it refuses them."""
        return await self._saves.secure(self._experience.in_memory, wait=wait)

    async def _end(self, attempt: Attempt) -> ev.Ended:
        await self._secure()
        due = max((snapshots.step for snapshots in self._experience.in_memory), default=0)
        if attempt.complete and not self._context.script:
            due = self._state.step
        if self._saves.newest < due:
            return ev.Ended("failed", self._saves.problem or f"step {due} was not saved")
        if self._context.script:
            return self._end_script(attempt)
        if attempt.complete and self._at_last_step():
            return ev.Ended("finished", "")
        return ev.Ended.as_asked()

    def _end_script(self, attempt: Attempt) -> ev.Ended:
        context, last = self._context, self._incidents[-1] if self._incidents else None
        if attempt.complete and context.stop == "no":
            if last and last.action == "replay" and self._state.step < (last.step or 0):
                reason = f"step {last.step} was not finite, and the script ended without redoing it"
                return ev.Ended("failed", reason)
            return ev.Ended("finished", "")
        # The lease records the kill of a script whose run goes on in another job.
        is_leaving = self._state.leaving and not context.stop_is_final
        if context.killed_script is None or is_leaving:
            return ev.Ended.as_asked()
        verdict = PlannedRestart(context.killed_script)
        incident = incident_of(
            verdict,
            Decision("stop"),
            attempt=attempt.number,
            step=self._state.step_under_way,
            noticed=attempt.noticed,
            rehearsed=False,
        )
        incident.killed_saving, incident.advice = True, KILLED_ADVICE
        context.journal.write(incident)
        if context.stop == "now":
            return ev.Ended.as_asked()
        return ev.Ended("failed", f"{context.killed_script}. {KILLED_ADVICE}")

    def _hear(self, node: str, message: wire.FromAgent) -> None:
        match message:
            case wire.Heartbeat() | wire.RankMessage() | wire.RankFailed():
                self._attempt.hear(node, message)
            case wire.ShardWritten():
                self._saves.shard_written(node, message)
            case wire.HealthReport():
                self._pool.note(node, message.findings)
                self._pool.findings.note_ports(node, message.port_rates)
                if message.reading:
                    self._pool.note_reading(node, message.reading)
            case wire.AgentWarning():
                self._context.warn(message.text, node)
