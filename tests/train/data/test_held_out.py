"""Which sets a run validates on, and which of their tokens are read."""

import pytest

from outlast.run.data import check_data
from outlast.run.journal.events import Changed
from outlast.run.schedule import TrainingSchedule
from outlast.run.schedule.validation import validation_sets
from outlast.train.data.held_out import PADDING, HeldOutReader
from support.shards import data_settings, documents, numbered, prepared, recorded


def source(path, weight, name=None):
    return {"path": [str(path)], "weight": weight, "name": name}


def sets_at(settings, step, blends):
    edits = [Changed(first, {"data.paths": paths}) for first, paths in blends.items()]
    found = validation_sets(TrainingSchedule(settings, edits), recorded(settings, edits), step)
    return {each.name: each for each in found}


def sequences(reader):
    return [reader.sample(index).tolist() for index in range(reader.sequences)]


@pytest.fixture
def shards(tmp_path):
    return {name: prepared(tmp_path / name, numbered(name, 300)) for name in "abcv"}


@pytest.mark.parametrize("seq_len", [1, 2, 7, 8, 29, 30, 31, 500])
def test_every_token_but_the_first_is_a_label_once(tmp_path, shards, seq_len):
    for number, texts in enumerate([["abcdefgh", "ij"], ["k"], ["lmnopqrs", "tuvwxyz"]]):
        prepared(tmp_path / "small" / str(number), texts)
    paths = [source(shards["a"], 1), source(tmp_path / "small", 0)]
    settings = data_settings(tmp_path, paths, f"train.seq_len={seq_len}")
    check_data(settings)
    small = sets_at(settings, 1, {})["small"]
    text = [token for shard in small.shards for each in documents(shard.prefix) for token in each]
    read = sequences(reader := HeldOutReader(small, settings))
    assert [t for each in read for t in each[1:] if t != PADDING] == text[1:]
    assert [t for each in read for t in each[:-1]][:30] == text[:-1]
    assert (reader.tokens, reader.sequences) == (30, -(-30 // seq_len))


def test_a_validation_set_stays_through_changes_and_one_that_was_trained_on_is_never_whole(
    tmp_path, shards
):
    a, b, c, v = shards.values()
    settings = data_settings(tmp_path, [source(a, 1), source(v, 0)])
    blends = {
        10: [source(a, 0), source(b, 1)],
        20: [source(b, 1)],
        30: [source(b, 1), source(v, 0, "renamed")],
        40: [source(b, 1), source(v, 1)],
        50: [source(b, 1), source(c, 0)],
    }
    assert [
        {name: each.is_whole for name, each in sets_at(settings, step, blends).items()}
        for step in (9, 10, 20, 30, 40, 50)
    ] == [
        {"a": False, "v": True},
        {"a": False, "b": False, "v": True},
        {"b": False, "v": True},
        {"b": False, "renamed": True},
        {"b": False, "v": False},
        {"b": False, "c": True},
    ]
    assert sets_at(settings, 1, {1: [source(b, 1)]}).keys() == {"b", "v"}


def test_a_set_that_a_glob_also_trains_on_gives_only_its_held_out_documents(tmp_path, shards):
    settings = data_settings(tmp_path, [source(tmp_path / "?", 1), source(shards["v"], 0)])
    assert sets_at(settings, 1, {})["v"].tokens == sum(map(len, documents(shards["v"])[-3:])) - 1


def test_a_dropped_shard_is_not_read_and_the_other_sequences_stay(tmp_path, shards):
    settings = data_settings(tmp_path, [f"{tmp_path}/?"], "data.validation_fraction=0.5")
    schedule, record = TrainingSchedule(settings), recorded(settings)
    (before,) = validation_sets(schedule, record, 1)
    every = sequences(HeldOutReader(before, settings, 12))
    (dropped,) = (shard for shard in record.shards if shard.prefix == shards["b"])
    dropped.files[0].unlink()
    (after,) = validation_sets(schedule, record.with_dropped({dropped.identity}), 1)
    kept = sequences(HeldOutReader(after, settings, 12))
    assert kept == [each for each in every if ord("b") not in each] and 0 < len(kept) < 12
    labels = [t for each in sequences(HeldOutReader(after, settings)) for t in each[1:]]
    assert len(labels) - labels.count(PADDING) == after.tokens < before.tokens


def test_the_conditions_differ_with_whatever_else_than_the_weights_moves_a_loss(tmp_path, shards):
    def conditions(*overrides, paths="?", most=12, dropped=""):
        given = ["data.validation_fraction=0.5", *overrides]
        settings = data_settings(tmp_path, [f"{tmp_path}/{paths}"], *given)
        record = recorded(settings)
        gone = {shard.identity for shard in record.shards if shard.prefix == dropped}
        (held_out,) = validation_sets(TrainingSchedule(settings), record.with_dropped(gone), 1)
        return HeldOutReader(held_out, settings, most).conditions

    assert conditions() == conditions("run.seed=5", "train.global_batch=32")
    others = ["train.seq_len=8", "train.mask_documents=true", "data.validation_fraction=0.4"]
    every = [conditions(), conditions(most=11), conditions(dropped=shards["b"])]
    every += [conditions(paths="a"), conditions(paths="b"), *map(conditions, others)]
    assert len(set(every)) == len(every)
