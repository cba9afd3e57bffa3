"""Real publishers and the real wandb client, offline or with a stand-in server on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from outlast.report.publish import publishing
from outlast.run.control.opening import open_run
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from support.processes import gone
from support.runs import wait_for
from support.scripted_run import ScriptedRun, settings_for
from support.wandb_file import OfflineRun, curve

LONG_DRAIN = "wandb.drain_seconds=120"


def losses(last):
    return [(step, 1 / step) for step in range(1, last + 1)]


def family(parent=None):
    """A publisher and its wandb-core, once both are there."""

    def find():
        for child in psutil.Process(parent).children():
            if cores := [each for each in child.children() if each.name() == "wandb-core"]:
                return [child, *cores]
        return None

    def find_among_the_changing():
        try:
            return find()
        except psutil.NoSuchProcess:
            return None

    return wait_for(find_among_the_changing)


@pytest.fixture
def terminal(capfd):
    def lines():
        text.append("".join(capfd.readouterr()))
        return "".join(text).splitlines()

    text = []
    return lines


def test_the_supervisor_imports_no_client():
    code = "import sys, outlast.report.publish; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"wandb", "prometheus_client", "torch"} & set(modules)


@pytest.mark.parametrize("mode", ["disabled", "auto"])
def test_switched_off_it_starts_nothing(tmp_path, monkeypatch, terminal, mode):
    monkeypatch.setenv("WANDB_MODE", "disabled" if mode == "auto" else "offline")
    settings = settings_for(tmp_path / "run", f"wandb.mode={mode}")
    with publishing(settings) as observe:
        ScriptedRun(settings, observe).launch().train(2).end()
    assert not [*tmp_path.glob("run/wandb"), *tmp_path.glob("run/logs"), *terminal()]


def test_a_refused_or_finished_run_starts_nothing(tmp_path, terminal):
    settings = settings_for(tmp_path / "run", "train.steps=2", "optimizer.warmup_steps=1")
    live = ScriptedRun(settings).launch().train(2)
    with pytest.raises(UserError, match="already has"), publishing(settings) as observe:
        open_run(settings, observe)
    live.end()
    with publishing(settings) as observe:
        assert open_run(settings, observe) is None
    assert not [*tmp_path.glob("run/wandb"), *tmp_path.glob("run/logs"), *terminal()]


@pytest.mark.slow
def test_offline_one_whole_run_survives_a_kill_a_requeue_and_a_rollback(tmp_path, terminal):
    settings = settings_for(tmp_path / "run", LONG_DRAIN, "wandb.name=first try")
    with publishing(settings) as observe:
        run = ScriptedRun(settings, observe).launch().train(10).save().train(15, drift=1)
        wait_for(terminal)
        killed = family()
        killed[0].kill()
        run.end("queued")
    first = OfflineRun(run.root)
    assert curve(first.history, "train/loss") == losses(10)
    where, warning = terminal()
    assert where.startswith("W&B: offline") and "status -9" in warning

    with publishing(settings) as observe:
        run = ScriptedRun(settings, observe).launch(10, "disk").train(18).train(20, drift=1)
        run.write(ev.NodeHealth({"node0": {"hottest_celsius": 71, "power_watts": None}}))
        run.crash(exclude=True).launch(18, "memory", ["node0", "node2"]).train(30).save().end()
        processes = family()
    assert gone(processes) and len(terminal()) == 3
    wait_for(lambda: gone(killed))

    written = OfflineRun(run.root)
    (opened, *_), summary = written.all("run"), written.summary()
    assert opened.run_id == first.all("run")[0].run_id
    assert (opened.project, opened.display_name) == ("outlast", "first try")
    assert curve(written.history, "train/loss") == losses(30)
    assert (summary["train/mfu"], summary["train/tokens_per_second"]) == (0.4, 2000)
    assert (summary["checkpoint/seconds"], summary["node/hottest_celsius/node0"]) == (1.5, 71)
    spent = {name: value for name, value in summary.items() if name.startswith("time/")}
    assert summary["run/ettr"] == pytest.approx(spent["time/productive"] / sum(spent.values()))
    (incident,) = written.table("incidents")
    assert (incident["step"], incident["excluded"], incident["steps_lost"]) == (21, "node1", 2)
    assert [node["role"] for node in written.table("nodes")] == ["active", "excluded", "active"]
    titles = [alert.title for alert in written.all("alert")]
    assert titles == ["crash at step 21", "Excluded node1", "The run has finished"]
    assert summary["state"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["publisher killed", "core killed", "rows refused"])
def test_online_it_goes_on_from_what_the_server_has(
    tmp_path, server, api_key, monkeypatch, terminal, mishap
):
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")
    settings = settings_for(tmp_path / "run", LONG_DRAIN)
    with publishing(settings) as observe:
        run = ScriptedRun(settings, observe).launch().train(10).save()
        wait_for(lambda: curve(server.history, "train/loss") == losses(10))
        processes = family()
        # wandb keeps trying after a 503, and gives up for good after a 400.
        server.stream_status = 400 if mishap == "rows refused" else 503
        run.train(20).save()
        wait_for(lambda: server.refused)
        if mishap != "rows refused":
            processes[mishap == "core killed"].kill()
        run.train(25)
        wait_for(lambda: gone(processes))
        server.stream_status = 200
        run.train(30).end()
    assert curve(server.history, "train/loss") == losses(30)
    assert curve(server.history, "live/loss", "live/step") == losses(30)
    assert len(server.runs) == 1 and server.exit_codes[-1] == 0
    where, warning = terminal()
    assert where.startswith(f"W&B: {server.url}/team/outlast/runs/")
    assert warning.startswith("outlast: warning: W&B") and api_key not in warning
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if api_key.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_server_that_never_answers_costs_one_warning(tmp_path, api_key, monkeypatch, terminal):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        settings = settings_for(tmp_path / "run", "wandb.drain_seconds=0.5")
        with publishing(settings) as observe:
            run = ScriptedRun(settings, observe).launch().train(5)
            processes = family()
            run.end()
    wait_for(lambda: gone(processes))
    (warning,) = terminal()
    assert f"outlast publish {run.root}" in warning


SUPERVISOR = """
import signal, sys
from outlast.report.publish import publishing
from support.scripted_run import ScriptedRun, settings_for

settings = settings_for(*sys.argv[1:])
with publishing(settings) as observe:
    ScriptedRun(settings, observe).launch().train(10).save().journal.sync()
    print("trained", flush=True)
    signal.pause()
"""


@pytest.mark.slow
@pytest.mark.parametrize("stuck", [False, True])
def test_a_killed_supervisor_leaves_no_process(tmp_path, stuck):
    drain = "wandb.drain_seconds=0.5" if stuck else LONG_DRAIN
    with subprocess.Popen(
        [sys.executable, "-c", SUPERVISOR, tmp_path / "run", drain],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdout=subprocess.PIPE,
    ) as supervisor:
        try:
            supervisor.stdout.readline()
            processes = family(supervisor.pid)
            if stuck:
                processes[1].suspend()
        finally:
            supervisor.kill()
    wait_for(lambda: gone(processes))
    if not stuck:
        written = OfflineRun(tmp_path / "run")
        assert curve(written.history, "train/loss") == losses(10)
        assert written.summary()["state"] == "lost"


def test_prometheus_waits_for_its_port_and_serves_the_run_and_its_nodes(tmp_path, terminal):
    def scrape():
        with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        return {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for each in families
            for sample in each.samples
        }

    taken = socket.create_server(("127.0.0.1", 0))
    port, name = taken.getsockname()[1], 'a"run'
    settings = settings_for(tmp_path / name, "wandb.mode=disabled", f"prometheus.port={port}")
    with publishing(settings) as observe:
        run = ScriptedRun(settings, observe).launch().train(10).save()
        assert f"cannot listen on 127.0.0.1:{port}" in wait_for(terminal)[0]
        taken.close()
        wait_for(lambda: f"Prometheus: http://127.0.0.1:{port}/metrics" in terminal())
        children = psutil.Process().children()
        (publisher,) = (
            each for each in children if not gone([each]) and "prometheus" in each.cmdline()
        )
        listening = [each.laddr for each in publisher.net_connections() if each.status == "LISTEN"]
        assert listening == [("127.0.0.1", port)]
        run.write(ev.NodeHealth({"node0": {"hottest_celsius": 71, "power_watts": None}}))
        run.crash(exclude=True).launch(10, "disk", ["node0", "node2"]).train(12)
        wait_for(lambda: scrape()["outlast_step", name] == 12)
        found = scrape()
        run.end()
    assert gone([publisher])
    assert (found["outlast_loss", name], found["outlast_mfu", name]) == (1 / 12, 0.4)
    assert found["outlast_state", name, "training"] == 1
    assert found["outlast_failures_total", name, "crash"] == 1
    assert found["outlast_node_role", name, "excluded", "node1"] == 1
    assert found["outlast_node_failures_total", name, "node1"] == 1
    assert found["outlast_node_hottest_celsius", name, "node0"] == 71
    assert ("outlast_node_power_watts", name, "node0") not in found
