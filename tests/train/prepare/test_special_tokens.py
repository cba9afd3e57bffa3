"""Which special tokens `prepare` puts into documents, and what it records of that."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from outlast.run.data import load_tokenizer
from outlast.run.data.catalogue import digest
from outlast.run.errors import UserError
from outlast.train.prepare.job import PrepareJob
from outlast.train.prepare.readers import ReadOptions
from outlast.train.prepare.tasks import stamp
from support.in_process import outlast
from support.pretrained import (
    BEGIN,
    END,
    END_OF_TURN,
    INDENT,
    prepare_as_released,
    read,
    write,
    write_tokenizer,
)
from support.shards import documents, write_jsonl

CASES = sorted(path.parent for path in Path(__file__).parent.glob("cases/*/expected.json"))
TEXT = "<s>a<|eot|>"
AS_TEXT = list(TEXT.encode())


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "web.jsonl", [TEXT])
    return write_tokenizer(tmp_path / "llama")


def prepare(*options, files=("web.jsonl",), status=0):
    arguments = ["--tokenizer", "llama", "--output", "web", *options]
    return outlast("prepare", *files, *arguments, status=status)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cases(case, tmp_path):
    shutil.copytree(case, tmp_path, dirs_exist_ok=True)
    expected = read("expected.json")
    outlast(*shlex.split(expected["command"])[1:])
    tokens = np.fromfile(expected["file"], expected["dtype"]).tolist()
    counts = expected["token_counts"]
    assert {token: tokens.count(int(token)) for token in counts} == counts


@pytest.mark.parametrize(
    ("adds_bos", "options", "expected"),
    [
        (True, [], [BEGIN, *AS_TEXT, END]),
        (False, [], [*AS_TEXT, END]),
        (True, ["--no-bos"], [*AS_TEXT, END]),
        (False, ["--bos"], [BEGIN, *AS_TEXT, END]),
        (True, ["--no-bos", "--parse-special-tokens"], [BEGIN, ord("a"), END_OF_TURN, END]),
    ],
)
def test_bos_follows_the_tokenizer_and_text_stays_text(tokenizer, adds_bos, options, expected):
    write_tokenizer(tokenizer, adds_bos)
    prepare(*options)
    assert documents("web") == [expected]


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "PreTrainedTokenizerFast"])
def test_add_bos_token_counts_for_the_classes_that_followed_it(tokenizer, kind, flag):
    write_tokenizer(tokenizer, adds_bos=not flag, add_bos_token=flag, tokenizer_class=kind)
    adds = flag if kind == "LlamaTokenizerFast" else not flag
    assert load_tokenizer(str(tokenizer)).vocabulary.begin_of_text == (BEGIN,) * adds


def test_the_note_says_how_the_data_was_made(tmp_path):
    assert f"begins with BOS (token {BEGIN}) and ends with token {END}" in prepare().stdout
    note = read("web.meta.json")
    assert note["tokenizer"]["begin_of_text"] == [BEGIN]
    assert note["tokenizer"]["parses_special_tokens"] is False
    assert note["made"]["files"] == [str(tmp_path / "web.jsonl")]
    assert note["made"]["options"] == {"text_key": "text", "format": None, "text_unit": "file"}
    for other in ("--no-bos", "--parse-special-tokens"):
        assert "--overwrite" in prepare(other, status=2).stderr


def test_an_added_token_that_is_not_special_is_still_used(tokenizer):
    assert load_tokenizer(str(tokenizer)).encode("\t\t<pad>") == [INDENT, *b"<pad>"]


def test_the_end_of_text_is_special_even_if_the_file_does_not_say_so(tokenizer):
    content = read(tokenizer / "tokenizer.json")
    content["added_tokens"][0]["special"] = False
    write(tokenizer / "tokenizer.json", content)
    text = "<|end_of_text|>"
    assert load_tokenizer(str(tokenizer)).encode(f"{text}\t\t") == [*text.encode(), INDENT]


PIECES = ["<unk>", "</s>", "<", "/", "s", ">", "</", "s>"]
IDS = {piece: number for number, piece in enumerate(PIECES)}
MERGES = ["< /", "s >"]


@pytest.mark.parametrize(
    "model",
    [
        {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in PIECES]},
        {"type": "BPE", "vocab": IDS, "merges": [*MERGES, "</ s>"]},
        {"type": "BPE", "vocab": IDS, "merges": MERGES, "ignore_merges": True},
    ],
)
def test_nor_does_text_become_a_special_token_of_the_models_own(tmp_path, model):
    write(tmp_path / "own.json", {"version": "1.0", "added_tokens": [], "model": model})
    tokens, _ = load_tokenizer("own.json").encode_documents(["</s>"])
    assert [PIECES[token] for token in tokens] == ["</", "s>", "</s>"]


@pytest.mark.slow
def test_worker_processes_follow_the_same_rules(tmp_path):
    files = ["web.jsonl", write_jsonl(tmp_path / "more.jsonl", ["b"])]
    prepare("--workers=8", "--no-bos", "--parse-special-tokens", files=files)
    assert documents("web") == [[BEGIN, ord("a"), END_OF_TURN, END], [ord("b"), END]]


def test_the_released_rules_give_the_released_stamp(tokenizer, tmp_path):
    file = tmp_path / "web.jsonl"
    identity = (bytes(file), file.stat().st_size, file.stat().st_mtime_ns)
    for name in ("bytes", str(tokenizer)):
        used = load_tokenizer(name, bos=False, parse_special_tokens=True).vocabulary
        assert stamp(file, used, ReadOptions()) == digest(identity, used.digest, END, ReadOptions())


@pytest.mark.parametrize("adds_bos", [True, False])
def test_work_interrupted_under_the_released_rules_is_done_again(tokenizer, tmp_path, adds_bos):
    write_tokenizer(tokenizer, adds_bos)
    files = [tmp_path / "web.jsonl", write_jsonl(tmp_path / "more.jsonl", [None])]
    released = load_tokenizer(str(tokenizer), bos=False, parse_special_tokens=True)
    with pytest.raises(UserError, match="--skip-bad"):
        PrepareJob(files, "web", released, workers=1).run()
    write_jsonl(files[1], [TEXT])
    prepare(files=files)
    assert documents("web") == [[BEGIN] * adds_bos + [*AS_TEXT, END]] * 2


def test_a_finished_output_of_the_release_stays_until_another_is_asked_for(tokenizer, tmp_path):
    before = documents(prepare_as_released(tmp_path / "web", [TEXT], tokenizer))
    assert "An earlier version prepared it" in prepare().stdout
    prepare("--bos", status=2)
    assert documents("web") == before
    prepare("--overwrite")
    assert documents("web") == [[BEGIN, *AS_TEXT, END]]


def test_an_array_is_finished_by_the_rules_that_it_began_with(tokenizer, tmp_path):
    first = prepare_as_released(tmp_path / "web-00000-of-00002", [TEXT], tokenizer)
    files = [f"{first}.jsonl", "web.jsonl"]
    refusal = prepare("--part=1/2", files=files, status=2).stderr
    assert "--no-bos --parse-special-tokens" in refusal
    prepare("--part=1/2", "--no-bos", "--parse-special-tokens", files=files)
    assert documents("web-00001-of-00002") == documents(first)


def test_a_vocabulary_in_another_form_is_refused_with_the_way_out(tokenizer):
    (tokenizer / "tokenizer.json").rename(tokenizer / "vocab.json")
    assert "save_pretrained" in prepare(status=2).stderr
