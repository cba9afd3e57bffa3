"""What stands in for the supervisor under plain torchrun, with the test as its one rank."""

import mmap
from pathlib import Path

import pytest
from torch.distributed import HashStore

from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events, read_state
from outlast.run.link import messages as msg
from outlast.train.entry import standalone_client
from outlast.train.failures import KnownFailure
from support.run_without_ranks import storage as storage
from support.scripted_run import ScriptedRun, settings_for
from support.snapshots import snapshot_bytes


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(standalone_client, "_RETRY_SECONDS", 0)


def opened(folder, *overrides):
    client = standalone_client.StandaloneClient(settings_for(folder, *overrides), HashStore(), 0)
    assert client.open("cpu", None)
    (path,) = client.request_slots(1, len(snapshot_bytes(1))).paths
    with Path(path).open("r+b") as file:
        client.memory = mmap.mmap(file.fileno(), 0)
    return client


def make(client, step, loss=1.0, save=False):
    client.step = step
    client.record(ev.Step(client.assignment.config.attempt, step, loss, 0.1))
    if save:
        client.memory[:] = snapshot_bytes(step)
        client.expect_copies(0, to_buddy=False, to_disk=True)
        client.send(msg.Staged(0, step, False, True, 0.0, len(client.memory)))
        client.wait_for_disk()


def test_it_resumes_from_what_a_dead_supervisors_agents_saved(tmp_path):
    died, checkpoints = (
        ScriptedRun(settings_for(tmp_path)).launch(),
        RunDirectory(tmp_path).checkpoints,
    )
    died.train(20).end("failed")
    for step in (10, 20):
        checkpoints.write_shard(1, step, 0, snapshot_bytes(step))
    checkpoints.commit(1, 10)
    client = opened(tmp_path)
    client.finish()
    assert (client.assignment.config.disk_steps, checkpoints.pending()) == ([20, 10], [])


def test_it_marks_milestones_and_prunes_the_rest(tmp_path):
    for every, steps in ((2, range(1, 6)), (0, range(6, 10))):
        client = opened(tmp_path, f"checkpoint={{keep: 1, keep_every_steps: {every}}}")
        for step in steps:
            make(client, step, save=True)
        client.finish()
    assert RunDirectory(tmp_path).checkpoints.steps() == [2, 4, 9]


def test_a_spike_pins_the_checkpoint_before_it_and_divergence_ends_the_run(tmp_path):
    client, step = opened(tmp_path, "numerics.divergence_steps=5", "checkpoint.keep=1"), 0
    while not client.stop_requested and step < 100:
        make(client, step := step + 1, loss=1.0 if step < 42 else 9.0, save=step % 5 == 0)
    assert (step, RunDirectory(tmp_path).checkpoints.steps()) == (47, [40, 45])
    with pytest.raises(KnownFailure, match="since step 42") as failure:
        client.finish()
    client.fail(failure.value)
    assert read_state(RunDirectory(tmp_path).journal).state == "failed"


def test_a_signal_that_comes_while_it_looks_for_requests_still_stops_the_run(tmp_path, monkeypatch):
    client = opened(tmp_path)
    monkeypatch.setattr(
        standalone_client.requests, "who_asked_to_stop", lambda run: client.request_stop()
    )
    make(client, 1)
    assert client.stop_requested
    client.finish()


def test_a_stop_waits_for_room(tmp_path, storage, monkeypatch):
    client, run = opened(tmp_path), RunDirectory(tmp_path)
    storage.fill()
    make(client, 1, save=True)
    monkeypatch.setattr(standalone_client.time, "sleep", lambda seconds: storage.mend())
    client.finish()
    assert (run.checkpoints.steps(), read_state(run.journal).state) == ([1], "stopped")
    notices = [event.text for event in read_events(run.journal) if isinstance(event, ev.Notice)]
    assert any("step 1 was not saved: [Errno 28]" in text for text in notices)


def test_a_stop_that_cannot_save_fails(tmp_path, storage):
    client = opened(tmp_path, "watchdog.storage_seconds=0.01")
    storage.fill()
    make(client, 1, save=True)
    with pytest.raises(OSError, match="step 1 was not saved") as failure:
        client.finish()
    client.fail(failure.value)


def test_the_start_after_a_failed_check_goes_back_to_before_the_last_passed_one(tmp_path):
    client = opened(tmp_path, "checkpoint.keep=1")
    client.record(ev.Restored(1, 0, "start", "CPU", "torch", 1, "stated", 1, 1))
    for step, outcome in ((1, "passed"), (2, "passed"), (3, "doubtful"), (4, "failed")):
        make(client, step, save=True)
        culprits = ["a host without rank 0"] * (outcome == "failed")
        client.record(ev.Checked(1, step, "interval", outcome, 0, culprits))
    client.fail(KnownFailure("gpu_hardware", "they differ"))
    client = opened(tmp_path, "checkpoint.keep=1")
    client.finish()
    assert client.assignment.config.disk_steps == [2]
