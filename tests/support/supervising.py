"""A supervisor's shared parts with no agents behind them."""

import contextlib
from types import SimpleNamespace

from outlast.launch.supervisor.connections import AgentConnections
from outlast.launch.supervisor.context import Context
from outlast.launch.supervisor.nodes import NodePool
from outlast.launch.waiting import Condition, Tasks
from outlast.run.directory import RunDirectory
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal


@contextlib.contextmanager
def supervising(settings, nodes, job=None, history=None):
    """Gives a context, a roster and the list of journalled events."""
    scheduler = SimpleNamespace(nodes=nodes, job=job, real_nodes=True, fence=lambda node: None)
    run, changes, events, errors = RunDirectory.of(settings), Condition(), [], []
    connections = AgentConnections(scheduler, 500, changes)
    connections.nodes = dict.fromkeys(nodes)
    with contextlib.closing(Journal(run.journal, 1, RunState(), events.append)) as journal:
        tasks = Tasks(errors.append)
        context = Context(settings, (), scheduler, run, journal, connections, changes, tasks)
        yield context, NodePool(context, nodes, history), events
    assert errors == []
