"""The tokenizer.json format: its ids, the tokens that it adds to a text, and edits of those."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..pretrained.hf_config import read_object

Json = dict[str, Any]

_BYTES_END = "<|end_of_text|>"


class Outline(msgspec.Struct):
    """The part of a tokenizer.json that is quick to read: no vocabulary, and no merges."""

    added_tokens: list[Json] = []
    post_processor: Json | None = None


def read_outline(path: Path) -> Outline:
    return msgspec.json.decode(path.read_bytes(), type=Outline)


def token_text(entry: object) -> str | None:
    """Gives the text of a token that a config has as a string, or as an object with options."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def token_ids(tokenizer: Json) -> dict[str, int]:
    vocab = tokenizer["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram lists each token with its score
        vocab = {token: number for number, (token, _) in enumerate(vocab)}
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    return {**vocab, **added}


def shares_ids(path: Path, ids: Mapping[str, int]) -> bool:
    """Whether `ids` is that file's vocabulary, perhaps with more tokens or renamed added ones."""
    content = read_object(path)
    added = {token["id"] for token in content.get("added_tokens", ())}
    ordinary = {text: n for text, n in token_ids(content).items() if n not in added}
    return ordinary.items() <= ids.items()


def added_around(post_processor: Json | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Gives the tokens that the post-processor puts before a text, and those that it puts after."""
    before: list[int] = []
    after: list[int] = []
    for processor in _processors(post_processor):
        if "cls" in processor:  # BERT's and RoBERTa's
            before, after = [processor["cls"][1], *before], [*after, processor["sep"][1]]
        elif "single" in processor:
            pieces = processor["single"]
            text = next(n for n, piece in enumerate(pieces) if "Sequence" in piece)
            before = _ids_of(pieces[:text], processor) + before
            after = after + _ids_of(pieces[text + 1 :], processor)
    return tuple(before), tuple(after)


def adding(tokenizer: Json, before: Sequence[int], after: Sequence[int]) -> Json:
    """Gives the tokenizer with a post-processor that puts just these tokens around a text."""
    texts = {number: token for token, number in token_ids(tokenizer).items()}

    def pieces(name: str, type_id: int) -> list[Json]:
        def special(numbers: Sequence[int]) -> list[Json]:
            return [{"SpecialToken": {"id": texts[n], "type_id": type_id}} for n in numbers]

        return [*special(before), {"Sequence": {"id": name, "type_id": type_id}}, *special(after)]

    template = {
        "type": "TemplateProcessing",
        "single": pieces("A", 0),
        "pair": pieces("A", 0) + pieces("B", 1),
        "special_tokens": {
            texts[n]: {"id": texts[n], "ids": [n], "tokens": [texts[n]]} for n in (*before, *after)
        },
    }
    present = _processors(tokenizer.get("post_processor"))
    others = [each for each in present if added_around(each) == ((), ()) and "single" not in each]
    sequence = {"type": "Sequence", "processors": [*others, template]}
    return tokenizer | {"post_processor": sequence if others else template}


def hiding(tokenizer: Json, hidden: Collection[str]) -> Json:
    """Gives the tokenizer with the same ids, except that no text can become one of these tokens.

    Each gets a new name, which begins with a character that Unicode reserves for internal use.
    """

    def renamed(token: str) -> str:
        return f"\ufdd0{token}" if token in hidden else token

    model = dict(tokenizer["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [[renamed(token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {renamed(token): number for token, number in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    if "merges" in model:
        pairs = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
        model["merges"] = [[a, b] for a, b in pairs if not {a, b, a + b} & set(hidden)]
    added = [
        token | {"content": renamed(token["content"]), "special": True}
        if token["content"] in hidden
        else token
        for token in tokenizer.get("added_tokens", ())
    ]
    return tokenizer | {"model": model, "added_tokens": added, "post_processor": None}


def bytes_tokenizer() -> Json:
    """Gives `bytes` as a tokenizer.json: byte-level BPE with no merges.

    It spells unprintable bytes as characters from U+0100 on.
    """
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    vocab = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    level = {"type": "ByteLevel"}
    level_options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    end_options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": _BYTES_END, "special": True, **end_options}],
        "pre_tokenizer": {**level, **level_options},
        "decoder": {**level, **level_options},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def _processors(post_processor: Json | None) -> list[Json]:
    if not post_processor:
        return []
    if "processors" not in post_processor:
        return [post_processor]
    return [each for inner in post_processor["processors"] for each in _processors(inner)]


def _ids_of(pieces: list[Json], template: Json) -> list[int]:
    names = [piece["SpecialToken"]["id"] for piece in pieces]
    return [number for name in names for number in template["special_tokens"][name]["ids"]]
