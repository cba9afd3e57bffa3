"""Wherever a speed is shown, so is the device that it was measured on."""

import json

from outlast.report.publish.history import WandbHistory
from outlast.report.publish.to_prometheus import RunCollector
from outlast.run.directory import RunDirectory
from support.in_process import outlast
from support.journals import Story

NAME = "Emulated GPU"


def emulated():
    return Story().start().launch().restore(0, 0, "start", device=NAME).train(3)


def test_the_report_names_it_in_each_form(tmp_path):
    run, other = emulated().write(tmp_path / "a"), emulated().write(tmp_path / "b")
    assert f"on {NAME}" in outlast("report", run, "--html", tmp_path / "r.html").stdout
    assert f"per step on {NAME}" in (tmp_path / "r.html").read_text()
    assert outlast("report", run, other).stdout.count(NAME) == 2
    assert outlast("report", run, "--steps").stdout.count(NAME) == 3


def test_a_run_that_moved_to_another_device_names_both(tmp_path):
    story = emulated().end("stopped").start().launch().restore(3, device="H100").train(3)
    run = story.write(tmp_path)
    assert json.loads(outlast("report", run, "--json").stdout)["devices"] == [NAME, "H100"]
    assert f"on {NAME} and H100" in outlast("report", run).stdout


def test_wandb_and_prometheus_carry_it(tmp_path):
    history, collector = WandbHistory(), RunCollector(RunDirectory(emulated().write(tmp_path)))
    for event in emulated().events:
        list(history.rows(event))
    assert history.config()["device"] == NAME
    collector.catch_up()
    (info,) = (each for each in collector.collect() if each.name == "outlast_device_info")
    assert info.samples[0].labels["device"] == NAME
