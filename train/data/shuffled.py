"""One epoch of one shard, as Megatron's GPTDataset shuffles and packs it."""

import logging
import os
import weakref
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
from numpy.typing import NDArray

from ...run.data.checksums import CheckedFile
from ...run.data.shard import HEADER, Shard
from ...run.data.tokenizer import Tokens

Index = NDArray[np.int32]
Entries = Callable[[int, int], Tokens]
"""Gives so many of an array's entries, from a start."""

# Megatron warns whenever it is not the one to save an index. Its own saving is not atomic.
logging.getLogger(GPTDataset.__module__).setLevel(logging.ERROR)


def index_size(shard: Shard, seq_len: int) -> int:
    """Counts an index's entries: the documents' order, each sequence's start, and their order."""
    sequences = shard.sequences(seq_len)
    return shard.training_documents + 2 * (sequences + 1) + sequences if sequences else 0


def build_index(shard: Shard, seq_len: int, seed: int) -> Index:
    """Has Megatron shuffle a shard, and gives its three indexes as one array."""
    dataset = megatron_dataset(shard, seq_len, seed)
    parts = (dataset.document_index, dataset.sample_index.ravel(), dataset.shuffle_index)
    index: Index = np.concatenate(parts, dtype=np.int32, casting="unsafe")
    shard.open()  # an index of a file that changed meanwhile must not be stored
    return index


class StoredArray:
    """An array in a file, which is read with `pread` where Megatron would map it.

    A page fault holds the GIL, so a slow file server would stop the thread that launches kernels,
    and a stalled one would make the rank look hung.
    """

    def __init__(self, path: Path, dtype: str, offset: int = 0) -> None:
        self._dtype = np.dtype(dtype)
        self._offset = offset
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __call__(self, start: int, count: int) -> Tokens:
        width = self._dtype.itemsize
        content = os.pread(self._descriptor, count * width, self._offset + start * width)
        return np.frombuffer(content, self._dtype, count)


class Piece(NamedTuple):
    """Some neighbouring tokens of one document, by their offsets in the shard."""

    start: int
    stop: int
    document_stop: int


class ShuffledShard:
    """Reads a shard's sequences in the order of an index from `build_index`.

    A sequence's number counts in the shuffled order, and its slot in the order of the text.
    """

    def __init__(self, shard: Shard, seq_len: int, index: Entries) -> None:
        self._files = tokens, documents = shard.open()
        self._shard = shard
        self._seq_len = seq_len
        self._index = index
        self._order = index_size(shard, seq_len) - shard.sequences(seq_len)
        self._tokens = _entries(tokens, shard.dtype)
        self._starts = _entries(documents, "<i8", HEADER.size + 4 * shard.documents)

    def sequence(self, number: int) -> Tokens:
        """Gives a sequence's tokens. Raises DataChanged if the files have changed in the run."""
        (slot,) = self._index(self._order + number, 1).tolist()
        return self.read(lambda: self.pieces(slot, 0, self._seq_len + 1))

    def slots(self) -> Tokens:
        """Gives each sequence's slot, by its number."""
        return self._index(self._order, self._shard.sequences(self._seq_len))

    def pieces(self, slot: int, start: int, stop: int) -> list[Piece]:
        """Gives where the tokens from `start` to `stop` of the sequence in this slot lie."""
        ends = self._index(self._shard.training_documents + 2 * slot, 3)
        first, offset, last = ends.tolist()
        start, stop, pieces = start + offset, stop + offset, []
        for document in self._index(first, last - first + 1).tolist():
            begin, end = self._span(document)
            piece = Piece(begin + max(start, 0), min(begin + stop, end), end)
            if piece.start < piece.stop:
                pieces.append(piece)
            start, stop = start - (end - begin), stop - (end - begin)
        return pieces

    def read(self, find: Callable[[], list[Piece]]) -> Tokens:
        """Joins the pieces that `find` gives. One that cuts a document short gets end-of-text."""
        try:
            pieces = find()
            tokens = np.concatenate([self._tokens(p.start, p.stop - p.start) for p in pieces])
        finally:  # also explains a read that failed
            for file in self._files:
                file.verify()
        length, closing = 0, self._shard.closing_token
        for piece, following in pairwise(pieces):
            length += piece.stop - piece.start
            is_cut_short = piece.stop < piece.document_stop != following.document_stop
            if is_cut_short and closing is not None:
                tokens[length - 1] = closing
        return tokens

    def _span(self, document: int) -> tuple[int, int]:
        """Gives where a document's tokens start and stop."""
        shard = self._shard
        start, stop = (self._starts(document, 2) // np.dtype(shard.dtype).itemsize).tolist()
        return start, shard.tokens if document == shard.documents - 1 else stop


def read_tokens(shard: Shard, start: int, count: int) -> Tokens:
    """Gives tokens in their stored order. Raises DataChanged as `ShuffledShard` does."""
    file, _ = shard.open()
    try:
        return _entries(file, shard.dtype)(start, count)
    finally:
        file.verify()


def _entries(file: CheckedFile, dtype: str, offset: int = 0) -> Entries:
    width = np.dtype(dtype).itemsize
    return lambda start, count: np.frombuffer(
        file.read(offset + start * width, count * width), dtype, count
    )


def megatron_dataset(shard: Shard, seq_len: int, seed: int) -> GPTDataset:
    """Gives Megatron's dataset for one epoch of a shard's training documents."""
    # Megatron turns padding into token 0. No stored token can equal this one.
    tokenizer = SimpleNamespace(eod=None, pad=np.iinfo(np.int64).min, unique_identifiers={})
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_len,
        tokenizer=tokenizer,
        path_to_cache="",
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    documents = np.arange(shard.training_documents, dtype=np.int32)
    return GPTDataset(IndexedDataset(shard.prefix), None, documents, None, Split.train, config)
