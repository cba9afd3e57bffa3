"""A real supervisor and real agents' replicators in one process, with no ranks or training.

The test plays the ranks: it stages small snapshots and loads what it is told to. What is saved,
kept, dropped and resumed from is decided by the product's code, on real files and sockets.
"""

import asyncio
from types import SimpleNamespace

import pytest

from outlast.launch import protocol as wire
from outlast.launch.agent.snapshots import SnapshotReplicator
from outlast.launch.policy.snapshots import complete_sets
from outlast.launch.policy.verdict import PlannedRestart, Verdict
from outlast.launch.supervisor import checkpoints as committing
from outlast.launch.supervisor.milestones import Milestones
from outlast.launch.supervisor.nodes import NodePool
from outlast.launch.supervisor.previous_job import recover_previous_job
from outlast.launch.supervisor.requests import RequestHandler
from outlast.launch.supervisor.services import Services
from outlast.launch.supervisor.shutdown import GracefulShutdown
from outlast.launch.supervisor.supervisor import Supervisor
from outlast.launch.waiting import Condition, Tasks
from outlast.run.checkpoint.snapshot import Damaged
from outlast.run.control.opening import open_run
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.link import messages as rank
from outlast.run.system.backoff import Backoff
from outlast.run.workload import TRAINER
from support.scripted_run import settings_for
from support.snapshots import snapshot_bytes, write_as_a_rank
from support.storage import Storage
from support.supervising import cluster_of

NODES = ("node0", "node1", "node2")
CLUSTER = ["cluster={nodes: 3, min_nodes: 1}", "train={steps: 100000, global_batch: 12}"]
CLUSTER += ["train.micro_batch=2", "recovery.max_restarts=1000"]
PLANNED = PlannedRestart("a planned restart")


@pytest.fixture
def storage(monkeypatch, tmp_path):
    monkeypatch.setattr(committing, "_RETRIES", Backoff(0, 0))
    return Storage(monkeypatch, tmp_path)


class Replicators:
    """Stands in for `AgentConnections`, and hands each request to the node's replicator."""

    def __init__(self):
        self.replicators, self.lost, self.sent = {}, {}, []

    @property
    def present(self):
        return [node for node in NODES if node in self.replicators]

    def is_present(self, node):
        return node in self.replicators

    def is_lost(self, node):
        return node in self.lost

    def send(self, nodes, message):
        self.sent.append(message)

    def is_lost_alone(self, node):
        return True

    async def ask(self, requests, expected, seconds=None):
        async def obey(replicator, request):
            if isinstance(request, wire.FetchSnapshots):
                return wire.SnapshotsFetched(await replicator.fetch(request))
            return await replicator.flush(request.keys) or wire.Acknowledged()

        names = [name for name in requests if name in self.replicators]
        replies = await asyncio.gather(*(obey(self.replicators[n], requests[n]) for n in names))
        return dict(zip(names, replies, strict=True))


class RunWithoutRanks:
    """One supervisor's life. `storage` is mended as soon as the run says that it waits for it."""

    def __init__(self, folder, storage, *overrides):
        self.settings = settings_for(folder, *CLUSTER, *overrides)
        self.run, self.storage, self.events = RunDirectory(folder), storage, []
        self.mends_storage, self.connections, self._replicators = True, Replicators(), []

    async def start(self, nodes=2):
        self.journal, past = open_run(self.settings, self._observe)
        self.state, self._bugs = self.journal.state, []
        scheduler = SimpleNamespace(nodes=NODES, job=None, real_nodes=False)
        changes, tasks = Condition(), Tasks(self._bugs.append)
        services = Services(self.settings, TRAINER, self.journal, changes, tasks)
        self.shutdown = shutdown = GracefulShutdown(services, None)
        self.pool = pool = NodePool(services, scheduler, self.connections, None)
        self.handler = handler = RequestHandler(services, self.connections, shutdown, pool)
        milestones = Milestones(services, lambda: handler.rewind_waits, in_job=False)
        store = await recover_previous_job(services, shutdown, pool.records, past)
        await handler.poll()
        await handler.apply_edits()
        for node in NODES[:nodes]:
            await self.join(node)
        pool.activate(NODES[:nodes])
        cluster = cluster_of(NODES, real_nodes=False, snapshots=True)
        parts = self.connections, shutdown, pool, handler, milestones, store
        self.supervisor = Supervisor(services, cluster, *parts, self.run.checkpoints.steps())
        self.saves, self.launcher = self.supervisor._saves, self.supervisor._launcher
        return await self.launch()

    async def join(self, node):
        def tell_supervisor(message):
            if node in self.connections.replicators:
                self.connections.on_message(node, message)

        def tell_rank(number, message):
            if isinstance(message, rank.Copied):
                self._copied.release()

        replicator = SnapshotReplicator(
            self.run.checkpoints, b"secret", tell_supervisor, tell_rank, self._bugs.append
        )
        address = await replicator.transport.listen("127.0.0.1")
        self.connections.replicators[node] = replicator
        self.pool.note_facts(node, wire.Prepared(0, 0, address))
        self._replicators.append(replicator)
        if self.connections.lost.pop(node, None):
            self.pool.readmit(node, "it is back")

    async def launch(self):
        """Gives the verdict if the supervisor will not launch."""
        active, attempt = self.pool.active, self.state.attempt + 1
        resumed = await self.launcher.choose_source(self.supervisor._in_memory)
        if isinstance(resumed, Verdict):
            return resumed
        self.journal.write(ev.Launched(attempt, len(active), {n: [1] for n in active}, "DP"))
        buddies, self._copied = self.launcher.buddies(), asyncio.Semaphore(0)
        for node, replicator in self.connections.replicators.items():
            replicator.buddy = self.pool.peer_address(buddies[node]) if node in buddies else None
            own = [active.index(node)] if node in active else []
            replicator.begin(resumed.set_id if resumed else None, own)
        for number, node in enumerate(active):
            size = len(snapshot_bytes(1, number, len(active)))
            await self.connections.replicators[node].lend(number, rank.NeedSlots(3, size))
        for _ in active if resumed else ():
            await self._copied.acquire()
        step = resumed.step if resumed else await self._load_from_disk()
        if step or not self.state.saved_step:
            source = "memory" if resumed else "disk" if step else "start"
            self.journal.write(ev.Restored(attempt, step, source, "CPU", "", 1.0, "", 1.0, 1))
            return None
        return Verdict("storage", ("every checkpoint is damaged",), final=True)

    async def _load_from_disk(self):
        self.storage.mend()  # ranks that cannot read are restarted until they can
        for step in sorted(self.saves.steps, reverse=True):
            try:
                self.run.checkpoints.open(step).verify()
            except Damaged as error:
                self.saves.reject(step, str(error))
                await self.saves.settle()
            else:
                return step
        return 0

    async def train(self, steps=1, save=False):
        """Takes a snapshot at each step, and saves the milestones and, if asked, the last."""
        active, attempt = self.pool.active, self.state.attempt
        for step in range(self.state.step + 1, (last := self.state.step + steps) + 1):
            self.journal.write(ev.Step(attempt, step, 1.0, 0.1))
            to_disk = self.settings.checkpoint.is_milestone(step) or (save and step == last)
            for number, node in enumerate(active):
                replicator = self.connections.replicators[node]
                key = wire.SnapshotKey(step, attempt, len(active), number)
                content = snapshot_bytes(step, number, len(active), attempt)
                slots = replicator._lent[number]
                oldest = min(slots, key=lambda slot: slot.key.step if slot.key else 0)
                replicator.staging(number, slots.index(oldest))
                write_as_a_rank(oldest.path, content)
                staged = rank.Staged(slots.index(oldest), step, True, to_disk, 0, len(content))
                replicator.staged(key, staged)
            for _ in active:
                await self._copied.acquire()
            await self.saves.settle()
        assert self._bugs == []

    async def halt(self):
        held = {
            node: await replicator.settle()
            for node, replicator in self.connections.replicators.items()
        }
        whole = [each for each in complete_sets(held) if not self.state.is_void(each.attempt)]
        self.supervisor._in_memory = whole

    async def restart(self, verdict=PLANNED):
        """As the supervisor's loop does between two attempts."""
        await self.halt()
        decision = await self.supervisor._decide(verdict)
        self.supervisor._record(verdict, decision, testing_seconds=0)
        await self.handler.poll()
        await self.supervisor._apply_edits()
        return await self.launch()

    async def lose(self, node):
        del self.connections.replicators[node]
        self.connections.lost[node] = "it was killed"
        return await self.restart(Verdict("node_lost", ("killed",), None, (node,), "hardware"))

    async def stop(self):
        await self.halt()
        ended = await self.supervisor._end()
        self.journal.write(ended)
        await self.close()
        return ended

    async def die(self):
        """The supervisor is killed, and its agents write what they hold."""
        await self.halt()
        self.connections.on_message = lambda node, message: None
        for number, node in enumerate(self.pool.active):
            await self.connections.replicators[node].flush_unasked([number])
        await self.close()

    async def close(self):
        self.journal.close()
        for replicator in self._replicators:
            replicator.transport._server.close()
        assert self._bugs == []

    def notices(self):
        return "\n".join(event.text for event in self.events if isinstance(event, ev.Notice))

    def _observe(self, event):
        self.events.append(event)
        if self.mends_storage and isinstance(event, ev.Notice) and "aiting" in event.text:
            self.storage.mend()
