"""Loads tokenizers: `bytes`, or Hugging Face's through `tokenizers` 0.2x or 1.x."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import UserError
from ..pretrained.hf_config import CONFIG, read_object, stop_tokens
from ..pretrained.tokenizer_files import (
    SPECIAL_TOKENS_MAP,
    TOKENIZER,
    TOKENIZER_CONFIG,
    find_tokenizer,
)
from ..pretrained.tokenizer_files import tokenizer_files as tokenizer_files
from ..settings.data import BYTES, tokenizer_name
from .tokenizer_json import (
    Json,
    Outline,
    added_around,
    bytes_tokenizer,
    hiding,
    read_outline,
    token_ids,
    token_text,
)

Tokens = NDArray[np.integer[Any]]
Bos = bool | tuple[int, ...] | None
"""Whether documents begin with BOS, or the very tokens. None leaves it to the tokenizer."""

_CONFIGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, CONFIG)
_USUAL_ENDS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")


class Vocabulary(msgspec.Struct, frozen=True):
    """What prepared data remembers of its tokenizer, and of how that was applied.

    The defaults describe data from version 0.1.0, which did not record those fields.
    """

    name: str
    digest: str
    """A hash of which token has which id, so that copies of a tokenizer match under any name."""
    size: int
    end_of_text: int
    begin_of_text: tuple[int, ...] = ()
    """What each document begins with: nothing or BOS, and with a few tokenizers several tokens."""
    parses_special_tokens: bool = True
    """Whether a special token that a text spells out became that token."""

    @property
    def has_first_rules(self) -> bool:
        """Whether version 0.1.0 gave a text the same tokens."""
        return self.digest == BYTES or (not self.begin_of_text and self.parses_special_tokens)

    @property
    def rules(self) -> tuple[object, ...]:
        """All that decides a document's tokens. Version 0.1.0 stored a digest of the first two."""
        later = () if self.has_first_rules else (self.begin_of_text, self.parses_special_tokens)
        return (self.digest, self.end_of_text, *later)


class Tokenizer(ABC):
    """Turns texts into documents of tokens, and tokens into text."""

    vocabulary: Vocabulary
    ids: Mapping[str, int]
    """Each token's id, by its text in tokenizer.json."""
    special_ids: frozenset[int]
    named_bos: tuple[int, ...] = ()
    """The `bos_token` of its configs, whether or not it puts that before a text."""

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int64]]:
        """Gives each text's tokens, with no special ones added."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Gives the text, without special tokens and ids that only pad the vocabulary."""

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.encode_batch([text])[0]]

    def encode_documents(self, texts: list[str]) -> tuple[Tokens, NDArray[np.int32]]:
        """Gives the documents in a row, each between BOS and end-of-text, and their lengths."""
        encoded, opening = self.encode_batch(texts), self.vocabulary.begin_of_text
        begin = np.array(opening, np.int64).tobytes()
        end = np.int64(self.vocabulary.end_of_text).tobytes()
        # np.concatenate would hand the interpreter to another thread once for every document.
        joined = b"".join([part for tokens in encoded for part in (begin, tokens.data, end)])
        tokens = np.frombuffer(joined, np.int64).astype(self.dtype)
        return tokens, np.fromiter(map(len, encoded), np.int32) + len(opening) + 1

    def leave_threads_to_caller(self) -> None:  # noqa: B027 (`bytes` starts none)
        """Makes each later call in this process encode on its own thread only."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that Megatron-LM's preprocessing picks."""
        return np.dtype("<u2" if self.vocabulary.size < 65_500 else "<i4")


class _Bytes(Tokenizer):
    vocabulary = Vocabulary(BYTES, BYTES, size=257, end_of_text=256, parses_special_tokens=False)
    ids = token_ids(bytes_tokenizer())
    special_ids = frozenset([256])

    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int64]]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int64) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")


class _HuggingFace(Tokenizer):
    def __init__(
        self, name: str, end_of_text: str | None, bos: Bos, parse_special_tokens: bool
    ) -> None:
        import tokenizers

        files = find_tokenizer(name)
        main = files[TOKENIZER]
        self._compiled = hasattr(tokenizers.Tokenizer, "compile")
        self._parses = parse_special_tokens
        try:
            self._encoder = self._decoder = self._ready(tokenizers.Tokenizer.from_file(str(main)))
            outline = read_outline(main)
        except Exception as error:  # 0.2x raises nothing more specific
            raise UserError(f"{main} is not a tokenizer that loads: {error}") from None
        ids: dict[str, int] = self._decoder.get_vocab()
        digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode(ids, order="sorted"))
        configs = [read_object(files[file]) for file in _CONFIGS if file in files]
        end = _end_of_text(name, configs, ids, end_of_text)
        self.ids = ids
        self.named_bos = _named_bos(configs, ids)
        begin = () if bos is False else _added_bos(outline, configs, self.named_bos)
        if isinstance(bos, tuple):
            begin = bos
        elif bos and not begin:
            begin = self.named_bos
        if bos and not begin:
            raise UserError(
                f"the tokenizer {name} names no BOS token. Set bos_token in its {TOKENIZER_CONFIG}."
            )
        size = max(ids.values()) + 1
        self.vocabulary = Vocabulary(name, digest, size, end, begin, parse_special_tokens)
        special = _special_tokens(outline, configs, ids, [*begin, end])
        self.special_ids = frozenset(special.values())
        if not parse_special_tokens:
            self._keep_text_as_text(main, special, tokenizers.Tokenizer.from_str)

    def _ready(self, engine: Any) -> Any:
        # Some tokenizer.json files ask for both, which would cut or pad every document.
        if self._compiled:
            engine.padding = engine.truncation = None
            return engine.compile()
        engine.no_padding()
        engine.no_truncation()
        engine.encode_special_tokens = not self._parses
        return engine

    def _keep_text_as_text(
        self, main: Path, special: dict[str, int], load: Callable[[str], Any]
    ) -> None:
        """Hides the special tokens that text still becomes, in spite of `encode_special_tokens`.

        That option misses a token which tokenizer.json does not mark as special, and one which
        the model itself can produce, as a Unigram model does `</s>`.
        """
        spelled = zip(special.items(), self.encode_batch(list(special)), strict=True)
        # A token of one character has no other spelling.
        hidden = {text for (text, number), got in spelled if number in got and len(text) > 1}
        if hidden:
            self._encoder = self._ready(load(json.dumps(hiding(read_object(main), hidden))))

    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int64]]:
        if self._compiled:
            batch = self._encoder.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=not self._parses
            )
            return [np.asarray(np.from_dlpack(each.ids_dlpack), np.int64) for each in batch]
        batch = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in batch]

    def leave_threads_to_caller(self) -> None:
        import tokenizers

        if self._compiled:
            tokenizers.set_max_threads(1)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._decoder.decode([int(t) for t in tokens if t < self.vocabulary.size]))


def load_tokenizer(
    name: str,
    end_of_text: str | None = None,
    *,
    bos: Bos = None,
    parse_special_tokens: bool = False,
) -> Tokenizer:
    """Loads a tokenizer, with the rules by which it makes documents of texts.

    `end_of_text`, a token or its id, replaces the one that the tokenizer's files name. Unless
    `bos` is given, documents begin with BOS if the tokenizer itself puts one before a text.
    """
    if name != BYTES:
        return _HuggingFace(tokenizer_name(name), end_of_text, bos, parse_special_tokens)
    if end_of_text not in (None, "256"):
        raise UserError("the bytes tokenizer always ends a document with token 256")
    if bos:
        raise UserError("the bytes tokenizer has no BOS token")
    return _Bytes()


def load_any(name: str) -> Tokenizer:
    """Loads a tokenizer for its vocabulary alone, so it need not name an end-of-text token."""
    return load_tokenizer(name, None if name == BYTES else "0", parse_special_tokens=True)


def load_like(name: str, used: Vocabulary) -> Tokenizer:
    """Loads a tokenizer with the rules that some data was prepared by."""
    return load_tokenizer(
        name,
        str(used.end_of_text),
        bos=used.begin_of_text,
        parse_special_tokens=used.parses_special_tokens,
    )


def _end_of_text(name: str, configs: list[Json], ids: dict[str, int], asked: str | None) -> int:
    if asked is not None:
        if asked.isdecimal() and int(asked) in ids.values():
            return int(asked)
        if asked in ids:
            return ids[asked]
        raise UserError(f"the tokenizer {name} has no token {asked}")
    for config in configs:
        if (token := token_text(config.get("eos_token"))) in ids:
            return ids[token]
        if isinstance(config.get("eos_token_id"), int):
            return int(config["eos_token_id"])
    usual = [ids[token] for token in _USUAL_ENDS if token in ids]
    listed = [number for config in configs for number in stop_tokens(config)]
    if candidates := usual + listed:
        return candidates[0]
    raise UserError(
        f"the tokenizer {name} names no end-of-text token. Set eos_token in its "
        "tokenizer_config.json, or give `outlast prepare` one with --end-of-text."
    )


def _added_bos(outline: Outline, configs: list[Json], named: tuple[int, ...]) -> tuple[int, ...]:
    """Gives what the tokenizer puts before a text.

    The post-processor says so, except with Llama's classes. Up to transformers 4 those followed
    `add_bos_token`, and so did the training of models such as DeepSeek's.
    """
    added = added_around(outline.post_processor)[0]
    for config in configs:
        is_llamas = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
        if is_llamas and isinstance(flag := config.get("add_bos_token"), bool):
            return (added or named) if flag else ()
    return added


def _named_bos(configs: list[Json], ids: dict[str, int]) -> tuple[int, ...]:
    for config in configs:
        if (token := token_text(config.get("bos_token"))) in ids:
            return (ids[token],)
        if config.get("bos_token_id") in ids.values():
            return (config["bos_token_id"],)
    return ()


def _special_tokens(
    outline: Outline, configs: list[Json], ids: dict[str, int], boundaries: list[int]
) -> dict[str, int]:
    """Gives the tokens that any of its files calls special, and those around a document."""
    entries: list[object] = [
        token for token in outline.added_tokens if token.get("special") or token["id"] in boundaries
    ]
    for config in configs:
        for key, value in config.items():
            if key.endswith("_token"):
                entries.append(value)
            elif key.endswith("_special_tokens") and isinstance(value, list | dict):
                entries += value.values() if isinstance(value, dict) else value
            elif key == "added_tokens_decoder" and isinstance(value, dict):
                entries += [t for t in value.values() if isinstance(t, dict) and t.get("special")]
    usual = [text for text in _USUAL_ENDS if ids.get(text) in boundaries]
    return {text: ids[text] for text in [*map(token_text, entries), *usual] if text in ids}
