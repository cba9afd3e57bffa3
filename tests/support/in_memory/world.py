"""A run, its cluster and the people who steer it, in virtual time."""

import asyncio
import functools
import itertools
import math
import os
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from outlast.launch import protocol as wire
from outlast.launch import waiting
from outlast.launch.policy.snapshots import complete_sets
from outlast.launch.supervisor import clock as supervisors_clock
from outlast.launch.supervisor.connections import AgentConnections
from outlast.launch.supervisor.lifecycle import SupervisedRun
from outlast.run import frozen, requests
from outlast.run.checkpoint.snapshot import Snapshot
from outlast.run.checkpoint.stored import shard_name
from outlast.run.control import opening
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal import writing
from outlast.run.journal.reading import read_events
from outlast.run.saving import store
from outlast.run.settings import load_settings
from outlast.run.workload import TRAINER
from support import shards
from support.in_memory.clock import VirtualClock
from support.in_memory.scheduler import MemoryJob, MemoryScheduler

STEPS = 16
_SETTINGS = f"""
    train.steps={STEPS} train.global_batch=12 train.micro_batch=1
    checkpoint.every_steps=6 checkpoint.memory_every_steps=1 recovery.max_restarts=20
    watchdog.node_seconds=1.5 watchdog.hang_seconds=2 watchdog.startup_seconds=4
    watchdog.storage_seconds=30 slurm.save_seconds=2 numerics.matmul_every_steps=0
"""
# As in Slurm, SIGKILL follows SIGTERM.
_GRACE_SECONDS = 30.0
_LONGEST_LIFE_SECONDS = 300.0
_MOST_LIVES = 12


@dataclass
class Cue:
    """Calls `action`, `delay` seconds after the next message or journal event that fits `when`."""

    when: type | Callable[[object], bool]
    action: Callable[[], None]
    delay: float = 0.0

    def fits(self, seen):
        return isinstance(seen, self.when) if isinstance(self.when, type) else self.when(seen)


def step(number):
    """Gives a cue's `when` for the end of this step, or of a later one."""
    return lambda seen: isinstance(seen, ev.Step) and seen.step >= number


@dataclass
class Life:
    """What truly happened while one supervisor ran, to compare with what it made of it."""

    scheduler: MemoryScheduler
    events: list = field(default_factory=list)
    ended: ev.Ended | None = None
    """None if it was killed."""
    faults: list[str] = field(default_factory=list)
    """The node of each crash, hang and loss."""
    lost: set[str] = field(default_factory=set)
    evicted: set[str] = field(default_factory=set)
    got_sigterm: bool = False
    leftover_tasks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Moment:
    """The newest step that was whole anywhere, and the checkpoints, when `seen` came about."""

    seen: object
    whole_step: int
    saved_steps: list[int]


class World:
    """Runs supervisors one after another in one folder, and lets cues disturb them.

    With `job_seconds`, each runs in a batch job with that time limit, which may be infinite.
    With a `site` too, it can have spare jobs.
    With `freezes`, each freezes its settings as it starts, and so can be asked to restart.
    """

    def __init__(self, folder, *overrides, seed=0, job_seconds=None, site=None, freezes=False):
        self.site = site
        self.random = random.Random(seed)
        self.clock = VirtualClock()
        self.settings = _settings_in(folder, overrides)
        self.run = RunDirectory.of(self.settings)
        self.lives: list[Life] = []
        self.moments: list[Moment] = []
        self.asked = {}
        """Each request that was left, by name, with how many steps had been made by then."""
        self.lineages = {}
        """By a state's step and attempt, the attempt that made each of the steps in it."""
        self.corrupt = {}
        """The nodes that compute wrongly, each with the chance that a step or a check shows it."""
        self.spoiled = set()
        """The step and the attempt of each step that such a node got wrong."""
        self.keeps_nodes = False
        """Whether every supervisor has the same nodes, as on a laptop."""
        self.errors = []
        """The exceptions that reached the loop, or that an agent raised."""
        self.import_error = None
        """What new code raises as the agents preload it."""
        self._freezes = freezes
        self._overrides = overrides
        self.checks = any(each.startswith("numerics.replay_every_steps") for each in overrides)
        """Whether the ranks check for silent corruption, which only some tests ask for."""
        self.slowdown = lambda ranks: 1.0
        """Gives how many times longer a step takes on so many ranks."""
        self.speeds = None
        """A `Speeds` gives the steps parts that can be slowed, and the links a rate."""
        self._job_seconds = job_seconds
        self._chains: list[deque[Cue]] = []
        self._full_until = {}
        self._request_numbers = itertools.count(10**9)

    # Running.

    def plan(self, *cues):
        """Has these cues come one after another, beside any others that are planned."""
        self._chains.append(deque(cues))

    def run_to_the_end(self):
        """Starts supervisors, as the next job or a person would, until the run is finished."""
        while self.supervise():
            assert len(self.lives) < _MOST_LIVES, "the run never finishes"

    def supervise(self):
        """Runs one supervisor until it ends or is killed. Gives None if the run was finished."""
        number, cluster = len(self.lives) + 1, self.settings.cluster
        name = "job1" if self.keeps_nodes else f"job{number}"
        nodes = [f"{name}-n{index}" for index in range(cluster.nodes + cluster.spares)]
        job = self._job_seconds and MemoryJob(self.clock, number, nodes, self._job_seconds)
        self.life = life = Life(MemoryScheduler(self, nodes, job))
        self._supervisor = None
        with pytest.MonkeyPatch.context() as patch:
            self._replace_clocks_and_threads(patch)
            self._skip_slow_work(patch)
            if (opened := opening.open_run(self.settings, self._note_event, (), job)) is None:
                return None
            self._journal, past = opened
            self.lives.append(life)
            try:
                with asyncio.Runner(loop_factory=self.clock.new_loop) as runner:
                    life.ended = runner.run(self._live(past))
                if life.ended:
                    self._journal.write(life.ended)
            finally:
                self._journal.close()
        self.clock.now += 1.0
        return life

    async def _live(self, past):
        """Does what the supervisor's `main` does, until it ends or is killed."""
        loop, scheduler = asyncio.get_running_loop(), self.life.scheduler
        loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self._main = asyncio.current_task()
        self._connections = connections = AgentConnections(
            scheduler, self.settings.watchdog.node_seconds, waiting.Condition(), scheduler.listen
        )
        first = self.freeze() if self._freezes else None
        self._supervisor = SupervisedRun(
            self.settings, TRAINER, scheduler, self._journal, connections, first
        )
        if scheduler.job and scheduler.job.ends_at < math.inf:
            self._later(scheduler.job.ends_at - self.clock.now, self._end_job, "time_limit")
        self._running = running = asyncio.create_task(self._supervisor.run(past))
        await asyncio.wait([running], timeout=_LONGEST_LIFE_SECONDS)
        assert running.done(), "the supervisor never ends"
        if running.cancelled():
            return None
        self._supervisor = None
        ended = running.result()
        await asyncio.sleep(0.5)  # for cancelled tasks to end, and closed connections to be noticed
        left = asyncio.all_tasks() - {self._main}
        self.life.leftover_tasks = sorted(task.get_coro().__qualname__ for task in left)
        return ended

    def _replace_clocks_and_threads(self, patch):
        for module in (supervisors_clock, writing, store):
            patch.setattr(module, "time", self.clock)
        patch.setattr(writing, "seconds_alive", lambda: 0.0)
        patch.setattr(waiting, "in_background", self._in_background)
        patch.setattr(requests, "time", SimpleNamespace(time_ns=self._request_numbers.__next__))
        patch.setattr(requests, "secrets", SimpleNamespace(token_hex=lambda size: "00" * size))

    def _skip_slow_work(self, patch):
        """Leaves out what takes most of a start's time, and bears on no ordering."""
        patch.setattr(opening, "supervisor_software", lambda script, in_image: {})
        patch.setattr(opening, "store_settings", lambda folder, settings: None)
        patch.setattr(frozen, "copy_code", lambda folder: None)
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(writing, "_RESERVE_BYTES", 1)

    def _in_background(self, function):
        """Stands in for a thread: the call is made a little later, even if nobody waits by then."""

        def call():
            try:
                outcome = functools.partial(result.set_result, function())
            except Exception as error:
                outcome = functools.partial(result.set_exception, error)
            self._later(self.delay(0.005), lambda: result.cancelled() or outcome())

        result = asyncio.get_running_loop().create_future()
        self._later(self.delay(0.005), call)
        return result

    def _later(self, seconds, action, *arguments):
        """Calls `action` then, unless the supervisor has gone."""
        asyncio.get_running_loop().call_later(
            seconds, lambda: self._supervisor and action(*arguments)
        )

    def delay(self, usual):
        """Draws how long something takes: mostly up to `usual` seconds, and now and then longer."""
        longest = usual if self.random.random() < 0.9 else 5 * usual
        return self.random.uniform(usual / 10, longest)

    # Watching.

    def observe(self, seen):
        """Is given each message as it is sent, and each event as it is journalled."""
        if not self._supervisor:
            return
        is_the_end = isinstance(seen, wire.Shutdown) and self._connections._dismissed
        if is_the_end or isinstance(seen, ev.Launched | ev.Restored | ev.Answered | ev.Rewound):
            self._note_moment(seen)
        for cues in self._chains:
            if cues and cues[0].fits(seen):
                cue = cues.popleft()
                self._later(cue.delay, cue.action)

    def _note_event(self, event):
        self.life.events.append(event)
        try:
            self.observe(event)
        except Exception as error:  # the journal would only warn of it
            self.errors.append(error)

    def _note_moment(self, seen):
        held = {node: agent.held for node, agent in self.life.scheduler.agents.items()}
        state, saved = self._journal.state, self.run.checkpoints.steps()
        sets = complete_sets(held)
        in_memory = [each.step for each in sets if state.may_load(each.attempt, each.step)]
        saved = [each for each in saved if not state.coverage.is_spoiled(each)]
        # After a rewind, the later checkpoints may have yet to be set aside.
        if state.rewound and state.attempt <= state.rewound.attempt:
            saved = [each for each in saved if each <= state.rewound.step]
        self.moments.append(Moment(seen, max([0, *in_memory, *saved]), saved))

    def events(self, kind=ev.Event):
        """Reads the journal's events of a kind, from disk."""
        return [event for event in read_events(self.run.journal) if isinstance(event, kind)]

    def lineage_on_disk(self, step):
        """Gives the attempt that made each of the steps in a checkpoint."""
        shard = (self.run.checkpoints.path(step) / shard_name(0)).read_bytes()
        counters = Snapshot(shard).counters
        assert counters.step == step
        return self.lineages[step, counters.attempt]

    # What can happen. A node is named by its place among those that have had agents.

    def node(self, place):
        nodes = list(self.life.scheduler.agents)
        return nodes[place % len(nodes)]

    def crash_rank(self, place):
        if agent := self._agent_with_ranks(place):
            self.life.faults.append(agent.node)
            agent.ranks.crash(agent)

    def corrupt_node(self, place, chance=1.0):
        self.corrupt[self.node(place)] = chance

    def erring(self, nodes):
        """Draws which of these nodes get one piece of work wrong."""
        return [n for n in nodes if n in self.corrupt and self.random.random() < self.corrupt[n]]

    def spoiled_steps_in(self, step):
        """Gives the wrong steps that have gone into a checkpoint."""
        lineage = enumerate(self.lineage_on_disk(step), 1)
        return [made for made, attempt in lineage if (made, attempt) in self.spoiled]

    def hang_rank(self, place):
        if agent := self._agent_with_ranks(place):
            self.life.faults.append(agent.node)
            agent.ranks.hang(agent)

    def _agent_with_ranks(self, place):
        agent = self.life.scheduler.agents[self.node(place)]
        return agent if agent.is_alive and agent.ranks and not agent.ranks.is_done else None

    def lose_node(self, place, silently=False):
        self.life.faults.append(self.node(place))
        self.life.lost.add(self.node(place))
        self.life.scheduler.agents[self.node(place)].die(silently=silently)

    def evict_node(self, place, seconds=3.0):
        """Shuts a node down, as a site does: SIGTERM now, and the power so much later."""
        self.life.evicted.add(self.node(place))
        self.life.got_sigterm |= not self.life.scheduler.job
        self.life.scheduler.signal_agents([self.node(place)])
        self._later(seconds, self.lose_node, place)

    def preempt_spare_job(self, node=None):
        """Preempts the job on this node, or else the oldest that runs."""
        spare_jobs = self.life.scheduler.spare_jobs
        running = [job.node for job in spare_jobs.jobs.values() if job.node] if spare_jobs else []
        if node := node or next(iter(running), None):
            self.life.evicted.add(node)
            spare_jobs.preempt(node, _GRACE_SECONDS)

    def fill_disk(self, seconds, place=None):
        """Makes the shards' writes fail for so long, on one node or on all."""
        self._full_until[None if place is None else self.node(place)] = self.clock.now + seconds

    def refuses_writes(self, node):
        return any(self.clock.now < self._full_until.get(where, 0.0) for where in (None, node))

    def expect_wait(self, forecast):
        self.life.scheduler.job.forecast = forecast

    def turn_full_size_job(self, state):
        """Has the full-size job start, be cancelled or the like, if there is one."""
        if (job := self.life.scheduler.job).full_size:
            job.full_size = state

    def ask(self, request):
        self.asked[requests.leave(self.run, request)] = request, len(self.lineages)

    def ask_to_swap(self, place):
        self.ask(requests.Swap(self.node(place)))

    def ask_to_rewind(self):
        self.ask(requests.Rewind(self.random.choice([0, *self.run.checkpoints.steps()])))

    def freeze(self, *overrides, **origin):
        """Freezes the run's first settings with these overrides, and no code."""
        settings = _settings_in(self.run.root.parent, (*self._overrides, *overrides))
        folder = frozen.FrozenRun.next_of(self.run)
        usual = {"software": {"code": str(folder.number)}, "interface": ""}
        folder.freeze(settings, [], frozen.Origin([], "", "", **usual | origin))
        return folder

    def ask_to_restart(self, *overrides, **origin):
        origin = {"replaces": self._journal.state.submission} | origin
        self.ask(requests.Restart(self.freeze(*overrides, **origin).number))

    def ask_to_stop(self):
        self.run.stop_request.touch()

    def press_ctrl_c(self):
        self._supervisor.shutdown.interrupt()

    def send_sigterm(self):
        """In a job, that is its preemption, of which every process hears."""
        if self.life.scheduler.job:
            self._end_job("preempted")
        else:
            self.life.got_sigterm = True
            self._supervisor.shutdown.note_sigterm(None)

    def _end_job(self, reason):
        scheduler = self.life.scheduler
        if not scheduler.job.ending:
            scheduler.job.ending = reason
            scheduler.job.ends_at = self.clock.now + _GRACE_SECONDS
            self._later(self.delay(0.05), self._supervisor.shutdown.note_sigterm, None)
            scheduler.signal_agents(scheduler.nodes)
            self._later(_GRACE_SECONDS, self._kill_job)

    def _kill_job(self):
        self._note_moment("out of time")
        for agent in self.life.scheduler.agents.values():
            agent.held.clear()
        self.kill_supervisor()

    def kill_supervisor(self):
        """Ends all its tasks at once. The agents then save what they hold, and exit."""
        if self._running.done():
            return
        self._note_moment("killed")
        self._supervisor = None
        for agent in self.life.scheduler.agents.values():
            agent.save_without_supervisor()
            agent.is_alive = False
        for task in asyncio.all_tasks() - {self._main}:
            task.cancel()


def _settings_in(folder, overrides):
    settings = _load_settings(f"data.paths=[{_data_in(folder.parent)}]", *overrides)
    run = settings.run.model_copy(update={"dir": str(folder / "run")})
    cluster = settings.cluster.model_copy(update={"history": str(folder / "history")})
    return settings.model_copy(update={"run": run, "cluster": cluster})


@functools.cache
def _data_in(folder):
    """Prepares a little data, which the supervisor checks and nobody reads."""
    return shards.prepared(folder / "in-memory-data" / "text", shards.numbered("text", 300))


@functools.cache
def _load_settings(*overrides):
    return load_settings("toy", [*_SETTINGS.split(), *overrides])
