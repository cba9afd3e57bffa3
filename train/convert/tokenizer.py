"""Writes a run's tokenizer beside its exported weights."""

import json
import shutil
from pathlib import Path
from typing import Any

from ...run.data import tokenizer_files
from ...run.settings import Settings
from ...run.settings.data import BYTES
from ...run.settings.llama_config import read_object
from .special_tokens import end_of_text

_END = "<|end_of_text|>"


def write_tokenizer(settings: Settings, folder: Path) -> dict[str, int | None]:
    """Gives the special tokens' ids, for config.json."""
    main, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if settings.data.tokenizer == BYTES:
        main.write_text(json.dumps(_bytes_tokenizer(), indent=2))
    for name, file in tokenizer_files(settings.data.tokenizer).items():
        shutil.copyfile(file, folder / name)
    ids, end = _token_ids(read_object(main)), end_of_text(settings)
    config = read_object(config_path) if config_path.exists() else {}
    config.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    config.setdefault("clean_up_tokenization_spaces", False)
    config["eos_token"] = next(token for token, number in ids.items() if number == end)
    config_path.write_text(json.dumps(config, indent=2))
    first = config.get("bos_token")
    first = first.get("content") if isinstance(first, dict) else first
    return {"bos_token_id": ids.get(first) if first else None, "eos_token_id": end}


def _token_ids(tokenizer: dict[str, Any]) -> dict[str, int]:
    vocab = tokenizer["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram lists each token with its score
        vocab = {token: number for number, (token, _) in enumerate(vocab)}
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    return {**vocab, **added}


def _bytes_tokenizer() -> dict[str, Any]:
    """Byte-level BPE with no merges. It spells unprintable bytes as characters from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    vocab = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    level = {"type": "ByteLevel"}
    level_options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    end_options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": _END, "special": True, **end_options}],
        "pre_tokenizer": {**level, **level_options},
        "decoder": {**level, **level_options},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
