from dataclasses import replace

import pytest

from outlast.launch.history import NodeRecord
from outlast.launch.policy.rules import Situation, arrange, decide, may_swap
from outlast.launch.policy.verdict import PlannedRestart, Verdict
from outlast.run.journal.events import Incident
from outlast.run.settings import load_settings
from outlast.run.workload import Workload

CALM = Situation(1e6, 10, ["a", "b", "c", "d"], ["s"], set(), 0, [], 0)
CRASH = Verdict("crash", ("killed",), 1, ("b",), "strike")
XID = Verdict("gpu_hardware", ("Xid 79",), 1, ("b",), "hardware")
NAN = replace(CRASH, cause="numerics")


def settings(*overrides):
    return load_settings("toy", ["cluster.nodes=4", "train.micro_batch=1", *overrides])


def after(verdict, action="restart", step=10, **changes):
    suspect = verdict.nodes[0] if verdict.nodes else None
    parts = verdict.cause, verdict.rank, suspect, [], action, list(verdict.evidence)
    strikes = [
        NodeRecord("strike", n, 0, verdict.cause, rank=verdict.rank, step=step)
        for n in verdict.nodes
    ]
    past = {"incidents": [Incident(1, step, 0, *parts, "")], "strikes": strikes}
    return replace(CALM, struck=set(verdict.nodes), **past, **changes)


def test_hardware_evidence_excludes_at_once_and_no_other_rank_moves():
    decision = decide(settings(), XID, CALM)
    assert (decision.action, decision.active) == ("swap", ["a", "s", "c", "d"])


def test_a_second_strike_excludes_but_never_ends_the_run():
    first = decide(settings(), CRASH, CALM)
    assert (first.action, first.strike, first.exclude) == ("restart", ("b",), ())
    assert decide(settings(), CRASH, after(CRASH)).exclude == ["b"]
    assert decide(settings(), CRASH, after(CRASH, spares=[])).action == "restart"


def test_a_fault_that_follows_its_rank_clears_the_strikes():
    decision = decide(settings(), replace(CRASH, nodes=("c",)), after(CRASH))
    assert (decision.clear, decision.strike, decision.exclude) == (["b"], (), ())


def test_a_node_that_the_site_wants_back_is_worth_shrinking_for_and_a_slow_one_is_not():
    drained = PlannedRestart("draining", "node_lost", "b")
    alone, elastic = replace(CALM, spares=[]), settings("cluster.min_nodes=3")
    assert may_swap(elastic, drained, alone)
    assert decide(elastic, drained, alone).action == "shrink"
    assert not may_swap(settings(), drained, alone)
    assert not may_swap(elastic, replace(drained, cause="straggler"), alone)


def test_exclusions_are_capped():
    capped = settings("recovery.max_exclusions=1")
    assert decide(capped, CRASH, after(CRASH, exclusions=1)).exclude == ()
    assert "max_exclusions" in decide(capped, XID, replace(CALM, exclusions=1)).reason


def test_with_no_spare_it_drops_whole_replicas_or_stops():
    alone = replace(CALM, spares=[])
    assert decide(settings(), XID, alone).action == "stop"
    assert decide(settings("cluster.min_nodes=2"), XID, alone).active == ["a", "c", "d"]
    paired = settings("cluster.min_nodes=2", "parallel.pipeline=2")
    assert (decide(paired, XID, alone).action, decide(paired, XID, alone).active) == (
        "shrink",
        ["a", "c"],
    )
    assert arrange(paired, ["a", "c"], [], ["d", "b"]) == ["a", "c", "d", "b"]


@pytest.mark.parametrize("cause", ["gpu_oom", "host_oom", "user_error"])
def test_what_a_restart_cannot_mend_stops_the_run_unless_it_is_rare(cause):
    verdict = Verdict(cause, ("…",), 1, ("b",))
    assert decide(settings(), verdict, CALM).action == "restart"
    assert decide(settings(), verdict, after(verdict, stalls=1)).action == "stop"
    assert decide(settings(), verdict, after(verdict, step=3)).action == "restart"


def test_errors_with_good_steps_between_them_stop_the_run_only_if_one_keeps_coming():
    first = Verdict("user_error", ("rank 0 raised:", "RuntimeError: server answered 503"), 0)
    other = replace(first, evidence=("rank 0 raised:", "KeyError: 'a flaky cache entry'"))
    soon = after(first, step=50, now=60)
    assert decide(settings(), other, soon).action == "restart"
    assert decide(settings(), other, replace(soon, stalls=1)).action == "restart", "in redone steps"
    assert decide(settings(), first, soon).action == "restart"
    again = replace(soon, incidents=soon.incidents * 2)
    third = decide(settings(), first, again)
    assert (third.action, third.short_of_nodes) == ("stop", False)
    assert "three times in an hour" in third.reason
    assert decide(settings(), first, replace(again, now=4000)).action == "restart"


def test_a_nan_is_replayed_on_other_gpus():
    decision = decide(settings(), NAN, CALM)
    assert (decision.action, decision.active, decision.strike) == (
        "replay",
        ["a", "c", "b", "d"],
        ("b",),
    )


def test_a_nan_that_stays_with_its_node_is_hardware():
    assert decide(settings(), replace(NAN, rank=2), after(NAN, "replay")).exclude == ("b",)


@pytest.mark.parametrize(("on_nan", "action"), [("stop", "stop"), ("skip", "skip_batch")])
def test_a_nan_that_recurs_elsewhere_is_the_batchs(on_nan, action):
    moved = replace(NAN, nodes=("c",))
    decision = decide(settings(f"numerics.on_nan={on_nan}"), moved, after(NAN, "replay"))
    assert (decision.action, decision.clear) == (action, ["b"])


@pytest.mark.parametrize(
    ("replayed", "stalls", "action"),
    [(10, 0, "stop"), (9, 0, "stop"), (5, 1, "stop"), (5, 0, "replay")],
)
def test_a_scripts_nan_stops_the_run_unless_it_got_past_the_last(replayed, stalls, action):
    nan = Verdict("numerics", ("rank 1: step 10 has loss nan",))
    situation = after(nan, "replay", replayed, stalls=stalls, workload=Workload.of(["train.py"]))
    assert decide(settings("numerics.on_nan=skip"), nan, situation).action == action


def test_a_planned_swap_needs_a_spare_and_slowness_that_is_the_nodes_own():
    slow = PlannedRestart("slow", "straggler", "b", 1)
    assert may_swap(settings(), slow, CALM)
    assert not may_swap(settings(), slow, replace(CALM, spares=[]))
    assert not may_swap(settings(), replace(slow, suspect="c"), after(slow, "swap"))


def test_a_lone_node_replays_on_its_spare():
    alone = replace(CALM, active=["b"])
    assert decide(settings("cluster.nodes=1"), NAN, alone).active == ["s"]


def test_failing_storage_is_waited_out_with_growing_pauses_but_not_for_ever():
    outage = Verdict("storage", ("Stale file handle",))
    pauses = [decide(settings(), outage, after(outage, stalls=n)).pause_seconds for n in range(5)]
    assert pauses == [0, 15, 30, 60, 120]
    assert decide(settings(), outage, after(outage, stalls=9, now=3000)).action == "restart"
    assert decide(settings(), outage, after(outage, stalls=9, now=4000)).action == "stop"


def test_a_network_that_has_worked_is_waited_for_as_long_as_storage():
    outage = Verdict("interconnect", ("retry count exceeded",))
    waiting = after(outage, stalls=9, now=3000)
    assert decide(settings(), outage, waiting).action == "restart"
    assert decide(settings(), outage, replace(waiting, step=1)).action == "stop"


def test_a_spare_that_is_excluded_along_with_a_node_does_not_replace_it():
    both = replace(XID, cause="interconnect", nodes=("b", "s"))
    decision = decide(settings(), both, replace(CALM, spares=["s", "t"]))
    assert decision.active == ["a", "t", "c", "d"]
    assert decide(settings(), both, CALM).short_of_nodes
