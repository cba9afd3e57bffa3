"""Commits, retention and recovery, as both the supervisor and plain torchrun use them."""

import os
import shutil
import tempfile
import time

import pytest

from outlast.run import requests
from outlast.run.checkpoint.folder import list_checkpoints
from outlast.run.checkpoint.snapshot import Damaged, NewerFormat
from outlast.run.checkpoint.stored import CheckpointReader
from outlast.run.control.adjusting import plan_adjustment
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_state
from outlast.run.saving.missing import checkpoints_are_lost
from outlast.run.saving.readers import reading
from outlast.run.saving.store import CheckpointStore
from support.in_process import in_process
from support.run_without_ranks import storage as storage
from support.scripted_run import ScriptedRun, settings_for
from support.snapshots import WHOLE, snapshot_bytes


class Start(ScriptedRun):
    def __init__(self, folder, policy="{}"):
        settings, self.run = settings_for(folder, f"checkpoint={policy}"), RunDirectory(folder)
        past, self.checkpoints = read_state(self.run.journal), self.run.checkpoints
        super().__init__(settings)
        self.store = CheckpointStore(settings, self.journal, starts_jobs=True)
        self.recovered = self.store.recover(past)
        for event in self.recovered:
            self.write(event)
        self.store.clear_pending()
        self.launch(max(self.checkpoints.steps(), default=0), "disk")

    def leave(self, step, ranks=1):
        self.checkpoints.write_shard(self.attempt, step, 0, snapshot_bytes(step, ranks=ranks))
        return self

    def commit(self, *steps):
        for step in steps:
            for event in self.train(step).leave(step).store.commit(self.attempt, step, 0):
                self.write(event)
            self.store.prune(step)
        return self


@pytest.mark.parametrize("marked", [True, False], ids=["this release", "version 1"])
def test_milestones_stay_whatever_the_settings_later_say(tmp_path, marked):
    first = Start(tmp_path, "{keep: 1, keep_every_steps: 5, keep_steps: [2, 22]}")
    checkpoints = first.commit(2, 4, 5, 10, 12, 15).end("stopped").checkpoints
    assert [step for step in checkpoints.steps() if checkpoints.is_kept(step)] == [2, 5, 10, 15]
    for mark in [] if marked else list(checkpoints.folder.glob("*/kept")):
        mark.unlink()
    Start(tmp_path, "{keep: 1, keep_every_steps: 10}").commit(20, 22, 25).end("stopped")
    # Steps 22 and 25 were made after the settings that would have kept them.
    Start(tmp_path, "{keep: 1}").commit(30, 31).end("stopped")
    assert checkpoints.steps() == [2, 5, 10, 15, 20, 31]
    assert in_process("checkpoints", tmp_path).count("kept for good") == 5


def test_a_checkpoint_that_later_settings_keep_stays_too(tmp_path):
    Start(tmp_path).commit(3, 4).end("stopped")
    Start(tmp_path, "{keep_steps: [3]}").end("stopped")
    assert Start(tmp_path, "{keep: 1}").commit(5).end("stopped").checkpoints.steps() == [3, 5]


def test_the_newest_whole_save_is_recovered_and_so_is_a_milestone_before_it(tmp_path):
    first = Start(tmp_path, "{keep_steps: [33]}").train(30)
    first.leave(33).leave(34).leave(35).leave(36, ranks=2).journal.close()
    second = Start(tmp_path, "{milestone_every_steps: 35, milestone_command: ['true']}").end()
    checkpoints = second.checkpoints
    assert [saved.step for saved in second.recovered] == [33, 35]
    marks = [
        (step, checkpoints.is_kept(step), checkpoints.is_held(step)) for step in checkpoints.steps()
    ]
    assert (marks, checkpoints.pending()) == ([(33, True, False), (35, False, True)], [])


def test_what_was_flushed_after_a_rewind_is_void(tmp_path):
    Start(tmp_path).commit(30).write(ev.Rewound(30, attempt=1)).leave(35).journal.close()
    assert Start(tmp_path).end().checkpoints.steps() == [30]


@pytest.mark.parametrize("call", ["open", "stat", "listdir", "rename", "replace"])
def test_a_whole_save_that_cannot_be_committed_waits_for_the_next_start(tmp_path, storage, call):
    first = Start(tmp_path, "{keep: 1}").commit(1).train(2).leave(2)
    storage.fail(call, *["scandir"] * (call == "listdir"))
    with pytest.raises(OSError, match="Input/output"):
        first.store.commit(1, 2, 0)
    storage.mend()
    first.end("failed")
    assert Start(tmp_path).end().checkpoints.steps() == [1, 2]


def test_an_error_in_looking_for_a_pin_is_not_taken_for_none(tmp_path, storage):
    start = Start(tmp_path, "{keep: 1}").commit(1)
    start.store.pin_before(2)
    storage.fail("stat", part="pinned")
    with pytest.raises(OSError, match="Input/output"):
        start.commit(2)
    assert start.end().checkpoints.steps() == [1, 2]


def test_a_pin_that_cannot_be_written_says_so_and_still_holds(tmp_path, storage):
    start = Start(tmp_path, "{keep: 1}").commit(1)
    storage.fill()
    (notice,) = start.store.pin_before(2)
    storage.mend()
    assert "step 1 cannot be pinned (No space left" in notice.text
    assert start.commit(2, 3).end().checkpoints.steps() == [1, 3]


def test_a_step_that_is_saved_twice_keeps_its_pin(tmp_path):
    start = Start(tmp_path, "{keep: 1}").commit(1)
    start.checkpoints.pin(1, "by hand")
    assert start.commit(1, 2).end().checkpoints.steps() == [1, 2]


def test_an_export_keeps_its_checkpoint_from_retention_and_rewinds(tmp_path):
    start = Start(tmp_path, "{keep: 1, keep_steps: [1]}").commit(1, 2)
    with reading(start.run, 2):
        assert start.commit(3, 4).end("stopped").checkpoints.steps() == [1, 2, 4]
        said = in_process("rewind", tmp_path, "--to", 1, status=2)
        assert "step 2 is being read by an export" in said
        assert (start.checkpoints.steps(), requests.waiting(start.run)) == ([1, 2, 4], [])
        (file,) = start.run.requests.iterdir()
        os.utime(file, (time.time() - 600,) * 2)  # as one that was killed leaves it
        in_process("rewind", tmp_path, "--to", 1)
    assert (start.checkpoints.steps(), list(start.run.requests.iterdir())) == ([1], [])


def test_a_reader_never_mixes_two_checkpoints_of_one_step(tmp_path):
    checkpoints = Start(tmp_path).commit(1).end().checkpoints
    reader = CheckpointReader(checkpoints.open(1), checkpoints.open(1).verify())
    checkpoints.write_shard(2, 1, 0, snapshot_bytes(1, attempt=2))
    checkpoints.commit(2, 1)
    with pytest.raises(Damaged, match="was replaced"):
        reader.read(WHOLE)


@pytest.mark.parametrize("supervisor_died", [False, True])
def test_a_rewind_to_0_starts_over_with_no_checkpoints_at_all(tmp_path, supervisor_died):
    start = Start(tmp_path).commit(5)
    start.journal.close() if supervisor_died else start.end("stopped")
    shutil.rmtree(start.checkpoints.folder)
    assert checkpoints_are_lost(start.run, read_state(start.run.journal))
    in_process("rewind", tmp_path, "--to", 0)
    assert not checkpoints_are_lost(start.run, state := read_state(start.run.journal))
    assert state.step == (5 if supervisor_died else 0)


def test_nothing_counts_as_saved_beneath_a_lost_mount(tmp_path):
    (mount := tmp_path / "mount").symlink_to(tmp_path)
    start = Start(mount / "run").commit(1)
    start.journal.sync()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as another_file_system:
        mount.unlink()
        mount.symlink_to(another_file_system)
        with pytest.raises(OSError, match="not mounted"):
            start.commit(2)
        mount.unlink()
    mount.symlink_to(tmp_path)
    assert start.end().checkpoints.steps() == [1]


def test_a_start_passes_over_a_damaged_manifest_and_leaves_the_older_checkpoint(tmp_path):
    first = Start(tmp_path).commit(3).train(4).leave(4)
    checkpoints = first.checkpoints
    checkpoints.commit(first.attempt, 4)  # it dies before the event
    first.journal.close()
    (checkpoints.path(4) / "manifest.json").write_text('{"version":0,"step":4,"shards":[]}')
    assert Start(tmp_path).end("stopped").recovered == []
    listed = [(each.step, each.valid) for each in list_checkpoints(checkpoints)]
    assert listed == [(3, True), (4, False)]


def test_a_start_refuses_a_newer_releases_checkpoint_and_leaves_it_in_place(tmp_path):
    first = Start(tmp_path, "{keep: 1}").commit(3).train(4).leave(4)
    checkpoints, past = first.checkpoints, first.journal.state.copy()
    checkpoints.commit(first.attempt, 4)
    (checkpoints.path(4) / "manifest.json").write_text('{"version": 3}')
    with pytest.raises(NewerFormat):
        first.store.recover(past)
    first.end("failed")
    assert checkpoints.steps() == [3, 4]
    assert not checkpoints.damaged.exists()


def adjust(start, **values):
    values = {f"checkpoint.{name}": value for name, value in values.items()}
    settings = start.run.read_settings()
    return start.write(plan_adjustment(settings, start.journal.state, values, by_owner=True))


def test_lowering_retention_live_spares_what_was_kept_pinned_or_on_its_way(tmp_path):
    start = Start(tmp_path, "{keep: 9, keep_every_steps: 5}").commit(3, 4, 5, 6, 7)
    start.checkpoints.pin(4, "by hand")
    adjust(adjust(start, keep_steps=[6]), keep_steps=[])
    adjust(start.train(10), keep=1, keep_every_steps=0)
    start.commit(10, 15, 16).end("stopped")
    assert start.checkpoints.steps() == [4, 5, 6, 10, 16]
    assert Start(tmp_path, "{keep: 1}").commit(17).end().checkpoints.steps() == [4, 5, 6, 10, 17]


def test_a_step_that_was_made_before_it_became_a_milestone_is_not_missed(tmp_path):
    start = adjust(Start(tmp_path, "{keep: 1}").commit(1).train(12), keep_every_steps=5)
    assert start.commit(13, 15, 16).end().checkpoints.steps() == [15, 16]


def restart(start, **values):
    values = {f"checkpoint.{name}": value for name, value in values.items()}
    return start.write(ev.Restarted(2, start.journal.state.step, values, {}))


def test_what_a_restart_has_kept_for_good_stays_and_what_it_has_not_goes(tmp_path):
    start = Start(tmp_path, "{keep: 9, keep_every_steps: 5}").commit(3, 4, 5)
    restart(start, keep_steps=[3], keep_every_steps=0).commit(6)
    restart(start, keep_steps=[], keep=1).commit(10).end("stopped")
    assert start.checkpoints.steps() == [3, 5, 10]
    assert Start(tmp_path, "{keep: 1}").commit(11).end().checkpoints.steps() == [3, 5, 11]
