"""A node's worker groups through an attempt, with a stand-in for torchrun that needs no torch."""

import asyncio
import os
import signal
import sys

import psutil
import pytest

from outlast.launch import protocol as wire
from outlast.launch.agent.manager import WorkerManager
from outlast.launch.agent.snapshots import SnapshotReplicator
from outlast.launch.diagnosis import classify
from outlast.launch.topology import numa
from outlast.launch.waiting import Tasks
from outlast.run.directory import RunDirectory
from outlast.run.link import messages as link
from outlast.run.settings import load_settings
from outlast.run.workload import TRAINER

# It is its own only worker, which answers its assignment with `Done`.
TORCHRUN = """
import os, socket
from outlast.run.link import messages as link
from outlast.run.link.framing import frame

agent = socket.socket(socket.AF_UNIX)
agent.connect("\\0" + os.environ[link.AGENT_SOCKET])
agent.sendall(frame(link.Hello(0, 2)) + frame(link.ImportsDone(1234)))
while agent.recv(1 << 16):
    agent.sendall(frame(link.Done(7)))
"""


def with_manager(folder, scenario, device="cpu"):
    """Runs `scenario(manager, queue of what the supervisor is told)`."""

    async def main():
        settings, told = load_settings("toy", [f"run.dir={folder}"]), asyncio.Queue()
        checkpoints = RunDirectory.of(settings).checkpoints
        manager = WorkerManager(
            node="a",
            host="127.0.0.1",
            settings=settings,
            workload=TRAINER,
            replicator=SnapshotReplicator(checkpoints, b"", told.put_nowait, None, pytest.fail),
            tasks=Tasks(pytest.fail),
            tell_supervisor=told.put_nowait,
        )
        manager._fork_server._command = [sys.executable, "-c", TORCHRUN]
        await manager.configure(wire.Configure(device, standby=False))
        try:
            await asyncio.wait_for(scenario(manager, told), 200)
        finally:
            await manager.shut_down()

    asyncio.run(main())


def warm_up(manager, attempt, first_rank):
    """Runs in a task of its own, as in the agent, since a halt cancels that task."""
    return asyncio.create_task(manager.warm_up(wire.WarmUp(attempt, first_rank)))


def launch(attempt):
    fields = dict.fromkeys(link.AttemptConfig.__struct_fields__)
    return wire.Launch(link.AttemptConfig(**fields | {"attempt": attempt}), None, None, False)


def test_ranks_on_gpus_are_bound_to_the_cores_chosen_for_them(tmp_path, monkeypatch):
    core = frozenset([max(os.sched_getaffinity(0))])
    monkeypatch.setattr(numa, "cores_near_gpus", lambda sysfs: [core])

    async def scenario(manager, told):
        (pid,) = (await warm_up(manager, 1, 0)).pids
        assert os.sched_getaffinity(pid) == core
        assert told.empty()

    with_manager(tmp_path, scenario, "cuda")


def test_workers_that_were_never_launched_serve_the_next_attempt_under_its_ranks(tmp_path):
    async def scenario(manager, told):
        first = await warm_up(manager, 1, 0)
        assert first.store == ("127.0.0.1", 1234)
        await manager.halt(drop_unready=True)
        assert (await warm_up(manager, 2, 5)).pids == first.pids
        await manager.launch(launch(2))
        assert await told.get() == wire.RankMessage(2, 5, link.Done(7))

    with_manager(tmp_path, scenario)


def test_a_death_is_reported_once_and_a_halt_is_no_death(tmp_path):
    async def scenario(manager, told):
        (pid,) = (await warm_up(manager, 1, 3)).pids
        os.kill(pid, signal.SIGKILL)
        failed = await told.get()
        assert (failed.attempt, failed.rank_exit.exit_code) == (1, -signal.SIGKILL)
        assert [each.rank for each in (await manager.halt(False)).rank_exits] == [3]
        while not told.empty():  # Here the same process is also the torchrun.
            assert told.get_nowait().rank_exit.rank != failed.rank_exit.rank

        (pid,) = (await warm_up(manager, 2, 3)).pids
        await manager.launch(launch(2))
        assert (await manager.halt(False)).rank_exits == []
        assert not psutil.pid_exists(pid)
        while not told.empty():
            assert not isinstance(told.get_nowait(), wire.RankFailed)

    with_manager(tmp_path, scenario)


def test_the_log_names_each_attempt_in_words_that_are_not_diagnosed_as_a_fault(tmp_path, capsys):
    async def scenario(manager, _):
        await warm_up(manager, 4, 2)
        await manager.launch(launch(4))
        await manager.halt(False)

    with_manager(tmp_path, scenario)
    logged = capsys.readouterr().out
    assert (
        logged == "attempt 4 launched, with rank 2 here\nattempt 4 halted, with 0 failures here\n"
    )
    assert classify(logged) is None
