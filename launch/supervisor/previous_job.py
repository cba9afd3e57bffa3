"""What a supervisor that died has left: the snapshots that its agents flushed as they went."""

from functools import partial

from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.journal.causes import Cause
from ...run.journal.state import RunState
from ...run.saving.orphans import await_orphans
from ...run.saving.store import CheckpointStore
from ..diagnosis import advice_for
from ..waiting import in_thread
from .node_records import NodeRecords
from .services import Services
from .shutdown import GracefulShutdown


async def recover_previous_job(
    services: Services, shutdown: GracefulShutdown, records: NodeRecords, past: RunState
) -> CheckpointStore:
    """Journals the last supervisor's death, if it died, and commits the saves that it left.

    It gives the run's checkpoint store, which is of no use before that.
    """
    journal = services.journal
    if past.started and past.started.trains and not past.ended:
        checkpoints, agents = services.run.checkpoints, past.agents.values()
        await services.from_storage(
            lambda: await_orphans(checkpoints, agents, lambda: shutdown.is_stopping)
        )
        journal.write(_incident_for_death(past, records, journal.now(), shutdown.can_requeue))
    try:
        open_store = partial(CheckpointStore, services.given, journal, starts_jobs=True)
        store = await services.from_storage(open_store)
        events = await services.from_storage(lambda: store.recover(past))
    except OSError as error:  # going on would discard the newest state
        raise UserError(f"the last supervisor's final save cannot be committed: {error}") from None
    for event in events:
        journal.write(event)
    if not shutdown.is_stopping:  # a stop has not waited for the agents, which may still be writing
        await in_thread(store.clear_pending)
    return store


def _incident_for_death(
    past: RunState, records: NodeRecords, now: float, can_requeue: bool
) -> ev.Incident:
    """Says why the last supervisor died: with its node, at its job's end, or by a crash."""
    started = past.started
    assert started
    owner = started.supervisor
    lost = []
    if started.job:  # simulated nodes all share the supervisor's host
        its_nodes = [node for node, agent in past.agents.items() if agent.host == owner.host]
        lost = [node for node in its_nodes if records.was_lost_since(node, started.t)]
    cause: Cause = "node_lost" if lost else past.leaving or "crash"
    evidence = f"the last supervisor, pid {owner.pid} on {owner.host}, died"
    was_killed = past.leaving is not None and not lost
    if was_killed:
        evidence = f"job {started.job} was killed before it had saved and ended"
    script_was_saving = not past.workload.stops_between_steps and bool(past.pids)
    return ev.Incident(
        attempt=past.attempt,
        step=past.step_under_way,
        noticed=now,
        cause=cause,
        rank=None,
        suspect=lost[0] if lost else None,
        nodes=lost,
        action="requeue" if started.job and can_requeue else "restart",
        evidence=[evidence],
        advice=advice_for(cause),
        planned=was_killed,
        killed_saving=was_killed and script_was_saving,
    )
