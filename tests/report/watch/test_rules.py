from dataclasses import replace

import pytest

from outlast.report.watch.pace import Pace, measure_pace
from outlast.report.watch.rules import AlertLimits, RunObservation, WatchState, next_alert
from outlast.run.journal import events as ev
from support.journals import running

LIMITS = AlertLimits(stalled_seconds=600, queued_seconds=3600, slow_ratio=1.5, slow_seconds=10)


def seen(state, now=1000, **facts):
    return RunObservation(now, state, step=7, **facts)


def training(now, seconds=None, work="a"):
    return seen("training", now, last_step_at=now, pace=seconds and Pace(seconds, seconds, work))


def alerts(*observations):
    """Each is seen twice, and must be no news the second time."""
    known, kinds = WatchState(), []
    for observation in observations:
        known, alert = next_alert(known, observation, LIMITS)
        kinds.append(alert.kind if alert else "-")
        known, again = next_alert(known, replace(observation, now=observation.now + 0.5), LIMITS)
        assert again is None
    return " ".join(kinds)


def test_a_healthy_run_is_quiet_until_it_finishes():
    job = [
        seen("queued"),
        seen("starting", since=900),
        training(2000),
        seen("recovering", since=900),
    ]
    assert (
        alerts(*job, *job, seen("stopped", stopped_as_asked=True), seen("finished"))
        == "- " * 9 + "finished"
    )


def test_a_stall_ends_only_with_a_step():
    assert alerts(
        training(1000),
        seen("recovering", 1599, last_step_at=1000),
        seen("recovering", 1600, last_step_at=1000),
        seen("training", 1700, last_step_at=1000),
        seen("starting", 1800, since=1750),
        training(1900),
        seen("training", 2500, last_step_at=1900),
    ) == ("- - stalled - - recovered stalled")


def test_a_second_failure_is_news_though_nothing_was_seen_between():
    failures = seen("failed", since=1), seen("failed", since=2)
    assert alerts(*failures, seen("queued"), training(2000)) == "failed failed - recovered"


@pytest.mark.parametrize("state", ["failed", "finished"])
def test_an_ending_that_a_command_repeats_is_not_news(state):
    again = seen(state, since=2, ending_repeated=True)
    assert (alerts(seen(state, since=1), again), alerts(again)) == (f"{state} -", state)


@pytest.mark.parametrize(
    ("observation", "kind"),
    [
        (seen("lost"), "gone"),
        (seen("lost", last_step_at=900, may_have_job=True), "-"),
        (seen("lost", last_step_at=100, may_have_job=True), "stalled"),
        (seen("stopped"), "gone"),
        (seen("stopped", reason="as asked"), "gone"),
        (seen("stopped", stopped_as_asked=True), "-"),
        (seen("queued", 3600), "stalled"),
        (seen("starting", 9999, reports_steps=False), "-"),
        (seen("unreadable"), "unreadable"),
    ],
)
def test_what_is_an_alarm(observation, kind):
    assert alerts(observation) == kind


def test_an_alarm_is_closed_by_a_stop_or_by_storage_coming_back():
    assert alerts(seen("failed"), seen("stopped", stopped_as_asked=True)) == "failed stopped"
    assert alerts(seen("unreadable"), seen("queued")) == "unreadable recovered"


def test_slowness_is_against_the_best_pace_and_does_not_flap():
    paces = [training(n, seconds) for n, seconds in enumerate([2, 1, 1.4, 1.5, 1.4, 1.6, 1.2])]
    assert alerts(*paces) == "- - - slow - - recovered"


def test_a_slow_alert_says_what_the_supervisor_has_found():
    state, _ = next_alert(WatchState(), training(1, 1), LIMITS)
    seen = replace(training(2, 3), slowdown_evidence=("n2 is slow",))
    assert next_alert(state, seen, LIMITS)[1].text.endswith("at best; n2 is slow")


def test_another_batch_or_size_sets_its_own_pace():
    assert alerts(training(1, 1), training(2, 4, "b"), training(3, 6, "b")) == "- - slow"


def pace(story):
    found = measure_pace([e for e in story.events if isinstance(e, ev.Step)], 10, "")
    return found and (found.seconds, found.best_seconds)


def test_the_pace_counts_waits_but_neither_restarts_nor_warm_up():
    assert pace(running()) is None and pace(running().train(10)) is None
    story = running().train(21).fail(500).launch(500).restore(21).train(1, 99)
    assert pace(story.train(10, data=0.5, save=0.5)) == (2, 1)
    assert pace(story.train(10, 3, tokens=20)) == (3, 3)
    assert pace(running().train(30, 10, every=10)) == (1, 1)
