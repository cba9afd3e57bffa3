"""A run's life under one supervisor: from what the last one left, to what the next job needs."""

import asyncio
from collections.abc import Coroutine
from pathlib import Path

from msgspec.structs import replace

from ...run.errors import UserError
from ...run.frozen import FrozenRun
from ...run.journal.events import Ended
from ...run.journal.state import RunState
from ...run.journal.writing import Journal
from ...run.settings import Settings
from ...run.workload import Workload
from ..history import default_history_folder
from ..scheduler import Scheduler
from ..waiting import Tasks, in_thread
from .cluster import ClusterInfo
from .connections import AgentConnections
from .job_monitor import JobMonitor
from .milestones import Milestones
from .mover import JobMover
from .node_blame import apply_history
from .nodes import NodePool
from .previous_job import recover_previous_job
from .requests import RequestHandler
from .rollback import inherit_mismatch, roll_back
from .services import Services
from .shutdown import GracefulShutdown
from .startup import Startup
from .supervisor import Supervisor

_BACKGROUND_WORK_SECONDS = 10.0


class SupervisedRun:
    """Puts the supervisor's parts together, and runs them until the agents are gone.

    Make it in a running event loop. It installs no signal handler and opens no socket, so tests
    can run all of it on a fake clock. The caller passes signals on to `shutdown`.
    """

    def __init__(
        self,
        settings: Settings,
        workload: Workload,
        scheduler: Scheduler,
        journal: Journal,
        connections: AgentConnections,
        frozen: FrozenRun | None = None,
    ) -> None:
        self._bug: asyncio.Future[Ended] = asyncio.get_running_loop().create_future()
        tasks = Tasks(self._note_bug)
        services = Services(settings, workload, journal, connections.changes, tasks, frozen)
        self.services = services
        self.shutdown = GracefulShutdown(services, scheduler.job)
        self._scheduler = scheduler
        self._connections = connections
        self._pool = NodePool(
            services, scheduler, connections, _history_folder(settings, scheduler)
        )
        self._requests = RequestHandler(services, connections, self.shutdown, self._pool)
        connections.node_seconds = lambda: services.settings.watchdog.node_seconds
        job = scheduler.job
        self._mover = JobMover(services, self.shutdown, self._pool, job) if job else None
        connections.on_sigterm = self.shutdown.note_sigterm

    async def run(self, past: RunState) -> Ended:
        """Gives the run's end, for the caller to journal. `past` is what the last start left."""
        services, connections, pool = self.services, self._connections, self._pool
        job = self._scheduler.job
        monitor = JobMonitor(services, self.shutdown, pool, job) if job else None
        await connections.start()
        await apply_history(pool)
        pool.findings.inherit_outages(past.ended)
        duties = [
            self._train(past),
            connections.watch(),
            self._requests.watch_for_stop(),
            self._requests.serve(),
        ]
        if monitor:
            duties.append(monitor.follow())
        if self._mover:
            duties.append(self._mover.run())
        first = await self._first_to_end(duties)
        self._requests.operations.close()
        error = first.exception()
        # After a bug the agents are not dismissed: they see the supervisor go, and save.
        if error and not isinstance(error, UserError):
            raise error
        await connections.dismiss()
        ended = Ended("failed", str(error)) if error else first.result()
        if monitor and not await in_thread(services.journal.is_superseded):
            ended = await monitor.conclude(ended)
        if error:
            raise error
        return replace(ended, outages=pool.findings.outages())

    async def _first_to_end(
        self, duties: list[Coroutine[None, None, Ended]]
    ) -> asyncio.Future[Ended]:
        """Runs the duties side by side, until one of them ends or background work raises."""
        running = [asyncio.create_task(duty) for duty in duties]
        done, _ = await asyncio.wait([self._bug, *running], return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()
        return done.pop()

    def _note_bug(self, error: BaseException) -> None:
        if not self._bug.done():
            self._bug.set_exception(error)

    async def _train(self, past: RunState) -> Ended:
        services, shutdown, pool = self.services, self.shutdown, self._pool
        requests, checkpoints = self._requests, services.run.checkpoints
        inherit_mismatch(services, pool, past)
        store = await recover_previous_job(services, shutdown, pool.records, past)
        await roll_back(services)
        await requests.poll()
        await requests.operations.finish_adjustments()
        await requests.apply_edits()
        in_job = self._scheduler.job is not None
        milestones = Milestones(services, lambda: requests.rewind_waits, in_job=in_job)
        await milestones.withdraw_spoiled()
        saved = await services.from_storage(checkpoints.steps)
        for step in saved:
            milestones.follow(step)

        started = await self._start_nodes()
        if started is None:
            milestones.cancel()
            return Ended.as_asked()
        if isinstance(started, Ended):
            ended = started
        else:
            supervisor = Supervisor(
                services,
                started,
                self._connections,
                shutdown,
                pool,
                requests,
                milestones,
                store,
                saved,
                self._mover,
            )
            ended = await supervisor.run(self._scheduler.spare_jobs)

        services.tasks.start(requests.poll())  # the last save may answer a request
        await milestones.detach()
        finishing = asyncio.create_task(services.tasks.finish())
        await asyncio.wait([finishing], timeout=_BACKGROUND_WORK_SECONDS)
        if ended.state in ("finished", "stopped"):  # otherwise a save may still await its commit
            await in_thread(checkpoints.discard_all_pending)
        return ended

    async def _start_nodes(self) -> ClusterInfo | Ended | None:
        """Gives what `Startup` gives, or None if the run is stopped first."""
        services, shutdown = self.services, self.shutdown
        startup = Startup(services, self._scheduler, self._connections, shutdown, self._pool)
        starting = asyncio.create_task(startup.run())
        starting.add_done_callback(lambda _: services.changes.notify_all())
        await services.changes.until(lambda: starting.done() or shutdown.is_stopping)
        return None if starting.cancel() else starting.result()


def _history_folder(settings: Settings, scheduler: Scheduler) -> Path | None:
    if settings.cluster.history:
        return Path(settings.cluster.history)
    return default_history_folder() if scheduler.real_nodes else None
