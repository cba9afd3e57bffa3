"""What a sentinel decides. test_jobs.py has real ones on a real Slurm."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from outlast.launch.scheduler import Exclusions, JobStatus
from outlast.launch.slurm import sentinel
from outlast.launch.slurm.sentinel import AgentLiveness, SentinelPool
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
    source = "script" if script else "disk"
    restored = SimpleNamespace(step=first, source=source) if first else None
    state = RunState(started=started, restored=restored, furthest_step=furthest)
    assert sentinel.stalled_step(state, first) == stalled


def test_the_batch_host_keeps_a_sentinel_besides_three_that_are_far_apart():
    started = []

    def start(node):
        started.append(node)
        return SimpleNamespace(has_exited=lambda node: False)

    pool = SentinelPool(list("abcdefg"), "a", start)
    asyncio.run(pool.fill())
    assert sorted(started) == ["a", "b", "e", "g"]
    for node in "ag":
        pool.give_up(node)
    asyncio.run(pool.fill())
    assert started[4:] == ["f"]


def test_it_outlives_a_journal_that_cannot_be_read(monkeypatch, capsys):
    errors = [UserError("cannot read the journal"), OSError("stale")]

    class Unlucky(sentinel.Sentinel):
        def __init__(self): ...

        def _await_silence(self): ...

        def _recover(self):
            if errors:
                raise errors.pop()
            return True

    monkeypatch.setattr(sentinel, "_ASK_SLURM_SECONDS", 0)
    Unlucky().watch()
    assert capsys.readouterr().err.count("will try again") == 2


def test_an_agent_that_listens_is_waited_for_and_one_that_has_exited_is_not():
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as gone:
        gone.bind(("127.0.0.1", 0))
        liveness = AgentLiveness({"n1": busy.getsockname(), "n2": gone.getsockname()}, "n1", 30)
        assert liveness.living(liveness.probe(), 0) == {"n1"}


@pytest.mark.parametrize(
    ("n2", "n3", "waited_for"),
    [
        (["accepts"] * 3, ["silent"] * 3, False),
        (["refuses"] * 3, ["silent"] * 3, False),
        (["accepts"] * 3, ["silent", "accepts", "silent"], True),
        (["silent"] * 3, ["silent"] * 3, True),
    ],
    ids=["dead", "dead, the others done", "a flap", "this node is cut off"],
)
def test_only_lasting_silence_while_others_answer_is_death(n2, n3, waited_for):
    liveness = AgentLiveness({}, "n1", 30)
    for now, second, third in zip((0, 20, 40), n2, n3, strict=True):
        living = liveness.living({"n1": "accepts", "n2": second, "n3": third}, now)
    assert ("n3" in living) == waited_for


@pytest.mark.parametrize(("drained", "recorded"), [({}, 1), ({"a": "firmware"}, 0)])
def test_a_batch_host_that_the_site_drains_is_not_recorded(drained, recorded, monkeypatch):
    deaths, status = [], JobStatus(None, 900.0, 900.0, ["a", "b", "c"], drained)

    class WithDeadBatchHost(sentinel.Sentinel):
        def __init__(self):
            self._run, self._epoch, self._batch_host = SimpleNamespace(journal=None), 1, "a"
            self._settings, self._job = None, SimpleNamespace(status=lambda: status)

        def _batch_host_is_dead(self, *_):
            return True

        _batch_host_died_alone = _batch_host_is_dead

        def _record_death(self):
            deaths.append(self._batch_host)

        def _await_flushes(self, *_): ...

        async def _supervisor_answers(self):
            return True

    monkeypatch.setattr(sentinel, "read_state", lambda journal: RunState())
    monkeypatch.setattr(sentinel, "epochs", lambda journal: [1])
    monkeypatch.setattr(sentinel, "excluded_by_history", lambda settings: Exclusions())
    WithDeadBatchHost()._recover()
    assert len(deaths) == recorded
