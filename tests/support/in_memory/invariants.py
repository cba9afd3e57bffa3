"""What must hold of a run that has gone to its end, whatever befell it and in whatever order.

Each check compares the journal and the run's folder with what `World` knows to have happened.
"""

from collections import Counter

import pytest

from outlast.launch import history
from outlast.launch import protocol as wire
from outlast.report.ledger import Ledger
from outlast.run import requests
from outlast.run.journal import events as ev

# A request that comes so near the run's end may find no step boundary left to be served at.
_STEPS_TO_SERVE = 8


def check_invariants(world):
    events = world.events()
    ledger = Ledger.of(events)
    _nothing_raised_or_was_left_running(world)
    for life in world.lives:
        _it_ended_in_the_right_state(world, life)
        _only_faults_count_as_failures(world, life)
    _only_failed_nodes_are_held_to_account(world, events)
    _each_kept_step_was_made_once_in_order(world, events, ledger)
    _no_whole_state_was_lost(world)
    _each_request_was_answered_once(world, events)
    _each_granted_save_was_on_disk(world)
    _all_time_is_accounted_for(events, ledger)


def _of(events, kind):
    return [event for event in events if isinstance(event, kind)]


def _nothing_raised_or_was_left_running(world):
    assert world.errors == []
    assert [task for life in world.lives for task in life.leftover_tasks] == []


def _it_ended_in_the_right_state(world, life):
    ended, job, cluster = life.ended, life.scheduler.job, world.settings.cluster
    if ended is None:  # it was killed
        return
    told_to_stop = any(answer.request == "stop" for answer in _of(life.events, ev.Answered))
    left_out = {*life.faults, *(each.node for each in _of(life.events, ev.NodeExcluded))}
    is_short = len(life.scheduler.nodes) - len(left_out) < cluster.fewest_nodes
    match ended.state:
        case "stopped":
            assert told_to_stop or life.got_sigterm
            assert ended.asked
        case "queued":
            assert job and not told_to_stop
            assert is_short or _of(life.events, ev.Leaving | ev.MoveQueued)
        case "failed":
            # A node that goes while the run is stopping may take the last step along.
            is_cut_short = life.lost and (told_to_stop or life.got_sigterm)
            assert is_cut_short or (is_short and not job), ended.reason
    if job:
        assert bool(job.successor) == (ended.state == "queued")


def _only_faults_count_as_failures(world, life):
    """A planned restart is no failure. Nor is the death of the last supervisor this one's."""
    attempts = {each.attempt for each in _of(life.events, ev.Launched)}
    incidents = [each for each in _of(life.events, ev.Incident) if each.attempt in attempts]
    failures = [each for each in incidents if not each.planned and each.cause != "storage"]
    failures = [each for each in failures if not (world.corrupt and each.cause == "gpu_hardware")]
    assert len(failures) <= len(life.faults)
    assert {each.suspect for each in failures} <= {None, *life.faults}


def _only_failed_nodes_are_held_to_account(world, events):
    failed = {node for life in world.lives for node in life.faults} | set(world.corrupt)
    evicted = {node for life in world.lives for node in life.evicted}
    failed |= world.speeds.ever_slow if world.speeds else set()
    swaps = [request for request, _ in world.asked.values() if isinstance(request, requests.Swap)]
    excluded = {each.node for each in _of(events, ev.NodeExcluded)}
    assert excluded <= failed | evicted | {swap.node for swap in swaps}
    records, _ = history.read_records(world.run.root.parent / "history")
    assert {record.node for record in records} <= failed


def _each_kept_step_was_made_once_in_order(world, events, ledger):
    """The steps that the ledger keeps are the very ones that went into the last checkpoint."""
    last_step = _of(events, ev.Launched)[-1].last_step
    journalled = Counter((each.attempt, each.step) for each in _of(events, ev.Step))
    assert set(journalled.values()) == {1}
    assert ledger.state == "finished"
    assert [each.step for each in ledger.kept_steps] == list(range(1, last_step + 1))
    assert world.run.checkpoints.steps()[-1] == last_step
    made_by = {each.step: each.attempt for each in _of(events, ev.Step)}
    assert world.lineage_on_disk(last_step) == tuple(made_by[n + 1] for n in range(last_step))


def _no_whole_state_was_lost(world):
    """Each attempt restores the newest whole step, and no job ends before that is on disk."""
    due_from_disk = 0
    at_launch = None
    for moment in world.moments:
        match moment.seen:
            case ev.Launched():
                at_launch = max(moment.whole_step, due_from_disk)
            case ev.Restored():
                assert moment.seen.step >= at_launch
            case ev.Rewound():
                due_from_disk = 0
            case wire.Shutdown() | "out of time":
                assert max(moment.saved_steps, default=0) == moment.whole_step
            case "killed":
                due_from_disk = max(moment.whole_step, due_from_disk)


def _each_request_was_answered_once(world, events):
    answers = Counter(each.request for each in _of(events, ev.Answered))
    edits = Counter(
        each.request for each in _of(events, ev.Changed | ev.Adjusted | ev.Rewound | ev.Restarted)
    )
    still_waiting = {each.name for each in requests.waiting(world.run)}
    for name, (request, steps_made) in world.asked.items():
        assert answers[name] <= 1 and edits[name] <= 1
        if not answers[name] and not edits[name]:  # an edit is its own answer, after a kill
            assert name in still_waiting
            assert not isinstance(request, requests.Change | requests.Rewind)
            assert len(world.lineages) - steps_made < _STEPS_TO_SERVE


def _each_granted_save_was_on_disk(world):
    """The checkpoint is of a step that was made after the request, or was under way."""
    steps_made = [step for step, _ in world.lineages]
    for moment in world.moments:
        if isinstance(answer := moment.seen, ev.Answered) and answer.granted:
            request, made_before = world.asked.get(answer.request, (None, 0))
            if isinstance(request, requests.Save):
                oldest_since = min(steps_made[max(made_before - 1, 0) :])
                assert max(moment.saved_steps, default=0) >= oldest_since


def _all_time_is_accounted_for(events, ledger):
    assert min(ledger.seconds.values()) >= 0
    wall_seconds = events[-1].t - events[0].t - ledger.time.stopped_seconds
    assert sum(ledger.seconds.values()) == pytest.approx(wall_seconds, abs=1e-3)
