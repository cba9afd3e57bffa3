import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from outlast.report.publish.errors import without_secrets
from outlast.report.publish.history import WandbHistory
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events
from support.scripted_run import ScriptedRun, settings_for
from support.wandb_file import OfflineRun, curve


def steps(history):
    return [step for step, _ in curve(history, "train/loss")]


@pytest.fixture
def settings(tmp_path):
    return settings_for(tmp_path / "run", "wandb.mode=offline", "wandb.project=llamas")


@pytest.mark.slow
def test_publish_follows_a_live_run_through_a_requeue_and_repeats_nothing(
    settings, server, api_key, outlast
):
    run = ScriptedRun(settings).launch().train(5).save()
    first = outlast("publish", run.root)
    assert "/team/llamas/runs/" in first.stdout.readline()
    rival = outlast("publish", run.root)
    assert rival.wait() == 2 and f"by pid {first.pid}" in rival.stderr.read()
    first.send_signal(signal.SIGINT)
    assert first.wait() == 130 and "Traceback" not in first.stderr.read()

    run.train(8).end("queued")
    second = outlast("publish", run.root)
    second.stdout.readline()
    ScriptedRun(settings).launch(5, "disk").train(12).end()
    assert second.wait() == 0 and second.stdout.read() == "published up to step 12\n"
    assert steps(server.history) == list(range(1, 13))

    before = list(server.history), list(server.alerts)
    assert outlast("publish", run.root).wait() == 0
    assert (server.history, server.alerts) == before and len(server.runs) == 1

    (identity,) = server.runs
    assert outlast("publish", run.root, "--id-suffix", "again").wait() == 0
    assert list(server.runs) == [identity, f"{identity}-again"]
    assert steps(server.history) == 2 * list(range(1, 13))


def test_offline_it_opens_no_network_connection_even_when_logged_in(settings, api_key, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("strace") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs strace and a network namespace")
    run = ScriptedRun(settings).launch().train(5).crash()
    run.journal.sync()
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "connect,sendto,sendmsg", "-o", "calls"]
    publish = [Path(sys.executable).with_name("outlast"), "publish", run.root]
    subprocess.run([*isolated, *trace, *publish, "--offline", "--once"], check=True)
    run.end()
    calls = (tmp_path / "calls").read_text()
    assert "AF_UNIX" in calls and "AF_INET" not in calls
    assert OfflineRun(run.root).summary()["state"] == "recovering"


@pytest.mark.slow
def test_bad_input_is_named(settings, outlast, tmp_path):
    run = ScriptedRun(settings).end("stopped")
    (tmp_path / "empty/journal").mkdir(parents=True)
    for arguments, cause in [
        (["publish", tmp_path], "no journal"),
        (["publish", tmp_path / "empty"], "journal is empty"),
        (["publish", run.root, "--project", "a/b"], "--project 'a/b'"),
        (["publish", run.root], "wandb login"),
        (["dashboard"], "wandb login"),
    ]:
        process = outlast(*arguments)
        out, error = process.communicate()
        assert (process.returncode, out, len(error.splitlines())) == (2, "", 1)
        assert cause in error


def test_every_plot_of_the_dashboard_finds_curves(settings, server, api_key, outlast):
    names = "hottest_celsius power_watts throttled_gpus ecc_corrected ecc_uncorrected"
    run = ScriptedRun(settings).launch().train(5).write(ev.Evaluated(5, {"web": 2.0}, 0.0))
    run.write(ev.Scored(5, {"arc": 0.5}))
    stages = {"forward": [0.3, 0.4], "bubble": [0.2, 0.1]}
    run.write(ev.Breakdown(1, 5, 4, 0.5, stages, {"forward": ev.Slowest(1, 0.5, 0.4)}))
    run.write(ev.Step(1, 6, 1.0, 0.5, metrics={"entropy": 2.0})).save(6)
    run.write(ev.NodeHealth({"node0": dict.fromkeys(names.split(), 1)}))
    run.write(ev.Norms(5, {"lm_head.weight": 1.0}, {"lm_head.weight": 1.0})).save().end()
    history = WandbHistory()
    rows = [
        row.values for event in read_events(run.root / "journal") for row in history.rows(event)
    ]

    assert "/team/llamas?nw=" in outlast("dashboard", run.root).communicate()[0]
    (view,) = server.views
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    panels = [panel["config"] for section in sections for panel in section["panels"]]
    plots = [panel for panel in panels if "metricRegex" in panel]
    assert len(panels) - len(plots) == len(history.tables()) < len(plots)
    for plot in plots:
        along = {name for row in rows if plot["xAxis"] in row for name in row}
        assert any(re.match(plot["metricRegex"], name) for name in along), plot["chartTitle"]


def test_error_messages_lose_their_secrets(api_key):
    message = f"https://me:hunter2@wandb.example/graphql refused {api_key}"
    assert without_secrets(message) == "https://***@wandb.example/graphql refused ***"


@pytest.mark.slow
def test_scores_that_come_after_the_runs_end_reach_wandb(tmp_path, server, api_key, outlast):
    run = ScriptedRun(settings_for(tmp_path / "run")).launch().train(4).save()
    run.write(ev.Scored(4, {"arc": 0.25})).train(8).save().end()
    assert outlast("publish", run.root).wait() == 0
    assert outlast("score", run.root, "--step", "8", "arc=0.5").wait() == 0
    assert curve(server.history, "scores/arc") == [(4, 0.25), (8, 0.5)]
    assert steps(server.history) == list(range(1, 9))
