import pytest

from outlast.report.summary.figures import build_report
from outlast.run.journal import events as ev
from support.journals import Story, running


def spent(story):
    return {name: seconds for name, seconds in story.ledger().seconds.items() if seconds}


def test_a_suspension_is_neither_productive_nor_part_of_a_step():
    story = running().train(10).add(ev.Suspended(70), 70.5).train(1, after=0.5).train(9)
    assert spent(story) == {"startup": 10, "productive": 20, "suspended": 70}
    found = build_report(story.ledger())
    assert (found["ettr"], found["mfu"], found["advice"]["loss"]) == (0.2, 0.5, "suspended")


@pytest.mark.parametrize("is_recorded", [True, False])
def test_slurm_stops_the_supervisor_a_few_steps_before_the_ranks(is_recorded):
    story = running()
    story.events[-1].reports_suspensions = is_recorded
    story.train(10).train(1, after=72).train(1, after=0)
    if is_recorded:
        story.add(ev.Suspended(70)).train(1)
    else:
        story.train(1, 71, after=1)
    assert spent(story.train(7)) == {"startup": 10, "productive": 20, "suspended": 70}
    assert build_report(story.ledger())["mfu"] == 0.5


def test_one_before_the_ranks_can_train_is_not_start_up():
    story = Story().start().launch(8).add(ev.Suspended(70), 71).restore(0, 1, "start").train(5)
    assert spent(story) == {"startup": 10, "productive": 5, "suspended": 70}


@pytest.mark.parametrize("first", [[], [ev.Notice("info", "this was written first")]])
def test_an_untracked_scripts_is_not_productive(first):
    story = Story().start(script=["a.py"]).launch(10)
    story.now += 80
    for event in [*first, ev.Suspended(70)]:
        story.add(event)
    assert spent(story.end(after=10)) == {"startup": 10, "productive": 20, "suspended": 70}


@pytest.mark.parametrize("by_the_ranks_clock", [71, 1])
def test_in_an_earlier_releases_journal_it_is_inferred(by_the_ranks_clock):
    story = running().train(10).train(1, by_the_ranks_clock, after=71).train(9)
    assert spent(story) == {"startup": 10, "productive": 20, "suspended": 70}
    assert build_report(story.ledger())["mfu"] == 0.5


def test_there_steps_that_were_made_while_only_the_supervisor_stood_still_are_productive():
    story = running().train(10).train(1, after=71).train(70, after=0).train(9)
    assert spent(story) == {"startup": 10, "productive": 90}


def test_nothing_is_inferred_where_the_ranks_report_suspensions():
    story = running()
    story.events[-1].reports_suspensions = True
    assert spent(story.train(10).train(1, 71)) == {"startup": 10, "productive": 81}
