"""Dropping shards by the commands that a user types, judged by the samples that ranks read."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal.reading import read_state
from outlast.run.schedule import TrainingSchedule
from outlast.train.data import epochs
from outlast.train.data.stream import Stream
from support.in_process import in_process, outlast
from support.scripted_run import ScriptedRun, settings_for
from support.shards import data_settings, numbered, prepared, recorded

STEPS = 40
SMALL = f"train={{steps: {STEPS}, seq_len: 16, global_batch: 8, micro_batch: 1}}"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for source in "ab":
        for number in range(4):
            prepared(folder / source / str(number), numbered(f"{source}{number}-", 6 + 3 * number))
    prepared(folder / "single", numbered("single", 20))
    return folder


@pytest.fixture
def data(tmp_path, originals, monkeypatch):
    monkeypatch.setattr(epochs, "SMALL_INDEX", 0)  # as for real data, every index is stored
    return shutil.copytree(originals, tmp_path / "data")


def begin(folder, *paths, through=10):
    settings = settings_for(folder, SMALL, f"data.paths={json.dumps(paths, default=str)}")
    ScriptedRun(settings).launch().train(through).save().end("stopped")
    return RunDirectory(folder)


def go_on(run, through, *overrides):
    settings = settings_for(run.root, SMALL, *overrides) if overrides else run.read_settings()
    step = read_state(run.journal).step
    ScriptedRun(settings).launch(step, "disk").train(through).save().end("stopped")


def schedule_of(run):
    return TrainingSchedule.of(run.read_settings(), read_state(run.journal))


def sample(stream, index):
    """Its shard's folder and name, and its tokens."""
    prefix = Path(stream.origin(index)[2].prefix)
    return prefix.parent.name, prefix.name, stream.sample(index).tobytes()


def batches(run, first=1):
    schedule = schedule_of(run)
    stream = Stream(schedule, announce=lambda _: None)
    steps = range(first, STEPS + 1)
    return {step: [sample(stream, index) for index in schedule.samples(step)] for step in steps}


def undisturbed_epochs(folder, source):
    """Yields the samples of each of the source's epochs, in a run where nothing happens."""
    settings = data_settings(folder, [str(source)], SMALL)
    record = recorded(settings)
    stream = Stream(TrainingSchedule(settings), record=record)
    size = record.catalogue(settings).sources[0].sequences(16)
    for first in range(0, 100 * size, size):
        yield Counter(sample(stream, index) for index in range(first, first + size))


@pytest.mark.parametrize("seed", range(4))
def test_nothing_but_the_dropped_shards_is_left_out_and_nothing_repeats(tmp_path, data, seed):
    generator, made, dropped_from = random.Random(seed), 2, {}
    run = begin(tmp_path / "run", data / "a", data / "b", through=made)
    acts = ["drop"] * 4 + ["blend", "batch", "train", "train", "rewind", "fork"]
    for act in generator.sample(acts, len(acts)):
        before, step = batches(run), generator.randint(made + 1, made + 12)
        shard = generator.choice("ab"), str(generator.randint(1, 3))
        if act == "train":
            go_on(run, made := step)
        elif act == "rewind":
            made = generator.choice(run.checkpoints.steps())
            in_process("rewind", run.root, "--to", made)
        elif act == "fork":
            made = generator.choice(run.checkpoints.steps())
            step, fork = made + 1, tmp_path / "fork"
            drop = ["--drop-shard", data.joinpath(*shard)]
            in_process("fork", run.root, "--at", made, "--output", fork, *drop)
            assert batches(run) == before
            run = RunDirectory(fork)
        elif act == "drop":
            drop = ["--drop-shard", f"{data.joinpath(*shard)}.bin"]
            is_new = step < dropped_from.get(shard, STEPS)
            in_process("change", run.root, "--from", step, *drop, status=0 if is_new else 2)
        else:
            blend = f"data.paths=[{generator.randint(1, 3)}, {data}/b, 2, {data}/a]"
            value = blend if act == "blend" else "train.global_batch=11"
            in_process("change", run.root, "--from", step, value)
        if act in ("drop", "fork"):
            dropped_from[shard] = min(step, dropped_from.get(shard, STEPS))
        kept = STEPS if act in ("train", "rewind") else step - 1
        assert list(batches(run).values())[:kept] == list(before.values())[:kept]

    found, ended = batches(run), 0
    for source in "ab":
        reference, unread = undisturbed_epochs(tmp_path / source, data / source), Counter()
        for step, batch in found.items():
            gone = {shard for shard, first in dropped_from.items() if first <= step}
            for each in (each for each in batch if each[0] == source):
                if all(other[:2] in gone for other in +unread):
                    unread, ended = next(reference), ended + 1
                assert each[:2] not in gone
                assert unread[each] > 0, "repeated, or read before the epoch had ended"
                unread[each] -= 1
    assert ended >= 5

    go_on(run, last := max(made + 1, *dropped_from.values()))
    for number, shard in enumerate(dropped_from):
        for file in data.joinpath(shard[0]).glob(f"{shard[1]}.*"):
            file.write_bytes(b"damaged") if number % 2 else file.unlink()
    shutil.rmtree(run.cache)
    go_on(run, last + 1)
    assert batches(run, last) == {step: found[step] for step in range(last, STEPS + 1)}


def test_only_the_shards_own_rows_change_so_skipped_batches_stay_skipped(tmp_path, data):
    run = begin(tmp_path / "run", data / "a", data / "b", through=1)
    skipped = {each for step in (3, 4) for each in batches(run)[step]}
    in_process("rewind", run.root, "--to", 1, "--skip", "3-4")
    before = batches(run)
    in_process("change", run.root, "--drop-shard", data / "a/1")
    after = batches(run)
    rows = [pair for step in range(2, 9) for pair in zip(before[step], after[step], strict=True)]
    assert all((old != new) == (old[:2] == ("a", "1")) for old, new in rows)
    assert any(old != new for old, new in rows)
    assert not skipped & {new for _, new in rows}


def test_a_shard_that_is_damaged_already_is_dropped_and_its_steps_still_name_it(tmp_path, data):
    run = begin(tmp_path / "run", data / "a")

    def shards():
        return [row["shard"] for row in json.loads(outlast("batch", *step).stdout)]

    step = run.root, "--step", 3, "--json"
    (bad, *_) = named = shards()
    Path(f"{bad}.bin").write_bytes(b"damaged")
    with pytest.raises(UserError, match="--drop-shard"):
        go_on(run, 11)
    in_process("fork", run.root, "--at", 10, "--output", tmp_path / "fork", "--drop-shard", bad)
    assert f"drops {bad}" in in_process("change", run.root, "--drop-shard", bad)
    go_on(run, 11)
    assert shards() == named
    assert batches(run, 11) == batches(RunDirectory(tmp_path / "fork"), 11)
    assert "--drop-shard" in in_process("report", run.root)
    (change,) = json.loads(outlast("report", run.root, "--json").stdout)["changes"]
    assert change["dropped"] == [bad]


def test_a_drop_holds_when_the_data_moves_without_that_shard(tmp_path, data):
    run = begin(tmp_path / "run", data / "a")
    in_process("change", run.root, "--drop-shard", data / "a/2")
    before = batches(run, 11)
    for file in data.glob("a/2.*"):
        file.unlink()
    go_on(run, 11, f"data.paths={data.rename(tmp_path / 'moved')}/a")
    assert batches(run, 11) == before


def test_a_sources_only_shard_goes_together_with_its_source(tmp_path, data):
    run, drop = begin(tmp_path / "run", data / "a", data / "single"), data / "single"
    said = in_process("change", run.root, "--drop-shard", drop, status=2)
    assert "single would have no shard left" in said
    in_process("change", run.root, "--drop-shard", drop, f"data.paths={data}/a")
    back = in_process("change", run.root, "--from", 20, f"data.paths={drop}", status=2)
    assert "from step 20, single would have no shard left" in back
    for file in data.glob("single.*"):
        file.unlink()
    shutil.rmtree(run.cache, ignore_errors=True)
    go_on(run, 11)
    assert {each[0] for batch in batches(run, 11).values() for each in batch} == {"a"}


def test_a_request_that_cannot_be_met_says_why_and_changes_nothing(tmp_path, data):
    run = begin(tmp_path / "run", data / "a")
    for arguments, words in [
        ([data / "b/1"], f"Did you mean {data}/a/1?"),
        ([data / "a"], "`outlast batch` names"),
        ([data / "a/1", "--from", 10], "`outlast rewind` first"),
        ([data / "a/1", "checkpoint.keep=4"], "a command of its own"),
    ]:
        assert words in in_process("change", run.root, "--drop-shard", *arguments, status=2)
    assert read_state(run.journal).edits == []
