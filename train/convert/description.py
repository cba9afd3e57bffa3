"""Writes the files that describe exported weights: the tokenizer's files and the configs.

They are the source model's, changed where training changed something, so that a program that loads
the export tokenises and stops as the training data did.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...run.data.tokenizer_json import added_around, adding, bytes_tokenizer, token_text
from ...run.families import BUILT_IN
from ...run.pretrained.files import TRAINED
from ...run.pretrained.hf_config import (
    CONFIG,
    GENERATION_CONFIG,
    hf_config,
    read_object,
    stop_tokens,
)
from ...run.pretrained.tokenizer_files import (
    SPECIAL_TOKENS_MAP,
    TOKENIZER,
    TOKENIZER_CONFIG,
    tokenizer_files,
)
from ...run.settings import Settings
from ...run.settings.data import BYTES
from ...run.system.logs import log
from .special_tokens import SourceModel, SpecialTokens, UnknownTokenizer

Json = dict[str, Any]

_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# What these classes assume where the files are silent.
_CLASS_DEFAULTS = {
    "GPT2Tokenizer": {"bos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"},
    "Qwen2Tokenizer": {"unk_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "unk_token": "<unk>", "padding_side": "left"},
}
_PLAIN_MODULE = "tokenization_plain"
_PLAIN_SOURCE = """from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
"""


def write_description(settings: Settings, folder: Path) -> Json:
    """Writes the tokenizer and generation_config.json, and gives the content of config.json."""
    try:
        special = SpecialTokens.of(settings, log.warning)
    except UnknownTokenizer as error:
        log.warning(f"the export has no tokenizer: {error}")
        source = SourceModel.of(settings, log.warning)
        if GENERATION_CONFIG in source.files:
            write_json(folder / GENERATION_CONFIG, source.read(GENERATION_CONFIG))
        unknown = {"bos_token_id": None, "eos_token_id": None}
        return unknown | _config_of(settings, source)
    tokenizer_config = _write_tokenizer(special, special.source.longest_seq_len(settings), folder)
    if settings.model.spec.model_type not in {spec.model_type for spec in BUILT_IN.values()}:
        _insist_on_plain_class(folder)
    if (generation := _generation_config(special, tokenizer_config)) is not None:
        write_json(folder / GENERATION_CONFIG, generation)
    return _with_token_ids(_config_of(settings, special.source), special, tokenizer_config)


def _config_of(settings: Settings, source: SourceModel) -> Json:
    return hf_config(settings.model, source.longest_seq_len(settings), source.read(CONFIG))


def _generation_config(special: SpecialTokens, tokenizer_config: Json) -> Json | None:
    """Gives generation_config.json, if the source has one. Otherwise transformers makes it."""
    if GENERATION_CONFIG not in special.source.files:
        return None
    return _with_token_ids(special.source.read(GENERATION_CONFIG), special, tokenizer_config)


def _with_token_ids(config: Json, special: SpecialTokens, tokenizer_config: Json) -> Json:
    """Gives a config whose special token ids agree with the run's tokenizer and data."""
    if special.follows_source:
        own = stop_tokens(config)
        learned = [token for token in special.stops if token not in special.source.stop_tokens]
        stops = list(dict.fromkeys([*own, *learned])) if own else special.stops
        if stops == own:
            return config
    else:  # any ids of the source's would mean other tokens now
        ids = {
            f"{name}_id": special.tokenizer.ids.get(token_text(tokenizer_config.get(name)) or "")
            for name in ("bos_token", "pad_token")
        }
        config = {key: value for key, value in config.items() if not _holds_ids(key)} | ids
        stops = special.stops
    return config | {"eos_token_id": stops[0] if len(stops) == 1 else stops}


def _holds_ids(key: str) -> bool:
    return key.endswith(("_token_id", "_ids", "suppress_tokens", "sequence_bias"))


def _write_tokenizer(special: SpecialTokens, context: int, folder: Path) -> Json:
    """Writes the tokenizer's files, and gives its tokenizer_config.json.

    `context` is the length that the model was trained at, which the tokenizer must allow.
    """
    vocabulary = special.tokenizer.vocabulary
    for name, file in _files(special).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)
    if vocabulary.name == BYTES:
        write_json(folder / TOKENIZER, bytes_tokenizer())
    config, older = (
        read_object(folder / name) if (folder / name).exists() else {}
        for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP)
    )
    config = _with_plain_class(config, older, special.tokenizer.ids)
    config.setdefault("clean_up_tokenization_spaces", False)
    if isinstance(length := config.get("model_max_length"), int) and length < context:
        config["model_max_length"] = context
    config |= _add_as_the_data_did(special, folder / TOKENIZER, config)
    named = _named_tokens(special, older | config)
    if named.keys() & older.keys():
        write_json(folder / SPECIAL_TOKENS_MAP, older | named)
    write_json(folder / TOKENIZER_CONFIG, config | named)
    return older | config | named


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _files(special: SpecialTokens) -> dict[str, Path]:
    """Lists the tokenizer's files. One with the source's vocabulary takes the rest from there."""
    own = tokenizer_files(special.tokenizer.vocabulary.name)
    if not special.follows_source:
        return own
    has_template = any("chat_template" in name for name in own) or (
        TOKENIZER_CONFIG in own and "chat_template" in read_object(own[TOKENIZER_CONFIG])
    )
    return {
        name: file
        for name, file in special.source.files.items()
        if name not in (CONFIG, GENERATION_CONFIG, TRAINED)
        and not (has_template and "chat_template" in name)
        and not (TOKENIZER_CONFIG in own and name == SPECIAL_TOKENS_MAP)
    } | own


def _with_plain_class(config: Json, older: Json, ids: Mapping[str, int]) -> Json:
    """Names the class that follows tokenizer.json to the letter, as `prepare` does.

    A model's own class splits text by rules of its own: GPT2Tokenizer, which SmolLM2 names, gives
    other tokens for spaces before a digit.
    """
    stated = str(config.get("tokenizer_class"))
    if stated in _PLAIN_CLASSES and "auto_map" not in config:
        return config
    defaults = {
        key: value
        for key, value in _CLASS_DEFAULTS.get(stated.removesuffix("Fast"), {}).items()
        if key not in older and (value in ids or not key.endswith("_token"))
    }
    inputs = {"model_input_names": ["input_ids", "attention_mask"]}
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    return defaults | inputs | kept | {"tokenizer_class": _PLAIN_CLASSES[0]}


def _insist_on_plain_class(folder: Path) -> None:
    """Keeps AutoTokenizer from splitting text by the rules of the model's type.

    For some types, qwen2 among them, it overrules `tokenizer_class` unless there is an `auto_map`.
    It runs the module that this names only under `trust_remote_code=True`.
    """
    (folder / f"{_PLAIN_MODULE}.py").write_text(_PLAIN_SOURCE)
    classes = {"AutoTokenizer": [None, f"{_PLAIN_MODULE}.PlainTokenizer"]}
    config = read_object(folder / TOKENIZER_CONFIG)
    write_json(folder / TOKENIZER_CONFIG, config | {"auto_map": classes})


def _add_as_the_data_did(special: SpecialTokens, main: Path, config: Json) -> dict[str, bool]:
    """Makes the tokenizer add the BOS that the data had, and gives the config's flags for that."""
    vocabulary = special.tokenizer.vocabulary
    content = read_object(main)
    present = added_around(content.get("post_processor"))
    before = vocabulary.begin_of_text
    after = present[1] if present[1] == (vocabulary.end_of_text,) else ()
    was_mended = (before, after) != present
    if was_mended:
        write_json(main, adding(content, before, after))
    flags = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    return {key: value for key, value in flags.items() if key in config or was_mended}


def _named_tokens(special: SpecialTokens, config: Json) -> dict[str, str]:
    """Gives the bos_token and eos_token, where the tokenizer's files do not name the right ones."""
    vocabulary, ids = special.tokenizer.vocabulary, special.tokenizer.ids
    texts = {number: text for text, number in ids.items()}
    named = {}
    eos = ids.get(token_text(config.get("eos_token")) or "")
    # A chat model's eos_token ends a turn, and stays if the model stops at the data's as well.
    is_known = special.follows_source and vocabulary.end_of_text in special.source.stop_tokens
    if eos != vocabulary.end_of_text and not (is_known and eos is not None):
        named["eos_token"] = texts[vocabulary.end_of_text]
    if len(begin := vocabulary.begin_of_text) == 1 and not config.get("bos_token"):
        named["bos_token"] = texts[begin[0]]
    return named
