"""Opens a run, supervises it to its end, and leaves nothing behind."""

import asyncio
import gc
import signal
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ...run.devices import choose_device
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import AnyEvent, Ended, Notice
from ...run.journal.state import RunState
from ...run.journal.writing import Observer, guarded
from ...run.opening import open_run
from ...run.settings import Settings
from ...run.settings.kernels import check_kernels
from ..history import default_history_folder
from ..scheduler import Scheduler
from ..waiting import Changes, Tasks, in_thread
from .context import Context
from .desk import Desk
from .fleet import TICK_SECONDS, Fleet
from .hooks import Notifier
from .inheritance import inherit
from .lease import Lease
from .milestones import Milestones
from .moved_folder import FolderWatch
from .muster import muster
from .revival import revive_lost_nodes
from .roster import Roster
from .supervisor import Supervisor

_CHORES_SECONDS = 10.0
# At Python's 700, collecting takes half of the time that 16,384 ranks' answers to a probe do.
_OBJECTS_PER_COLLECTION = 100_000


def supervise(
    settings: Settings, script: Sequence[str], scheduler: Scheduler, observer: Observer
) -> Ended | None:
    """None if the run was already finished. `observer` sees each event as it is journalled."""
    if scheduler.gpus_per_node is not None:  # a refusal then leaves nothing on disk
        device, _ = choose_device(settings, scheduler.gpus_per_node)
        if device == "cuda" and not script:
            check_kernels(settings)
    notifier = Notifier(settings)
    observers = guarded(observer), guarded(notifier.observe)

    def observe(event: AnyEvent) -> None:
        for each in observers:
            each(event)

    opened = open_run(settings, observe, script, scheduler.job)
    if opened is None:
        return None
    journal, past = opened
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    run = RunDirectory.of(settings)
    folder = FolderWatch(run)

    async def main() -> Ended:
        bug: asyncio.Future[Ended] = asyncio.get_running_loop().create_future()
        changes = Changes()
        tasks = Tasks(lambda error: None if bug.done() else bug.set_exception(error))
        fleet = Fleet(scheduler, settings.watchdog.node_seconds, changes)
        context = Context(settings, script, scheduler, run, journal, fleet, changes, tasks)
        watching = asyncio.create_task(folder.stop_if_moved(context))
        try:
            return await _see_through(context, past, bug)
        finally:
            watching.cancel()

    try:
        ended = asyncio.run(main())
        if problem := folder.take_checkpoints_along():
            ended = Ended("failed", problem)
        journal.write(ended)
        return ended
    except UserError as error:
        journal.write(Ended("failed", str(error), bad_input=True))
        raise
    except Exception as error:  # no end yet: the agents save, and the run may be passed on
        journal.write(Notice("warning", f"the supervisor failed: {type(error).__name__}: {error}"))
        raise
    finally:
        journal.close()
        notifier.close()
        folder.close()


async def _see_through(context: Context, past: RunState, bug: asyncio.Future[Ended]) -> Ended:
    scheduler, chosen = context.scheduler, context.settings.cluster.history
    history = Path(chosen) if chosen else default_history_folder() if scheduler.real_nodes else None
    roster = Roster(context, scheduler.nodes, history)
    lease = Lease(context, roster, scheduler.job) if scheduler.job else None
    _listen_for_stops(context)
    await context.fleet.start()
    await roster.recall()
    roster.findings.inherit_outages(past.ended)
    desk = Desk(context, roster)
    duties = [_work(context, roster, desk, past), _keep_time(context)]
    duties += [desk.await_stops(), desk.serve()]
    running = list(map(asyncio.create_task, [*duties, *([lease.follow()] if lease else [])]))
    done, _ = await asyncio.wait([bug, *running], return_when=asyncio.FIRST_COMPLETED)
    for task in running:
        task.cancel()
    # After a bug the agents are not dismissed: they see the supervisor go, and save.
    if (error := (first := done.pop()).exception()) and not isinstance(error, UserError):
        raise error
    await context.fleet.dismiss()
    ended = Ended("failed", str(error)) if error else first.result()
    if lease and not await in_thread(context.journal.is_superseded):
        ended = await lease.conclude(ended)
    return first.result() if error else replace(ended, outages=roster.findings.outages())


async def _work(context: Context, roster: Roster, desk: Desk, past: RunState) -> Ended:
    await inherit(context, roster, past)
    await desk.look()
    await desk.steer()
    milestones, saved = Milestones(context), await context.from_storage(context.run.shelf.steps)
    for step in saved:
        milestones.follow(step)
    mustering = asyncio.create_task(muster(context, roster))
    mustering.add_done_callback(lambda _: context.changes.announce())
    await context.changes.until(lambda: mustering.done() or context.stop != "no")
    if mustering.cancel():
        return Ended("stopped", "as asked")
    shelf, ended = context.run.shelf, mustering.result()
    if ended is None:
        reviving = context.tasks.start(revive_lost_nodes(context, roster))
        ended = await Supervisor(context, roster, desk, milestones, saved).run()
        reviving.cancel()
    context.tasks.start(desk.look())  # the last save may answer a request
    await milestones.part()
    await asyncio.wait([asyncio.create_task(context.tasks.finish())], timeout=_CHORES_SECONDS)
    if ended.state in ("finished", "stopped"):  # otherwise a save may still await its commit
        await in_thread(shelf.discard_all_pending)
    return ended


def _listen_for_stops(context: Context) -> None:
    def interrupt() -> None:
        context.ask_to_stop(now=context.stop != "no")
        if context.stop == "now":  # a third ends the supervisor, and the agents save by themselves
            loop.remove_signal_handler(signal.SIGINT)

    def terminated(node: str | None) -> None:
        """Schedulers send it more than once. Only they can say what they mean by it."""
        if context.scheduler.job:
            context.terminated.add(node)
            context.changes.announce()
        if node is None or not context.scheduler.job:
            context.ask_to_stop(final=False)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, interrupt)
    loop.add_signal_handler(signal.SIGTERM, terminated, None)
    context.fleet.on_sigterm = terminated
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        loop.add_signal_handler(signal.SIGHUP, context.ask_to_stop)


async def _keep_time(context: Context) -> Ended:
    while True:
        context.fleet.tick()
        await asyncio.sleep(TICK_SECONDS)
