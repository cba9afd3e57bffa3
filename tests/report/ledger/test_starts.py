"""The phases of each start, from journals made by hand."""

import pytest

from outlast.report.page import render_page
from outlast.report.summary.figures import build_report
from outlast.report.summary.text import summary_text
from support.journals import Story, running

SET_UP = {"data": 1, "context": 2, "communicators": 3, "building": 4, "compiling": 5}
WHOLE = SET_UP | {"restoring": 6}


def started():
    return Story().start().launch(8).set_up(0.5, **WHOLE).restore(0, source="start")


def rows(story):
    return [line.split() for line in summary_text(story.ledger()).splitlines()]


def test_the_phases_are_the_ledgers_start_up_and_restart():
    story = started().train(1, 8).train(9).fail(30, "hang").launch(2).set_up(**WHOLE)
    story.restore(8).train(1, 1.5).train(2).end()
    found = build_report(story.ledger())
    first, second = found["starts"]
    assert first["phases"] == {"testing": 0, "launch": 8.5, **WHOLE, "first_step": 7}
    assert second == {
        "attempt": 2,
        "after": "hang",
        "source": "memory",
        "seconds": 23.5,
        "phases": {"testing": 0, "launch": 2, **WHOLE, "first_step": 0.5},
        "stopped_in": None,
    }
    assert (found["seconds"]["startup"], found["seconds"]["restart"]) == (first["seconds"], 23.5)
    assert ["attempt", "2", *"2.0 1.0 2.0 3.0 4.0 5.0 6.0 0.5 23.5".split()] in rows(story)  # noqa: SIM905
    page = render_page({"run": story.ledger()}, {"run": found})
    assert "<th>communicators</th>" in page and "<td>0.5</td><td>23.5</td>" in page


def test_a_start_that_fails_shows_where_and_for_how_long():
    story = Story().start().launch(8).set_up(data=1, context=2).fail(120, "hang")
    story.launch(3).set_up(**WHOLE).restore(0, source="start").train(1)
    failed, next_one = build_report(story.ledger())["starts"]
    assert (failed["stopped_in"], failed["source"], failed["seconds"]) == (
        "communicators",
        None,
        131,
    )
    assert list(failed["phases"].values()) == [0, 8, 1, 2, 120, None, None, None, None]
    assert ["attempt", "1", "8.0", "1.0", "2.0", "120.0*", *"----", "131.0"] in rows(story)
    assert next_one["phases"]["first_step"] is None, "one step does not show what is usual"


@pytest.mark.parametrize(
    "story",
    [running().train(3), Story().start(script=["a.py"]).launch(8).restore(0, 2, "script").train(3)],
    ids=["an older journal", "a script"],
)
def test_without_phases_it_says_so_and_shows_no_zeros(story):
    found = build_report(story.ledger())
    assert [(each["seconds"], each["phases"]) for each in found["starts"]] == [(10, None)]
    for shown in (summary_text(story.ledger()), render_page({"": story.ledger()}, {"": found})):
        assert "phases were recorded" in shown and "communicators" not in shown


def test_an_older_run_that_was_resumed_has_phases_only_for_its_later_starts():
    story = running().train(3).end("stopped").start(99).launch(1).set_up(**WHOLE).restore(3)
    assert ["attempt", "1", *"-" * 8, "10.0"] in rows(story)
    assert "no recorded phases" in summary_text(story.ledger())


def test_of_many_starts_the_text_shows_the_first_and_the_latest():
    story = started().train(2)
    for _ in range(20):
        story.fail().launch().set_up(**WHOLE).restore(story.step).train(2)
    assert [row[1] for row in rows(story) if row[0] == "attempt"] == ["1", "18", "19", "20", "21"]
    assert "16 more" in summary_text(story.ledger())
    assert max(map(len, summary_text(story.ledger()).splitlines())) <= 100
