"""Turns pydantic's errors into one line per setting: the key, its value, the rule, a way out."""

import difflib
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ..text import printable
from .commands import may_hold_commands
from .schema import Settings

_MOST_SHOWN = 20
_UNKNOWN_KEY = ("extra_forbidden", "invalid_key")
# Names less alike than this, by difflib's ratio, are not taken for a slip of the pen.
_ALIKE = 0.8
# What other trainers have settings for, by patterns of the keys that people try.
_UNSUPPORTED = {
    r"blend|data_args": "Megatron's blend files are read with data.blend_file=FILE.",
    r"(^|[._])(moe|experts?|router)([._]|$)": "Mixtures of experts are not supported.",
    r"^optimizer\.(name|type|kind|class|algorithm|momentum|nesterov)$|muon|shampoo": (
        "Other optimizers than AdamW are not supported."
    ),
    r"sliding|^model\..*window": "Sliding-window attention is not supported.",
    r"yarn|rope_(scaling\.)?(rope_)?type": "Only Llama 3.1's scaling of RoPE is supported.",
    r"dropout": "Dropout is not supported.",
    r"^model\.(name|(model_)?type|arch(itectures?)?|activation|hidden_act|norm|(.*_)?bias)$": (
        "model.family decides the architecture."
    ),
}


def all_fields(
    section: type[BaseModel] = Settings, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    """Gives every dotted key, sections included. Items of a list of sections have no index."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in _sections_in(field.annotation):
            yield from all_fields(inner, f"{prefix}{name}.")


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in get_args(annotation) for section in _sections_in(part)]


def show(value: Any) -> str:
    """Gives a value as it would be written in an override."""
    text = value if isinstance(value, str) and value else json.dumps(value, default=str)
    return printable(text if len(text) <= 200 else f"{text[:200]}…")


def explain_invalid(error: ValidationError) -> str:
    fields = dict(all_fields())
    by_setting: dict[tuple[str, str], list[ErrorDetails]] = {}
    for detail in error.errors():
        # A list is also called too short when its items are bad.
        if not (detail["type"] == "too_short" and detail["input"]):
            by_setting.setdefault(_setting_of(detail, fields), []).append(detail)
    lines = [
        _explain(key, show(shown), details, fields)
        for (key, shown), details in islice(by_setting.items(), _MOST_SHOWN)
    ]
    more = len(by_setting) - len(lines)
    return "\n".join([*lines, f"And {more:,} more."] if more else lines)


def _setting_of(detail: ErrorDetails, fields: dict[str, FieldInfo]) -> tuple[str, str]:
    """Gives an error's key, without and with list indexes. It drops pydantic's union arms."""
    key = shown = ""
    for position, part in enumerate(detail["loc"], 1):
        unknown = detail["type"] in _UNKNOWN_KEY and position == len(detail["loc"])
        if isinstance(part, int) and not unknown:
            shown += f"[{part}]"
        elif unknown or f"{key}.{part}".lstrip(".") in fields:
            key, shown = f"{key}.{part}".lstrip("."), f"{shown}.{part}".lstrip(".")
    return key, shown


def _explain(
    key: str, shown: str, details: list[ErrorDetails], fields: dict[str, FieldInfo]
) -> str:
    first = details[0]
    if first["type"] in _UNKNOWN_KEY:
        return f"{shown} is not a setting. {_suggest(key, first['input'], fields)}"
    if first["type"] == "missing":
        return f"{shown} is missing."
    rules = ", or ".join(dict.fromkeys(_rule(detail) for detail in details))
    default = fields[key].default if key in fields else None
    example = (
        f" For example, {key}={show(default)}." if isinstance(default, str | int | float) else ""
    )
    value = "" if may_hold_commands(key) else f"={show(first['input'])}"
    return f"{shown}{value}: {rules}.{example}"


def _rule(detail: ErrorDetails) -> str:
    if detail["type"] == "model_type":
        return "should be a section, with settings under it"
    if detail["type"] == "tuple_type":
        return "should be a list, in brackets"
    return detail["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _suggest(key: str, value: Any, fields: dict[str, FieldInfo]) -> str:
    if key in fields:
        section, _, name = key.rpartition(".")
        return f"In a file, write `{name}:` indented under `{section}:`."
    if isinstance(value, dict) and value:
        key = f"{key}.{next(iter(value))}"
    key = key[:99]
    for pattern, answer in _UNSUPPORTED.items():
        if re.search(pattern, key):
            return answer
    section, _, name = key.rpartition(".")
    names = {known: known.rpartition(".")[2] for known in fields}
    alike = [known for known in fields if names[known] == name] or [
        known
        for known in fields
        # A wrong name in the wrong section is more likely something else altogether.
        if _are_alike(name, names[known]) and _are_alike(section, known.rpartition(".")[0])
    ]
    if nearest := difflib.get_close_matches(key, alike, n=1, cutoff=0):
        return f"Did you mean {nearest[0]}?"
    return "What docs/settings.md does not list is not supported."


def _are_alike(given: str, known: str) -> bool:
    """Whether `given` is a misspelling of `known`, a word of it, or it with `num_` or `_size`."""
    if re.sub(r"^(num|n)_|_size$", "", given) in (known, *known.split("_")):
        return True
    return difflib.SequenceMatcher(None, given, known).ratio() >= _ALIKE
