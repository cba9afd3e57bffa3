import os
import shutil
from pathlib import Path

import pytest

from outlast.run.data import check_data, source_tokens, tokenizer_files
from outlast.run.errors import UserError
from support.shards import data_settings, numbered, prepared

GPT2 = "openai-community/gpt2"


@pytest.fixture
def web(tmp_path):
    return prepared(tmp_path / "data" / "web", numbered("w", 200))


def test_checking_the_sample_writes_nothing(tmp_path):
    settings = data_settings(tmp_path, ["sample"], "data.validate_every_steps=5")
    assert check_data(settings) == check_data(settings)
    (source,) = source_tokens(settings)
    assert (source.name, source.weight) == ("sample", 1)
    assert 370_000 < source.tokens < 385_000
    assert not list(tmp_path.iterdir())


def test_the_fingerprint_follows_contents_weights_and_split_but_not_paths(tmp_path, web):
    code = prepared(tmp_path / "data" / "code", numbered("c", 100))

    def fingerprint(paths, *overrides):
        return check_data(data_settings(tmp_path, paths, *overrides))

    first = fingerprint([0.7, web, 0.3, code])
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    assert fingerprint([7, f"{moved}/web", 3, f"{moved}/code"], "train.steps=9") == first
    assert fingerprint([0.7, web, 0.3, code], "data.validate_every_steps=0") == first
    assert fingerprint([0.6, web, 0.4, code]) != first
    assert fingerprint([0.7, web, 0.3, code], "data.validation_fraction=0.1") != first
    prepared(Path(code), numbered("d", 100))
    assert fingerprint([0.7, web, 0.3, code]) != first


def test_sources_get_names_shares_and_sizes(tmp_path):
    for prefix in ("a/train-0", "a/train-1", "b/train-0", "books/x/one"):
        prepared(tmp_path / prefix, ["x" * 99])
    paths = [f"{tmp_path}/a/train-*", f"{tmp_path}/b/train-*.bin", f"{tmp_path}/books"]
    assert source_tokens(data_settings(tmp_path, paths)) == [
        ("a/train", 0.5, 200),
        ("b/train", 0.25, 100),
        ("books", 0.25, 100),
    ]


@pytest.mark.parametrize(
    ("suffix", "size", "message"),
    [
        (".bin", None, "cannot read .*web.bin"),
        (".idx", None, "cannot read .*web.idx"),
        (".bin", 100, "web.bin is truncated"),
        (".idx", 100, "web.idx is truncated"),
        (".idx", 0, "web.idx is truncated"),
        (".meta.json", 9, "web.meta.json is damaged"),
    ],
)
def test_missing_and_truncated_files_are_named(tmp_path, web, suffix, size, message):
    if size is None:
        Path(web + suffix).unlink()
    else:
        os.truncate(web + suffix, size)
    with pytest.raises(UserError, match=message):
        check_data(data_settings(tmp_path, [web]))


@pytest.mark.parametrize(
    ("ending", "overrides", "message"),
    [
        (".jsonl", [], "not prepared data"),
        ("x", [], "nothing matches"),
        ("", ["train.seq_len=8192"], "too little data in web"),
        ("", ["model.vocab=256"], "must hold the 257 tokens"),
        ("", ["data.validate_every_steps=1", "data.validation_fraction=0"], "less than one seq"),
        ("", [f"data.tokenizer={GPT2}"], "Try data.tokenizer=bytes"),
    ],
)
def test_data_that_does_not_fit_the_settings_is_refused(tmp_path, web, ending, overrides, message):
    with pytest.raises(UserError, match=message):
        check_data(data_settings(tmp_path, [web + ending], *overrides))


def test_a_tokenizer_matches_by_its_vocabulary(tmp_path):
    web = prepared(tmp_path / "web", numbered("w", 200), GPT2)
    copy = tmp_path / "copy"
    copy.mkdir()
    shutil.copy(tokenizer_files(GPT2)["tokenizer.json"], copy)
    settings = [
        data_settings(tmp_path, [web], f"data.tokenizer={name}", "model.vocab=50304")
        for name in (GPT2, copy)
    ]
    assert check_data(settings[0]) == check_data(settings[1])
    with pytest.raises(UserError, match=r"Try model\.vocab=50304"):
        check_data(data_settings(tmp_path, [web], f"data.tokenizer={GPT2}"))
    with pytest.raises(UserError, match=f"Try data.tokenizer={GPT2}"):
        check_data(data_settings(tmp_path, [web]))


def test_a_job_array_must_have_finished(tmp_path):
    for number in (0, 2):
        prepared(tmp_path / "d" / f"web-0000{number}-of-00003", numbered("w", 50 + number))
    for path in ("d/web", "d/web*", "d"):
        with pytest.raises(UserError, match=r"web-00001-of-00003\.idx is missing"):
            check_data(data_settings(tmp_path, [f"{tmp_path}/{path}"]))
    on_purpose = check_data(data_settings(tmp_path, [f"{tmp_path}/d/web-0000[02]-*"]))

    settings = data_settings(tmp_path, [f"{tmp_path}/d/web"])
    (tmp_path / "d" / "web-00001-of-00003.partial").mkdir()
    with pytest.raises(UserError, match="has not finished"):
        check_data(settings)
    prepared(tmp_path / "d" / "web-00001-of-00003", numbered("w", 9))
    assert check_data(settings) != on_purpose
    prepared(tmp_path / "d" / "web-00000-of-00001", numbered("w", 9))
    with pytest.raises(UserError, match="prepared twice"):
        check_data(settings)
