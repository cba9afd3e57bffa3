import os
import random
from typing import get_args

import pytest

from outlast.report.ledger import Ledger, read_ledger
from outlast.report.page import render_page
from outlast.report.summary.figures import build_report
from outlast.report.summary.text import summary_text
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from support.journals import Story, running


def spent(story):
    return {name: round(s, 6) for name, s in story.ledger().seconds.items() if round(s, 6)}


def test_each_category_gets_its_own_seconds():
    story = running(queued=100, job="1").train(10, data=0.25, save=0.5)
    story.add(ev.Evaluated(10, {}, 3), 3).fail(4).launch(5).restore(8, 1).train(2)
    story.end("failed").start(60).launch(20).restore(10).train(1).end(after=2)
    assert spent(story) == {
        "queued": 100,
        "startup": 30,
        "productive": 11,
        "data": 2.5,
        "saving": 7,
        "evaluation": 3,
        "undetected": 4,
        "restart": 6,
        "recomputed": 2,
        "down": 60,
    }
    (lost,) = story.ledger().interruptions
    assert (lost.downtime_seconds, lost.steps_lost, lost.recomputed_seconds) == (10, 2, 2)
    assert [(s.step, s.attempt) for s in story.ledger().kept_steps][7:] == [
        (8, 1),
        (9, 2),
        (10, 2),
        (11, 3),
    ]


def test_a_stop_is_apart_but_the_queue_after_it_counts():
    story = running().train(5).end("stopped").start(1000, queued=40, job="2")
    assert spent(story) == {"startup": 10, "productive": 5, "queued": 40}
    assert story.ledger().time.stopped_seconds == 960


def test_a_second_command_in_one_allocation_has_not_queued_again():
    story = running(queued=50, job="1").train(5).end("stopped").start(100, queued=165, job="1")
    assert (spent(story)["queued"], story.ledger().time.stopped_seconds) == (50, 100)


@pytest.mark.parametrize(
    ("queued", "gap"),
    [(70, {"down": 30, "queued": 70}), (5000, {"queued": 100}), (None, {"queued": 100})],
)
def test_a_time_limit_is_a_save_and_a_wait_and_no_failure(queued, gap):
    story = running(job="1").train(5).fail(1, "time_limit", "stop", planned=True)
    story.end("queued", 3).start(100, queued, job="2").launch(10).restore(5).train(1)
    assert spent(story) == {"startup": 20, "productive": 6, "saving": 4, **gap}
    found = build_report(story.ledger())
    assert found["mttf_seconds"]["estimate"] is None
    assert found["incidents"][0]["downtime_seconds"] == 114


def test_a_dead_supervisors_incident_includes_the_time_it_was_dead():
    story = running().train(5).start(300).fail(2).train(1, seconds=0).launch(7).restore(6, 1)
    assert spent(story) == {"startup": 12, "productive": 5, "down": 300, "restart": 8}
    assert story.ledger().interruptions[0].downtime_seconds == 310
    assert len(story.ledger().kept_steps) == 6


def test_a_clock_that_is_behind_makes_no_negative_gap():
    story = running().train(5).start(-500).launch(10).restore(5).train(2)
    assert spent(story) == {"startup": 20, "productive": 7}
    assert story.ledger().kept_steps[-1].at == 27


def test_a_slow_first_step_is_part_of_starting():
    story = running().train(1, 21).train(9).fail().launch().restore(10).train(1, 8).train(1).end()
    assert spent(story) == {"startup": 30, "restart": 7, "productive": 12}
    assert story.ledger().interruptions[0].downtime_seconds == 7


def test_steps_count_again_when_their_checkpoint_turns_up():
    story = running().train(10).fail().launch().restore(4).fail().launch().restore(8)
    assert spent(story) == {"startup": 10, "productive": 8, "recomputed": 2}
    assert [step.step for step in story.ledger().kept_steps] == list(range(1, 9))


def test_a_script_with_no_steps_gets_an_upper_bound():
    story = Story().start(script=["a.py"]).launch(10).fail(50).launch(5).end(after=35)
    assert spent(story) == {"startup": 10, "productive": 85, "restart": 5}
    found = build_report(story.ledger())
    assert (found["ettr"], found["ettr_is_upper_bound"], found["mfu"]) == (0.85, True, None)
    assert found["incidents"][0]["downtime_seconds"] == 5
    assert "at most 85.0%" in summary_text(story.ledger())


def test_a_script_may_report_every_tenth_step_and_forget_where_it_resumed():
    story = Story().start(script=["a.py"]).launch(10).restore(0, 5, "script").train(4, 10, every=10)
    story.fail().launch().restore(0, source="script")
    story.step = 30
    story.train(1, 10, every=10)
    assert spent(story) == {"startup": 15, "productive": 40, "recomputed": 10}
    found = build_report(story.ledger())
    assert (found["steps"], found["tokens"], found["mfu"]) == (40, 400, 0.5)
    assert not found["ettr_is_upper_bound"]


def test_steps_lost_are_unknown_until_it_is_known_where_the_run_goes_on():
    def lost(story):
        return [each.steps_lost for each in story.ledger().interruptions]

    story = running().train(4).add(ev.Saved(4, 1, 1)).train(6).fail().launch().fail()
    assert lost(story) == [None, None]
    assert lost(story.end("failed")) == [6, 0], "what no checkpoint holds"
    assert lost(story.start().launch().restore(8, source="disk")) == [2, 0], "committed late"

    story = Story().start(script=["a.py"]).launch().restore(0, source="script").train(10)
    assert lost(story.fail(1, "time_limit", planned=True).end("queued")) == [None]
    assert lost(story.start().launch().restore(3, source="script")) == [7]


def test_a_step_whose_loss_was_not_finite_on_another_rank_is_not_kept():
    story = Story().start(script=["a.py"]).launch(10).restore(0, source="script").train(5)
    story.step -= 1
    story.fail(0, "numerics", "stop").end("failed")
    assert spent(story) == {"startup": 10, "productive": 4, "recomputed": 1}
    assert story.ledger().step == RunState.of(story.events).step == 4


def random_story(draw):
    story = Story()
    script = ["a.py"] * (draw.random() < 0.3)
    for job in range(draw.randint(1, 4)):
        story.start(draw.uniform(0, 99), draw.choice([None, 0, 20, 500]), script, str(job))
        for _ in range(draw.randint(0, 3)):
            story.launch(draw.random(), draw.sample(["node0", "node1", "node2"], 2))
            if draw.random() < 0.7:
                ended = get_args(ev.StartPhase)[: draw.randint(0, 9)]
                story.set_up(draw.random(), **{name: draw.random() for name in ended})
            if draw.random() < 0.8:
                story.restore(draw.randint(0, story.step + 2), draw.random())
                story.train(draw.randint(0, 8), draw.random(), draw.random(), draw.random())
            cause = draw.choice(["hang", "time_limit"])
            story.fail(draw.random(), cause, planned=draw.random() < 0.3)
            if draw.random() < 0.2:
                story.add(ev.Rewound(draw.randint(0, story.step), story.attempt), draw.random())
        if draw.random() < 0.7:
            story.end(draw.choice(["finished", "stopped", "failed", "queued"]), draw.random())
    return story


@pytest.mark.parametrize("seed", range(4))
def test_a_journal_cut_anywhere_accounts_for_the_time_on_its_clock(seed):
    for story in (random_story(random.Random(f"{seed} {n}")) for n in range(25)):
        first = story.events[0]
        began = first.t if first.queued_since is None else first.queued_since
        for count, last in enumerate(story.events, 1):
            ledger = Ledger.of(story.events[:count])
            assert min(ledger.seconds.values()) >= 0
            assert sum(ledger.seconds.values()) == pytest.approx(ledger.wall_seconds, abs=1e-6)
            elapsed = ledger.wall_seconds + ledger.time.stopped_seconds
            assert elapsed == pytest.approx(last.t - began, abs=1e-6)
            starting = ledger.seconds["startup"] + ledger.seconds["restart"]
            assert sum(each.seconds for each in ledger.starts) == pytest.approx(starting, abs=1e-6)
            totals = {id(s.constants.totals): s.constants.totals for s in ledger.steps.made}
            kept = sum(step.productive for step in ledger.kept_steps)
            assert sum(each.seconds for each in totals.values()) == pytest.approx(kept, abs=1e-6)
            assert sum(each.steps for each in totals.values()) == sum(
                step.span for step in ledger.kept_steps
            )


def test_steps_taken_in_batches_give_what_they_give_one_at_a_time():
    long = running().train(1500, 2).train(700, 3, every=2).fail().launch().restore(90).train(70)
    for story in (long, *(random_story(random.Random(seed)) for seed in range(30))):
        singly = Ledger()
        for event in story.events:
            singly.apply(event)
        assert story.ledger().run == singly.run == RunState.of(story.events)
        assert build_report(story.ledger()) == build_report(singly)


def test_a_journal_cut_at_any_byte_is_that_of_its_whole_lines(tmp_path):
    story = running().train(2).fail(1).launch(1).restore(1).train(1).end(after=1)
    story.events[0].settings = {}
    run, (content,) = RunDirectory(story.write(tmp_path)), story.segments()
    for size in range(len(content), -1, -1):
        os.truncate(run.journal / "0001" / "events.jsonl", size)
        ledger, whole = read_ledger(run), story.events[: content[:size].count(b"\n")]
        assert min(ledger.seconds.values()) >= 0
        assert sum(ledger.seconds.values()) == (whole[-1].t - whole[0].t if whole else 0)


def test_events_in_any_order_with_any_times_still_make_a_report():
    for seed in range(150):
        draw = random.Random(seed)
        events = [event for event in random_story(draw).events if draw.random() < 0.85]
        for event in draw.sample(events, len(events) // 4):
            event.t += draw.uniform(-50, 50)
            events.insert(draw.randrange(len(events)), event)
        ledger = Ledger.of(events)
        found = build_report(ledger, price=2)
        assert min(found["seconds"].values()) >= 0
        assert sum(found["seconds"].values()) == pytest.approx(found["wall_seconds"], abs=1e-6)
        shares = [found[name] for name in ("ettr", "ettr_without_queue", "goodput", "paid_share")]
        assert all(share is None or 0 <= share <= 1 for share in shares)
        assert (found["ettr"] is None) == (found["wall_seconds"] == 0)
        for start in (each for each in found["starts"] if each["phases"]):
            phases = list(filter(None, start["phases"].values()))
            assert min(phases, default=0) >= 0 and sum(phases) == pytest.approx(start["seconds"])
        numbers = [step.step for step in ledger.kept_steps]
        assert numbers == sorted(set(numbers))
        assert "ETTR" in summary_text(ledger)
        if seed % 10 == 0:
            assert "ETTR" in render_page({"run": ledger}, {"run": found})
