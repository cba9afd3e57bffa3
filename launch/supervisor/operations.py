"""Serves the requests that leave training as it is: operational settings, traces and stacks."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from ...run.control.adjusting import describe, plan_adjustment
from ...run.control.staging import refuse_if_staged_otherwise
from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.link import messages as rank
from ...run.link.stacks import ThreadStack
from ...run.requests import Adjust, DumpStacks, PendingRequest, Profile
from ...run.stack_dump import StackDump, Unanswered, group_stacks
from ...run.text import duration
from .. import protocol as wire
from ..waiting import in_thread
from .connections import TICK_SECONDS, AgentConnections
from .services import Services

_STACKS_SECONDS = 15.0


@dataclass
class Operations:
    """Serves each such request in a task of its own, so that none waits for a stuck run."""

    services: Services
    connections: AgentConnections
    keeps_snapshots: bool = True
    """False once start-up has decided that this job keeps none in memory."""
    _serving: dict[str, asyncio.Task[tuple[bool, str]]] = field(default_factory=dict)
    _adjusting: asyncio.Lock = field(default_factory=asyncio.Lock)

    def pursue(self, asked: PendingRequest) -> tuple[bool, str] | None:
        """Moves a request along. Once there is an answer, gives if it is granted, and its text."""
        if asked.name not in self._serving:
            self._serving[asked.name] = asyncio.create_task(self._serve(asked))
        return self._serving.pop(asked.name).result() if self._serving[asked.name].done() else None

    async def finish_adjustments(self) -> None:
        """Waits for the changes of settings that have been asked for so far."""
        await asyncio.sleep(0)  # so that each of their tasks has queued for the lock
        async with self._adjusting:
            pass

    def close(self) -> None:
        """Gives up what is under way. Its requests stay in their files, for the next supervisor."""
        for task in self._serving.values():
            task.cancel()

    async def _serve(self, asked: PendingRequest) -> tuple[bool, str]:
        try:
            match asked.request:
                case Adjust():
                    async with self._adjusting:
                        return True, await self._adjust(asked, asked.request)
                case Profile():
                    return True, await self._profile(asked.request)
            assert isinstance(asked.request, DumpStacks)
            return True, await self._dump_stacks(asked.name)
        except (UserError, OSError) as error:
            return False, str(error)

    async def _adjust(self, asked: PendingRequest, request: Adjust) -> str:
        services = self.services
        settings, state = services.settings, services.state.copy()
        timeout = settings.watchdog.startup_seconds

        def plan() -> ev.Adjusted:
            planned = plan_adjustment(settings, state, request.values, by_owner=asked.is_owners)
            refuse_if_staged_otherwise(services.run, state, planned)
            return planned

        try:
            adjusted = await asyncio.wait_for(in_thread(plan), timeout)
        except TimeoutError:
            raise UserError(f"the data could not be read within {duration(timeout)}") from None
        if adjusted.values.get("checkpoint.memory_every_steps") and not self.keeps_snapshots:
            raise UserError(
                "this job began without snapshots in memory, and has set none aside for them. "
                "Change checkpoint.memory_every_steps while the run is stopped."
            )
        adjusted.step, adjusted.by, adjusted.request = services.state.step, asked.by, asked.name
        services.journal.write(adjusted)
        self.connections.announce_settings(services.settings)
        return f"changed: {describe(adjusted.values)}"

    async def _profile(self, request: Profile) -> str:
        """Has ranks trace their next step, and again in a later attempt if this one ends first."""
        services, state = self.services, self.services.state
        if not state.workload.uses_recipe:
            raise UserError(f"{services.run.root} supervises a script, which profiles itself")
        ranks = sorted(set(request.ranks or services.settings.profile.ranks))
        if not ranks:
            raise UserError("profile.ranks is empty. Name a rank with --rank")
        while True:
            while state.state != "training":
                await services.changes.until(lambda: state.state == "training", TICK_SECONDS)
            attempt, after, nodes = state.attempt, state.step, self._ranks_by_node()
            if ranks[-1] > (last := max(map(max, nodes.values()))):
                raise UserError(f"there is no rank {ranks[-1]}: the last is {last}")
            self.connections.send(nodes, wire.TellRanks(rank.TraceStep(ranks)))
            while state.state == "training" and state.attempt == attempt:
                await asyncio.sleep(TICK_SECONDS)
                traces = [state.traces[each] for each in ranks if each in state.traces]
                if sum(trace.step > after for trace in traces) == len(ranks):
                    return self._name_traces(traces)

    def _name_traces(self, traces: list[ev.Traced]) -> str:
        for trace in traces:
            if trace.error:
                raise UserError(f"rank {trace.rank} could not write its trace: {trace.error}")
        first = self.services.run.trace(traces[0].step, traces[0].rank)
        others = f", and {len(traces) - 1} more beside it" if len(traces) > 1 else ""
        return f"traced step {traces[0].step}: {first}{others}"

    async def _dump_stacks(self, name: str) -> str:
        services, state = self.services, self.services.state
        if not (nodes := self._ranks_by_node()):
            raise UserError(f"no ranks are running: the run is {state.state}. Ask again shortly")
        attempt, step = state.attempt, state.step_under_way
        asks = dict.fromkeys(nodes, wire.ReadStacks())
        replies = await self.connections.ask(asks, wire.StacksRead, _STACKS_SECONDS)
        path = services.run.stack_dump(name)
        await in_thread(lambda: _merge(attempt, step, nodes, replies).write(path))
        return f"the ranks' stacks are in {path.with_suffix('.txt')}"

    def _ranks_by_node(self) -> dict[str, list[int]]:
        per_node = self.services.settings.cluster.ranks_per_node
        return {
            node: list(range(place * per_node, (place + 1) * per_node))
            for place, node in enumerate(self.services.state.pids)
        }


def _merge(
    attempt: int, step: int | None, nodes: dict[str, list[int]], replies: dict[str, wire.StacksRead]
) -> StackDump:
    """Joins the nodes' answers, and accounts for every rank that gave none."""
    unanswered: dict[str, list[int]] = defaultdict(list)
    for node, ranks in nodes.items():
        silent = dict.fromkeys(ranks, "its node did not answer, or has no ranks any more")
        for each, why in sorted((replies[node].unanswered if node in replies else silent).items()):
            unanswered[why].append(each)
    groups = group_stacks(
        (ThreadStack(group.thread, group.frames), group.ranks)
        for reply in replies.values()
        for group in reply.groups
    )
    reasons = [Unanswered(why, ranks) for why, ranks in unanswered.items()]
    return StackDump(attempt, step, nodes, groups, reasons)
