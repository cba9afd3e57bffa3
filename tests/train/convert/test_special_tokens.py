"""A run's data decides whether `sample` and the export's tokenizer put BOS before a text."""

import shutil
from pathlib import Path
from unittest.mock import patch

import msgspec
import pytest
import tokenizers
import torch

from outlast.run.data import check_data, load_tokenizer, sample
from outlast.run.data.record import DataRecord
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal.state import RunState
from outlast.run.schedule.data import check_run_data
from outlast.train.convert.special_tokens import SpecialTokens
from support import one_rank  # noqa: F401 (it adapts Megatron, which `sampling` imports)
from support.in_process import outlast
from support.pretrained import (
    BEGIN,
    END,
    END_OF_TURN,
    prepare,
    prepare_as_released,
    read,
    stopped_at_step_1,
    write,
    write_source,
    write_tokenizer,
)
from support.scripted_run import ScriptedRun
from support.shards import data_settings, documents, numbered

TEXTS = numbered("w", 50)


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source")


@pytest.fixture
def data(tmp_path, source):
    """Makes each kind of data with the source's tokenizer, which adds BOS."""

    def without_note(prefix):
        Path(f"{prefix}.meta.json").unlink()
        return prefix

    makers = {
        "sample": lambda _: "sample",
        "new": lambda at: prepare(at, TEXTS, source),
        "released": lambda at: prepare_as_released(at, TEXTS[1:], source),
        "no-bos": lambda at: prepare(at, TEXTS[2:], source, bos=False),
        "megatron-bos": lambda at: without_note(prepare(at, TEXTS[3:], source)),
        "megatron": lambda at: without_note(prepare(at, TEXTS[4:], source, bos=False)),
    }
    (tmp_path / "data").mkdir()
    return lambda *kinds: [makers[kind](tmp_path / "data" / kind) for kind in kinds]


def exported_tokens(run, output):
    outlast("export", run.root, "--output", output)
    engine = tokenizers.Tokenizer.from_file(str(output / "tokenizer.json"))
    return (engine.compile() if hasattr(engine, "compile") else engine).encode("a").ids


def sampled(run, draws):
    """The model's first input and the text that is printed, if the model draws these tokens."""
    from outlast.train.convert import sampling

    special, inputs = SpecialTokens.of(run.read_settings(), pytest.fail), []

    def logits(_, tokens):
        inputs.append(tokens)
        return torch.eye(264)[draws[len(inputs) - 1]]

    options = {"window": 64, "count": len(draws), "temperature": 0, "seed": 1}
    with patch.object(sampling, "_next_logits", logits):
        pieces = sampling.continue_text(
            None, special.tokenizer, "a", stops=special.stops, **options
        )
        text = "".join(pieces)
    return inputs[0], text


@pytest.mark.parametrize("start", ["data.tokenizer", "model.init_from"])
@pytest.mark.parametrize(
    ("kinds", "begin"),
    [
        (["sample"], [BEGIN]),
        (["new", "megatron-bos"], [BEGIN]),
        (["megatron-bos"], [BEGIN]),
        (["megatron"], []),
        (["released"], []),
        (["sample", "released", "no-bos"], []),
    ],
)
def test_data_sample_and_export_agree(tmp_path, source, data, start, kinds, begin):
    run = stopped_at_step_1(data_settings(tmp_path, data(*kinds), f"{start}={source}"))
    for shard in DataRecord.read(run).shards:
        assert {each[0] == BEGIN for each in documents(shard.prefix)} == {bool(begin)}
    for gone in (source, tmp_path / "data", run.cache):
        shutil.rmtree(gone, ignore_errors=True)
    moved = RunDirectory(run.root.rename(tmp_path / "moved"))
    assert exported_tokens(moved, tmp_path / "out") == [*begin, ord("a")]
    assert sampled(moved, [END])[0] == [*begin, ord("a")]


def test_bos_that_was_asked_for_is_added_by_the_export(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "plain", adds_bos=False, add_bos_token=False)
    web = prepare(tmp_path / "web", TEXTS, tokenizer, bos=True)
    run = stopped_at_step_1(data_settings(tmp_path, [web], f"data.tokenizer={tokenizer}"))
    assert exported_tokens(run, tmp_path / "out") == [BEGIN, ord("a")]
    assert read(tmp_path / "out" / "tokenizer_config.json")["add_bos_token"] is True


def test_a_tokenizer_that_cannot_have_made_the_data_is_not_exported(tmp_path, data):
    run = stopped_at_step_1(data_settings(tmp_path, data("megatron-bos")))
    assert "has no tokenizer" in outlast("export", run.root, "--output", tmp_path / "out").stderr
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]
    assert "not made with data.tokenizer=bytes" in outlast("sample", run.root, "a", status=2).stderr


def test_a_chosen_end_of_text_is_the_exports_in_every_file(tmp_path, source):
    write(source / "special_tokens_map.json", {"eos_token": {"content": "<|end_of_text|>"}})
    web = prepare(tmp_path / "web", TEXTS, source, "<|eot|>")
    run = stopped_at_step_1(data_settings(tmp_path, [web], f"data.tokenizer={source}"))
    outlast("export", run.root, "--output", out := tmp_path / "out")
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        assert read(out / name)["eos_token"] == "<|eot|>"
    assert read(out / "config.json")["eos_token_id"] == END_OF_TURN


def test_sample_stops_at_each_of_the_sources_stop_tokens(tmp_path, source):
    write(source / "generation_config.json", {"eos_token_id": [END, END_OF_TURN]})
    run = stopped_at_step_1(data_settings(tmp_path, ["sample"], f"model.init_from={source}"))
    assert sampled(run, [ord("b"), END_OF_TURN, ord("c")])[1] == "b"


@pytest.mark.parametrize("other", ["released", "no-bos", "megatron"])
def test_a_blend_that_disagrees_is_refused_now_or_from_a_later_step(tmp_path, source, data, other):
    new, other = data("new", other)
    tokenizer = f"data.tokenizer={source}"
    with pytest.raises(UserError, match=rf"with BOS \(token {BEGIN}\) in {new}.bin, but with no"):
        check_data(data_settings(tmp_path, [new, other], tokenizer))
    run = stopped_at_step_1(data_settings(tmp_path, [other], tokenizer))
    assert "--no-bos" in outlast("change", run.root, f"data.paths={new}", status=2).stderr


def test_bos_that_is_the_end_of_text_cannot_be_masked_by(tmp_path, source):
    web = prepare(tmp_path / "web", TEXTS, source, "<s>")
    masking = [f"data.tokenizer={source}", "train.mask_documents=true"]
    with pytest.raises(UserError, match="begin and end with the same token"):
        check_data(data_settings(tmp_path, [web], *masking))


@pytest.mark.parametrize(
    ("kinds", "said"),
    [
        (["new"], []),
        (["released"], ["prepare the data again with --bos"]),
        (["released", "megatron-bos"], ["will put BOS (token 257) before a text"]),
    ],
)
def test_older_data_trains_and_the_run_says_how_it_differs(tmp_path, source, data, kinds, said):
    settings = data_settings(tmp_path, data(*kinds), f"model.init_from={source}")
    warnings = check_run_data(settings, RunState()).warnings
    assert all(words in warning for words, warning in zip(said, warnings, strict=True))


def test_another_tokenizer_than_the_sources_is_announced(tmp_path, source):
    content = read(write_tokenizer(other := tmp_path / "other") / "tokenizer.json")
    content["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    write(other / "tokenizer.json", content)
    web, start = prepare(tmp_path / "web", TEXTS, other), f"model.init_from={source}"
    with pytest.raises(UserError, match=f"needs it prepared with --tokenizer {source}"):
        check_data(data_settings(tmp_path, [web], start))
    stated = data_settings(tmp_path, [web], start, f"data.tokenizer={other}")
    (warning,) = check_run_data(stated, RunState()).warnings
    assert "other ids" in warning


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_released_run_on_the_packaged_text_goes_on_without_bos(tmp_path, source, has_cache):
    settings = data_settings(tmp_path, ["sample"], f"model.init_from={source}")
    released = load_tokenizer(str(source), bos=False, parse_special_tokens=True)
    with patch.object(sample, "_like_the_blend", return_value=released):
        run = stopped_at_step_1(settings)
    record = DataRecord.read(run)
    before = documents(record.shards[0].prefix)
    (run.root / "data.json").unlink()
    for added_since in (run.root / "init_from", run.cache):
        shutil.rmtree(added_since)
    if has_cache:
        run.cache.mkdir()
        catalogue = record.catalogue(settings)
        (run.cache / "catalogue-0.json").write_bytes(msgspec.json.encode(catalogue))

    assert exported_tokens(run, tmp_path / "out") == [ord("a")]
    assert read(tmp_path / "out" / "config.json")["max_position_embeddings"] == 8192
    outlast("fork", run.root, "--at", 1, "--output", tmp_path / "fork")
    for each in (run, run, RunDirectory(tmp_path / "fork")):
        ScriptedRun(each.read_settings()).end("stopped")
        assert documents(DataRecord.read(each).shards[0].prefix) == before
        shutil.rmtree(each.cache)
