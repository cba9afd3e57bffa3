"""A supervisor's shared parts with no agents behind them."""

import contextlib
from types import SimpleNamespace

from outlast.launch.supervisor.context import Context
from outlast.launch.supervisor.fleet import Fleet
from outlast.launch.supervisor.roster import Roster
from outlast.launch.waiting import Changes, Tasks
from outlast.run.directory import RunDirectory
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal


@contextlib.contextmanager
def supervising(settings, nodes, job=None, history=None):
    """Gives a context, a roster and the list of journalled events."""
    scheduler = SimpleNamespace(nodes=nodes, job=job, real_nodes=True, fence=lambda node: None)
    run, changes, events, errors = RunDirectory.of(settings), Changes(), [], []
    fleet = Fleet(scheduler, 500, changes)
    fleet.nodes = dict.fromkeys(nodes)
    with contextlib.closing(Journal(run.journal, 1, RunState(), events.append)) as journal:
        tasks = Tasks(errors.append)
        context = Context(settings, (), scheduler, run, journal, fleet, changes, tasks)
        yield context, Roster(context, nodes, history), events
    assert errors == []
