"""Validation losses, scores, gradient norms and learning rates, in the report and on the page."""

import json
import re

from outlast.report.page import render_page
from outlast.report.summary.figures import build_report
from outlast.run.journal import events as ev
from support.in_process import in_process
from support.journals import Story, running


def measure(story, loss):
    return story.add(ev.Evaluated(story.step, {"web": loss}, 0)).add(
        ev.Scored(story.step, {"arc": loss / 10})
    )


def curves(story):
    report = build_report(story.ledger())
    web = report["validation"].get("web", [])
    assert report["scores"].get("arc", []) == [(step, loss / 10) for step, loss in web]
    return web


def charts(**stories):
    """Each chart's lines by style, as lists of (x, y) in percent, by the chart's title."""
    ledgers = {name: story.ledger() for name, story in stories.items()}
    page = render_page(ledgers, {name: build_report(each) for name, each in ledgers.items()})
    return {
        title: {
            style: [tuple(map(float, point.split(","))) for point in path.split()]
            for style, path in re.findall(r'<path class="(kept|run\d)[^"]*" d="M([^"h]*)h0', svg)
        }
        for title, svg in re.findall(r'aria-label="([^"]*)">(.*?)</svg>', page, re.DOTALL)
    }


def fork_at(step):
    story = Story().offline(ev.Forked("source", step, []), ev.Saved(step, 1, 0))
    return story.start().launch().restore(step, source="disk")


def test_a_rewind_takes_away_what_was_measured_beyond_it_for_good():
    story = measure(measure(running().train(4), 3).train(4), 9)
    assert curves(story) == [(4, 3), (8, 9)]
    story.rewind(4).launch().restore(4, source="disk").train(6)
    assert curves(story) == [(4, 3)]
    assert curves(measure(story, 2)) == [(4, 3), (10, 2)]


def test_a_rollback_takes_it_away_until_the_step_is_measured_again_or_regained():
    story = measure(measure(running().train(4), 3).train(4), 2).fail().launch().restore(4)
    assert curves(story) == [(4, 3)]
    assert story.ledger().run.evaluated_step == 4
    assert curves(story.fail().launch().restore(8, source="disk")) == [(4, 3), (8, 2)]
    assert curves(story.fail().launch().restore(4).train(4)) == [(4, 3)]
    assert curves(measure(story, 1)) == [(4, 3), (8, 1)]


def test_a_fork_can_be_scored_at_its_first_checkpoint_and_late_scores_keep_their_order():
    story = fork_at(100).train(20).add(ev.Scored(120, {"arc": 0.5})).end()
    story.offline(ev.Scored(100, {"arc": 0.1}), ev.Scored(120, {"arc": 0.6}))
    assert build_report(story.ledger())["scores"] == {"arc": [(100, 0.1), (120, 0.6)]}


def test_forks_are_compared_at_the_last_step_that_both_have_measured(tmp_path):
    low = measure(measure(fork_at(100).train(10), 2.5).train(10), 2.25)
    high = measure(measure(measure(fork_at(100).train(10), 2.75).train(10), 2.5).train(20), 2)
    runs = [low.write(tmp_path / "low"), running().write(tmp_path / "new")]
    table = in_process("report", *runs, high.write(tmp_path / "high"))
    assert re.search(r"validation web, step 120 +2\.2500 +- +2\.5000\n", table)
    assert re.search(r"web, latest +2\.2500 \(step 120\) +- +2\.0000 \(step 140\)\n", table)
    lines = charts(low=low, new=running(), high=high)["Validation loss on web"]
    assert {style: len(line) for style, line in lines.items()} == {"run0": 2, "run2": 3}
    assert lines["run0"][1][0] == lines["run2"][1][0] and lines["run0"][1][1] > lines["run2"][1][1]


def test_losses_on_other_text_or_at_another_length_are_not_passed_off_as_comparable(tmp_path):
    def measured(*ways):
        story = fork_at(100)
        for way in ways:
            story.train(10).add(ev.Evaluated(story.step, {"web": 2.0}, 0, {"web": way}))
        return story

    short, changed = measured("short", "short"), measured("short", "short", "long", "long")
    runs = {name: each.write(tmp_path / name) for name, each in [("a", short), ("b", changed)]}
    table = in_process("report", *runs.values())
    assert re.search(r"NOT COMPARABLE: web, latest, read +short +long\n", table)
    assert table.count("NOT COMPARABLE") == 1, "at step 120 they were measured alike"
    assert "web is measured on long from step 130" in in_process("report", runs["b"])
    assert "compare" not in in_process("report", runs["a"]).replace(str(tmp_path), "")
    assert "Validation loss on web (not all on the same text and length)" in charts(
        a=short, b=changed
    )
    assert "Validation loss on web" in charts(a=short, b=measured("short"))
    ledger = changed.ledger()
    assert "length from step 130" in render_page({"b": ledger}, {"b": build_report(ledger)})


def test_the_gradient_norm_and_the_rate_are_shown_for_kept_steps_with_their_spikes(tmp_path):
    story = running().train(5000).rewind(4000).launch().restore(4000, source="disk").train(1000)
    for event in (each for each in story.events if isinstance(each, ev.Step)):
        event.grad_norm = {(1, 1234): 50.0, (1, 4500): 900.0}.get((event.attempt, event.step), 1.0)
        event.lr = 1e-4 / event.attempt
    drawn = charts(run=measure(story, 2))
    norms = drawn["Gradient norm"]["kept"]
    assert len(norms) < 700 and [x for x, y in norms if y < 90] == [24.68]
    assert all((y < 10) == (x <= 80) for x, y in drawn["Learning rate"]["kept"])
    assert {"Validation loss", "Score arc"} < drawn.keys()

    run = story.write(tmp_path)
    report = json.loads(in_process("report", run, "--json"))
    assert (report["validation"], report["lr"]) == ({"web": [[5000, 2]]}, 5e-5)
    assert json.loads(in_process("report", run, "--steps").splitlines()[1233])["grad_norm"] == 50
    assert "learning rate 5e-05\nvalidation web 2.0000 (step 5,000)" in in_process("report", run)


def test_scores_of_any_size_can_be_drawn():
    story = running().train(2).add(ev.Scored(1, {"tiny": 5e-324, "huge": -1e18}))
    drawn = charts(run=story.add(ev.Scored(2, {"tiny": 0.0, "huge": 1e18})))
    assert len(drawn["Score tiny"]["kept"]) == len(drawn["Score huge"]["kept"]) == 2
