"""Prepared data, without torch: its files, its tokenizer, and the order of its samples."""

from typing import NamedTuple

from ..settings import Settings
from .boundaries import check_boundaries
from .checks import check_catalogue
from .record import DataRecord
from .tokenizer import Tokenizer, load_tokenizer, tokenizer_files

__all__ = [
    "SourceTokens",
    "Tokenizer",
    "check_data",
    "load_tokenizer",
    "source_tokens",
    "tokenizer_files",
]


class SourceTokens(NamedTuple):
    """One source of a blend, with its share and its size."""

    name: str
    weight: float
    """Its share of the samples. The weights sum to 1."""
    tokens: int
    """The tokens of one epoch. Those that are held out do not count."""


def check_data(settings: Settings, record: DataRecord | None = None) -> str:
    """Checks that a blend can be trained on, and gives the fingerprint of its sample order.

    The fingerprint covers contents, weights and the held-out split, but no path. A source that is
    in `record` has the files listed there, and any other has all that it matches now.
    """
    record = (record or DataRecord()).including(settings)
    catalogue = record.catalogue(settings)
    check_catalogue(catalogue, settings)
    check_boundaries(record.shards, settings)
    return catalogue.fingerprint


def source_tokens(settings: Settings, record: DataRecord | None = None) -> list[SourceTokens]:
    """Gives each source's share and size. Raises UserError if the data is not there."""
    catalogue = (record or DataRecord()).including(settings).catalogue(settings)
    return [
        SourceTokens(source.name, float(share), source.training_tokens)
        for source, share in zip(catalogue.sources, catalogue.shares, strict=True)
    ]
