"""What a supervisor that died has left: the snapshots that its agents flushed as they went."""

import asyncio
import contextlib
import fnmatch
import time
from collections.abc import Collection

import msgspec

from ...run.causes import Cause
from ...run.checkpoint.shelf import Shelf
from ...run.checkpoint.snapshot import Damaged
from ...run.errors import UserError
from ...run.files import names_in
from ...run.journal import events as ev
from ...run.journal.state import RunState
from ...run.outages import await_room
from ...run.processes import ProcessId
from ...run.progress import say
from ...run.settings.schema import Checkpoint
from ..agent.crews import KILL_SECONDS
from ..diagnosis import advice_for
from ..waiting import in_thread
from .context import Context
from .milestones import pin_in_place_of
from .roster import Roster

_AGENTS_SECONDS = 120.0
_POLL_SECONDS = 0.05


async def inherit(context: Context, roster: Roster, past: RunState) -> None:
    journal, shelf = context.journal, context.run.shelf
    if past.started and past.started.trains and not past.ended:
        await _see_off(context, past.agents.values())
        owner = past.started.supervisor
        hosts = [node for node, agent in past.agents.items() if agent.host == owner.host]
        lost = [node for node in hosts if roster.was_lost_since(node, past.started.t)]
        lost = lost if past.started.job else []  # simulated nodes all share the supervisor's host
        cause: Cause = "node_lost" if lost else "crash"
        journal.write(
            ev.Incident(
                attempt=past.attempt,
                step=past.step + 1,
                noticed=journal.now(),
                cause=cause,
                rank=None,
                suspect=lost[0] if lost else None,
                nodes=lost,
                action="requeue" if past.started.job and context.can_requeue else "restart",
                evidence=[f"the last supervisor, pid {owner.pid} on {owner.host}, died"],
                advice=advice_for(cause),
            )
        )
    try:
        if await context.from_storage(shelf.pending):
            patience = context.settings.watchdog.storage_seconds
            await in_thread(await_room, shelf.folder, patience, say)
        saves = await context.from_storage(
            lambda: commit_what_was_left(shelf, past, context.settings.checkpoint)
        )
    except OSError as error:  # going on would discard the newest state
        raise UserError(f"the last supervisor's final save cannot be committed: {error}") from None
    # Not only for `saves`: the supervisor before may have died between its commit and this.
    steps = await context.from_storage(shelf.steps)
    for step in await context.from_storage(lambda: _unreported_steps(shelf)):
        if past.step < step.step <= max(steps, default=0) and not past.is_void(step.attempt):
            journal.write(step)
    for saved in saves:
        journal.write(saved)
    if saves:
        passed = set(range(past.saved_step + 1, steps[-1])).difference(steps)
        if missed := min(filter(context.settings.checkpoint.is_milestone, passed), default=0):
            await pin_in_place_of(context, missed, steps[-1])
    await in_thread(journal.sync)
    await in_thread(shelf.discard_all_pending)


async def _see_off(context: Context, agents: Collection[ProcessId]) -> None:
    """They are writing their snapshots. One that is stuck would keep its GPUs for good."""
    deadline = time.monotonic() + _AGENTS_SECONDS
    while context.stop == "no" and any(agent.is_alive() for agent in agents):
        if time.monotonic() > deadline:
            await asyncio.gather(*(in_thread(agent.kill, KILL_SECONDS) for agent in agents))
            return
        await asyncio.sleep(_POLL_SECONDS)


def commit_what_was_left(shelf: Shelf, past: RunState, wanted: Checkpoint) -> list[ev.Saved]:
    """The newest complete save, and the milestones on the way to it. Oldest first."""
    newest, saves = max(shelf.steps(), default=0), dict[int, ev.Saved]()
    for attempt, step in sorted(shelf.pending(), key=lambda save: save[::-1], reverse=True):
        worth_it = not saves or (wanted.is_milestone(step) and step not in saves)
        if worth_it and step > newest and not past.is_void(attempt):
            with contextlib.suppress(Damaged):  # incomplete
                began = time.monotonic()
                size = shelf.commit(attempt, step, held=wanted.has_job(step))
                saves[step] = ev.Saved(step, size, time.monotonic() - began)
    return [saves[step] for step in sorted(saves)]


def _unreported_steps(shelf: Shelf) -> list[ev.Step]:
    pattern = shelf.last_words()
    steps: list[ev.Step] = []
    for name in fnmatch.filter(names_in(pattern.parent), pattern.name):
        with contextlib.suppress(msgspec.MsgspecError):
            steps += msgspec.json.decode(pattern.with_name(name).read_bytes(), type=list[ev.Step])
    steps.sort(key=lambda step: (step.step, step.attempt))
    return list({step.step: step for step in steps}.values())  # each step's last attempt
