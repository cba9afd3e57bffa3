"""The entries of `train.callbacks`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import Field, JsonValue, model_validator

from ..user_code.references import ClassReference, Reference
from .fields import Section


class CallbackEntry(Section):
    """One of a user's callbacks. Text alone stands for its `class_path`."""

    class_path: ClassReference
    """`path/file.py:Class` or `package.module:Class`."""
    args: dict[str, JsonValue] = Field({})
    """Keyword arguments for the class."""
    enabled: bool = True
    """Set it to false to resume without a callback that the run has trained with."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"class_path": value} if isinstance(value, str) else value


def by_name(entries: Sequence[CallbackEntry]) -> dict[str, CallbackEntry]:
    """Gives the entries by the names under which their state is kept.

    That is the class's name, so that its file may move. A class's second entry is `Class#2`.
    """
    named, seen = {}, Counter[str]()
    for entry in entries:
        name = Reference.parse(entry.class_path).name
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = entry
    return named


def enabled_by_name(entries: Sequence[CallbackEntry]) -> dict[str, CallbackEntry]:
    return {name: entry for name, entry in by_name(entries).items() if entry.enabled}
