"""Finds and loads tokenizers: `bytes`, or Hugging Face's through `tokenizers` 0.2x or 1.x."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import UserError
from ..hub import download
from ..settings.data import BYTES, tokenizer_name

Tokens = NDArray[np.integer[Any]]

_MAIN = "tokenizer.json"
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_USUAL_ENDS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")


class Vocabulary(msgspec.Struct, frozen=True):
    """What prepared data remembers of its tokenizer."""

    name: str
    digest: str
    """Of which token has which id, so copies of a tokenizer match under any name."""
    size: int
    end_of_text: int


class Tokenizer(ABC):
    vocabulary: Vocabulary

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int64]]:
        """Each text's tokens, with no special ones added."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Leaves out special tokens, and ids that only pad the model's vocabulary."""

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.encode_batch([text])[0]]

    def encode_documents(self, texts: list[str]) -> tuple[Tokens, NDArray[np.int32]]:
        """The documents end to end, each closed by end-of-text, and the length of each."""
        encoded = self.encode_batch(texts)
        end = np.int64(self.vocabulary.end_of_text).tobytes()
        # np.concatenate would hand the interpreter to another thread once for every document.
        joined = end.join([*(tokens.data for tokens in encoded), b""])
        tokens = np.frombuffer(joined, np.int64).astype(self.dtype)
        return tokens, np.fromiter(map(len, encoded), np.int32) + 1

    def leave_threads_to_caller(self) -> None:  # noqa: B027 (`bytes` starts none)
        """From now on, each call in this process encodes on its own thread only."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that Megatron-LM's preprocessing picks."""
        return np.dtype("<u2" if self.vocabulary.size < 65_500 else "<i4")


class _Bytes(Tokenizer):
    vocabulary = Vocabulary(BYTES, digest=BYTES, size=257, end_of_text=256)

    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int64]]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int64) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")


class _HuggingFace(Tokenizer):
    def __init__(self, name: str, end_of_text: str | None) -> None:
        import tokenizers

        files = _find(name)
        self._compiled = hasattr(tokenizers.Tokenizer, "compile")
        try:
            engine = tokenizers.Tokenizer.from_file(str(files[_MAIN]))
            # Some tokenizer.json files ask for both, which would cut or pad every document.
            if self._compiled:
                engine.padding = engine.truncation = None
                engine = engine.compile()
            else:
                engine.no_padding()
                engine.no_truncation()
        except Exception as error:  # 0.2x raises nothing more specific
            raise UserError(f"{files[_MAIN]} is not a tokenizer that loads: {error}") from None
        self._engine = engine
        ids: dict[str, int] = engine.get_vocab()
        digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode(ids, order="sorted"))
        end = _end_of_text(name, files, ids, end_of_text)
        self.vocabulary = Vocabulary(name, digest, max(ids.values()) + 1, end)

    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int64]]:
        if self._compiled:
            batch = self._engine.encode_batch(texts, add_special_tokens=False)
            return [np.asarray(np.from_dlpack(each.ids_dlpack), np.int64) for each in batch]
        batch = self._engine.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in batch]

    def leave_threads_to_caller(self) -> None:
        import tokenizers

        if self._compiled:
            tokenizers.set_max_threads(1)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._engine.decode([int(t) for t in tokens if t < self.vocabulary.size]))


def load_tokenizer(name: str, end_of_text: str | None = None) -> Tokenizer:
    """`end_of_text`, a token or its id, replaces the one that the tokenizer's files name."""
    if name != BYTES:
        return _HuggingFace(tokenizer_name(name), end_of_text)
    if end_of_text not in (None, "256"):
        raise UserError("the bytes tokenizer always ends a document with token 256")
    return _Bytes()


def tokenizer_files(name: str) -> dict[str, Path]:
    """The tokenizer's local files, by their names in a model's folder. `bytes` has none."""
    files = {} if name == BYTES else _find(tokenizer_name(name))
    return {file: path for file, path in files.items() if file in (_MAIN, *_COMPANIONS)}


def _find(name: str) -> dict[str, Path]:
    main = Path(name)
    if not main.is_absolute():
        main = _cached(name) or _download(name)
    elif main.is_dir():
        main /= _MAIN
    if not main.is_file():
        raise UserError(f"there is no tokenizer at {name}: {main} does not exist")
    beside = {file: main.with_name(file) for file in (*_CONFIGS, *_COMPANIONS)}
    return {_MAIN: main} | {file: path for file, path in beside.items() if path.is_file()}


def _cached(name: str) -> Path | None:
    """Needs no network. Follows the hub's documented layout, as its client is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    home = Path(HF_HUB_CACHE) / "--".join(["models", *name.split("/")])
    try:
        folder = home / "snapshots" / (home / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    is_whole = (folder / _MAIN).exists() and (folder / "tokenizer_config.json").exists()
    return folder / _MAIN if is_whole else None


def _download(name: str) -> Path:
    return download(name, [_MAIN, *_CONFIGS, *_COMPANIONS], f"the tokenizer {name}") / _MAIN


def _end_of_text(name: str, files: dict[str, Path], ids: dict[str, int], asked: str | None) -> int:
    if asked is not None:
        if asked.isdecimal() and int(asked) in ids.values():
            return int(asked)
        if asked in ids:
            return ids[asked]
        raise UserError(f"the tokenizer {name} has no token {asked}")
    for file in filter(files.__contains__, _CONFIGS):
        try:
            config = dict(json.loads(files[file].read_bytes()))
        except (TypeError, ValueError) as error:
            raise UserError(f"{files[file]} is not a JSON object: {error}") from None
        token = config.get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        if token in ids:
            return ids[token]
        if isinstance(config.get("eos_token_id"), int):
            return int(config["eos_token_id"])
    for token in _USUAL_ENDS:
        if token in ids:
            return ids[token]
    raise UserError(
        f"the tokenizer {name} names no end-of-text token. Set eos_token in its "
        "tokenizer_config.json, or give `outlast prepare` one with --end-of-text."
    )
