"""A cluster in simulated time, whose jobs are judged by the product's own supervisor.

The model says what each node's checks show and how each attempt ends. Who is left out, blamed,
recorded and drained is decided by the real pool, policy and history, on a real history folder.
"""

import functools
import itertools
from types import SimpleNamespace

from outlast.launch import history
from outlast.launch import protocol as wire
from outlast.launch.health.findings import DATA, HealthFinding
from outlast.launch.policy.deaths import judge_ending, judge_findings, read_rank_exit
from outlast.launch.policy.rules import arrange
from outlast.launch.supervisor import clock, node_blame, node_records
from outlast.launch.supervisor.connections import AgentConnections
from outlast.launch.supervisor.node_checks import NodeChecks
from outlast.launch.supervisor.nodes import NodePool, NodeStatus
from outlast.launch.supervisor.requests import RequestHandler
from outlast.launch.supervisor.services import Services
from outlast.launch.supervisor.shutdown import GracefulShutdown
from outlast.launch.supervisor.supervisor import Supervisor
from outlast.launch.waiting import Tasks
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.settings import load_settings
from outlast.run.system.processes import ProcessId
from outlast.run.workload import Workload
from support.supervising import cluster_of, connect

PORT_DOWN = HealthFinding("infiniband_down", "exclude", "interconnect", None, "port a is DOWN", "a")
FLAPS = HealthFinding("infiniband_flaps", "swap", "interconnect", None, "port a flapped", "a")
SCRIPT = HealthFinding("script", "exclude", "gpu_hardware", None, "the site's check exited with 1")
XID = HealthFinding("xid_79", "exclude", "gpu_hardware", 0, "GPU 0 had Xid 79")
NO_DATA = HealthFinding(DATA, "exclude", "storage", None, "it cannot open text.idx")
SEGFAULT = -11


class Cluster:
    def __init__(self, folder, monkeypatch, nodes=8):
        self.folder, self.now, self.drained = folder, 2e9, []
        self.nodes = [f"n{number}" for number in range(nodes)]
        self.gpus = {node: [f"GPU-{node}"] for node in self.nodes}
        self.ports = {node: [400.0] * 8 for node in self.nodes}
        self._faults, self._states = [], {}
        time = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        monkeypatch.setattr(clock, "time", time)
        monkeypatch.setattr(node_records, "in_thread", _at_once)
        monkeypatch.setattr(node_records, "run_hook", lambda *call: self.drained.append(call[2]))
        monkeypatch.setattr(history.folder, "write_atomically", lambda p, data: p.write_bytes(data))

    def show(self, finding, nodes, seconds=float("inf")):
        """From now on, these nodes' checks give the finding."""
        self._faults += [(node, finding, self.now + seconds) for node in nodes]

    def showing(self, node):
        return [what for where, what, until in self._faults if where == node and self.now < until]

    def records(self):
        return history.read_records(self.folder / "history")[0]

    def excluded(self):
        return history.excluded_nodes(self.records(), self.now)

    def exclusions(self):
        return history.Exclusions.of(self.records(), self.now)

    async def start(self, nodes, *overrides, run="run", script=()):
        """A job of the run on these nodes. Its `pool.active` is empty if it cannot train."""
        own = [f"run.dir={self.folder / run}", "recovery.drain_command=[drain]"]
        settings = _load_settings(*own, "train.global_batch=24", "train.micro_batch=1", *overrides)
        job = Job(self, settings, list(nodes), self._states.setdefault(run, RunState()), script)
        await job.initialize_nodes()
        return job


@functools.cache
def _load_settings(*overrides):
    return load_settings("toy", overrides)


async def _at_once(work, *arguments):
    return work(*arguments)


class Job:
    def __init__(self, cluster, settings, nodes, state, script):
        self.cluster, self.state, self.events, self._told = cluster, state, [], {}
        batch = SimpleNamespace(is_batch=True)
        scheduler = SimpleNamespace(nodes=nodes, job=batch, real_nodes=True, fence=lambda _: None)
        journal = SimpleNamespace(state=state, write=self._write, now=lambda: cluster.now)
        changes = SimpleNamespace(notify_all=lambda: None, until=self._until)
        self.connections = connections = AgentConnections(
            scheduler, settings.watchdog.node_seconds, changes
        )
        connections.ask = self._ask
        self._last_end, self._has_progressed = state.ended, False
        self._write(ev.Started(ev.VERSION, {}, ProcessId.current(), {}, "", []))
        self.services = Services(settings, Workload.of(script), journal, changes, Tasks(_raise))
        self.pool = pool = NodePool(
            self.services, scheduler, connections, cluster.folder / "history"
        )
        for number, node in enumerate(nodes):
            # The supervisor runs on the first.
            connect(connections, node, node if number else ProcessId.current().host)
            pool.note_facts(node, wire.Prepared(gpu_uuids=cluster.gpus[node]))
        self._info = cluster_of(nodes, data_files=["text.idx"])
        self._parts = connections, GracefulShutdown(self.services, batch), pool
        self.checks = NodeChecks(self.services, *self._parts, self._info.data_files)

    async def initialize_nodes(self):
        services, pool = self.services, self.pool
        await node_blame.apply_history(pool)
        pool.findings.inherit_outages(self._last_end)
        node_blame.identify_hardware(pool, self.connections.present)
        await self.checks.check(pool.spares, thorough=True)
        await self.checks.gather_fit_nodes()
        pool.activate(arrange(services.settings, [], [], pool.spares) or [])
        requests = RequestHandler(services, self.connections, self._parts[1], pool)
        milestones = SimpleNamespace(follow=None)
        parts = *self._parts, requests, milestones
        self.supervisor = Supervisor(services, self._info, *parts, None, [])
        self.supervisor._flush_to_disk = lambda wait: _at_once(lambda: True)
        await services.tasks.finish()

    async def train(self, seconds):
        """Goes on until the time is up, or until a node's findings end the attempt."""
        services, pool, end = self.services, self.pool, self.cluster.now + seconds
        if decision := await self._launch():
            return decision
        # Ever more seldom, so that days pass quickly.
        for pause in itertools.chain([10] * 3, (40 * 2**n for n in range(40))):
            if self.cluster.now >= end:
                break
            seconds = min(pause, end - self.cluster.now)
            self.cluster.now = min(self.cluster.now + pause, end)
            self._write(ev.Step(self.state.attempt, self.state.step + 1, 1.0, seconds))
            self._has_progressed = True
            self._poll()
            pool.drop_unfit_spares()
            if pool.has_unfit_active_node():
                return await self._end_attempt([])
            await self.checks.review_idle_nodes()
            if planned := self.supervisor._planner.plan_swap(None):
                return await self.judge(planned)
        return await services.tasks.finish()

    async def fail(self, *ranks, failed=None):
        """These ranks die at once: of a segfault, unless `failed` is what they raised."""
        if decision := await self._launch():
            return decision
        per_node = self.services.settings.cluster.ranks_per_node
        rank_exits = [wire.RankExit(rank, failed, None if failed else SEGFAULT) for rank in ranks]
        deaths = [
            read_rank_exit(self.pool.active[rank_exit.rank // per_node], rank_exit)
            for rank_exit in rank_exits
        ]
        return await self._end_attempt(deaths)

    async def lose(self, *nodes):
        for node in nodes:
            self.connections.lose(node, "silent")
        self.pool.drop_unfit_spares()
        if self.pool.has_unfit_active_node():
            return await self._end_attempt([])
        return await self.services.tasks.finish()

    async def revive(self, node):
        connect(self.connections, node, node)
        self.connections.admit(node)
        self.pool.readmit_revived(node)
        await self.services.tasks.finish()

    async def judge(self, verdict):
        """As the supervisor's loop does when an attempt has ended."""
        supervisor = self.supervisor
        supervisor._policy.note_attempt(progressed=self._has_progressed)
        self._has_progressed = False
        verdict = await self.checks.investigate(verdict)
        decision = await supervisor._decide(verdict)
        supervisor._record(verdict, decision, testing_seconds=0)
        self.cluster.now += 30 + decision.pause_seconds
        await self.services.tasks.finish()
        return decision

    @property
    def excluded(self):
        """The nodes that the pool leaves out, which must be those that the journal shows."""
        assert self.pool.having(NodeStatus.EXCLUDED) == self.state.excluded
        return self.state.excluded

    def end(self):
        self._write(ev.Ended("queued", "", outages=self.pool.findings.outages()))

    def notices(self):
        return "\n".join(event.text for event in self.events if isinstance(event, ev.Notice))

    async def _launch(self):
        active = self.pool.active
        if self.state.state == "training":
            return None
        await self.checks.check(active, thorough=False)
        if unfit := judge_findings({node: self.pool.findings.of(node) for node in active}):
            return await self.judge(unfit)
        attempt = self.state.attempt + 1
        self._write(ev.Launched(attempt, len(active), dict.fromkeys(active, ()), ""))
        return self._write(ev.Restored(attempt, self.state.step, "memory", "", "", 1, "", 1, 1))

    async def _end_attempt(self, deaths):
        self._poll()
        active, lost = self.pool.active, self.connections.lost
        findings = {node: self.pool.findings.of(node) for node in active}
        gone = {node: lost[node] for node in active if node in lost}
        return await self.judge(judge_ending(gone, findings, deaths, None))

    def _poll(self):
        """As a monitor does, each node tells what is new and what has cleared."""
        for node in self.connections.present:
            now = {each for each in self.cluster.showing(node) if each not in (SCRIPT, NO_DATA)}
            before, self._told[node] = self._told.get(node, set()), now
            cleared = [
                HealthFinding(f.check, "cleared", f.cause, f.gpu, f.message, f.subject)
                for f in before - now
            ]
            self.pool.note_findings(node, [*(now - before), *cleared])
            self.pool.findings.note_ports(node, self.cluster.ports[node])

    async def _ask(self, requests, expected, seconds=None):
        def answer(node, request):
            if expected is not wire.HealthReport:  # a pair test, in which the links all work
                return (
                    wire.PairTestAddress(("", 0))
                    if expected is wire.PairTestAddress
                    else wire.PairTestResult(True, "")
                )
            found = [f for f in self.cluster.showing(node) if f != NO_DATA or request.data_files]
            self._told[node] = set(found) - {SCRIPT, NO_DATA}
            return wire.HealthReport(found, None, self.cluster.ports[node])

        return {
            node: answer(node, each)
            for node, each in requests.items()
            if node in self.connections.present
        }

    async def _until(self, condition, seconds):
        self.cluster.now += seconds
        return condition()

    def _write(self, event):
        event.t = self.cluster.now
        self.state.apply(event)
        self.events.append(event)


def _raise(error):
    raise error
