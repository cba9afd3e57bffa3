from dataclasses import replace

import pytest

from outlast.launch.policy.recovery import NodeSummary, RecoveryPolicy, has_progressed, incident_of
from outlast.launch.policy.verdict import PlannedRestart, Verdict
from outlast.run.settings import load_settings
from outlast.run.workload import TRAINER, Workload

XID = Verdict("gpu_hardware", ("Xid 79",), 1, ("b",), "hardware")
NODES = NodeSummary(["a", "b"], ["s"])


def policy(*overrides, can_requeue=False):
    settings = load_settings("toy", ["cluster.nodes=2", *overrides])
    return RecoveryPolicy(lambda: settings, can_requeue=can_requeue)


@pytest.mark.parametrize(("can_requeue", "action"), [(True, "requeue"), (False, "stop")])
def test_a_run_that_is_short_of_nodes_goes_to_another_job_if_it_can(can_requeue, action):
    decision = policy(can_requeue=can_requeue).decide(XID, replace(NODES, spares=[]), now=0, step=1)
    assert decision.action == action


@pytest.mark.parametrize(
    ("can_save", "expected"), [(True, ("grow", ["a", "s"])), (False, ("restart", ["a"]))]
)
def test_a_run_grows_only_if_it_can_save(can_save, expected):
    elastic, shrunken = policy("cluster.min_nodes=1"), replace(NODES, active=["a"])
    decision = elastic.decide(PlannedRestart("room"), shrunken, now=0, step=1, can_save=can_save)
    assert (decision.action, decision.active) == expected


def test_only_stalls_in_a_row_stop_the_run():
    strict, actions = policy("recovery.max_restarts=1"), []
    for progressed in (False, True, False, False):
        strict.note_attempt(progressed=progressed)
        actions.append(strict.decide(Verdict("crash", ("killed",)), NODES, now=0, step=1).action)
    assert actions == ["restart", "restart", "restart", "stop"]


@pytest.mark.parametrize(("excluded", "action"), [({"b"}, "stop"), ((), "swap")])
def test_a_node_counts_towards_the_cap_only_while_it_is_left_out(excluded, action):
    capped = policy("recovery.max_exclusions=1")
    first = capped.decide(XID, NODES, now=0, step=1)
    capped.record(incident_of(XID, first, attempt=1, step=1, noticed=0))
    nodes = NodeSummary(first.active, ["t"], excluded=excluded)
    assert capped.decide(replace(XID, nodes=("a",)), nodes, now=1, step=2).action == action


def test_time_counts_as_progress_only_for_a_script_that_reports_no_steps():
    script = Workload.of(["train.py"])
    assert has_progressed(script, 0, 0, seconds=601)
    assert not has_progressed(script, 0, 0, seconds=599)
    assert not has_progressed(script, 5, 5, seconds=601)
    assert not has_progressed(TRAINER, 0, 0, seconds=601)
