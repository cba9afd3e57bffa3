"""Opens a run, supervises it to its end, and leaves nothing behind."""

import asyncio
import gc
import signal
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ...run.control.opening import open_run
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import AnyEvent, Ended, Notice
from ...run.journal.state import RunState
from ...run.journal.writing import Observer, guarded
from ...run.runtime.devices import choose_device
from ...run.settings import Settings
from ...run.settings.kernels import check_kernels
from ..history import default_history_folder
from ..hooks import Notifier
from ..scheduler import Scheduler
from ..waiting import Condition, Tasks, in_thread
from .connections import TICK_SECONDS, AgentConnections
from .context import Context
from .job_monitor import JobMonitor
from .milestones import Milestones
from .moved_folder import FolderWatch
from .nodes import NodePool
from .previous_job import inherit
from .requests import RequestHandler
from .revival import revive_lost_nodes
from .startup import initialize_nodes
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
        changes = Condition()
        tasks = Tasks(lambda error: None if bug.done() else bug.set_exception(error))
        connections = AgentConnections(scheduler, settings.watchdog.node_seconds, changes)
        context = Context(settings, script, scheduler, run, journal, connections, changes, tasks)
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
    pool = NodePool(context, scheduler.nodes, history)
    job_monitor = JobMonitor(context, pool, scheduler.job) if scheduler.job else None
    _listen_for_stops(context)
    await context.connections.start()
    await pool.recall()
    pool.findings.inherit_outages(past.ended)
    handler = RequestHandler(context, pool)
    duties = [_work(context, pool, handler, past), _keep_time(context)]
    duties += [handler.await_stops(), handler.serve()]
    running = list(
        map(asyncio.create_task, [*duties, *([job_monitor.follow()] if job_monitor else [])])
    )
    done, _ = await asyncio.wait([bug, *running], return_when=asyncio.FIRST_COMPLETED)
    for task in running:
        task.cancel()
    # After a bug the agents are not dismissed: they see the supervisor go, and save.
    if (error := (first := done.pop()).exception()) and not isinstance(error, UserError):
        raise error
    await context.connections.dismiss()
    ended = Ended("failed", str(error)) if error else first.result()
    if job_monitor and not await in_thread(context.journal.is_superseded):
        ended = await job_monitor.conclude(ended)
    return first.result() if error else replace(ended, outages=pool.findings.outages())


async def _work(context: Context, pool: NodePool, handler: RequestHandler, past: RunState) -> Ended:
    await inherit(context, pool, past)
    await handler.look()
    await handler.steer()
    milestones, saved = (
        Milestones(context),
        await context.from_storage(context.run.checkpoints.steps),
    )
    for step in saved:
        milestones.follow(step)
    mustering = asyncio.create_task(initialize_nodes(context, pool))
    mustering.add_done_callback(lambda _: context.changes.notify_all())
    await context.changes.until(lambda: mustering.done() or context.stop != "no")
    if mustering.cancel():
        return Ended.as_asked()
    checkpoints, ended = context.run.checkpoints, mustering.result()
    if ended is None:
        reviving = context.tasks.start(revive_lost_nodes(context, pool))
        ended = await Supervisor(context, pool, handler, milestones, saved).run()
        reviving.cancel()
    context.tasks.start(handler.look())  # the last save may answer a request
    await milestones.part()
    await asyncio.wait([asyncio.create_task(context.tasks.finish())], timeout=_CHORES_SECONDS)
    if ended.state in ("finished", "stopped"):  # otherwise a save may still await its commit
        await in_thread(checkpoints.discard_all_pending)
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
            context.changes.notify_all()
        if node is None or not context.scheduler.job:
            context.ask_to_stop(final=False)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, interrupt)
    loop.add_signal_handler(signal.SIGTERM, terminated, None)
    context.connections.on_sigterm = terminated
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        loop.add_signal_handler(signal.SIGHUP, context.ask_to_stop)


async def _keep_time(context: Context) -> Ended:
    while True:
        context.connections.tick()
        await asyncio.sleep(TICK_SECONDS)
