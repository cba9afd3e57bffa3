from types import SimpleNamespace

import pytest

from outlast.launch.policy.verdict import PlannedRestart
from outlast.run.journal import events as ev
from outlast.run.settings import load_settings
from support.supervising import supervising

BATCH_JOB = SimpleNamespace(is_batch=True)


@pytest.fixture
def settings(tmp_path):
    return load_settings("toy", [f"run.dir={tmp_path}"])


def test_a_second_ctrl_c_stops_at_once_and_nothing_takes_that_back(settings):
    with supervising(settings, ["a"]) as parts:
        shutdown = parts.shutdown
        shutdown.interrupt()
        assert (shutdown.is_stopping, shutdown.is_immediate) == (True, False)
        shutdown.interrupt()
        shutdown.note_sigterm(None)
        assert (shutdown.is_immediate, shutdown.is_final) == (True, True)


@pytest.mark.parametrize(
    ("job", "node", "stops"), [(BATCH_JOB, "a", False), (BATCH_JOB, None, True), (None, "a", True)]
)
def test_in_a_job_only_the_scheduler_can_explain_a_nodes_sigterm(settings, job, node, stops):
    with supervising(settings, ["a"], job) as parts:
        parts.shutdown.note_sigterm(node)
        assert (parts.shutdown.is_stopping, parts.shutdown.is_final) == (stops, False)
        assert parts.shutdown.unexplained_sigterms == ({node} if job else set())


def test_the_first_reason_to_leave_and_the_earliest_end_of_the_job_stand(settings):
    with supervising(settings, ["a"], BATCH_JOB) as parts:
        shutdown = parts.shutdown
        for cause, at in (("time_limit", 200), ("preempted", 100), ("node_lost", 300)):
            shutdown.leave_job(PlannedRestart("it ends", cause))
            shutdown.expect_job_end(at)
    assert [each.cause for each in parts.events if isinstance(each, ev.Leaving)] == ["time_limit"]
    assert (shutdown.job_ends_at, shutdown.is_stopping, shutdown.is_final) == (100, True, False)
