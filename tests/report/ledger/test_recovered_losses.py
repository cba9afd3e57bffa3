"""The verdict on steps that were done again, from journals made by hand."""

import json

import pytest

from outlast.report.ledger.recovered_losses import TOLERANCE
from outlast.report.summary.figures import build_report
from outlast.report.summary.text import summary_text
from outlast.run.journal import events as ev
from outlast.run.settings import Settings
from support.in_process import outlast
from support.journals import SETTINGS, Story

GPU = "NVIDIA H100 80GB HBM3"


def with_train(**train):
    return Settings.model_validate(SETTINGS.model_dump() | {"train": train})


def crashed(device="CPU", settings=SETTINGS):
    """In step 21."""
    return Story(settings).start().launch().restore(0, 0, "start", device=device).train(20).fail()


def checks(story):
    found = build_report(story.ledger())["recovered_losses"]
    return found["verdict"], [each["steps_compared"] for each in found["recoveries"]]


@pytest.mark.parametrize(
    ("device", "settings"), [("CPU", SETTINGS), (GPU, with_train(deterministic=True))]
)
def test_where_runs_repeat_every_step_must_match_to_the_last_bit(device, settings):
    def recovered(off):
        story = crashed(device, settings).launch().restore(10, device=device)
        return story.train(9).train(1, off=off).train(5, off=1)

    assert checks(recovered(0)) == ("passed", [10])
    assert checks(recovered(1e-15)) == ("failed", [10])


@pytest.mark.parametrize(
    ("device", "nodes"), [(GPU, ["node0", "node1"]), ("CPU", ["node0"])], ids=["gpu", "shrunk"]
)
@pytest.mark.parametrize(("share", "verdict"), [(0.9, "passed"), (-1.1, "failed")])
def test_elsewhere_the_first_five_must_be_within_the_tolerance(device, nodes, share, verdict):
    story = crashed(device).launch(0, nodes).restore(10, device=device)
    story.train(4).train(1, off=share * TOLERANCE).train(5, off=1)
    assert checks(story) == (verdict, [5])


def test_steps_with_no_gradient_give_no_verdict():
    story = crashed().launch().restore(10)
    story.add(ev.Step(story.attempt, 11, 1 / 11, 1.0, grad_norm=0.0), 1.0)
    assert checks(story) == (None, [0])


@pytest.mark.parametrize(("sound", "suspect"), [(0, "weights or the data"), (1, "optimizer")])
def test_the_first_step_that_differs_says_what_to_suspect(sound, suspect):
    story = crashed().launch().restore(10).train(sound).train(3, off=0.5)
    (recovery,) = build_report(story.ledger())["recovered_losses"]["recoveries"]
    step = 11 + sound
    assert recovery["mismatch"] == {"step": step, "loss": 1 / step, "loss_again": 1 / step + 0.5}
    assert suspect in " ".join(summary_text(story.ledger()).split())


def test_no_step_done_again_is_no_verdict_and_a_pass_says_what_it_covers():
    story = crashed().launch().restore(20).train(5)
    assert checks(story) == (None, [0])
    assert "verdict    none" in summary_text(story.ledger())
    text = summary_text(story.fail().launch().restore(24).train(5).ledger())
    assert "passed: after 1 of 2 recoveries" in text and "too few to test the optimizer" in text


def test_a_later_good_recovery_does_not_clear_a_bad_one():
    story = crashed().launch().restore(18).train(9, off=1).fail().launch().restore(25)
    assert checks(story.train(4, off=1)) == ("failed", [2, 2])


def test_a_failure_during_a_recovery_loses_no_comparison():
    story = crashed().launch().restore(17).fail().launch().restore(17).train(1).fail()
    assert checks(story.launch().restore(17).train(2).train(1, off=1)) == ("failed", [0, 1, 3])


@pytest.mark.parametrize(
    "edit",
    [
        lambda story: story.add(ev.Changed(13, {"optimizer.lr": 1.0})),
        lambda story: story.add(ev.Rewound(12, 1, ev.Skipped(13, 14))),
        lambda story: story.add(
            ev.Incident(1, 13, story.now, "numerics", 0, "", [], "skip_batch", [], "")
        ),
    ],
    ids=["change", "rewind", "skip"],
)
def test_steps_that_an_edit_has_altered_may_differ_until_they_are_done_a_third_time(edit):
    story = edit(crashed()).launch().restore(10).train(2).train(4, off=1)
    assert checks(story) == ("passed", [2])
    story.fail().launch().restore(12).train(4, off=2)
    assert checks(story) == ("failed", [2, 4])


@pytest.mark.parametrize(
    ("settings", "device", "verdict"),
    [
        (with_train(precision="fp32"), "CPU", None),
        (SETTINGS, GPU, None),
        (with_train(steps=999), "CPU", "failed"),
    ],
)
def test_a_job_with_other_arithmetic_is_not_compared(settings, device, verdict):
    story = crashed().end("failed")
    story.settings = settings
    story.start().launch().restore(10, source="disk", device=device).train(3, off=1)
    assert checks(story)[0] == verdict


def test_a_script_is_not_checks():
    story = Story().start(script=["a.py"]).launch().restore(0, source="script").train(9).fail()
    assert checks(story.launch().restore(5, source="script").train(9, off=1)) == (None, [])


@pytest.mark.parametrize(("injected", "off", "status"), [(True, 1, 1), (True, 0, 0), (False, 1, 0)])
def test_a_failed_drill_has_exit_status_1_and_still_its_report(tmp_path, injected, off, status):
    story = crashed().add(ev.FaultFired(0, {})) if injected else crashed()
    run = story.launch().restore(10).train(12, off=off).end().write(tmp_path)
    done = outlast("report", run, "--json", "--html", tmp_path / "r.html", status=status)
    assert json.loads(done.stdout)["recovered_losses"]["verdict"] == ("failed" if off else "passed")
    assert ("THE DRILL FAILED" in done.stderr) == bool(status)
    assert ("FAILED" in (tmp_path / "r.html").read_text()) == bool(off)
