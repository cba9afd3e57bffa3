"""Starts an attempt: warm ranks, healthy nodes and the newest state, all sought at once."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence

from ...run.journal.events import Launched
from ...run.journal.state import RunState
from ...run.link.messages import AttemptConfig
from ...run.model.layout import Layout
from ...run.saving.intervals import Intervals
from ...run.saving.missing import explain_lost_checkpoints
from ...run.settings import Settings
from .. import protocol as wire
from ..policy.blame import is_shared
from ..policy.deaths import judge_findings
from ..policy.snapshots import CompleteSet, choose_buddies
from ..policy.verdict import Verdict
from .checkpoints import CheckpointCommitter
from .context import Context
from .nodes import NodePool
from .outages import check_health


def pending_faults(settings: Settings, state: RunState) -> list[int]:
    """Matched by content, so that editing the list between resumes repeats none."""
    fired = Counter(repr(sorted(fault.items())) for fault in state.fired_faults)
    pending = []
    for index, fault in enumerate(settings.faults):
        fired[name := repr(sorted(fault.model_dump().items()))] -= 1
        if fired[name] < 0:
            pending.append(index)
    return pending


def buddies_of(context: Context, pool: NodePool) -> Mapping[str, str]:
    groups = context.topology.group_names() if context.topology else {}
    switches = {node: groups.get(node) for node in context.scheduler.nodes}
    return choose_buddies(pool.active, pool.spares, switches) if context.snapshots else {}


async def start_attempt(
    context: Context,
    pool: NodePool,
    saves: CheckpointCommitter,
    attempt: int,
    in_memory: Sequence[CompleteSet],
    intervals: Intervals,
) -> Verdict | None:
    """None if it was launched, or if a node has already reported why it was not."""
    settings, connections, active = context.settings, context.connections, pool.active
    per_node, patience = settings.cluster.ranks_per_node, settings.watchdog.startup_seconds
    claims = {node: wire.WarmUp(attempt, place * per_node) for place, node in enumerate(active)}
    warmed, resumed, _ = await asyncio.gather(
        connections.ask(claims, wire.WarmedUp, patience),
        choose_source(context, saves, active, in_memory),
        # The first attempt's nodes have just been checked.
        check_health(context, pool, active if context.journal.state.active else [], False),
    )
    if isinstance(resumed, Verdict):
        return resumed
    if unfit := judge_findings({node: pool.findings.of(node) for node in active}):
        return unfit
    if late := [node for node in active if node not in warmed]:
        evidence = (f"the ranks on {', '.join(late)} were not ready within {patience:g} s",)
        alone = not is_shared("hang", len(late))
        return Verdict("hang", evidence, None, tuple(late) * alone, "strike" if alone else "none")

    state, ranks = context.journal.state, len(active) * per_node
    crosses_network = len(active) > 1 and context.scheduler.real_nodes
    config = AttemptConfig(
        settings=settings.model_dump_json(),
        attempt=attempt,
        ranks=ranks,
        device=context.device,
        store=warmed[active[0]].store,
        intervals=intervals,
        snapshots=context.snapshots,
        memory_step=resumed.step if resumed else None,
        disk_steps=sorted(saves.steps, reverse=True),
        faults=pending_faults(settings, state),
        edits=state.edits,
        evaluated_step=state.evaluated_step,
        known=state.restored if state.active else None,
        # NCCL chooses its transport anew in each attempt.
        measure_network=crosses_network and (context.device == "cuda" or not state.active),
    )
    pids = {node: warmed[node].pids for node in active}
    layout = "the script's own layout" if context.script else str(Layout.of(settings, ranks))
    last_step = None if context.script else context.schedule.last_step
    context.journal.write(Launched(attempt, ranks, pids, layout, last_step))
    buddies, kept = buddies_of(context, pool), resumed.name if resumed else None
    for node in connections.nodes:
        buddy = context.facts[buddies[node]].peer_address if node in buddies else None
        launch = wire.Launch(config if node in pids else None, kept, buddy, node in pool.excluded)
        connections.send([node], launch)
    return None


async def choose_source(
    context: Context,
    saves: CheckpointCommitter,
    active: Sequence[str],
    in_memory: Sequence[CompleteSet],
) -> CompleteSet | Verdict | None:
    """Brings the newest state to where the ranks can load it: a set in memory, or None for disk.

    A launch drops all other snapshots. So a verdict says that there must be none yet, because
    it would lose the newest step, or would start over a run that has saved.
    """
    for snapshots in in_memory:
        if snapshots.step < saves.newest:
            break
        if await _fetch(context, active, snapshots):
            await saves.keep_milestones(snapshots)
            return snapshots
        if not await saves.secure([snapshots], wait=True):
            held = f"step {snapshots.step} is held in memory, since it can go on only from disk"
            return Verdict("storage", (f"{saves.problem}", held))
    await saves.settle()
    if not saves.steps and (saved := context.journal.state.saved_step):
        why = await context.from_storage(lambda: explain_lost_checkpoints(context.run, saved))
        return Verdict("storage", (why,), final=True)
    return None


async def _fetch(context: Context, active: Sequence[str], snapshots: CompleteSet) -> bool:
    """Whether every node now holds its ranks' snapshots. Only the disk serves another layout."""
    per_node = context.settings.cluster.ranks_per_node
    if not context.snapshots or snapshots.ranks != len(active) * per_node:
        return False
    fetches = {node: wire.FetchSnapshots([]) for node in active}
    for key, holders in snapshots.holders.items():
        node = active[key.rank // per_node]
        others = [context.facts[holder].peer_address for holder in holders if holder != node]
        fetches[node].holders.append((key, others))
    replies = await context.connections.ask(fetches, wire.SnapshotsFetched)
    if sum(reply.complete for reply in replies.values()) == len(active):
        return True
    context.warn(f"not every rank can get step {snapshots.step} from memory")
    return False
