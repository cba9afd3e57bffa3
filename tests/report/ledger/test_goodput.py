"""Goodput, on journals whose answer can be worked out by hand. A step has 10 tokens."""

import pytest

from outlast.report.summary.figures import build_report
from outlast.run.journal import events as ev
from outlast.run.settings import Settings
from support.journals import Story, running

ONE = ["node0"]


def figures(story):
    report = build_report(story.ledger())
    return report["goodput"], report["goodput_is_estimated"]


def measured(goodput):
    return pytest.approx(goodput), False


def estimated(goodput):
    return pytest.approx(goodput), True


def shrunk(story, source="disk"):
    """Loses a node, and takes 10 s to go on with one."""
    return story.fail(0, action="shrink").launch(10, ONE).restore(story.step, 0, source)


def script(**start):
    return Story().start(script=["a.py"], **start)


def test_at_full_size_it_is_the_ettr():
    story = running(queued=20).train(30, data=0.5).fail(4).launch(5).restore(25, 1).train(40).end()
    ledger = story.ledger()
    assert ledger.goodput == ledger.ettr == 65 / 125


def test_a_run_that_stays_shrunk_shows_what_the_ettr_hides():
    story = shrunk(running().train(20)).train(40, 1.5)
    report = build_report(story.ledger())
    assert (report["ettr"], report["shrinking_seconds"]) == (0.8, pytest.approx(20))
    assert figures(story) == measured(report["tokens"] / (10 * report["wall_seconds"]))


def test_fewer_nodes_that_prove_faster_gain_nothing():
    assert figures(shrunk(running().train(20)).train(120, 0.5)) == measured(0.8)


def test_a_run_that_starts_small_is_estimated_until_it_has_grown():
    story = Story().start().launch(10, ONE).restore(0, 0, "start").train(30, 3)
    assert figures(story) == estimated(45 / 100)
    story.fail(0, "none", "grow", planned=True).launch(10).restore(30).train(1, 20)
    assert figures(story) == estimated(65 / 130), "one step, with its warm-up, is no rate"
    assert figures(story.train(9, 2)) == measured(80 / 148)


def test_the_estimate_rounds_up_the_micro_batches():
    """Three nodes of four make a batch of 4 in two rounds, and not in four thirds of one."""
    settings = Settings.model_validate(
        {"cluster": {"nodes": 4, "min_nodes": 2}, "train": {"global_batch": 4}}
    )
    story = Story(settings).start().launch(10, ["node0", "node1", "node2"])
    story.restore(0, 0, "start").train(90, tokens=settings.tokens_per_step)
    assert figures(story) == estimated(45 / 100)


def test_each_batch_has_its_own_rate():
    """At full size, twice the batch takes 1.5 s. The change alone is no loss."""
    story = running().train(20).train(20, 1.5, tokens=20)
    assert figures(story) == measured(50 / 60)
    assert figures(shrunk(story).train(10, 3, tokens=20)) == measured(65 / 100)
    assert figures(story.train(10, 10, tokens=1024)) == estimated(115 / 200)


def test_another_device_or_size_of_cluster_has_its_own_rate():
    story = running().train(30).end("stopped")
    story.start(1000).launch(10, ONE).restore(30, 0, "disk", device="slower").train(10, 5)
    assert figures(story) == estimated(55 / 100)
    story = running().train(30).end("stopped")
    story.settings = Settings.model_validate({"cluster": {"nodes": 1}})
    story.start(1000).launch(10, ONE).restore(30, 0, "disk").train(10, 5)
    assert figures(story) == measured(80 / 100)


@pytest.mark.parametrize(
    ("values", "software"), [({"train.recompute": "full"}, {}), ({}, {"code": "new"})]
)
def test_a_restart_that_makes_steps_faster_hides_no_loss(values, software):
    story = shrunk(running().train(20)).add(ev.Restarted(2, 20, values, software)).train(60)
    assert figures(story) == estimated(50 / 100)


def test_steps_that_were_undone_or_discarded_count_for_nothing():
    story = shrunk(running().train(20)).train(20, 2).fail().launch(0, ONE).restore(30)
    assert figures(story) == measured(30 / 80)
    assert figures(story.rewind(10).launch(10).restore(10).train(10)) == measured(20 / 100)


def test_a_fork_counts_only_its_own_steps():
    story = Story().offline(ev.Forked("elsewhere", 1000, [])).start(50).launch(10).restore(1000)
    assert figures(shrunk(story.train(20)).train(30, 2)) == measured(50 / 100)


def test_a_script_whose_batch_shrinks_with_it_is_judged_by_its_tokens():
    story = shrunk(script().launch(10).restore(0, 0, "script").train(20), "script")
    story.events[-1].tokens_per_step = 4
    assert figures(story.train(60)) == measured(44 / 100)


def test_a_script_with_no_tokens_or_no_steps_is_estimated_by_its_ranks():
    story = shrunk(script().launch(10).restore(0, 0, "script").train(20), "script").train(60)
    for event in story.events:
        if isinstance(event, ev.Restored):
            event.tokens_per_step = 0
    assert figures(story) == estimated(50 / 100)
    story = script().launch(10).fail(20, action="shrink").launch(10, ONE).end(after=60)
    assert figures(story) == estimated(50 / 100)


def test_a_scripts_start_on_few_nodes_is_not_counted_twice():
    story = script().launch(0, ONE).fail(10).launch(0).restore(0, 10, "script").train(80)
    assert figures(story) == measured(0.8)


def test_settings_of_another_release_are_estimated_by_their_ranks():
    story = Story().start().launch(10, ONE).restore(0, 0, "start").train(90)
    story.events[0].settings["train"]["since_removed"] = 1
    assert figures(story) == estimated(45 / 100)


def test_it_is_unknown_before_any_time_has_passed():
    assert figures(Story().start()) == (None, False)
