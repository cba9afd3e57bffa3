import json
import os
import re
import shlex
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from outlast.report.alert import Alert
from outlast.report.status import read_status
from outlast.report.watch import hooks, poller
from outlast.report.watch.alert_queue import state_file
from outlast.report.watch.hooks import CommandHook, Undelivered, Webhook
from outlast.report.watch.rules import AlertLimits, RunObservation
from outlast.report.watch.uploader import Uploader
from outlast.report.watch.watcher import Watcher
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.pulse import read_pulse_at
from support import in_process
from support.journals import Story, running
from support.processes import gone
from support.runs import SCRIPTS, Run, wait_for
from support.scripted_run import ScriptedRun, settings_for
from support.wandb_file import curve

pytestmark = pytest.mark.usefixtures("server")

SECRET = "T0KEN-of-the-hook"
ALERT = Alert("test", "", 0, 0.0)


class Chat(ThreadingHTTPServer):
    """A webhook's far end."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ChatHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/{SECRET}"
        self.status, self.posts = 200, []
        self.asked, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()

    def kinds(self):
        return [post["outlast"]["kind"] for post in self.posts]


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        self.server.asked.set()
        self.server.may_answer.wait()
        if status == 200:
            self.server.posts.append(json.loads(body))
        self.send_response(status)
        self.send_header("Location", self.server.url)
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def chat():
    with Chat() as chat:
        threading.Thread(target=chat.serve_forever, args=[0.01], daemon=True).start()
        yield chat
        chat.may_answer.set()
        chat.shutdown()


@pytest.fixture
def look(tmp_path):
    """As one cron job does."""

    def once(*hooks, run=tmp_path / "run", has_job=None, state="state"):
        limits = AlertLimits(600, 3600, 1.25, 5)
        watcher = Watcher(run, hooks, limits, lambda *_: has_job, tmp_path / state, wandb=False)
        return watcher.watch(None)

    return once


def failed(tmp_path, reason="the reason"):
    return running().train(3).add(ev.Ended("failed", reason)).write(tmp_path / "run")


def recorder(path):
    return shlex.join(["sh", "-c", 'printf "%s %s\\n" "$OUTLAST_ALERT" "$1" >> "$0"', str(path)])


def test_each_hook_and_each_person_hears_once_and_the_run_is_only_read(tmp_path, chat, look):
    run = failed(tmp_path, "$(touch pwned) <!channel> @all\0")
    before = sorted(run.rglob("*"))
    both = Webhook(chat.url), CommandHook(recorder(tmp_path / "heard"))
    assert look(both[0]) and look(*both) and look(*both)
    assert chat.kinds() == ["failed"]
    text = f"{run}: failed at step 3: $(touch pwned) <!channel> @all\\x00"
    assert (tmp_path / "heard").read_text() == f"failed {text}\n"
    assert chat.posts[0]["content"] == text and chat.posts[0]["allowed_mentions"] == {"parse": []}
    assert "<!channel>" not in chat.posts[0]["text"] and "@all" not in chat.posts[0]["text"]
    assert look(both[0], state="a teammate's") and chat.kinds() == ["failed", "failed"]
    assert sorted(run.rglob("*")) == before and not (tmp_path / "pwned").exists()


@pytest.mark.parametrize("status", [500, 302])
def test_what_was_not_delivered_comes_later_and_in_order(tmp_path, chat, look, capsys, status):
    story, chat.status = running().train(3).end("failed"), status
    story.write(tmp_path / "run")
    assert not look(Webhook(chat.url))
    story.start().launch().restore(3).train(2).end().write(tmp_path / "run")
    assert not look(Webhook(chat.url))
    chat.status = 200
    assert look(Webhook(chat.url)) and look(Webhook(chat.url))
    assert chat.kinds() == ["failed", "finished"]
    printed = "".join(capsys.readouterr())
    stored = "".join(f"{path} {path.read_text()}" for path in (tmp_path / "state").iterdir())
    assert f"HTTP status {status}" in printed and SECRET not in printed + stored


def test_a_stored_queue_keeps_its_format(tmp_path, chat, look):
    run = failed(tmp_path)
    since = read_status(RunDirectory(run)).since
    known = {
        "alarm": {"trouble": "failed", "event": since, "last_step_at": since},
        "slow": False,
        "best": {"seconds": 2.0, "best_seconds": 1.0, "work": "2 [] None"},
        "finished_at": None,
    }
    owed = [{"kind": "slow", "text": "slow at step 2", "step": 2, "time": 5.0}]
    (tmp_path / "state").mkdir()
    path = state_file(tmp_path / "state", run, chat.url)
    path.write_text(json.dumps({"known": known, "owed": owed}))
    assert look(Webhook(chat.url)) and chat.kinds() == ["slow"]
    assert json.loads(path.read_text()) == {"known": known, "owed": []}


def test_an_upload_that_is_declined_costs_one_warning_and_is_no_failure(tmp_path, capfd):
    run = ScriptedRun(settings_for(tmp_path / "run")).launch().train(2).end()
    uploader = Uploader(tmp_path, run.root, enabled=True)
    assert uploader.finish(RunObservation(0.0, "finished"))
    assert uploader.finish(RunObservation(1.0, "finished"))
    (warning,) = capfd.readouterr().err.splitlines()
    assert "not logged in" in warning
    assert not state_file(tmp_path, run.root, "wandb").exists()


def test_a_state_folder_that_cannot_be_used_silences_no_alarm(tmp_path, chat, look, capsys):
    failed(tmp_path)
    (tmp_path / "state").write_text("a file")
    assert look(Webhook(chat.url)) and chat.kinds() == ["failed"]
    assert "may be repeated" in capsys.readouterr().err


def test_a_hook_that_fails_or_hangs_is_undelivered(chat, monkeypatch):
    with pytest.raises(Undelivered, match="status 1"):
        CommandHook("false").send("text", ALERT)
    monkeypatch.setattr(hooks, "_SECONDS", 0.2)
    chat.may_answer.clear()
    chat.status = 500
    for hook, why in [
        (CommandHook("sh -c 'sleep 600'"), "no result within"),
        (Webhook(chat.url), "^TimeoutError$"),
    ]:
        with pytest.raises(Undelivered, match=why):
            hook.send("text", ALERT)


@pytest.mark.parametrize(
    "url", ["", "file:///T0KEN", "127.0.0.1/T0KEN", "http://a:T0KEN@127.0.0.1", "http://[/T0KEN"]
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(UserError, match="http or https") as refusal:
        Webhook(url)
    assert "T0KEN" not in str(refusal.value)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--slow-ratio=1", "--slow-ratio 1: should be a number above 1"),
        ("--every-seconds=nan", "--every-seconds nan"),
        ("--command=no-such-program x", "'no-such-program' is not a program"),
        ("--command=echo 'x", "No closing quotation"),
    ],
)
def test_bad_options_are_named(tmp_path, option, message):
    assert message in in_process.outlast("watch", failed(tmp_path), option, status=2).stderr


def test_slurm_decides_whether_a_queued_run_is_gone(tmp_path, chat, look):
    story = Story()
    story.now = time.time() - 60
    story.start(job="41").launch().restore(0).train(3).end("queued").write(tmp_path / "run")
    for answer, kinds in [(True, []), (None, []), (False, ["gone"]), (None, ["gone"])]:
        assert look(Webhook(chat.url), has_job=answer) and chat.kinds() == kinds
    story.offline().write(tmp_path / "run")
    assert look(Webhook(chat.url)) and chat.kinds() == ["gone", "stopped"]


def test_a_live_run_that_slows_down_and_picks_up(tmp_path, chat, look):
    run = ScriptedRun(settings_for(tmp_path / "run")).launch()
    for stretch, seconds in enumerate([1.0, 2.0, 1.0]):
        for step in range(20):
            run.write(ev.Step(1, 20 * stretch + step + 1, 1.0, seconds))
        run.journal.sync()
        look(Webhook(chat.url))
    run.end()
    assert chat.kinds() == ["slow", "recovered"]
    assert "steps take 2 s, against 1 s at best" in chat.posts[0]["text"]


def test_a_run_that_vanishes_or_blocks_is_an_alarm(tmp_path, chat, look, monkeypatch):
    with pytest.raises(UserError, match="not a run's directory"):
        look(Webhook(chat.url))
    run = running().add(ev.Ended.as_asked()).write(tmp_path / "run")
    look(Webhook(chat.url))
    run.rename(tmp_path / "elsewhere")
    look(Webhook(chat.url))
    (tmp_path / "elsewhere").rename(run)
    look(Webhook(chat.url))
    os.mkfifo(run / "submitted.json")  # blocks its reader, as stalled storage does
    monkeypatch.setattr(poller, "_TIMEOUT_SECONDS", 0.1)
    look(Webhook(chat.url))
    (run / "submitted.json").write_text("")
    assert chat.kinds() == ["unreadable", "stopped", "unreadable"]
    assert "did not answer" in chat.posts[-1]["text"]


def test_a_kill_while_sending_loses_nothing_and_an_overlap_repeats_nothing(
    tmp_path, chat, look, outlast
):
    chat.status = 500
    chat.may_answer.clear()
    options = "--once", "--no-wandb", "--state", tmp_path / "state", "--webhook", chat.url
    first = outlast("watch", failed(tmp_path), *options)
    wait_for(chat.asked.is_set)
    chat.status = 200
    assert look(Webhook(chat.url))
    first.kill()
    first.wait()
    chat.may_answer.set()
    assert chat.posts == [] and look(Webhook(chat.url)) and chat.kinds() == ["failed"]


def test_a_test_alert_and_a_command_that_does_not_inherit_the_url(chat, outlast, monkeypatch):
    monkeypatch.setenv("OUTLAST_WEBHOOK", chat.url)
    process = outlast("watch", "run", "--test", "--command", "sh -c env")
    printed = "".join(process.communicate())
    assert (process.returncode, chat.kinds()) == (0, ["test"])
    assert "OUTLAST_ALERT=test" in printed and SECRET not in printed


@pytest.mark.slow
def test_it_keeps_wandb_up_to_date_and_uploads_only_when_there_is_news(
    tmp_path, server, api_key, outlast
):
    settings = settings_for(tmp_path / "run", "wandb.mode=offline")
    run = ScriptedRun(settings).launch().train(5).save().end("queued")
    for _ in range(2):
        assert outlast("watch", run.root, "--once").communicate() == ("", "")
        assert len(server.exit_codes) == 1
    watcher = outlast("watch", run.root, "--every-seconds", "0.1")
    run = ScriptedRun(settings).launch(5, "disk").write(ev.Changed(9, {"train.steps": 9}))
    run.train(7).save()
    wait_for(lambda: len(server.runs) and (run.root / "wandb/staging-online").exists())
    run.train(9).end()
    timed = re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (.*)\n", watcher.communicate()[0])
    assert timed[1] == f"{run.root}: finished at step 9"
    assert watcher.returncode == 0
    assert [step for step, _ in curve(server.history, "train/loss")] == list(range(1, 10))
    (published,) = server.runs.values()
    assert json.loads(published["config"])["changes"]["value"][0]["values"] == {"train.steps": 9}


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_upload_ends_with_its_watcher_and_releases_its_lock(
    tmp_path, server, api_key, outlast, how
):
    run = ScriptedRun(settings_for(tmp_path / "run", "wandb.mode=offline")).launch().train(5)
    run.journal.sync()
    watcher = outlast("watch", run.root, "--every-seconds", "0.1")
    wait_for(lambda: server.runs)
    children = psutil.Process(watcher.pid).children(recursive=True)
    watcher.send_signal(how)
    watcher.communicate()
    wait_for(lambda: gone(children))
    run.end()
    assert len(children) >= 2 and server.exit_codes == []
    assert read_pulse_at(run.root / "wandb/publisher-online.json").ended


@pytest.mark.slow
def test_a_real_run_that_stalls_recovers_dies_and_finishes(tmp_path, chat, outlast):
    def start():
        run.start("toy", "watchdog.hang_seconds=600", script=[SCRIPTS / "steps.py", tmp_path])

    with Run(tmp_path / "run") as run:
        start()
        run.until_step(3)
        hold = f"while not Path({str(tmp_path / 'go')!r}).exists(): time.sleep(0.02)"
        (tmp_path / "hold").write_text(hold)
        (tmp_path / "hold").rename(tmp_path / "rank-0")
        options = "--webhook", chat.url, "--every-seconds", "0.2", "--slow-ratio", "1000"
        watcher = outlast("watch", run.path, *options, "--stalled-minutes", "0.05")
        run.until(lambda: chat.kinds() == ["stalled"])
        (tmp_path / "go").touch()
        run.until(lambda: chat.kinds()[:2] == ["stalled", "recovered"])
        run.process.kill()
        wait_for(lambda: chat.kinds()[-1] == "gone")
        (tmp_path / "finish").touch()
        start()
        assert watcher.wait() == 0 and chat.kinds()[-1] == "finished"
        run.finish()
    assert chat.kinds().count("gone") == 1


def test_editing_a_failed_run_offline_is_no_new_failure(tmp_path, chat, look):
    run = ScriptedRun(settings_for(tmp_path / "run")).launch().train(5).end("failed")
    look(Webhook(chat.url))
    in_process.outlast("change", run.root, "optimizer.lr=1e-4")
    look(Webhook(chat.url))
    assert chat.kinds() == ["failed"]
    found = json.loads(in_process.outlast("report", run.root, "--json").stdout)
    assert (found["state"], found["changes"][0]["step"]) == ("failed", 6)
