import json

import pytest

from outlast.run.data import load_tokenizer, tokenizer_files
from outlast.run.errors import UserError

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "hello", "size", "end"),
    [
        ("bytes", list(b"Hello world"), 257, 256),
        (GPT2, [15496, 995], 50257, 50256),
        (SMOL, [19556, 905], 49152, 2),
    ],
)
def test_text_becomes_the_known_tokens_and_comes_back(name, hello, size, end):
    tokenizer = load_tokenizer(name)
    assert tokenizer.encode("Hello world") == hello
    assert (tokenizer.vocabulary.size, tokenizer.vocabulary.end_of_text) == (size, end)
    text = "naïve 日本語 🙂\r\n\tx"
    assert tokenizer.decode([*tokenizer.encode(text), end, size + 3]) == text


def test_a_tokenizer_file_does_not_get_to_cut_or_pad_documents(tmp_path):
    content = json.loads(tokenizer_files(GPT2)["tokenizer.json"].read_bytes())
    content["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    content["padding"] = {
        "strategy": {"Fixed": 4},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "!",
    }
    (tmp_path / "mine.json").write_text(json.dumps(content))
    _, lengths = load_tokenizer(str(tmp_path / "mine.json")).encode_documents(["a", " a" * 9])
    assert lengths.tolist() == [2, 10]


def test_the_end_of_text_can_be_chosen():
    assert load_tokenizer(SMOL, "<|endoftext|>").vocabulary.end_of_text == 0
    with pytest.raises(UserError, match="has no token <none>"):
        load_tokenizer(SMOL, "<none>")


def test_files_are_those_that_an_exported_model_needs():
    assert tokenizer_files("bytes") == {}
    assert {"tokenizer.json", "tokenizer_config.json"} <= tokenizer_files(SMOL).keys()
    assert "config.json" not in tokenizer_files(SMOL)


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(UserError, match=r"tokenizer\.json does not exist"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="not a tokenizer that loads"):
        load_tokenizer(str(tmp_path))
