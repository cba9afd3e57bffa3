"""Token by token: whatever changes, a source repeats nothing until its epoch has ended."""

import random
from collections import defaultdict
from itertools import pairwise

import msgspec
import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from outlast.run.data.order import permute, unpermute
from outlast.run.journal.events import Changed
from outlast.run.schedule import TrainingSchedule
from outlast.train.data import epochs
from outlast.train.data.corpus import Corpus
from outlast.train.data.stream import Stream
from support.shards import data_settings, recorded

END = 0
SHARDS = 3
WIDE = ("model.vocab=10000000", "data.tokenizer=someone/theirs", "data.validation_fraction=0.1")


def document_of(token):
    return token // 1000


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each source's glob, and the tokens that it may train on. No token but END comes twice."""
    folder, generator, found = tmp_path_factory.mktemp("sources"), random.Random(0), {}
    for number, name in enumerate("ab"):
        tokens = set()
        for shard in range(1 + number * SHARDS, 1 + (number + 1) * SHARDS):
            builder = IndexedDatasetBuilder(f"{folder}/{name}-{shard}.bin", np.int32)
            for index in range(20):
                first = shard * 100_000 + index * 1000
                document = range(first, first + generator.choice([1, 3, 9, 40, 150]))
                builder.add_document([*document, END], [len(document) + 1])
                tokens |= set(document if index < 18 else ())
            builder.finalize(f"{folder}/{name}-{shard}.idx")
        found[name] = f"{folder}/{name}-*", tokens
    return found


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000])
def test_a_shuffle_can_be_undone(size):
    places = unpermute(range(size), size, seed=7).tolist()
    assert [permute(place, size, 7) for place in places] == list(range(size))


@pytest.mark.parametrize("seed", range(8))
def test_each_length_goes_on_with_unseen_text(tmp_path, sources, monkeypatch, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(epochs, "SMALL_INDEX", [0, 100_000][seed % 2])

    def blend():
        chosen = generator.sample(sorted(sources), generator.choice([1, 2, 2]))
        return [
            {"path": sources[n][0], "weight": generator.randint(1, 3), "name": n} for n in chosen
        ]

    lengths = [8, 12, 16, 16, 32, 5, 24][: 3 + seed]
    edits = [
        Changed(9 * stage + 1, {"train.seq_len": length, "data.paths": blend()})
        for stage, length in enumerate(lengths, 1)
    ]
    size = "train={steps: 400, seq_len: 4, global_batch: 4, micro_batch: 1}"
    schedule = TrainingSchedule(data_settings(tmp_path, blend(), *WIDE, size), edits)
    recorded(schedule.base, edits)
    Stream(schedule, announce=print)
    assert bool(list(tmp_path.rglob("*-rest.v1"))) == (seed % 2 == 0)
    stream, inputs = Stream(schedule), defaultdict(lambda: defaultdict(list))
    for step in range(1, 401):
        for index in schedule.samples(step):
            sample, (name, position, _) = stream.sample(index).tolist(), stream.origin(index)
            assert len(sample) == schedule.at(step).train.seq_len + 1
            for token, following in pairwise(sample):
                assert END in (token, following) or (
                    document_of(token) == document_of(following) and token < following
                )
            epoch = stream.corpus_at(step)._by_name[name]._pass_at(position)[0].epoch
            inputs[name][epoch] += [token for token in sample[:-1] if token != END]
    assert max(map(len, inputs.values())) > 1
    for name, by_epoch in inputs.items():
        assert list(by_epoch) == list(range(len(by_epoch)))
        for epoch, tokens in by_epoch.items():
            assert len(set(tokens)) == len(tokens)
            assert set(tokens) <= sources[name][1]  # nothing that is held out
            if epoch + 1 in by_epoch:
                # Each cut leaves less than a sequence in a shard, and a few joints become END.
                assert len(sources[name][1]) - len(tokens) < SHARDS * sum(lengths)


def test_with_lengths_that_fit_no_token_is_lost(tmp_path, sources):
    size = ("train={seq_len: 16, global_batch: 4, micro_batch: 1}", *WIDE)
    long = data_settings(tmp_path, [sources["a"][0]], *size)
    short = data_settings(tmp_path, [sources["a"][0]], *size, "train.seq_len=8")
    catalogue = recorded(long).catalogue(long)
    before, total = Corpus(long, catalogue), catalogue.sources[0].sequences(16)
    after = Corpus(short, catalogue, before.taken_after(30))
    unread = [token for index in range(30, total) for token in before.sample(index)[:-1]]
    read = [token for index in range(2 * (total - 30)) for token in after.sample(index)[:-1]]
    assert sorted(read) == sorted(unread)
    assert after.epochs(2 * (total - 30)) == {"a": 1}


def test_a_dropped_shard_leaves_the_others_in_their_places(tmp_path, sources):
    size = ("train={seq_len: 8, global_batch: 4, micro_batch: 1}", *WIDE)
    settings = data_settings(tmp_path, [sources["a"][0]], *size)
    whole = recorded(settings).catalogue(settings)
    (source,) = whole.sources
    gone = source.shards[1]
    source = msgspec.structs.replace(source, dropped=frozenset([gone.identity]))
    catalogue, total = msgspec.structs.replace(whole, sources=[source]), source.sequences(8)
    before = Corpus(settings, whole)
    after = Corpus(settings, catalogue, before.taken_after(50))
    unread = {
        i - 50: before.sample(i).tolist() for i in range(50, total) if before.origin(i)[2] != gone
    }
    read = [after.sample(index).tolist() for index in range(len(unread))]
    assert sorted(read) == sorted(unread.values())
    assert all(unread.get(index, sample) == sample for index, sample in enumerate(read))
    assert gone not in [after.origin(index)[2] for index in range(3 * total)]

    shorter = data_settings(tmp_path, [sources["a"][0]], *size, "train.seq_len=4")
    last = Corpus(shorter, catalogue, after.taken_after(20))
    tokens = [token for index in range(2 * len(read[20:])) for token in last.sample(index)[:-1]]
    assert sorted(tokens) == sorted(token for sample in read[20:] for token in sample[:-1])
