"""A real supervisor and real agents' keepers in one process, with no ranks and no training.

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
from outlast.launch.supervisor.context import Context
from outlast.launch.supervisor.milestones import Milestones
from outlast.launch.supervisor.nodes import NodePool
from outlast.launch.supervisor.previous_job import inherit
from outlast.launch.supervisor.requests import RequestHandler
from outlast.launch.supervisor.starting import buddies_of, choose_source
from outlast.launch.supervisor.supervisor import Supervisor
from outlast.launch.waiting import Condition, Tasks
from outlast.run.checkpoint.snapshot import Damaged
from outlast.run.control.opening import open_run
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.link import messages as rank
from support.scripted_run import settings_for
from support.snapshots import snapshot_bytes
from support.storage import Storage

NODES = ("node0", "node1", "node2")
CLUSTER = ["cluster={nodes: 3, min_nodes: 1}", "train={steps: 100000, global_batch: 12}"]
CLUSTER += ["train.micro_batch=2", "recovery.max_restarts=1000"]
PAUSE = PlannedRestart("a pause")


@pytest.fixture
def storage(monkeypatch, tmp_path):
    monkeypatch.setattr(committing, "_RETRY_SECONDS", 0)
    return Storage(monkeypatch, tmp_path)


class Keepers:
    """In the fleet's place: hands each request to the node's keeper, as its agent does."""

    def __init__(self):
        self.nodes, self.lost, self.sent = {}, {}, []

    def send(self, nodes, message):
        self.sent.append(message)

    def is_lost_alone(self, node):
        return True

    async def ask(self, requests, expected, seconds=None):
        async def obey(keeper, request):
            if isinstance(request, wire.FetchSnapshots):
                return wire.SnapshotsFetched(await keeper.fetch(request))
            return await keeper.flush(request.keys) or wire.Acknowledged()

        names = [name for name in requests if name in self.nodes]
        replies = await asyncio.gather(*(obey(self.nodes[n], requests[n]) for n in names))
        return dict(zip(names, replies, strict=True))


class RanklessRun:
    """One supervisor's life. `storage` is mended as soon as the run says that it waits for it."""

    def __init__(self, folder, storage, *overrides):
        self.settings = settings_for(folder, *CLUSTER, *overrides)
        self.run, self.storage, self.events = RunDirectory(folder), storage, []
        self.mends_storage, self.connections, self._keepers = True, Keepers(), []

    async def start(self, nodes=2):
        self.journal, past = open_run(self.settings, self._observe)
        self.state, self._bugs = self.journal.state, []
        scheduler = SimpleNamespace(nodes=NODES, job=None, real_nodes=False)
        parts = (
            scheduler,
            self.run,
            self.journal,
            self.connections,
            Condition(),
            Tasks(self._bugs.append),
        )
        self.context = context = Context(self.settings, (), *parts, snapshots=True)
        self.pool = NodePool(context, NODES, None)
        self.handler, self.milestones = (
            RequestHandler(context, self.pool),
            Milestones(context),
        )
        await inherit(context, self.pool, past)
        await self.handler.look()
        await self.handler.steer()
        for node in NODES[:nodes]:
            await self.join(node)
        self.pool.begin(list(NODES[:nodes]))
        parts = self.pool, self.handler, self.milestones, self.run.checkpoints.steps()
        self.supervisor = Supervisor(context, *parts)
        self.saves = self.supervisor._saves
        return await self.launch()

    async def join(self, node):
        def tell_supervisor(message):
            if node in self.connections.nodes:
                self.connections.on_message(node, message)

        def tell_rank(number, message):
            if isinstance(message, rank.Copied):
                self._copied.release()

        keeper = SnapshotReplicator(
            self.run.checkpoints, b"secret", tell_supervisor, tell_rank, self._bugs.append
        )
        address = await keeper.transport.listen("127.0.0.1")
        self.connections.nodes[node], self.context.facts[node] = (
            keeper,
            wire.Prepared(0, 0, address),
        )
        self._keepers.append(keeper)
        if self.connections.lost.pop(node, None):
            self.pool.readmit(node, "it is back")

    async def launch(self):
        """Gives the verdict if the supervisor will not launch."""
        context, active, attempt = self.context, self.pool.active, self.state.attempt + 1
        in_memory = self.supervisor._experience.in_memory
        if isinstance(
            resumed := await choose_source(context, self.saves, active, in_memory), Verdict
        ):
            return resumed
        self.journal.write(ev.Launched(attempt, len(active), {n: [1] for n in active}, "DP"))
        buddies, self._copied = buddies_of(context, self.pool), asyncio.Semaphore(0)
        for node, keeper in self.connections.nodes.items():
            keeper.buddy = context.facts[buddies[node]].peer_address if node in buddies else None
            own = [active.index(node)] if node in active else []
            keeper.begin(resumed.name if resumed else None, own)
        for number, node in enumerate(active):
            size = len(snapshot_bytes(1, number, len(active)))
            await self.connections.nodes[node].lend(number, rank.NeedSlots(3, size))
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
                keeper, key = (
                    self.connections.nodes[node],
                    wire.SnapshotKey(step, attempt, len(active), number),
                )
                content = snapshot_bytes(step, number, len(active), attempt)
                slots = await keeper.buffers.provide(number, 3, len(content))
                oldest = min(slots, key=lambda slot: slot.key.step if slot.key else 0)
                keeper.staging(number, slots.index(oldest))
                oldest.memory[:] = content
                keeper.staged(key, rank.Staged(slots.index(oldest), step, True, to_disk, 0))
            for _ in active:
                await self._copied.acquire()
            await self.saves.settle()
        assert self._bugs == []

    async def halt(self):
        held = {node: await keeper.settle() for node, keeper in self.connections.nodes.items()}
        whole = [each for each in complete_sets(held) if not self.state.is_void(each.attempt)]
        self.supervisor._experience.in_memory = whole

    async def restart(self, verdict=PAUSE):
        """As the supervisor's loop does between two attempts."""
        await self.halt()
        decision = await self.supervisor._decide(verdict)
        self.supervisor._record(self.supervisor._attempt, verdict, decision)
        await self.handler.look()
        await self.supervisor._steer()
        return await self.launch()

    async def lose(self, node):
        del self.connections.nodes[node]
        self.connections.lost[node] = "it was killed"
        return await self.restart(Verdict("node_lost", ("killed",), None, (node,), "hardware"))

    async def stop(self):
        await self.halt()
        ended = await self.supervisor._end(self.supervisor._attempt)
        self.journal.write(ended)
        await self.close()
        return ended

    async def die(self):
        """The supervisor is killed, and its agents write what they hold."""
        await self.halt()
        self.connections.on_message = lambda node, message: None
        for number, node in enumerate(self.pool.active):
            await self.connections.nodes[node].flush_unasked([number])
        await self.close()

    async def close(self):
        self.journal.close()
        for keeper in self._keepers:
            keeper.transport._server.close()
        assert self._bugs == []

    def notices(self):
        return "\n".join(event.text for event in self.events if isinstance(event, ev.Notice))

    def _observe(self, event):
        self.events.append(event)
        if self.mends_storage and isinstance(event, ev.Notice) and "aiting" in event.text:
            self.storage.mend()
