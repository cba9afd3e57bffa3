"""What a supervisor that died has left: the snapshots that its agents flushed as they went."""

from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.journal.causes import Cause
from ...run.journal.state import RunState
from ...run.saving.orphans import await_orphans
from ..diagnosis import advice_for
from ..waiting import in_thread
from .context import Context
from .nodes import NodePool


async def inherit(context: Context, pool: NodePool, past: RunState) -> None:
    journal = context.journal
    if past.started and past.started.trains and not past.ended:
        checkpoints, agents = context.run.checkpoints, past.agents.values()
        await context.from_storage(
            lambda: await_orphans(checkpoints, agents, lambda: context.stop != "no")
        )
        owner = past.started.supervisor
        hosts = [node for node, agent in past.agents.items() if agent.host == owner.host]
        lost = [node for node in hosts if pool.was_lost_since(node, past.started.t)]
        lost = lost if past.started.job else []  # simulated nodes all share the supervisor's host
        cause: Cause = "node_lost" if lost else past.leaving or "crash"
        evidence = f"the last supervisor, pid {owner.pid} on {owner.host}, died"
        if was_killed := bool(past.leaving and not lost):
            evidence = f"job {past.started.job} was killed before it had saved and ended"
        journal.write(
            ev.Incident(
                attempt=past.attempt,
                step=past.step_under_way,
                noticed=journal.now(),
                cause=cause,
                rank=None,
                suspect=lost[0] if lost else None,
                nodes=lost,
                action="requeue" if past.started.job and context.can_requeue else "restart",
                evidence=[evidence],
                advice=advice_for(cause),
                planned=was_killed,
                killed_saving=was_killed and bool(past.started.script and past.pids),
            )
        )
    try:
        events = await context.from_storage(lambda: context.store.recover(past))
    except OSError as error:  # going on would discard the newest state
        raise UserError(f"the last supervisor's final save cannot be committed: {error}") from None
    for event in events:
        journal.write(event)
    if context.stop == "no":  # a stop has not waited for the agents, which may still be writing
        await in_thread(context.store.clear_pending)
