"""One journal gives the same figures in every place that shows them."""

import html
import json
import math

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from outlast.report.live import LiveReport
from outlast.report.publish.to_prometheus import RunCollector
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.metrics import storable
from support import in_process
from support.journals import Story, running
from support.wandb_file import OfflineRun, curve


def trained():
    """A step computes for 1 s, and waits 0.5 s each for data and a save. One is suspended."""
    story, step = running(), {"data": 0.5, "save": 0.5}
    story.train(10, **step).fail(4).launch(5).restore(8, 1).train(6, **step)
    return story.add(ev.Suspended(60), 61).train(1, **step, after=1).train(5, **step).end()


def scripted():
    """It reports every fifth step, and each takes 2 s."""
    story = Story().start(script=["a.py"]).launch(10).restore(0, 0, "script")
    story.train(3, 10, every=5).fail(4).launch(5).restore(10, 1, "script")
    return story.train(2, 10, every=5).end()


def shrunken():
    """Its last ten steps are on one node of two, and take twice as long."""
    story = running().train(10).fail(0, "node_lost", "shrink", ["node1"])
    return story.launch(10, ["node0"]).restore(10).train(10, 2).end()


def never_full():
    story = Story().start(script=["a.py"]).launch(10, ["node0"])
    return story.restore(0, 0, "script").train(20, 2).end()


class Places:
    """What each place makes of a story's journal."""

    def __init__(self, story, folder, outlast, capsys):
        live = LiveReport(RunDirectory(folder))
        for event in story.events:
            live.observe(event)
        live.close()
        self.lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        live.conclude()
        self.summary = capsys.readouterr().out

        story.write(folder)
        (folder / "settings.yaml").write_text("extends: toy\n")
        self.text = self._print("report", folder, "--html", folder / "page.html")
        self.page = " ".join((folder / "page.html").read_text().split())
        self.report = json.loads(self._print("report", folder, "--json"))
        lines = self._print("report", folder, "--steps").splitlines()
        self.steps = list(map(json.loads, lines))
        self.status = json.loads(self._print("status", folder, "--json"))
        self.status_text = self._print("status", folder)

        publisher = outlast("publish", folder, "--offline", "--once")
        assert publisher.wait() == 0, publisher.stderr.read()
        self.wandb = OfflineRun(folder)

        collector, registry = RunCollector(RunDirectory(folder)), CollectorRegistry()
        registry.register(collector)
        collector.catch_up()
        families = text_string_to_metric_families(generate_latest(registry).decode())
        samples = [sample for family in families for sample in family.samples]
        self.prometheus = {
            sample.labels.get("category", sample.name.removeprefix("outlast_")): sample.value
            for sample in samples
        }
        self.scraped_metrics = {
            each.labels["name"]: each.value for each in samples if each.name == "outlast_metric"
        }

    def _print(self, *arguments):
        return in_process.outlast(*arguments).stdout


@pytest.mark.parametrize(
    ("story", "productive", "wall", "steps_lost"), [(trained, 20, 124, 2), (scripted, 40, 70, 5)]
)
def test_each_figure_is_the_same_everywhere(
    story, productive, wall, steps_lost, tmp_path, outlast, capsys
):
    shown = Places(story(), tmp_path / "run", outlast, capsys)
    report, summary, prometheus = shown.report, shown.wandb.summary(), shown.prometheus

    # A step has 10 tokens of 100 FLOP, on two ranks of 1,000 FLOP/s.
    for name, value in {"step_seconds": 2, "tokens_per_second": 5, "mfu": 0.25}.items():
        assert report[name] == prometheus[name] == value
        assert {each[name.removeprefix("step_")] for each in shown.steps} == {value}
        assert curve(shown.wandb.history, f"train/{name}") == [
            (each["step"], value) for each in shown.steps
        ]
    progress = [line for line in shown.lines if line[0].isdecimal()]
    assert {(line[3], line[4]) for line in progress} == {("5", "25.0%")}
    assert "2 s per step, 5 tokens/s" in shown.text and "25.0% per step" in shown.text
    assert "5 tokens/s" in shown.page and "(MFU)<b>25.0%" in shown.page

    ettr = productive / wall
    assert report["ettr"] == summary["run/ettr"] == prometheus["ettr"] == ettr
    assert progress[-1][5] == f"{ettr:.1%}" and f"<b>{ettr:.1%}</b>" in shown.page
    assert f"ETTR       {ettr:.1%}" in shown.text
    assert report["goodput"] == summary["run/goodput"] == prometheus["goodput"] == ettr
    assert progress[-1][6] == f"{ettr:.1%}" and f"goodput    {ettr:.1%}" in shown.text
    last = shown.steps[-1]
    for name in ("loss", "tokens_per_second", "mfu"):
        assert shown.status[name] == report[name] == last[name] == prometheus[name]
    assert f"loss {last['loss']:.4f}, 5 tokens/s, MFU 25.0%" in shown.status_text
    for name, seconds in report["seconds"].items():
        assert summary[f"time/{name}"] == prometheus[name] == seconds

    assert report["steps"] == shown.status["step"] == prometheus["step"] == 20
    assert summary["train/step"] == int(progress[-1][0]) == 20
    assert report["tokens"] == summary["train/tokens"] == prometheus["tokens"] == 200
    (incident,), (row,) = report["incidents"], shown.wandb.table("incidents")
    assert incident["steps_lost"] == row["steps_lost"] == steps_lost
    assert incident["downtime_seconds"] == row["downtime_seconds"] == 10
    assert all(f"{steps_lost} steps lost" in text for text in (shown.text, shown.page))
    assert shown.summary == shown.text


@pytest.mark.parametrize(
    ("story", "ettr", "is_estimated"), [(shrunken, 0.6, False), (never_full, 0.8, True)]
)
def test_goodput_shows_a_shrunken_run_everywhere(
    story, ettr, is_estimated, tmp_path, outlast, capsys
):
    shown = Places(story(), tmp_path / "run", outlast, capsys)
    report, summary, prometheus = shown.report, shown.wandb.summary(), shown.prometheus
    for name, value in {"ettr": ettr, "goodput": 0.4, "goodput_is_estimated": is_estimated}.items():
        assert report[name] == summary[f"run/{name}"] == prometheus[name] == value
    progress = [line for line in shown.lines if line[0].isdecimal()]
    assert progress[-1][5:7] == [f"{ettr:.1%}", "40.0%"]
    assert "goodput    40.0%" in shown.text and "Goodput <b>40.0%</b>" in shown.page
    assert [("(estimated)" in text) for text in (shown.text, shown.page)] == [is_estimated] * 2
    assert shown.summary == shown.text


def test_what_an_untracked_script_does_not_tell_is_unknown_everywhere(tmp_path, outlast, capsys):
    story = Story().start(script=["a.py"]).launch(10).fail(50).launch(5).end("stopped", 35)
    shown = Places(story, tmp_path / "run", outlast, capsys)
    report, (incident,) = shown.report, shown.report["incidents"]
    unknown = "steps", "tokens", "loss", "step_seconds", "tokens_per_second", "mfu"
    assert [report[name] for name in unknown] == [None] * 6
    unknown_now = "loss", "tokens_per_second", "mfu", "seconds_left", "seconds_since_step"
    assert [shown.status[name] for name in (*unknown_now, "checkpoint_step")] == [None] * 6
    assert "goodput    at most 85.0%" in shown.text
    assert not {"step", *unknown} & shown.prometheus.keys()
    assert [incident[name] for name in ("step", "steps_lost", "recomputed_seconds")] == [None] * 3
    (row,) = shown.wandb.table("incidents")
    assert (row["step"], row["steps_lost"], shown.status["step"]) == (None, None, None)
    for text in (shown.text, shown.summary, shown.page, shown.status_text):
        assert "at an unknown step" in text and "step 0" not in text and "0 steps" not in text
    assert all("steps lost unknown" in text for text in (" ".join(shown.text.split()), shown.page))
    assert shown.wandb.summary()["run/ettr_is_upper_bound"] == 1
    assert shown.prometheus["ettr_is_upper_bound"] == 1


def test_a_recorded_metric_reaches_every_place_under_its_own_name(tmp_path, outlast, capsys):
    odd = '<b onclick="x">a/\\ü {{ 7*7 }}'
    story = running().train(6).fail(4).launch(5).restore(4, 1).train(4).end()
    for step in (event for event in story.events if isinstance(event, ev.Step)):
        recorded = {"loss": 100.0 * step.attempt + step.step, "huge": (-1) ** step.step * 1e308}
        recorded |= {odd: 2.0} if step.step == 3 else {"broken": math.inf}
        step.metrics = storable(recorded)
    shown = Places(story, tmp_path / "run", outlast, capsys)

    kept = [(n, (100 if n <= 4 else 200) + n) for n in range(1, 9)]
    assert [(each["step"], each["metrics"]["loss"]) for each in shown.steps] == kept
    assert shown.steps[2]["metrics"][odd] == 2 and shown.steps[0]["metrics"]["broken"] is None
    assert curve(shown.wandb.history, "metrics/loss") == kept
    assert curve(shown.wandb.history, f"metrics/{odd}") == [(3, 2)]
    assert curve(shown.wandb.history, "train/loss") == [(n, 1 / n) for n in range(1, 9)]
    assert math.isnan(shown.scraped_metrics.pop("broken"))
    assert shown.scraped_metrics == {"loss": 208, "huge": 1e308, odd: 2}
    assert shown.prometheus["loss"] == 1 / 8
    assert "<b onclick" not in shown.page and f"Metric {odd}" in html.unescape(shown.page)
    assert "Metric loss" in shown.page and "Metric huge" in shown.page
