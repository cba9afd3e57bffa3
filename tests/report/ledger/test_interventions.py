"""Rewinds, forks and changes, as every reader of the journal sees them."""

import pytest

from outlast.report.page import render_page
from outlast.report.publish.history import WandbHistory
from outlast.report.publish.to_prometheus import RunCollector
from outlast.report.summary.figures import build_report
from outlast.report.summary.text import summary_text
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.settings import Settings
from support.journals import Story, running
from support.wandb_file import curve


def spent(story):
    return {name: seconds for name, seconds in story.ledger().seconds.items() if seconds}


def published(story):
    history = WandbHistory()
    return history, [row.values for event in story.events for row in history.rows(event)]


def page(story):
    return render_page({"run": story.ledger()}, {"run": build_report(story.ledger())})


def story_of_ten_tokens(**train):
    """Its settings agree with the tokens per step that `Story.restore` reports."""
    train = {"global_batch": 2, "seq_len": 5} | train
    return Story(Settings.model_validate({"cluster": {"nodes": 2, "spares": 1}, "train": train}))


def fork(*edits):
    story = story_of_ten_tokens().offline(
        ev.Forked("/runs/<trunk>", 100, list(edits)), ev.Saved(100, 1, 0.1)
    )
    return story.start(500).launch(8).restore(100, 2, "disk")


def test_a_rewind_discards_its_steps_and_no_incident_pays_for_them():
    story = running().train(10).rewind(4).launch(3).restore(4, 1, "disk").train(2)
    assert spent(story) == {"startup": 10, "productive": 6, "discarded": 6, "restart": 4}
    found = build_report(story.ledger())
    assert (found["ettr"], found["ettr_with_discarded"]) == (6 / 26, 12 / 26)
    assert [each["steps_lost"] for each in found["incidents"]] == [0]
    assert found["failure_rates"]["failures"] == 0
    (rewind,) = found["rewinds"]
    assert rewind.items() >= {"step": 4, "steps_discarded": 6, "discarded_seconds": 6}.items()
    kept = [(step.step, step.attempt) for step in story.ledger().kept_steps]
    assert kept == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (6, 2)]
    assert "rewound to step 4: 6 steps (6.0 s) discarded (ada)" in summary_text(story.ledger())


def test_the_advice_never_takes_requests_for_a_cause_of_failure():
    story = running().train(2).rewind(2).launch(50).restore(2).train(2)
    story.rewind(4).launch(50).restore(4).train(2)
    assert "None followed a failure" in build_report(story.ledger())["advice"]["text"]
    story.fail(0).launch(50).restore(6).train(2)
    assert "commonest cause, crash: 1 of 1" in build_report(story.ledger())["advice"]["text"]


def test_steps_beyond_a_rewind_are_never_regained():
    story = running().train(10).fail().launch().restore(8).rewind(4).launch().restore(10)
    assert spent(story) == {"startup": 10, "productive": 4, "discarded": 4, "recomputed": 2}
    assert len(story.ledger().kept_steps) == 4


@pytest.mark.parametrize("ending", ["stopped", "finished", "failed", None])
def test_an_offline_command_takes_no_time_and_is_no_job(ending):
    def story():
        return running().train(10).end(ending) if ending else running().train(10)

    rewound = story().offline(ev.Rewound(4, 1), after=49)
    assert build_report(rewound.ledger()).items() >= {"state": "stopped", "steps": 4}.items()
    found = build_report(rewound.start(50).launch(5).restore(4).train(1).ledger())
    plain = build_report(story().start(100).launch(5).restore(10).train(1).ledger())
    assert found["seconds"] == plain["seconds"] | {"productive": 5, "discarded": 6}
    assert found["stopped_seconds"] == plain["stopped_seconds"]
    assert found["gpu_hours"]["paid"] == plain["gpu_hours"]["paid"]
    assert len(rewound.ledger().nodes.jobs) == 2


def test_a_failure_that_a_command_repeats_raises_no_second_alert():
    story, history = running().end("failed").offline(ending="failed"), WandbHistory()
    rows = [row for event in story.events for row in history.rows(event)]
    (alert,) = (row.alert for row in rows if row.alert)
    assert (alert.kind, alert.title) == ("failed", "The run has failed")


def test_a_command_that_stops_a_queued_run_ends_its_wait():
    story = running().end("queued").offline(after=29.5).start(1000)
    assert (spent(story)["queued"], story.ledger().time.stopped_seconds) == (30, 1000)


def test_a_fork_counts_only_its_own_steps_and_time():
    story = fork().train(5).end()
    assert spent(story) == {"startup": 10, "productive": 5}
    found = build_report(story.ledger())
    assert (found["steps"], found["tokens"], found["stopped_seconds"]) == (105, 50, 0)
    assert "105; since the fork, 5, 50 tokens" in summary_text(story.ledger())
    assert "forked from /runs/&lt;trunk&gt; at step 100" in page(story)
    history, rows = published(story)
    assert [step for step, _ in curve(rows, "train/loss")] == [101, 102, 103, 104, 105]
    assert history.config()["forked_from"]["source"] == "/runs/<trunk>"


def test_a_fork_that_has_not_run_has_a_report():
    story = Story().offline(
        ev.Forked("/runs/trunk", 100, []), ev.Changed(101, {"train.steps": 200})
    )
    found = build_report(story.ledger())
    assert (found["state"], found["steps"], found["wall_seconds"]) == ("stopped", 100, 0)
    assert "from step 101: train.steps=200" in summary_text(story.ledger())
    assert "from step 101: train.steps=200" in page(story)


def test_tokens_and_mfu_follow_a_change_of_batch():
    batch, story = 4, story_of_ten_tokens().start().launch(8).restore(0, 2, "start")
    story.train(2).add(ev.Changed(3, {"train.global_batch": batch}))
    story.train(3, seconds=2, tokens=20).end()
    assert spent(story) == {"startup": 10, "productive": 8}
    found = build_report(story.ledger())
    assert (found["tokens"], found["mfu"]) == (80, 0.5)
    history, rows = published(story)
    assert [tokens for _, tokens in curve(rows, "train/tokens")] == [10, 20, 40, 60, 80]
    assert {mfu for _, mfu in curve(rows, "train/mfu")} == {0.5}
    assert history.config()["changes"][0]["values"] == {"train.global_batch": batch}


def test_tokens_and_mfu_follow_a_ramp():
    story = story_of_ten_tokens(batch_ramp=[{"global_batch": 1, "until_tokens": 10}])
    story.start().launch(8).restore(0, 2, "start").train(2, seconds=0.5, tokens=5).train(2).end()
    found, rows = build_report(story.ledger()), published(story)[1]
    assert (found["tokens"], found["mfu"]) == (30, 0.5)
    assert [tokens for _, tokens in curve(rows, "train/tokens")] == [5, 10, 20, 30]


def test_a_forks_token_count_goes_on_from_its_sources():
    batch = 4
    story = fork(ev.Changed(91, {"train.global_batch": batch})).train(1, tokens=20).end()
    assert curve(published(story)[1], "train/tokens") == [(101, 90 * 10 + 11 * 20)]


def test_wandb_never_gets_what_a_rewind_discarded_before_a_checkpoint():
    story = running().train(4).add(ev.Saved(4, 1, 1)).train(4).add(ev.Evaluated(8, {"web": 9}, 0))
    story.rewind(4).launch().restore(4, source="disk").train(5, seconds=3).end()
    history, rows = published(story)
    assert [seconds for _, seconds in curve(rows, "train/step_seconds")] == [1] * 4 + [3] * 5
    assert curve(rows, "validation/web") == []
    assert history.tables()["steering"].rows[0][2].startswith("rewound to step 4")


def test_the_page_marks_rewinds_and_draws_what_they_discarded():
    source = page(running().train(30).rewind(20).launch(10).restore(20).train(50).end())
    assert '<path class="discarded" d="M30 0H40V1H30z"/>' in source
    assert '<path class="mark rewind" d="M40.0 0V100"/>' in source
    assert '<span style="left:40.0%">1 R1</span>' in source and "<b>R1</b>" in source
    assert '<path class="discarded" d="M30.00,' in source and 'class="undone"' not in source


def test_the_page_marks_a_change_where_it_begins_and_not_where_it_was_asked_for():
    story = running().train(10)
    for step in (41, 42, 43, 500):
        story.add(ev.Changed(step, {"optimizer.lr": 1 / step}))
    source = page(story.train(80).end())
    assert '<path class="mark change" d="M50.0 0V100M51.0 0V100M52.0 0V100"/>' in source
    assert '<span style="left:50.0%">C1…C3</span>' in source and "<b>C4</b>" in source


def test_prometheus_goes_back_with_a_rewind(tmp_path):
    story = running().train(10).add(ev.Saved(10, 1, 1)).rewind(4)
    collector = RunCollector(RunDirectory(story.write(tmp_path)))
    collector.catch_up()
    found = {
        (sample.name.removeprefix("outlast_"), *list(sample.labels.values())[1:]): sample.value
        for family in collector.collect()
        for sample in family.samples
    }
    assert (found["step",], found["checkpoint_step",], found["rewinds_total",]) == (4, 4, 1)
    assert found["time_seconds", "discarded"] == 6 and ("loss",) not in found


def test_norms_are_combined_by_layer():
    norms = {"model.layers.7.mlp.up_proj.weight": 3.0, "model.layers.7.mlp.down_proj.weight": 4.0}
    story = running().train(1).add(ev.Norms(1, {"lm_head.weight": 2.0}, norms))
    row = published(story)[1][-1]
    assert {name: value for name, value in row.items() if "/" in name and name != "run/hours"} == {
        "live/step": 1,
        "gradient_norm/layer_007": 5.0,
        "weight_norm/output": 2.0,
    }
