"""What a supervisor makes of the agents and the saves that a dead one has left."""

import asyncio
import errno
import subprocess
from types import SimpleNamespace

import msgspec
import pytest

from outlast.launch.supervisor import previous_job
from outlast.launch.supervisor.services import Services
from outlast.launch.supervisor.shutdown import GracefulShutdown
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal
from outlast.run.saving import orphans
from outlast.run.settings import load_settings
from outlast.run.system import outages
from outlast.run.system.processes import ProcessId
from outlast.run.workload import TRAINER
from support.snapshots import snapshot_bytes


def recover(run, overrides=(), leaving=None, **agents):
    """After a supervisor that had journalled one step. Gives the events that this one writes."""
    started = ev.Started(ev.VERSION, {}, ProcessId.current(), {}, "", [])
    past, written = RunState(started=started, step=1, attempt=2, agents=agents), []
    past.leaving = leaving
    journal = Journal(run.directory.journal, 1, past.copy(), written.append)
    journal.write(started)
    settings = load_settings("toy", [f"run.dir={run.path}", *overrides])
    services = Services(settings, TRAINER, journal, None, None)
    shutdown = GracefulShutdown(services, None)
    records = SimpleNamespace(was_lost_since=lambda node, when: False)
    asyncio.run(previous_job.recover_previous_job(services, shutdown, records, past))
    journal.close()
    return written


@pytest.mark.parametrize("already_committed", [False, True])
def test_the_steps_up_to_the_last_save_are_journalled(run, already_committed):
    checkpoints = run.directory.checkpoints
    checkpoints.write_shard(2, 3, 0, snapshot_bytes(3, 0, 1))
    for node, attempt, steps in (("a", 2, [3, 4]), ("b", 1, [1, 2, 3])):
        told = [ev.Step(attempt, step, 1.0, 0.1) for step in steps]
        checkpoints.unreported_steps(node).write_bytes(msgspec.json.encode(told))
    if already_committed:
        checkpoints.commit(2, 3)
    steps = [(each.step, each.attempt) for each in recover(run) if isinstance(each, ev.Step)]
    assert (steps, checkpoints.steps(), checkpoints.pending()) == ([(2, 1), (3, 2)], [3], [])


@pytest.mark.parametrize(("leaving", "cause"), [(None, "crash"), ("preempted", "preempted")])
def test_a_job_that_slurm_killed_while_it_saved_has_not_crashed(run, leaving, cause):
    (incident,) = (each for each in recover(run, leaving=leaving) if isinstance(each, ev.Incident))
    assert (incident.cause, incident.planned) == (cause, bool(leaving))
    assert ("was killed before it had saved" in incident.evidence[0]) == bool(leaving)


def test_the_last_save_is_pinned_in_place_of_a_milestone_that_was_lost(run):
    run.directory.checkpoints.write_shard(2, 3, 0, snapshot_bytes(3, 0, 1))
    warning = recover(run, ["checkpoint.keep_steps=[2]"])[-1]
    assert "step 2 was lost" in warning.text and "Step 3 is pinned" in warning.text
    assert run.directory.checkpoints.is_pinned(3)


def test_the_last_save_waits_for_room(run, monkeypatch, capsys):
    refusals, write = [OSError(errno.ENOSPC, "No space left on device")], outages.write_atomically

    def write_once_there_is_room(*arguments):
        if refusals:
            raise refusals.pop()
        write(*arguments)

    monkeypatch.setattr(outages, "write_atomically", write_once_there_is_room)
    monkeypatch.setattr(outages, "_RETRY_SECONDS", 0)
    run.directory.checkpoints.write_shard(2, 3, 0, snapshot_bytes(3, 0, 1))
    assert isinstance(recover(run)[-1], ev.Saved)
    assert "Waiting up to" in capsys.readouterr().err


def test_an_agent_that_never_leaves_is_killed(run, monkeypatch):
    monkeypatch.setattr(orphans, "_STUCK_SECONDS", 0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stuck:
        recover(run, node0=ProcessId.of(stuck.pid))
        assert stuck.poll() == -9


def test_an_agent_is_waited_for_as_long_as_it_writes(run, monkeypatch):
    """Each look takes a minute by this clock, and finds one more shard."""
    checkpoints, looks = run.directory.checkpoints, []

    def sleep(seconds):
        looks.append(seconds)
        checkpoints.write_shard(2, len(looks), 0, snapshot_bytes(len(looks)))

    clock = SimpleNamespace(monotonic=lambda: 60 * len(looks), sleep=sleep)
    monkeypatch.setattr(orphans, "time", clock)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as agent:
        orphans.await_orphans(
            checkpoints, [ProcessId.of(agent.pid)], give_up=lambda: len(looks) == 10
        )
        assert (len(looks), agent.poll()) == (10, None)
