import random
from collections import defaultdict

import pytest

from outlast.run.journal.events import Changed, Skipped
from outlast.run.schedule import TrainingSchedule
from outlast.train.data.corpus import Corpus
from outlast.train.data.showing import BETWEEN_DOCUMENTS, read_batch
from outlast.train.data.stream import Stream
from support.shards import data_settings, numbered, prepared, recorded

SMALL = ("train={steps: 30, seq_len: 16, global_batch: 4, micro_batch: 1}",)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {name: prepared(folder / name, numbered(name, 40)) for name in "abc"}


@pytest.mark.parametrize("seed", range(3))
def test_no_source_repeats_or_skips_a_sample_however_the_blend_changes(tmp_path, sources, seed):
    generator = random.Random(seed)

    def blend():
        chosen = generator.sample(sorted(sources), generator.randint(1, 3))
        return [[generator.randint(1, 5), sources[name]] for name in chosen]

    edits = [
        Changed(step, {"data.paths": blend(), "train.global_batch": generator.randint(1, 9)})
        for step in generator.sample(range(2, 30), 5)
    ]
    schedule = TrainingSchedule(data_settings(tmp_path, blend(), *SMALL), edits)
    record = recorded(schedule.base, edits)
    stream, given = Stream(schedule, announce=print), defaultdict(list)
    for step in range(1, 31):
        allowed = {source.path[0] for source in schedule.at(step).data.paths}
        for index in schedule.samples(step):
            name = stream.origin(index)[0]
            assert sources[name] in allowed
            given[name].append(stream.sample(index).tolist())
    assert len(given) > 1
    for name, samples in given.items():
        alone = data_settings(tmp_path, [sources[name]], *SMALL)
        corpus = Corpus(alone, record.catalogue(alone))
        assert samples == [corpus.sample(index).tolist() for index in range(len(samples))]


def test_the_first_batch_of_a_new_blend_can_be_skipped(tmp_path, sources):
    change = Changed(5, {"data.paths": [sources["b"]]})
    schedule = TrainingSchedule(data_settings(tmp_path, [sources["a"]], *SMALL), [change])
    record = recorded(schedule.base, [change])
    assert read_batch(schedule.edited(Skipped(5, 5)), record, 5) == read_batch(schedule, record, 6)


def test_a_batch_is_shown_with_its_sources_and_the_ends_of_documents(tmp_path, sources):
    settings = data_settings(tmp_path, [sources["a"], sources["b"]], *SMALL)
    batch = read_batch(TrainingSchedule(settings), recorded(settings), 2)
    assert {each.source for each in batch} == {"a", "b"}
    for each in batch:
        assert each.shard == sources[each.source]
        assert each.source in each.text
        assert list(map(ord, each.text.replace(BETWEEN_DOCUMENTS, chr(256)))) == each.tokens
