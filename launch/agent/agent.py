"""Does what the supervisor asks on one node, and keeps it informed. The agent decides nothing."""

import asyncio
import contextlib
import os
import signal

import msgspec

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import read_state
from ...run.link import messages as link
from ...run.settings import Settings
from ...run.system.files import write_atomically
from ...run.system.logs import log
from ...run.system.memory import free_memory
from ...run.system.processes import ProcessId
from ...run.workload import Workload
from .. import protocol as wire
from ..channel import Address, Channel
from ..health.gpus import visible_gpus
from ..health.monitor import HealthMonitor
from ..health.pair_test import free_port, pair_test
from ..waiting import Condition, Tasks, in_thread
from . import diagnostics
from .background_log import flush_log_and_exit
from .manager import WorkerManager
from .processes import is_in_a_job
from .snapshots import SnapshotReplicator

HEARTBEAT_SECONDS = 0.5
PAIR_TEST_SECONDS = 60.0
# Slurm's SIGKILL follows its SIGTERM after 30 s, unless the site has changed that.
_SIGTERM_ECHO_SECONDS = 10.0
_decoder: msgspec.json.Decoder[wire.ToAgent] = msgspec.json.Decoder(wire.ToAgent)


async def serve_node(node: str, supervisor: Address, secret: bytes) -> None:
    """Joins the supervisor as `node`, and serves it until it says to shut down or is lost."""
    channel = await Channel.connect(supervisor, secret)
    channel.send(wire.Join(node, ProcessId.current(), os.environ.get("SLURM_JOB_ID")))
    log.info("%s joined the supervisor at %s, as process %d", node, supervisor[0], os.getpid())
    with contextlib.closing(channel):
        first = await _await_first_request(channel)
        while isinstance(first, wire.SetSettings):  # `Prepare` will have these or newer ones
            first = await _await_first_request(channel)
        if isinstance(first, wire.Prepare):
            await Agent(node, channel, secret, first).serve(first)


async def _await_first_request(channel: Channel) -> wire.ToAgent:
    """Waits for the supervisor's first message, and sends heartbeats meanwhile.

    It comes only once the slowest node has joined, and a node that was silent until then would
    count as lost.
    """
    first = asyncio.create_task(channel.receive(_decoder))
    while not first.done():
        await asyncio.wait([first], timeout=HEARTBEAT_SECONDS)
        channel.send(wire.Heartbeat(0, {}))
    return first.result()


def _crash(error: BaseException) -> None:
    """Ends the agent after a bug, since a lost node is easier to handle than an unreliable one."""
    log.error("the agent has crashed", exc_info=error)
    flush_log_and_exit(1)


class Agent:
    """Answers the supervisor's requests, which `protocol` describes, each in a task of its own.

    It also sends heartbeats and health reports. If the supervisor is lost, it ends the ranks and
    writes the newest snapshots to disk before it exits.
    """

    def __init__(self, node: str, channel: Channel, secret: bytes, prepare: wire.Prepare) -> None:
        self._node = node
        self._channel = channel
        self._settings = Settings.model_validate_json(prepare.settings)
        self._run = RunDirectory.of(self._settings)
        self._host: str = channel.socket.getsockname()[0]
        self._tasks = Tasks(_crash)
        self._replicator = SnapshotReplicator(
            self._run.checkpoints, secret, channel.send, self._tell_rank, _crash
        )
        self._workers = WorkerManager(
            node=node,
            host=self._host,
            settings=self._settings,
            workload=Workload.of(prepare.script),
            replicator=self._replicator,
            tasks=self._tasks,
            tell_supervisor=channel.send,
        )
        # These two are known once the supervisor has chosen the device.
        self._gpus = 0
        self._monitor: HealthMonitor | None = None
        self._sigterm_echoes = 0
        self._echoed = Condition()

    async def serve(self, prepare: wire.Prepare) -> None:
        """Answers `prepare` and every later request. Returns when the agent should exit."""
        self._tasks.start(self._send_heartbeats())
        if is_in_a_job():
            asyncio.get_running_loop().add_signal_handler(
                signal.SIGTERM, lambda: self._tasks.start(self._pass_on_sigterm())
            )
        request: wire.ToAgent = prepare
        try:
            while not isinstance(request, wire.Shutdown):
                self._tasks.start(self._answer(request))
                request = await self._channel.receive(_decoder)
        except OSError:
            log.warning("the supervisor is lost, so the agent ends its ranks and exits")
            await self._stop_working()
            await self._save_without_supervisor()
        else:
            log.info("shutting down, as the supervisor asked")
            await self._stop_working()

    async def _answer(self, request: wire.ToAgent) -> None:
        reply = await self._handle(request)
        if request.id:
            self._channel.send(msgspec.structs.replace(reply or wire.Acknowledged(), id=request.id))

    async def _handle(self, request: wire.ToAgent) -> wire.ControlMessage | None:
        """Carries out a request. Gives its reply, or None where `Acknowledged` will do."""
        match request:
            case wire.Prepare():
                return await self._prepare(request)
            case wire.Configure():
                await self._configure(request)
            case wire.SetSettings():
                self._settings = Settings.model_validate_json(request.settings)
                self._workers.adopt(self._settings)
            case wire.CheckHealth():
                assert self._monitor
                return await in_thread(diagnostics.check_health, self._monitor, request)
            case wire.WarmUp():
                return await self._workers.warm_up(request)
            case wire.Preload():
                return await self._workers.preload(request.program)
            case wire.FetchSnapshots():
                return wire.SnapshotsFetched(await self._replicator.fetch(request))
            case wire.Launch():
                await self._workers.launch(request)
            case wire.SetBuddy():
                self._replicator.buddy = request.buddy
            case wire.TellRanks():
                self._workers.tell_all(request.message)
            case wire.ProbeRanks():
                return await self._workers.probe()
            case wire.ReadStacks():
                return await self._workers.read_stacks()
            case wire.CollectEvidence():
                await self._workers.collect_evidence(request.ask_nccl)
            case wire.Halt():
                return await self._halt(request.drop_unready)
            case wire.FlushSnapshots():
                await self._replicator.flush(request.keys)
            case wire.ChoosePairTestAddress():
                return wire.PairTestAddress((self._host, free_port(self._host)))
            case wire.RunPairTest():
                return await self._run_pair_test(request)
            case wire.InjectFault():
                self._inject_fault(request)
            case wire.SigtermReceived():
                self._sigterm_echoes += 1
                self._echoed.notify_all()
        return None

    async def _prepare(self, prepare: wire.Prepare) -> wire.Prepared:
        self._workers.use(prepare.program)
        if prepare.previous_agent:
            await in_thread(self._replace_agent, prepare.previous_agent)
        interface = self._settings.checkpoint.interface
        try:
            diagnostics.require_pidfds()
            host = diagnostics.address_of(interface) if interface else self._host
            await in_thread(diagnostics.require_readable, prepare.data_files)
        except UserError as error:
            return wire.Prepared(error=str(error))
        peer_address = await self._replicator.transport.listen(host)
        gpus = await in_thread(visible_gpus)
        # A job that shares the node sees some of its GPUs, and the next job would see others.
        uuids = [gpu.uuid for gpu in gpus] if self._settings.slurm.exclusive else []
        return wire.Prepared(
            gpus=len(gpus),
            free_memory=free_memory(),
            peer_address=peer_address,
            topology_address=diagnostics.topology_address(),
            gpu_uuids=uuids,
        )

    def _replace_agent(self, previous: ProcessId) -> None:
        """Kills the node's previous agent, and with it its ranks, and removes what it left."""
        previous.kill(wire.KILL_SECONDS)
        with contextlib.suppress(OSError):
            self._run.checkpoints.unreported_steps(self._node).unlink()

    async def _configure(self, configure: wire.Configure) -> None:
        if configure.device == "cuda":
            self._gpus = self._settings.cluster.ranks_per_node
        self._monitor = HealthMonitor(self._settings.health, self._gpus, [self._run.root])
        await self._workers.configure(configure)
        self._tasks.start(self._watch_health(self._monitor))

    async def _halt(self, drop_unready: bool) -> wire.Halted:
        halted = await self._workers.halt(drop_unready)
        if self._monitor:  # The Xid behind a crash may not have been polled yet.
            halted.findings += await in_thread(self._monitor.poll)
        return halted

    async def _run_pair_test(self, request: wire.RunPairTest) -> wire.PairTestResult:
        host, port = request.address
        result = await in_thread(pair_test, request.rank, host, port, PAIR_TEST_SECONDS, self._gpus)
        return wire.PairTestResult(result.passed, result.detail, result.rate)

    def _inject_fault(self, fault: wire.InjectFault) -> None:
        match fault.kind:
            case "kill_node":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze_node":
                self._workers.signal_ranks(signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
            case "slow_buddy":
                self._replicator.buddy_delay = fault.seconds
            case "slow_disk":
                self._replicator.disk_delay = fault.seconds

    def _tell_rank(self, rank: int, message: link.ToRank) -> None:
        self._workers.tell(rank, message)

    async def _send_heartbeats(self) -> None:
        """Sends heartbeats, keeps a standby warm, and notices if the supervisor's host has died."""
        while True:
            self._channel.send(self._workers.heartbeat())
            self._workers.keep_standby_warm()
            with contextlib.suppress(OSError):  # It has just closed, and `serve` is about to hear.
                if self._channel.host_is_silent(2 * self._settings.watchdog.node_seconds):
                    self._channel.abort()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _watch_health(self, monitor: HealthMonitor) -> None:
        while True:
            await asyncio.sleep(self._settings.health.poll_seconds)
            findings = await in_thread(monitor.poll)
            if findings or monitor.reading:
                self._channel.send(wire.HealthReport(findings, monitor.reading, monitor.port_rates))

    async def _pass_on_sigterm(self) -> None:
        """Tells the supervisor that the job is ending, and treats it as lost unless it answers.

        A supervisor that does not answer now will have nothing saved in time, so the agent must.
        """
        log.info("the job is being ended, and the agent tells the supervisor")
        before = self._sigterm_echoes
        self._channel.send(wire.SigtermReceived())
        if not await self._echoed.until(
            lambda: self._sigterm_echoes > before, _SIGTERM_ECHO_SECONDS
        ):
            self._channel.close()

    async def _stop_working(self) -> None:
        await self._tasks.cancel()
        await self._workers.shut_down()

    async def _save_without_supervisor(self) -> None:
        """Leaves the newest snapshots, and the steps that were made, for the next supervisor."""
        if await in_thread(self._run_has_finished):
            return
        if await self._replicator.settle():
            timeout = self._settings.watchdog.storage_seconds
            await self._replicator.flush_unasked(self._workers.ranks, timeout)
        # The file is written even with no step in it, since a sentinel waits for it.
        path = self._run.checkpoints.unreported_steps(self._node)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, msgspec.json.encode(list(self._workers.recent_steps)))

    def _run_has_finished(self) -> bool:
        """Reads whether the run is over, in which case nobody would clear away what is saved.

        An agent that was stopped by a signal is woken only when its job ends.
        """
        with contextlib.suppress(OSError, UserError):
            return read_state(self._run.journal).state == "finished"
        return False
