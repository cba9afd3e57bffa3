"""Megatron-LM's blend files: `--data-args-path`'s text, and `--per-split-data-args-path`'s JSON.

`data.blend_file=FILE` is short for the `data.paths` that the file spells out. It is read where the
user gives it, so stored settings and requests hold the sources, and never the file's name.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..system.paths import absolute
from ..system.small_files import read_text
from .explain import explain_invalid, show
from .schema import Settings

BLEND_FILE = "blend_file"
_SPLITS = ("train", "valid", "test")

Sources = list[dict[str, Any]]


def with_blend_read(data: dict[str, Any]) -> dict[str, Any]:
    """Gives the `data` section of one file or command, with `paths` in place of `blend_file`."""
    data = dict(data)
    if (name := data.pop(BLEND_FILE, None)) is None:
        return data
    if "paths" in data:
        raise UserError(f"give either data.paths or data.{BLEND_FILE}, not both")
    try:
        sources = _sources(read_text(Path(absolute(str(name)))))
        Settings.model_validate({"data": {"paths": sources}})
    except ValidationError as error:
        raise UserError(f"data.{BLEND_FILE}={show(name)}: {explain_invalid(error)}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"data.{BLEND_FILE}={show(name)}: {error}.") from None
    return data | {"paths": sources}


def _sources(text: str) -> Sources:
    if not text.lstrip().startswith(("{", "[")):
        return _blend(text.split())
    try:
        splits = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    if not isinstance(splits, dict) or "train" not in splits or splits.keys() - set(_SPLITS):
        raise ValueError('should have the key "train", and may have only "valid" and "test" too')
    train = _blend(_words(splits, "train"))
    valid = _blend(words) if (words := _words(splits, "valid")) else []
    # A prefix that is trained on too is validated on its held-out documents, like any source.
    trained = {source["path"] for source in train}
    return train + [each | {"weight": 0} for each in valid if each["path"] not in trained]


def _words(splits: dict[str, Any], split: str) -> list[str]:
    blend = splits.get(split) or []
    if isinstance(blend, str):
        return blend.split()
    if isinstance(blend, list) and all(type(word) in (str, int, float) for word in blend):
        return [str(word).strip() for word in blend]
    raise ValueError(f'"{split}" should be text, or a flat list of weights and prefixes')


def _blend(words: list[str]) -> Sources:
    """Reads prefixes with a weight before each, or before none."""
    if not words:
        raise ValueError("names no prefix to train on")
    weights = list(map(_weight, words))
    if all(weight is None for weight in weights):
        return [{"path": absolute(word)} for word in words]
    for place, (word, weight) in enumerate(zip(words, weights, strict=True)):
        if place % 2 == 0 and weight is None:
            raise ValueError(f"{show(word)} has no weight before it. Give all one, or none")
        if place % 2 == 0 and (place + 1 == len(words) or weights[place + 1] is not None):
            raise ValueError(f"the weight {show(word)} has no prefix after it")
    pairs = zip(weights[::2], words[1::2], strict=True)
    return [{"path": absolute(prefix), "weight": weight} for weight, prefix in pairs]


def _weight(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None
