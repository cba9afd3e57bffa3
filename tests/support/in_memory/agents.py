"""Agents and ranks in memory. They keep to the protocol and to the replication invariant.

A snapshot is only its `SnapshotKey` until it is written, when it becomes a tiny real shard.
"""

import asyncio
import functools
import signal
from collections import deque

import msgspec

from outlast.launch import protocol as wire
from outlast.launch.channel import Closed
from outlast.launch.waiting import Tasks
from outlast.run.journal import events as ev
from outlast.run.link import messages as link
from outlast.run.system.processes import ProcessId
from support.snapshots import snapshot_bytes

STEP_SECONDS = 0.2
CHECK_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.5
_requests = msgspec.json.Decoder(wire.ToAgent)
_shard = functools.cache(snapshot_bytes)


class MemoryChannel:
    """One end of a connection. Each message takes a random time, and none overtakes another."""

    def __init__(self, world):
        self.peer = None
        self._world = world
        self._on_its_way = deque()
        self._arrived = asyncio.Queue()
        self._is_closed = False

    @classmethod
    def pair(cls, world):
        near, far = cls(world), cls(world)
        near.peer, far.peer = far, near
        return near, far

    def send(self, message):
        if not self._is_closed:
            self._transmit(msgspec.json.encode(message))
            self._world.observe(message)

    async def receive(self, decoder):
        if (content := await self._arrived.get()) is None:
            raise Closed("the connection closed")
        return decoder.decode(content)

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self._transmit(None)
            self._arrived.put_nowait(None)

    def _transmit(self, content):
        self._on_its_way.append(content)
        asyncio.get_running_loop().call_later(self._world.delay(0.01), self._deliver_oldest)

    def _deliver_oldest(self):
        self.peer._arrived.put_nowait(self._on_its_way.popleft())


class MemoryAgent:
    """One node's agent. It answers each request in a task of its own, as the real one does."""

    def __init__(self, world, scheduler, node):
        self.node = node
        self.is_alive = True
        self.held = set()
        """The snapshots in its memory, its own ranks' and those that it holds as a buddy."""
        self.ranks = None
        """The attempt's `MemoryRanks`, from the launch to the halt."""
        self.own_ranks = range(0)
        self._world = world
        self._scheduler = scheduler
        self._channel = None
        self._buddy = None
        self._accepts_copies = False
        self._rank_exits = []
        self._steps = []
        self._tasks = Tasks(world.errors.append)
        self._pushes = Tasks(world.errors.append)
        self.writes = Tasks(world.errors.append)
        self._tasks.start(self._serve())

    def tell(self, message):
        if self.is_alive and self._channel:
            self._channel.send(message)

    def die(self, *, silently=False):
        """Takes its ranks and its memory along. A node that dies `silently` closes nothing."""
        if self._channel and not silently:
            self._channel.close()
        if self.is_alive:
            self.is_alive = False
            self.held.clear()
            if self.ranks:
                self.ranks.lose(self)
            for tasks in (self._tasks, self._pushes, self.writes):
                self._scheduler.tasks.start(tasks.cancel())

    def save_without_supervisor(self):
        """Writes the two newest steps that it holds, and the steps that it may not have told of."""
        checkpoints = self._world.run.checkpoints
        newest = sorted({key.set_id for key in self.held})[-2:]
        saved = max(checkpoints.steps(), default=0)
        for key in sorted(self.held):
            if key.set_id in newest and key.step > saved:
                self._write_shard(key)
        if checkpoints.pending():
            checkpoints.unreported_steps(self.node).write_bytes(msgspec.json.encode(self._steps))

    # What its ranks do.

    def report(self, event):
        if isinstance(event, ev.Step):
            self._steps.append(event)
        self.tell(wire.RankMessage(event.attempt, self.own_ranks[0], link.JournalEvent(event)))

    def report_failure(self, rank_exit):
        self._rank_exits.append(rank_exit)
        self.tell(wire.RankFailed(self.ranks.config.attempt, rank_exit))

    def stage(self, key, kept_steps, *, to_buddy, to_disk):
        """Takes a rank's snapshot, in place of those that are not of `kept_steps`."""
        self.held -= {k for k in self.held if k.rank == key.rank and k.step not in kept_steps}
        self.held.add(key)
        if to_buddy:
            self.start_push(key)
        if to_disk:
            self._start_write(key)

    def start_push(self, key):
        self.ranks.uncopied.add(key)
        self._pushes.start(self._push(key, self.ranks))

    # What the supervisor asks.

    async def _serve(self):
        await asyncio.sleep(self._world.delay(0.1))
        self._channel = self._scheduler.connect()
        spare_jobs = self._scheduler.spare_jobs
        job = spare_jobs and spare_jobs.job_on(self.node)
        self.tell(wire.Join(self.node, ProcessId(self.node, 0, "in memory", 0), job))
        self._tasks.start(self._send_heartbeats())
        try:
            while not isinstance(request := await self._channel.receive(_requests), wire.Shutdown):
                self._tasks.start(self._answer(request))
        except Closed:
            pass
        self.die()

    async def _send_heartbeats(self):
        while True:
            if self.ranks:
                beats = {rank: self.ranks.heartbeat() for rank in self.own_ranks}
                self.tell(wire.Heartbeat(self.ranks.config.attempt, beats))
            else:
                self.tell(wire.Heartbeat(0, {}))
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _answer(self, request):
        reply = await self._handle(request) or wire.Acknowledged()
        if request.id:
            self.tell(msgspec.structs.replace(reply, id=request.id))

    async def _handle(self, request):
        per_node = self._world.settings.cluster.ranks_per_node
        match request:
            case wire.Prepare():
                is_small = self._world.site and self.node in self._world.site.small_nodes
                return wire.Prepared(
                    free_memory=10**6 if is_small else 10**12, peer_address=(self.node, 0)
                )
            case wire.CheckHealth():
                await asyncio.sleep(self._world.delay(0.05))
                return wire.HealthReport([])
            case wire.WarmUp():
                self.own_ranks = range(request.first_rank, request.first_rank + per_node)
                await asyncio.sleep(self._world.delay(0.1))
                return wire.WarmedUp([0] * per_node, (self.node, 0))
            case wire.Preload():
                await asyncio.sleep(self._world.delay(0.1))
                return wire.Preloaded(self._world.import_error)
            case wire.FetchSnapshots():
                return wire.SnapshotsFetched(await self._fetch(request.holders))
            case wire.Launch():
                self._launch(request)
            case wire.SetBuddy():
                self._buddy = request.buddy
            case wire.TellRanks() if self.ranks:
                self.ranks.hear(request.message)
            case wire.ProbeRanks():
                answers, silent = self.ranks.probe(self.own_ranks) if self.ranks else ({}, {})
                return wire.ProbeResults(answers, silent, storage_answers=True)
            case wire.ReadStacks():
                return wire.StacksRead([], {}) if self.ranks else None
            case wire.Halt():
                return await self._halt()
            case wire.FlushSnapshots():
                await self._flush(request.keys)
            case wire.ChoosePairTestAddress():
                return wire.PairTestAddress((self.node, 0))
            case wire.RunPairTest() if self._world.speeds:
                return await self._world.speeds.pair_test(self.node)
            case wire.RunPairTest():
                return wire.PairTestResult(True, "")
            case wire.Configure() | wire.CollectEvidence() | wire.SigtermReceived():
                pass
            case wire.SetSettings():
                pass
            case wire.TellRanks():  # it has no ranks to tell
                pass
            case _:
                raise NotImplementedError(request)
        return None

    def _launch(self, launch):
        self.held = {key for key in self.held if key.set_id == launch.resumed}
        self._buddy = launch.buddy
        self._accepts_copies = True
        if launch.config:
            self.ranks = self._scheduler.ranks_of(launch)
            self.ranks.join(self)

    async def _halt(self):
        if self.ranks:
            self.ranks.lose(self)
        self.ranks = None
        self._accepts_copies = False
        await self._pushes.cancel()
        await asyncio.sleep(self._world.delay(0.05))
        rank_exits, self._rank_exits = self._rank_exits, []
        return wire.Halted(rank_exits, sorted(self.held), [])

    # Snapshots.

    async def _push(self, key, ranks):
        """Tries until the buddy holds the snapshot, which then drops all but the one before."""
        while self._buddy:
            await asyncio.sleep(self._world.delay(0.05))
            buddy = self._buddy and self._scheduler.agents[self._buddy[0]]
            if buddy and buddy.is_alive and buddy._accepts_copies:
                older = sorted(k for k in buddy.held if k.rank == key.rank and k != key)
                buddy.held.difference_update(older[:-1])
                buddy.held.add(key)
                break
        ranks.uncopied.discard(key)

    async def _fetch(self, holders):
        await asyncio.sleep(self._world.delay(0.05))
        for key, addresses in holders:
            if any(key in self._scheduler.agents[node].held for node, _ in addresses):
                self.held.add(key)
        return all(key in self.held for key, _ in holders)

    async def _flush(self, keys):
        for key in keys:
            if key in self.held:
                self._start_write(key)
            else:
                self.tell(wire.ShardWritten(key, 0.0, "it is gone", copy_is_lost=True))
        await self.writes.finish()

    def _start_write(self, key):
        self.writes.start(self._write(key))

    async def _write(self, key):
        await asyncio.sleep(seconds := self._world.delay(0.15))
        if self._world.refuses_writes(self.node):
            self.tell(wire.ShardWritten(key, seconds, "No space left on device"))
        elif self.is_alive:
            self._write_shard(key)
            self.tell(wire.ShardWritten(key, seconds, None))

    def _write_shard(self, key):
        content = _shard(key.step, key.rank, key.ranks, key.attempt)
        self._world.run.checkpoints.write_shard(key.attempt, key.step, key.rank, content)


class MemoryRanks:
    """All the ranks of one attempt. They step together, so one that fails stalls the rest."""

    def __init__(self, world, tasks, launch):
        self.config = launch.config
        self.agents = []
        self.uncopied = set()
        """The snapshots that are on their way to a buddy. No further one is sent meanwhile."""
        self.is_done = False
        self._world = world
        self._tasks = tasks
        self._resumed = launch.resumed
        self._training = None
        self._is_stalled = False
        self._hung = set()
        self._step = 0
        self._phase = "starting"
        self._moved_at = world.clock.now
        self._intervals = self.config.intervals
        self._must_stop = False
        self._save_after = None
        self._replicated = deque(maxlen=2)
        self._written_step = None

    def join(self, agent):
        self.agents.append(agent)
        has_all = sum(len(each.own_ranks) for each in self.agents) == self.config.ranks
        if has_all and not self._is_stalled:
            self._training = self._tasks.start(self._train())

    def hear(self, message):
        match message:
            case link.Stop():
                self._must_stop = True
            case link.SetIntervals():
                self._intervals = message.intervals
            case link.Requested(what="save") if (self._written_step or 0) <= message.after:
                self._save_after = message.after

    def heartbeat(self):
        return link.Heartbeat(self._step, self._phase, self._world.clock.now - self._moved_at)

    def probe(self, ranks):
        beat = self.heartbeat()
        answers = {rank: link.ProbeReply(beat, []) for rank in ranks if rank not in self._hung}
        frozen = wire.SilentRank(beat.still_seconds, "stopped", self._phase)
        return answers, dict.fromkeys(self._hung.intersection(ranks), frozen)

    def hang(self, agent):
        self._stall()
        self._hung.add(agent.own_ranks[0])

    def crash(self, agent):
        agent.report_failure(wire.RankExit(agent.own_ranks[0], exit_code=-signal.SIGKILL))
        self.lose(agent)

    def lose(self, agent):
        """Ends an agent's ranks. Each of the others' may raise an error for it, or only wait."""
        loop = asyncio.get_running_loop()
        was_running = not (self._is_stalled or self.is_done)
        self._stall()
        for other in self.agents:
            if was_running and other is not agent and self._world.random.random() < 0.5:
                loop.call_later(self._world.delay(0.02), self.lose_connection, other)

    def lose_connection(self, agent):
        """Has an agent's rank raise the error of one whose peer has gone."""
        if agent.ranks is self:
            failed = link.Failed("Connection closed by peer", "interconnect", collateral=True)
            agent.report_failure(wire.RankExit(agent.own_ranks[0], failed))

    def _stall(self):
        self._is_stalled = True
        if self._training:
            self._training.cancel()

    async def _train(self):
        world, attempt = self._world, self.config.attempt
        await asyncio.sleep(world.delay(0.1))
        lineage = self._restore()
        await self._check("start")
        usual = STEP_SECONDS * world.slowdown(self.config.ranks)
        while self._step < self._last_step():
            made = ev.Step(attempt, self._step + 1, 1.0, usual * world.random.uniform(0.9, 1.1))
            parts = world.speeds.shape(made, self.agents) if world.speeds else []
            await asyncio.sleep(made.seconds)
            for agent, message in parts:
                agent.tell(message)
            self._move_to(self._step + 1)
            lineage = world.lineages[self._step, attempt] = (*lineage, attempt)
            if world.erring(agent.node for agent in self.agents):
                world.spoiled.add((self._step, attempt))
            for agent in self.agents:
                agent.report(made)
            is_last = self._must_stop or self._step == self._last_step()
            await self._take_snapshot(is_last)
            if is_last:
                await self._check("end")
                break
            if world.checks and self._step % world.settings.numerics.replay_every_steps == 0:
                await self._check("interval")
        self.is_done = True
        self._phase = "done"
        for agent in self.agents:
            for rank in agent.own_ranks:
                agent.tell(wire.RankMessage(attempt, rank, link.Done(self._step)))

    async def _check(self, trigger):
        """Compares the nodes, which are all replicas. After a mismatch it waits to be ended.

        Two cannot outvote each other, until another node has done the same work.
        """
        world, nodes = self._world, sorted(agent.node for agent in self.agents)
        if not world.checks:
            return
        self._phase = "checking"
        world.observe("checking")
        await asyncio.sleep(CHECK_SECONDS)
        tied = {answer.node: answer.fingerprint for answer in self.config.answers}
        votes = tied | dict.fromkeys(nodes, 0) | dict.fromkeys(world.erring(nodes), 1)
        wrong = [node for node, vote in votes.items() if vote]
        check = ev.Checked(self.config.attempt, self._step, trigger, "passed", CHECK_SECONDS)
        check.answers = []
        if wrong and len(votes) > 2 * len(wrong):
            check.outcome, check.nodes = "failed", wrong
        elif wrong:
            check.outcome, check.nodes = "undecided", sorted(votes)
            check.answers = [ev.Answer("", vote, node, 0) for node, vote in votes.items()]
        check.evidence = [f"{node} differs" for node in check.nodes]
        for agent in self.agents:
            agent.report(check)
        if wrong:
            await asyncio.Event().wait()
        self._phase = "training"

    def _restore(self):
        """Loads what the supervisor has named, which must be there. Gives the state's lineage."""
        world, config = self._world, self.config
        step, source, lineage = 0, "start", ()
        if config.memory_step is not None:
            step, source, lineage = config.memory_step, "memory", world.lineages[self._resumed[:2]]
            self._replicated.append(step)
            for agent in self.agents:
                for rank in agent.own_ranks:
                    key = wire.SnapshotKey(*self._resumed, rank)
                    assert key in agent.held, f"{agent.node} was launched without {key}"
                    agent.start_push(key)
        elif config.disk_steps:
            step, source = config.disk_steps[0], "disk"
            lineage = world.lineage_on_disk(step)
        self._move_to(step)
        for agent in self.agents:
            agent.report(ev.Restored(config.attempt, step, source, "cpu", "", 1, "", 1, 1))
        return lineage

    def _move_to(self, step):
        self._step = step
        self._phase = "training"
        self._moved_at = self._world.clock.now

    def _last_step(self):
        edits = [edit for edit in self.config.edits if isinstance(edit, ev.Changed)]
        changes = [edit.values for edit in sorted(edits, key=lambda edit: edit.step)]
        steps = [values["train.steps"] for values in changes if "train.steps" in values]
        return steps[-1] if steps else self._world.settings.train.steps

    async def _take_snapshot(self, is_last):
        step, config, every = self._step, self.config, self._intervals
        is_asked = self._save_after is not None and step > self._save_after
        to_disk = is_last or is_asked or bool(every.disk and step % every.disk == 0)
        if to_disk:
            self._phase = "saving"
            for agent in self.agents:  # a rank has one write at a time
                await agent.writes.finish()
            self._phase = "training"
            self._written_step = step
        if is_asked:
            self._save_after = None
        is_due = every.memory and (to_disk or step % every.memory == 0)
        to_buddy = bool(config.snapshots and is_due and not self.uncopied)
        if to_buddy:
            self._replicated.append(step)
        if to_buddy or to_disk:
            kept = {*self._replicated, self._written_step}
            for agent in self.agents:
                for rank in agent.own_ranks:
                    key = wire.SnapshotKey(step, config.attempt, config.ranks, rank)
                    agent.stage(key, kept, to_buddy=to_buddy, to_disk=to_disk)
