"""What a sentinel decides. test_jobs.py has real ones on a real Slurm."""

import asyncio
from types import SimpleNamespace

import pytest

from outlast.launch.slurm import sentinel
from outlast.launch.slurm.posts import SentinelPool
from outlast.run.errors import UserError
from outlast.run.journal.events import VERSION, Started
from outlast.run.journal.state import RunState
from outlast.run.system.processes import ProcessId


@pytest.mark.parametrize(
    ("script", "first", "furthest", "stalled"),
    [([], 0, 0, 0), ([], 5, 5, 5), ([], 5, 6, None), (["a.py"], 0, 0, None), (["a.py"], 5, 5, 5)],
)
def test_a_job_that_dies_before_a_new_step_has_stalled(script, first, furthest, stalled):
    started = Started(VERSION, {}, ProcessId.current(), {}, "", script)
    state = RunState(started=started, furthest_step=furthest)
    assert sentinel.stalled_step(state, first) == stalled


def test_the_batch_host_keeps_a_sentinel_besides_three_that_are_far_apart():
    started = []

    def start(node):
        started.append(node)
        return SimpleNamespace(has_exited=lambda node: False)

    posts = SentinelPool(list("abcdefg"), "a", start)
    asyncio.run(posts.fill())
    assert sorted(started) == ["a", "b", "e", "g"]
    for node in "ag":
        posts.give_up(node)
    asyncio.run(posts.fill())
    assert started[4:] == ["f"]


def test_it_outlives_a_journal_that_cannot_be_read(monkeypatch, capsys):
    errors = [UserError("cannot read the journal"), OSError("stale")]

    class Unlucky(sentinel.Sentinel):
        def __init__(self): ...

        def _await_silence(self): ...

        def _rescue(self):
            if errors:
                raise errors.pop()
            return True

    monkeypatch.setattr(sentinel, "_ASK_SLURM_SECONDS", 0)
    Unlucky().watch()
    assert capsys.readouterr().out.count("will try again") == 2
