import json

import pytest

from support.in_process import outlast
from support.journals import running


@pytest.fixture
def run(tmp_path):
    story = running().train(10).fail(2, nodes=["node\x1b[2J"], evidence=["it died"])
    return story.launch(3).restore(8).train(4).end().write(tmp_path / "run")


def test_json_and_a_page_at_once(run, tmp_path):
    found = json.loads(outlast("report", run, "--json", "--html", tmp_path / "r.html").stdout)
    assert (found["steps"], found["tokens"], found["wall_seconds"]) == (12, 120, 29)
    assert found["incidents"][0].items() >= {"steps_lost": 2, "downtime_seconds": 5}.items()
    assert "it died" in (tmp_path / "r.html").read_text()


def test_steps_are_those_that_were_kept(run):
    steps = list(map(json.loads, outlast("report", run, "--steps").stdout.splitlines()))
    assert [(s["step"], s["attempt"]) for s in steps] == [(n, 1 + (n > 8)) for n in range(1, 13)]
    assert steps[2]["loss"] == 1 / 3


def test_the_summary_fits_a_screen_ends_with_advice_and_cannot_steer_the_terminal(run):
    text = outlast("report", run, "--price", "3600").stdout
    assert len(text.splitlines()) <= 24
    assert "($92.00 of $116)" in text
    assert text.splitlines()[-1].startswith(("change", " ")) and "At stake" in text
    assert "\x1b" not in text + outlast("status", run).stdout


@pytest.mark.parametrize(
    ("line", "field"),
    [(-2, "tokens"), (-2, "step"), (-2, "t"), (4, "ranks"), (5, "tokens_per_step")],
)
def test_a_line_with_an_absurd_number_is_skipped_and_named(tmp_path, line, field):
    story = running().train(3).fail().launch().restore(3).train(2).end()
    setattr(story.events[line], field, 1e308 if field == "t" else 10**400)
    done = outlast("report", story.write(tmp_path), "--json", "--html", tmp_path / "r.html")
    assert json.loads(done.stdout)["steps"] == (4 if line == -2 else 5)
    assert "skipping" in done.stderr and f"`$.{field}`" in done.stderr


def test_runs_are_compared(run, tmp_path):
    other = running().train(90).end().write(tmp_path / "other")
    rows = [line.split() for line in outlast("report", run, other).stdout.splitlines()]
    assert ["ETTR", "41.4%", "90.0%"] in rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--price", "nan"], "--price nan"), (["--html", "no/such/folder/r.html"], "cannot write")],
)
def test_bad_input_is_named(run, arguments, message):
    done = outlast("report", run, *arguments, status=2)
    assert done.stdout == ""
    assert message in done.stderr
