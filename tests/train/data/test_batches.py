from support.one_rank import END_OF_TEXT, one_rank, text  # isort: skip

from itertools import pairwise

import numpy as np
import pytest
import torch

from outlast.train.data.batches import context_positions
from outlast.train.data.packing import pack
from outlast.train.model.loss import token_losses

E = END_OF_TEXT
DOCUMENTS = np.array([1, 2, 3, E, 4, 5, 6, 7, E, E, 8, 9, 10, 11, 12, E, 13])


@pytest.mark.parametrize("masked", [True, False])
def test_masking_keeps_one_document_from_affecting_the_next(masked):
    changed = DOCUMENTS.copy()
    changed[1] = 99
    with one_rank(f"train.mask_documents={masked}") as rank:
        micro = rank.batches.any_samples([DOCUMENTS, changed].__getitem__, range(2))[0]
        losses, _ = rank.trainer.chunks[0](
            micro.tokens, None, micro.visible(), labels=micro.labels, output_processor=token_losses
        )
    moved = (losses[:, 0] - losses[:, 1]).abs() > 1e-6
    assert moved.tolist() == [True] * 4 + [not masked] * 12


def test_transformer_engine_is_given_the_same_documents():
    options = ["train.mask_documents=true", "train.micro_batch=1"]
    with one_rank(*options, kernels_of_batches="transformer_engine") as rank:
        packing = rank.batches.any_samples(lambda _: DOCUMENTS, range(1))[0].packing
    assert packing.cu_seqlens_q.tolist() == packing.cu_seqlens_kv.tolist() == [0, 4, 9, 10, 16]
    assert packing.cu_seqlens_q.dtype == torch.int32


def test_what_was_read_ahead_is_not_used_for_another_place():
    with one_rank("train.global_batch=8") as rank:
        for first in (0, 8, 24, 0):
            batch = rank.batches.training(range(first, first + 8), range(first + 8, first + 16))
            expected = np.stack([text(first + row) for row in range(8)])
            assert (torch.cat([micro.tokens for micro in batch]).numpy() == expected[:, :-1]).all()
            assert (torch.cat([micro.labels for micro in batch]).numpy() == expected[:, 1:]).all()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_context_shares_cover_the_sequence_and_cost_alike(ranks):
    shares = [context_positions(32, ranks, rank) for rank in range(ranks)]
    assert sorted(torch.cat(shares).tolist()) == list(range(32))
    assert len({share.sum().item() for share in shares}) == 1


@pytest.mark.parametrize(
    ("ranks", "length", "spills"), [(2, 48, False), (2, 16, False), (4, 16, True)]
)
def test_padded_documents_have_the_losses_of_one_rank(ranks, length, spills):
    """Puts each document together as ring attention does, and runs it alone through the model."""
    sequences = [text(0), None, DOCUMENTS]
    shares = [pack(sequences, E, length, ranks, rank) for rank in range(ranks)]
    assert (len(shares[0]) > len(sequences)) == spills

    def whole(row, name, start, stop):
        halves = [
            getattr(each, name)[start // ranks : stop // ranks].reshape(2, -1) for each in row
        ]
        pieces = [half[0] for half in halves] + [half[1] for half in reversed(halves)]
        return torch.from_numpy(np.concatenate(pieces))[None]

    with one_rank("train.mask_documents=true") as rank, torch.no_grad():
        batch = rank.batches.any_samples([text(0), DOCUMENTS].__getitem__, range(2))
        expected, losses = rank.trainer.evaluate(batch).item(), []
        for row in zip(*shares, strict=True):
            assert {len(each.tokens) for each in row} == {length // ranks}
            for bounds in pairwise(row[0].bounds):
                tokens, labels, weights = (
                    whole(row, name, *bounds) for name in ("tokens", "labels", "weights")
                )
                each, _ = rank.trainer.chunks[0](
                    tokens, None, None, labels=labels, output_processor=token_losses
                )
                losses += each[weights.t() == 1].tolist()
    assert len(losses) == 2 * 16
    assert sum(losses) == pytest.approx(expected, rel=1e-5)


def test_further_rows_come_in_a_number_that_the_pipeline_allows():
    assert len(pack([DOCUMENTS], E, 16, 4, 0)) == 2
    rows = pack([DOCUMENTS], E, 16, 4, 0, lambda count: count % 3 == 0)
    assert [row.is_empty for row in rows] == [False, False, True]
