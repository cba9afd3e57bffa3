import errno
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events, read_state
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal, refuse_if_live
from outlast.run.system.processes import ProcessId
from support.journals import running

WRITER = """
import resource, sys, time
from pathlib import Path
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal
from outlast.run.system.processes import ProcessId
journal = Journal(Path(sys.argv[1]), 1, RunState(), lambda event: None)
journal.write(ev.Started(ev.VERSION, {}, ProcessId.current(), {}, "", []))
journal.sync()
"""


def writer(folder, code):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", WRITER + textwrap.dedent(code), folder]
    return subprocess.Popen(command, text=True, **pipes)


def claim(folder, epoch, cuts=None):
    journal = Journal(folder, epoch, read_state(folder), lambda event: None)
    journal.write(ev.Started(ev.VERSION, cuts or {}, ProcessId.current(), {}, "", []))
    return journal


def train(journal, steps):
    for step in steps:
        journal.write(ev.Step(1, step, 2.5, 0.125))
    assert journal.sync()


def steps(folder):
    return [event.step for event in read_events(folder) if isinstance(event, ev.Step)]


def segment(folder, epoch=1):
    return folder / f"{epoch:04d}" / "events.jsonl"


def test_a_cut_at_any_byte_leaves_the_whole_lines(tmp_path, capsys):
    story = running().train(1).end("stopped").start().launch().restore(1).train(1).end()
    for event in story.events:
        if isinstance(event, ev.Started):
            event.settings = {}
    folder, (first, last) = story.write(tmp_path) / "journal", story.segments()
    for size in range(len(last), -1, -1):
        os.truncate(segment(folder, 2), size)
        whole = story.events[: (first + last[:size]).count(b"\n")]
        assert list(read_events(folder)) == whole
        assert read_state(folder) == RunState.of(whole)
    assert capsys.readouterr().err == ""


def test_what_a_superseded_writer_adds_is_void_and_so_is_its_fold(tmp_path):
    old = claim(tmp_path, 1)
    train(old, [1, 2])
    new = claim(tmp_path, 2, {1: segment(tmp_path).stat().st_size + 5})  # in mid-line
    assert new.sync() and old.is_superseded() and not new.is_superseded()
    train(old, range(3, 8000))
    old.close()
    train(new, [3])
    new.close()
    (tmp_path / "0002" / "fold.json").unlink()
    assert json.loads((tmp_path / "0001" / "fold.json").read_text())["state"]["step"] > 3
    assert steps(tmp_path) == [1, 2, 3]
    assert read_state(tmp_path).furthest_step == 3


def test_a_second_supervisor_is_refused_until_the_first_is_dead(tmp_path):
    with writer(tmp_path, "print(flush=True); input()") as first:
        first.stdout.readline()
        with pytest.raises(UserError, match=f"already has a supervisor .pid {first.pid}"):
            refuse_if_live(tmp_path)
        with pytest.raises(UserError, match="another supervisor has just started"):
            claim(tmp_path, 1)
        first.send_signal(signal.SIGKILL)
    assert refuse_if_live(tmp_path) == 1


def test_the_writer_outlives_a_full_disk_that_also_holds_the_log(tmp_path, monkeypatch):
    journal, refused = Journal(tmp_path, 1, RunState(), lambda event: None), threading.Event()
    segment = journal._segment._file

    def refuse(text):
        refused.set()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, Path("/dev/full").open("wb", buffering=0) as full:
        patch.setattr(sys, "stderr", SimpleNamespace(write=refuse))
        journal._segment._file = full
        journal.write(ev.Notice("info", "kept"))
        assert refused.wait(60)
        journal._segment._file = segment
    assert journal.sync()
    journal.close()
    assert b"kept" in Path(segment.name).read_bytes()


def test_lines_that_the_file_server_drops_are_written_again(tmp_path, monkeypatch):
    """NFS takes them into its cache, and reports the full disk at the next fsync."""
    journal, fsync = claim(tmp_path, 1), os.fsync
    assert journal.sync()
    durable = segment(tmp_path).stat().st_size

    def drop_once(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        os.ftruncate(descriptor, durable)
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "fsync", drop_once)
    train(journal, range(1, 6))
    journal.close()
    assert steps(tmp_path) == [1, 2, 3, 4, 5]


def test_an_observer_that_fails_costs_one_warning_and_no_event(tmp_path, capsys):
    seen = []
    journal = Journal(tmp_path, 1, RunState(), lambda event: seen.append(event) or 1 / 0)
    journal.write(ev.Started(ev.VERSION, {}, ProcessId.current(), {}, "", []))
    train(journal, range(1, 4))
    journal.close()
    assert steps(tmp_path) == [1, 2, 3] and len(seen) == 4
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_a_full_disk_loses_no_event(tmp_path):
    code = """
        roomy = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, roomy[1]))
        for step in range(1, 101):
            journal.write(ev.Step(1, step, 2.5, 0.125))
        input()
        resource.setrlimit(resource.RLIMIT_FSIZE, roomy)
        journal.close()
    """
    with writer(tmp_path, code) as process:
        assert "cannot write the journal; retrying" in process.stderr.readline()
        assert segment(tmp_path).stat().st_size == 1000
        assert 0 < len(steps(tmp_path)) < 10
        process.communicate("\n")
    assert steps(tmp_path) == list(range(1, 101))


@pytest.fixture
def long_journal(tmp_path):
    journal = claim(tmp_path, 1)
    for event in running().fail(nodes=["node1"]).events[1:]:
        journal.write(event)
    train(journal, range(1, 8000))
    journal.close()
    return tmp_path


def test_the_state_is_read_without_the_lines_that_the_fold_covers(long_journal, capsys):
    truth = RunState.of(read_events(long_journal))
    path = segment(long_journal)
    path.write_bytes(path.read_bytes().replace(b'"step":50,', b'"step"?50,'))
    assert read_state(long_journal) == truth
    assert capsys.readouterr().err == ""
    assert len(steps(long_journal)) == 7998
    assert "skipping" in capsys.readouterr().err


@pytest.mark.parametrize("harm", ["deleted", "torn", "another release's", "ahead"])
def test_a_fold_that_cannot_be_trusted_is_not(long_journal, harm):
    path = long_journal / "0001" / "fold.json"
    fold = json.loads(path.read_text())
    fold["state"]["failures"] = 99
    fold["format"] = fold["format"][: -1 if harm == "another release's" else None]
    path.write_text(json.dumps(fold)[: -1 if harm == "torn" else None])
    if harm == "deleted":
        path.unlink()
    if harm == "ahead":
        segment(long_journal).write_bytes(segment(long_journal).read_bytes()[:50_000])
    assert read_state(long_journal) == RunState.of(read_events(long_journal))


def test_a_stray_folder_is_no_epoch(tmp_path):
    story = running()
    journal = story.write(tmp_path) / "journal"
    (journal / "1").mkdir()
    assert list(read_events(journal)) == story.events


def test_a_newer_format_is_refused(tmp_path):
    story = running()
    story.events[0].version += 1
    with pytest.raises(UserError, match="upgrade Outlast"):
        read_state(story.write(tmp_path) / "journal")
