"""Prepared data, without torch: its files, its tokenizer, and the order of its samples."""

from typing import NamedTuple

from ..directory import RunDirectory
from ..settings import Settings
from .catalogue import catalogue_path, kept_catalogue, scan
from .checks import check_catalogue
from .tokenizer import Tokenizer, load_tokenizer, tokenizer_files

__all__ = [
    "SourceTokens",
    "Tokenizer",
    "check_data",
    "has_checkpoints",
    "load_tokenizer",
    "source_tokens",
    "tokenizer_files",
]


class SourceTokens(NamedTuple):
    name: str
    weight: float
    """Its share of the samples. The weights sum to 1."""
    tokens: int
    """In one epoch: those held out do not count."""


def check_data(settings: Settings) -> str:
    """Raises UserError for data that cannot be trained on; else fingerprints the sample order.

    The fingerprint covers contents, weights and the held-out split, but no path.
    """
    catalogue = scan(settings)
    check_catalogue(catalogue, settings)
    kept = kept_catalogue(settings)
    # Files may change between `outlast index` and the start. A run under way keeps its order.
    if kept and kept != catalogue:
        same_order = kept.fingerprint == catalogue.fingerprint
        if same_order or not has_checkpoints(settings):
            catalogue_path(settings).unlink(missing_ok=True)
    return catalogue.fingerprint


def source_tokens(settings: Settings) -> list[SourceTokens]:
    """Raises UserError if the data is not there."""
    catalogue = scan(settings)
    return [
        SourceTokens(source.name, float(share), source.training_tokens)
        for source, share in zip(catalogue.sources, catalogue.shares, strict=True)
    ]


def has_checkpoints(settings: Settings) -> bool:
    return bool(RunDirectory.of(settings).shelf.steps())
