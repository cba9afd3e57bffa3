import os
import shutil
from collections import Counter
from functools import lru_cache
from pathlib import Path

import numpy as np
import psutil
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from outlast.run.data import check_data
from outlast.run.errors import UserError
from outlast.run.schedule import TrainingSchedule
from outlast.run.schedule.validation import validation_sets
from outlast.train.data import epochs as epoch_indexes
from outlast.train.data import shuffled, source
from outlast.train.data.corpus import Corpus, build_indexes
from outlast.train.data.held_out import HeldOutReader
from support.shards import data_settings, documents, numbered, prepared, recorded

WIDE = ("model.vocab=100000", "train.seq_len=8", "data.tokenizer=someone/theirs")


def megatron_shard(prefix, documents, dtype=np.int32, sentences=1):
    """As Megatron-LM's preprocess_data.py writes it."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        builder.add_document(document, [len(s) for s in np.array_split(document, sentences)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def counting(prefix, first, documents=40):
    """Ten tokens to a document, and no token twice."""
    return megatron_shard(prefix, np.arange(first, first + 10 * documents).reshape(-1, 10))


def corpus_of(settings):
    build(settings)
    return Corpus(settings, recorded(settings).catalogue(settings))


def held_out_of(settings):
    (held_out,) = validation_sets(TrainingSchedule(settings), recorded(settings), 1)
    return HeldOutReader(held_out, settings, settings.data.validation_sequences)


def build(settings):
    """Gives whether any index had to be built."""
    announced = []
    build_indexes(settings, recorded(settings).catalogue(settings), announced.append)
    return bool(announced)


def samples(corpus, count, first=0):
    return [corpus.sample(index).tolist() for index in range(first, first + count)]


@pytest.fixture
def stored(monkeypatch):
    """Small sources get indexes on disk, as large ones do."""
    monkeypatch.setattr(epoch_indexes, "SMALL_INDEX", 0)


def test_the_sample_is_the_packaged_text(tmp_path):
    settings = data_settings(tmp_path, ["sample"])
    corpus = corpus_of(settings)
    held_out = held_out_of(settings)
    assert (corpus.end_of_text, held_out.sequences) == (256, 32)
    text = (Path(__file__).parents[3] / "configs/sample.txt").read_bytes()
    for sample in (*map(corpus.sample, range(20)), held_out.sample(31)):
        assert (sample.dtype, sample.shape) == (np.int64, (65,))
        for piece in np.split(sample, np.flatnonzero(sample == 256)):
            assert bytes(piece[piece < 256].tolist()) in text


def test_prepare_writes_the_bytes_that_megatron_writes(tmp_path):
    ours = prepared(tmp_path / "ours", numbered("w", 20_000))
    theirs = megatron_shard(tmp_path / "theirs", documents(ours), np.uint16)
    for suffix in (".bin", ".idx"):
        assert Path(ours + suffix).read_bytes() == Path(theirs + suffix).read_bytes()


@pytest.mark.parametrize("seq_len", [1, 5, 64])
def test_sequences_are_the_ones_that_megatron_reads(tmp_path, seq_len):
    lengths = np.random.default_rng(0).integers(1, 20, 60)
    texts = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
    prefix = megatron_shard(tmp_path / "web", texts, np.uint16, sentences=2)
    (shard,) = recorded(data_settings(tmp_path, [prefix], "data.validation_fraction=0")).shards
    index = shuffled.build_index(shard, seq_len, seed=3)
    ours = shuffled.ShuffledShard(shard, seq_len, lambda start, count: index[start:][:count])
    theirs = shuffled.megatron_dataset(shard, seq_len, seed=3)
    for number in range(shard.sequences(seq_len)):
        item = theirs[number]
        assert ours.sequence(number).tolist() == [item["tokens"][0], *item["labels"]]


def test_an_epoch_reads_each_token_once_and_none_that_is_held_out(tmp_path):
    for number in range(3):
        counting(tmp_path / f"web-{number}", 1000 * number)
    megatron_shard(tmp_path / "web-too-short", [[5000, 5001]])
    paths = [f"{tmp_path}/web-*"]
    settings = data_settings(tmp_path, paths, *WIDE, "data.validation_fraction=0.1")
    corpus = corpus_of(settings)
    per_epoch = 3 * (359 // 8)
    epochs = [samples(corpus, per_epoch, epoch * per_epoch) for epoch in range(2)]
    for epoch in epochs:
        labels = [token for sample in epoch for token in sample[1:]]
        assert len(set(labels)) == len(labels)
        assert max(token % 1000 for token in labels) == 359
        assert {sample[0] // 1000 for sample in epoch[:15]} == {0, 1, 2}
    assert sorted(epochs[0]) != sorted(epochs[1])

    reader = held_out_of(settings)
    assert reader.sequences == 119 // 8
    held_out = [t for n in range(14) for t in reader.sample(n)[1:].tolist()]
    assert len(set(held_out)) == 14 * 8
    assert min(token % 1000 for token in held_out) == 360


def test_only_the_seed_and_the_data_decide_the_order(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    web, code = counting(tmp_path / "a/web", 0), counting(tmp_path / "a/code", 1000, 9)

    def order(paths, *overrides):
        return samples(corpus_of(data_settings(tmp_path, paths, *WIDE, *overrides)), 400)

    first = order([3, web, 1, code], "train.steps=25")
    assert Counter(sample[0] // 1000 for sample in first) == {0: 300, 1: 100}
    assert order([3, web, 1, code], "run.seed=2") != first
    monkeypatch.setattr(epoch_indexes, "SMALL_INDEX", 0)
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b")
    longer = ("train.steps=40", "train.global_batch=32", "cluster.nodes=2")
    assert order([0.75, f"{moved}/web", 0.25, f"{moved}/code"], *longer) == first


def test_the_order_is_the_one_that_existing_runs_were_started_with(tmp_path):
    corpus = corpus_of(data_settings(tmp_path, [counting(tmp_path / "web", 0)], *WIDE))
    assert [sample[0] for sample in samples(corpus, 6, first=46)] == [330, 252, 104, 268, 6, 16]


def test_indexes_are_built_once_and_extended_without_change(tmp_path, stored, monkeypatch):
    paths, cache = [counting(tmp_path / "web", 0)], f"data.cache={tmp_path}/shared"
    short, longer = (
        data_settings(tmp_path, paths, *WIDE, cache, f"train.steps={steps}") for steps in (3, 6)
    )
    assert build(short)
    (first,) = (tmp_path / "shared").iterdir()
    before = first.stat()
    assert not build(short)
    assert build(longer)
    assert (first.stat().st_ino, first.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)

    monkeypatch.delattr(epoch_indexes, "build_index")
    another_run = data_settings(tmp_path / "other", paths, *WIDE, cache, "train.steps=6")
    assert samples(corpus_of(another_run), 96) == samples(corpus_of(longer), 96)
    os.truncate(first, 8)
    monkeypatch.setattr(epoch_indexes, "build_index", shuffled.build_index, raising=False)
    assert build(short)


def test_an_interrupted_build_does_not_count(tmp_path, stored, monkeypatch):
    paths = [[counting(tmp_path / "a", 0), counting(tmp_path / "b", 1000)]]
    settings = data_settings(tmp_path, paths, *WIDE, "train.steps=1")
    one_shard = iter([epoch_indexes.build_index])
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="StopIteration"):
        patch.setattr(epoch_indexes, "build_index", lambda *arguments: next(one_shard)(*arguments))
        build(settings)
    assert not list((tmp_path / "run/cache/indexes").iterdir())


def swap_two_tokens(path):
    with Path(path).open("r+b") as file:
        file.seek(400)
        first, second = file.read(4), file.read(4)
        file.seek(400)
        file.write(second + first)


@pytest.mark.parametrize("opened", [corpus_of, held_out_of])
@pytest.mark.parametrize("was_open", [False, True])
@pytest.mark.parametrize(
    ("suffix", "damage"),
    [(".bin", swap_two_tokens), (".idx", swap_two_tokens), (".bin", lambda p: os.truncate(p, 8))],
)
def test_a_rank_never_reads_a_file_that_was_written_to(tmp_path, suffix, damage, was_open, opened):
    web = counting(tmp_path / "web", 0)
    reader = opened(data_settings(tmp_path, [web], *WIDE, "data.validation_fraction=0.1"))
    if was_open:
        reader.sample(0)
    before = Path(web + suffix).stat()
    damage(web + suffix)
    os.utime(web + suffix, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=f"{web}{suffix} has changed"):
        reader.sample(0)


def test_a_rank_keeps_the_old_tokens_of_a_replaced_file_until_it_opens_it_again(tmp_path):
    web = counting(tmp_path / "web", 0)
    corpus = corpus_of(data_settings(tmp_path, [web], *WIDE))
    epoch = samples(corpus, 49)
    Path(f"{web}.bin").touch()
    assert samples(corpus, 49) == epoch
    Path(counting(tmp_path / "new", 1000) + ".bin").replace(f"{web}.bin")
    assert samples(corpus, 49) == epoch
    with pytest.raises(UserError, match=f"{web}.bin has changed"):
        corpus.sample(49)


def test_a_shared_index_is_not_used_for_other_documents_that_look_alike(
    tmp_path, stored, monkeypatch
):
    monkeypatch.setattr("outlast.run.data.shard._WINDOW_TOKENS", 4)
    given, identities = {}, set()
    for name, lengths in (("a", [10] * 40), ("b", [10] * 20 + [3, 17] * 10)):
        texts = np.split(np.arange(400), np.cumsum(lengths)[:-1])
        paths = [megatron_shard(tmp_path / name, texts)]
        for cache in ("shared", f"own-{name}"):
            settings = data_settings(
                tmp_path, paths, *WIDE, f"data.cache={tmp_path}/{cache}", "train.steps=3"
            )
            given[name, cache] = samples(corpus_of(settings), 48)
        identities.add(check_data(settings))
    assert len(identities) == 1
    assert given["b", "shared"] == given["b", "own-b"] != given["a", "shared"]


@pytest.mark.parametrize("token", [100_000, -1])
def test_a_token_outside_the_vocabulary_is_reported_with_its_file(tmp_path, token):
    tokens = np.ones((600, 1000), np.int32)
    tokens[100, 500] = token  # between the windows that the check before the start reads
    paths = [megatron_shard(tmp_path / "web", tokens)]
    corpus = corpus_of(data_settings(tmp_path, paths, *WIDE, "train.seq_len=4096"))
    with pytest.raises(UserError, match=rf"web\.bin holds token {token}, which is outside"):
        samples(corpus, 150)


def test_megatrons_own_files_give_their_end_of_text(tmp_path):
    closed = [[n, n + 1, n + 2, 99] for n in range(30)]
    paths = [megatron_shard(tmp_path / "closed", closed, np.uint16, sentences=2)]
    masked = (*WIDE, "train.mask_documents=true")
    assert corpus_of(data_settings(tmp_path, paths, *masked)).end_of_text == 99
    with pytest.raises(UserError, match="--append-eod"):
        check_data(data_settings(tmp_path, [counting(tmp_path / "open", 0)], *masked))
    with pytest.raises(UserError, match="holds token 99, which is outside"):
        check_data(data_settings(tmp_path, paths, *WIDE, "model.vocab=64"))


def test_many_shards_keep_few_files_open_and_none_mapped(tmp_path, stored, monkeypatch):
    monkeypatch.setattr(source, "_open", lru_cache(16)(source._open.__wrapped__))
    for number in range(200):
        counting(tmp_path / f"web-{number}", 20 * number, documents=2)
    settings = data_settings(tmp_path, [f"{tmp_path}/web-*"], *WIDE, "train.steps=25")
    before = psutil.Process().num_fds()
    corpus = corpus_of(settings)
    assert psutil.Process().num_fds() <= before
    assert len({sample[0] // 20 for sample in samples(corpus, 400)}) == 200
    assert psutil.Process().num_fds() <= before + 3 * 16
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
