"""Opens a run, supervises it to its end, and leaves nothing behind.

What belongs to the process is here: the event loop, signals, and the journal's opening and closing.
"""

import asyncio
import gc
import signal
from collections.abc import Sequence

from ...run.control.opening import open_run
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.frozen import FrozenRun, remove_repeated_code
from ...run.journal.events import AnyEvent, Ended, Notice
from ...run.journal.writing import Observer, guarded
from ...run.runtime.devices import choose_device
from ...run.settings import Settings
from ...run.settings.kernels import check_kernels
from ...run.workload import Workload
from ..hooks import Notifier
from ..scheduler import Scheduler
from ..waiting import Condition
from .connections import AgentConnections
from .lifecycle import SupervisedRun
from .moved_folder import FolderWatch
from .shutdown import GracefulShutdown

# At Python's 700, collecting takes half of the time that 16,384 ranks' answers to a probe do.
_OBJECTS_PER_COLLECTION = 100_000


def supervise(
    settings: Settings, script: Sequence[str], scheduler: Scheduler, observer: Observer
) -> Ended | None:
    """Supervises the run and gives its end, or None if it was already finished.

    `observer` sees each event as it is journalled.
    """
    workload = Workload.of(script)
    if scheduler.gpus_per_node is not None:  # a refusal then leaves nothing on disk
        device, _ = choose_device(settings, scheduler.gpus_per_node)
        if device == "cuda" and workload.uses_recipe:
            check_kernels(settings)
    notifier = Notifier(settings)
    observers = guarded(observer), guarded(notifier.observe)

    def observe(event: AnyEvent) -> None:
        for each in observers:
            each(event)

    job, directory = scheduler.job, RunDirectory.of(settings)
    opened = open_run(settings, observe, script, job, job.submission if job else None)
    if opened is None:
        return None
    journal, past = opened
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    folder = FolderWatch(directory)

    async def main(frozen: FrozenRun) -> Ended:
        connections = AgentConnections(scheduler, settings.watchdog.node_seconds, Condition())
        run = SupervisedRun(settings, workload, scheduler, journal, connections, frozen)
        _handle_signals(run.shutdown)
        watching = asyncio.create_task(folder.stop_if_moved(run.services, run.shutdown))
        try:
            return await run.run(past)
        finally:
            watching.cancel()

    try:
        ended = asyncio.run(main(job.submission if job else _freeze(settings, script)))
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


def _freeze(settings: Settings, script: Sequence[str]) -> FrozenRun:
    """Freezes a local run as a job is, so that edits reach its ranks only by `outlast restart`."""
    run = RunDirectory.of(settings)
    frozen = FrozenRun.next_of(run)
    frozen.freeze(settings, script)
    remove_repeated_code(run, frozen)
    return frozen


def _handle_signals(shutdown: GracefulShutdown) -> None:
    def interrupt() -> None:
        shutdown.interrupt()
        if shutdown.is_immediate:  # a third ends the supervisor, and the agents save by themselves
            loop.remove_signal_handler(signal.SIGINT)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, interrupt)
    loop.add_signal_handler(signal.SIGTERM, shutdown.note_sigterm, None)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        loop.add_signal_handler(signal.SIGHUP, shutdown.request)
