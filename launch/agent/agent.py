"""Does what the supervisor asks on one node, and keeps it informed. It decides nothing."""

import asyncio
import contextlib
import os
import signal
import traceback

import msgspec
import psutil

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import read_state
from ...run.link import messages as rank
from ...run.settings import Settings
from ...run.system.files import write_atomically
from ...run.system.processes import ProcessId
from .. import protocol as wire
from ..channel import Address, Channel
from ..health.findings import DATA, HealthFinding
from ..health.gpus import visible_gpus
from ..health.monitor import HealthMonitor
from ..health.pair_test import free_port, pair_test
from ..protocol import KILL_SECONDS
from ..waiting import Condition, Tasks, in_thread
from . import inquest, machine
from .crews import Crews
from .foreman import Foreman
from .snapshots import SnapshotReplicator

HEARTBEAT_SECONDS = 0.5
PAIR_TEST_SECONDS = 60.0
# Slurm's SIGKILL follows its SIGTERM after 30 s, unless the site has changed that.
_ECHO_SECONDS = 10.0
_decoder: msgspec.json.Decoder[wire.ToAgent] = msgspec.json.Decoder(wire.ToAgent)


async def serve_node(node: str, supervisor: Address, secret: bytes) -> None:
    channel = await Channel.connect(supervisor, secret)
    channel.send(wire.Join(node, ProcessId.current()))
    with contextlib.closing(channel):
        if isinstance(first := await _await_first_request(channel), wire.Prepare):
            await Agent(node, channel, secret, first).serve(first)


async def _await_first_request(channel: Channel) -> wire.ToAgent:
    """It comes only once the slowest node has joined, and silence until then would be a loss."""
    first = asyncio.create_task(channel.receive(_decoder))
    while not first.done():
        await asyncio.wait([first], timeout=HEARTBEAT_SECONDS)
        channel.send(wire.Heartbeat(0, {}))
    return first.result()


def _crash(error: BaseException) -> None:
    """An agent in an unknown state is worse than none: its node is replaced like any lost one."""
    with contextlib.suppress(OSError):
        traceback.print_exception(error)
    os._exit(1)


class Agent:
    def __init__(self, node: str, channel: Channel, secret: bytes, prepare: wire.Prepare) -> None:
        self._node, self._channel, self._script = node, channel, prepare.script
        self._settings = Settings.model_validate_json(prepare.settings)
        self._run = RunDirectory.of(self._settings)
        self._host: str = channel.socket.getsockname()[0]
        self._changes, self._tasks = Condition(), Tasks(_crash)
        self._keeper = SnapshotReplicator(
            self._run.checkpoints, secret, channel.send, self._tell_rank, _crash
        )
        self._foreman = Foreman(node, self._run, self._keeper, self._tasks, channel.send)
        self._standby_allowed, self._echoes = False, 0

    async def serve(self, prepare: wire.Prepare) -> None:
        self._tasks.start(self._beat())
        if machine.is_in_a_job():
            asyncio.get_running_loop().add_signal_handler(
                signal.SIGTERM, lambda: self._tasks.start(self._pass_on_sigterm())
            )
        request: wire.ToAgent = prepare
        try:
            while not isinstance(request, wire.Shutdown):
                self._tasks.start(self._answer(request))
                request = await self._channel.receive(_decoder)
        except OSError:
            await self._leave(flush=True)
        else:
            await self._leave(flush=False)

    async def _answer(self, request: wire.ToAgent) -> None:
        reply = await self._obey(request)
        if request.id:
            self._channel.send(msgspec.structs.replace(reply or wire.Acknowledged(), id=request.id))

    async def _obey(self, request: wire.ToAgent) -> wire.ControlMessage | None:
        shift = self._foreman.shift
        match request:
            case wire.Prepare():
                return await self._prepare(request)
            case wire.Configure():
                await self._configure(request)
            case wire.CheckHealth():
                return await in_thread(self._check, request)
            case wire.WarmUp():
                return await self._foreman.warm_up(request, self._host)
            case wire.FetchSnapshots():
                return wire.SnapshotsFetched(await self._keeper.fetch(request))
            case wire.Launch():
                await self._foreman.launch(request)
            case wire.SetBuddy():
                self._keeper.buddy = request.buddy
            case wire.TellRanks(message=rank.Stop()) if self._script:
                self._foreman.signal_ranks(signal.SIGTERM)  # as torchrun itself would ask
            case wire.TellRanks() if shift:
                shift.crew.tell_all(request.message)
            case wire.ProbeRanks() if shift:
                return await inquest.probe(shift, self._run, self._changes)
            case wire.CollectEvidence() if shift:
                await inquest.keep_evidence(shift, self._run, self._changes, request.ask_nccl)
            case wire.Halt():
                return await self._halt(request.drop_unready)
            case wire.FlushSnapshots():
                await self._keeper.flush(request.keys)
            case wire.ChoosePairTestAddress():
                return wire.PairTestAddress((self._host, free_port(self._host)))
            case wire.RunPairTest():
                half = request.rank, *request.address, PAIR_TEST_SECONDS, self._gpus
                result = await in_thread(pair_test, *half)
                return wire.PairTestResult(result.passed, result.detail)
            case wire.InjectFault():
                self._rehearse(request)
            case wire.SigtermReceived():
                self._echoes += 1
                self._changes.notify_all()
        return None

    async def _pass_on_sigterm(self) -> None:
        """A supervisor that does not answer now will not have anything saved, so this does."""
        echoes = self._echoes
        self._channel.send(wire.SigtermReceived())
        if not await self._changes.until(lambda: self._echoes > echoes, _ECHO_SECONDS):
            self._channel.close()

    async def _prepare(self, prepare: wire.Prepare) -> wire.Prepared:
        if prepare.former:
            await in_thread(self._replace, prepare.former)
        interface = self._settings.checkpoint.interface
        try:
            machine.require_pidfds()
            host = machine.address_of(interface) if interface else self._host
            await in_thread(machine.require_readable, prepare.data_files)
        except UserError as error:
            return wire.Prepared(error=str(error))
        address, gpus = await self._keeper.transport.listen(host), await in_thread(visible_gpus)
        # A job that shares the node sees some of its GPUs, and the next job would see others.
        uuids = [gpu.uuid for gpu in gpus] if self._settings.slurm.exclusive else []
        memory, switches = machine.free_memory(), machine.topology_address()
        return wire.Prepared(len(gpus), memory, address, switches, gpu_uuids=uuids)

    def _replace(self, former: ProcessId) -> None:
        """Its torchrun and ranks die with it."""
        former.kill(KILL_SECONDS)
        with contextlib.suppress(OSError):
            self._run.checkpoints.unreported_steps(self._node).unlink()

    async def _configure(self, configure: wire.Configure) -> None:
        settings, self._standby_allowed = self._settings, configure.standby
        self._gpus = settings.cluster.ranks_per_node if configure.device == "cuda" else 0
        self._monitor = HealthMonitor(settings.health, self._gpus, [self._run.root])
        crews = Crews(
            settings, self._script, configure.device, self._host, self._changes, self._warn
        )
        await crews.survey_gpus()
        self._foreman.crews = crews
        self._tasks.start(self._watch_health())

    def _check(self, check: wire.CheckHealth) -> wire.HealthReport:
        ours = [process.pid for process in psutil.Process().children(recursive=True)]
        findings = self._monitor.check(ours, diagnostics=check.thorough)
        try:
            machine.require_readable(check.data_files)
        except UserError as error:
            findings.append(HealthFinding(DATA, "exclude", "storage", None, str(error)))
        return wire.HealthReport(findings, port_rates=self._monitor.port_rates)

    async def _halt(self, drop_unready: bool) -> wire.Halted:
        halted = await self._foreman.halt(drop_unready)
        if self._foreman.crews:  # the Xid behind a crash may not have been polled yet
            halted.findings += await in_thread(self._monitor.poll)
        return halted

    async def _leave(self, flush: bool) -> None:
        await self._tasks.cancel()
        await self._foreman.dismiss()
        if not flush or await in_thread(self._run_has_finished):
            return
        if await self._keeper.settle():
            patience = self._settings.watchdog.storage_seconds
            await self._keeper.flush_unasked(self._foreman.ranks, patience)
        # Even with nothing to tell, since a sentinel waits for this file.
        unreported_steps = self._run.checkpoints.unreported_steps(self._node)
        with contextlib.suppress(OSError):
            unreported_steps.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(unreported_steps, msgspec.json.encode(list(self._foreman.steps)))

    def _run_has_finished(self) -> bool:
        """A stopped agent is woken when its job ends, and no one would clear away what it saved."""
        with contextlib.suppress(OSError, UserError):
            return read_state(self._run.journal).state == "finished"
        return False

    async def _beat(self) -> None:
        while True:
            self._channel.send(self._foreman.heartbeat())
            if self._standby_allowed:
                self._foreman.keep_standby_warm()
            with contextlib.suppress(OSError):  # it has just closed, and `serve` is about to hear
                if self._channel.host_is_silent(2 * self._settings.watchdog.node_seconds):
                    self._channel.abort()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(self._settings.health.poll_seconds)
            findings = await in_thread(self._monitor.poll)
            if findings or self._monitor.reading:
                rates = self._monitor.port_rates
                self._channel.send(wire.HealthReport(findings, self._monitor.reading, rates))

    def _tell_rank(self, number: int, message: rank.ToRank) -> None:
        self._foreman.tell(number, message)

    def _rehearse(self, fault: wire.InjectFault) -> None:
        match fault.kind:
            case "kill_node":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze_node":
                self._foreman.signal_ranks(signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
            case "slow_buddy":
                self._keeper.buddy_delay = fault.seconds
            case "slow_disk":
                self._keeper.disk_delay = fault.seconds

    def _warn(self, text: str) -> None:
        self._channel.send(wire.AgentWarning(text))
