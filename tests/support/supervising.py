"""A supervisor's parts, put together with no agents behind them."""

import contextlib
from types import SimpleNamespace

from outlast.launch.supervisor import connections as connections_module
from outlast.launch.supervisor.cluster import ClusterInfo
from outlast.launch.supervisor.connections import AgentConnections
from outlast.launch.supervisor.nodes import NodePool
from outlast.launch.supervisor.services import Services
from outlast.launch.supervisor.shutdown import GracefulShutdown
from outlast.launch.waiting import Condition, Tasks
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal
from outlast.run.system.processes import ProcessId
from outlast.run.workload import TRAINER


def cluster_of(nodes, **changes):
    """Gives what start-up would find on real nodes with no GPUs and little memory."""
    usual = {"real_nodes": True, "device": "cpu", "snapshots": False, "standby": False}
    return ClusterInfo(nodes=nodes, **usual | {"topology": None, "data_files": []} | changes)


def connect(connections, node, host):
    """Has an agent on `host` join, which is never silent and never answers."""
    channel = SimpleNamespace(send=lambda message: None, close=lambda: None)
    agent = connections._agents[node]
    agent.is_awaited = False
    process = SimpleNamespace(host=host)
    agent.connection = connections_module._Connection(channel, process, float("inf"))


@contextlib.contextmanager
def supervising(settings, nodes, job=None):
    """Gives the services, connections, shutdown and pool, and the list of journalled events."""
    scheduler = SimpleNamespace(nodes=nodes, job=job, real_nodes=True, fence=lambda node: None)
    events, errors = [], []
    connections = AgentConnections(scheduler, 500, Condition())
    for node in nodes:
        connect(connections, node, node)
    folder = RunDirectory.of(settings).journal
    with contextlib.closing(Journal(folder, 1, RunState(), events.append)) as journal:
        journal.write(ev.Started(ev.VERSION, {}, ProcessId.current(), {}, "", []))
        journal.sync()
        events.clear()
        services = Services(settings, TRAINER, journal, connections.changes, Tasks(errors.append))
        yield SimpleNamespace(
            services=services,
            connections=connections,
            shutdown=GracefulShutdown(services, job),
            pool=NodePool(services, scheduler, connections, None),
            events=events,
        )
    assert errors == []
