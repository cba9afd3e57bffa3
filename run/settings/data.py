"""The `data` section."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ..system.paths import absolute
from .fields import AbsolutePath, Amount, Count, Fraction, Positive, Section

SAMPLE = "sample"
BYTES = "bytes"
# So that the resolved copy, which spells each source out, is within YAML's limits.
MAX_PATHS = 10_000


def _prefix(path: str) -> str:
    return path if path == SAMPLE else absolute(re.sub(r"\.(bin|idx)$", "", path))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


class Source(Section):
    """One source in the blend of `data.paths`."""

    path: Annotated[
        tuple[Annotated[str, AfterValidator(_prefix)], ...], BeforeValidator(_listed)
    ] = Field(min_length=1)
    """A prefix, a glob or a folder of shards, or a list of them."""
    weight: Amount | None = None
    """The source's share of the sequences. If none has one above 0, shares follow their sizes."""
    name: str | None = Field(None, min_length=1)
    """What reports call it. Unless set, it comes from the path."""


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return re.fullmatch(r"(\d*\.)?\d+(e-?\d+)?", value) is not None
    return isinstance(value, int | float)


def _check_length(paths: int) -> None:
    if paths > MAX_PATHS:
        raise ValueError(f"should list at most {MAX_PATHS:,} paths. A glob or a folder is one")


def _as_sources(value: Any) -> Any:
    """Rewrites the short forms, Megatron's `0.7 a 0.3 b` among them, as mappings."""
    if isinstance(value, str):
        words = value.split()
        value = words if len(words) > 1 and _is_number(words[0]) else [value]
    if isinstance(value, dict):
        by_path = "path" not in value
        value = [{"path": p, "weight": w} for p, w in value.items()] if by_path else [value]
    if not isinstance(value, list | tuple):
        return value
    _check_length(len(value) // 2)  # early, since each entry takes a while
    entries, sources = list(value), []
    while entries:
        entry = entries.pop(0)
        if _is_number(entry):
            if not entries or _is_number(entries[0]):
                raise ValueError("should have a path after each weight, as in [0.7, a, 0.3, b]")
            entry = {"weight": entry, "path": entries.pop(0)}
        elif isinstance(entry, list) and len(entry) == 2 and any(map(_is_number, entry)):
            path, weight = sorted(entry, key=_is_number)
            entry = {"path": path, "weight": weight}
        elif isinstance(entry, str | list):
            entry = {"path": entry}
        elif isinstance(entry, dict) and len(entry) == 1 and not entry.keys() & Source.model_fields:
            ((path, weight),) = entry.items()
            entry = {"path": path, "weight": weight}
        sources.append(entry)
    return sources


def _check_blend(sources: tuple[Source, ...]) -> tuple[Source, ...]:
    weights = [source.weight for source in sources if source.weight is not None]
    names = [source.name for source in sources if source.name]
    if not sources:
        raise ValueError("should name a prepared prefix, or be [sample] for the packaged text")
    _check_length(sum(len(source.path) for source in sources))
    if any(weights) and len(weights) < len(sources):
        raise ValueError("should give a weight to every source, or to none")
    if len(weights) == len(sources) and not any(weights):
        raise ValueError("should have a weight above 0")
    if len(set(names)) < len(names):
        raise ValueError("should give each source a name of its own")
    return sources


def tokenizer_name(name: str) -> str:
    """Makes a tokenizer's path absolute, so that it holds from any folder. A name stays."""
    is_path = name.startswith(("~", ".", "/")) or (name != BYTES and os.access(name, os.F_OK))
    return absolute(name) if is_path else name


class Data(Section):
    """What a run trains and validates on."""

    paths: Annotated[
        tuple[Source, ...], BeforeValidator(_as_sources), AfterValidator(_check_blend)
    ] = (Source(path=(SAMPLE,)),)
    """Prepared prefixes with optional weights, or `sample`. `data.blend_file` reads such a list."""
    tokenizer: Annotated[str, AfterValidator(tokenizer_name)] = BYTES
    """`bytes`, or a Hugging Face tokenizer's name or path."""
    cache: AbsolutePath | None = None
    """A folder of indexes that several runs may share. Unless set, one in the run's folder."""
    validation_fraction: Fraction = 0.01
    """The share of each shard's documents, from its end, that is never trained on."""
    validate_every_steps: Count = 0
    """Steps between measurements of each source's validation loss; 0 for never."""
    validation_sequences: Positive = 32
    """The most held-out sequences read from each source. One only for validation is read whole."""

    @property
    def all_paths(self) -> list[str]:
        return [path for source in self.paths for path in source.path]
