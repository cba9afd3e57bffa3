"""Packs documents for Transformer Engine's attention under context parallelism.

It cuts each document into two pieces for each rank, so each is padded to a multiple of that. The
padding follows the document, where causal attention hides it, and has no weight in the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

type Text = NDArray[np.int64]


@dataclass(frozen=True)
class PackedRow:
    """One context-parallel rank's share of a row of padded documents."""

    tokens: Text
    labels: Text
    """Padding's are -1, which is no token."""
    weights: NDArray[np.float32]
    """Per token: 1, or 0 for padding."""
    bounds: NDArray[np.int32]
    """Where the padded documents start in the whole row, and then its length."""
    is_empty: bool


def document_bounds(sequence: Text, end_of_text: int) -> NDArray[np.int32]:
    """Gives where the documents start in a sequence's inputs, and then their length."""
    length = len(sequence) - 1
    starts = np.flatnonzero(sequence[: length - 1] == end_of_text) + 1
    return np.array([0, *starts, length], np.int32)


def pack(
    sequences: Sequence[Text | None],
    end_of_text: int,
    length: int,
    ranks: int,
    rank: int,
    is_allowed: Callable[[int], bool] = lambda _: True,
) -> list[PackedRow]:
    """Gives a row of `length` for each sequence, and more rows if the documents need them.

    A document that does not fit in its own row moves to another, which changes no result, since
    it attends only to itself. None stands for a sequence that is all padding. Empty rows follow
    until their number `is_allowed`.
    """
    rows: list[list[Text]] = [[] for _ in sequences]
    room, spilled = [length] * len(rows), []
    for row, sequence in enumerate(sequences):
        for document in [] if sequence is None else _documents(sequence, end_of_text):
            if (size := _padded(document, ranks)) <= room[row]:
                rows[row].append(document)
                room[row] -= size
            else:
                spilled.append(document)
    for document in spilled:
        size = _padded(document, ranks)
        if max(room) < size:
            rows.append([])
            room.append(length)
        row = room.index(max(room))
        rows[row].append(document)
        room[row] -= size
    while not is_allowed(len(rows)):
        rows.append([])
    return [_share(documents, length, ranks, rank) for documents in rows]


def _documents(sequence: Text, end_of_text: int) -> list[Text]:
    """Gives each document's inputs, and one token more for its last label."""
    bounds = document_bounds(sequence, end_of_text).tolist()
    return [sequence[start : stop + 1] for start, stop in pairwise(bounds)]


def _padded(document: Text, ranks: int) -> int:
    return -(-(len(document) - 1) // (2 * ranks)) * 2 * ranks


def _share(documents: list[Text], length: int, ranks: int, rank: int) -> PackedRow:
    """Lays the documents out, and takes an early and a late piece of each for this rank."""
    tokens, labels = np.zeros(length, np.int64), np.full(length, -1, np.int64)
    weights, bounds = np.zeros(length, np.float32), [0]
    for document in documents:
        real = slice(bounds[-1], bounds[-1] + len(document) - 1)
        tokens[real], labels[real], weights[real] = document[:-1], document[1:], 1
        bounds.append(bounds[-1] + _padded(document, ranks))
    if bounds[-1] < length:  # the rest of the row is one more document, with no weight
        bounds.append(length)
    own = np.concatenate(
        [
            np.arange(start, stop).reshape(2 * ranks, -1)[[rank, -1 - rank]].ravel()
            for start, stop in pairwise(bounds)
        ]
    )
    starts = np.array(bounds, np.int32)
    return PackedRow(tokens[own], labels[own], weights[own], starts, is_empty=not documents)
