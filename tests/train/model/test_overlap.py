"""Which settings a shape gets. The tests of check-stage give them to Transformer Engine."""

import support.one_rank  # noqa: F401  # isort: skip

import pytest

from outlast.train.model.overlap import overlap_settings


def multiprocessors(*shape):
    chosen = overlap_settings(*shape).values()
    return ["ring" if each["method"] == "ring_exchange" else each["num_sm"] for each in chosen]


@pytest.mark.parametrize(
    ("tensor", "hidden", "fp8", "expected"),
    [
        (4, 6144, False, [4, 24, 2, 4, 24, 16]),
        (4, 6144, True, [4, 24, 2, 4, "ring", "ring"]),
        (4, 16384, False, [4, 4, 2, 4, 24, "ring"]),
        (2, 4096, False, [8, 16, 4, 16, 16, 24]),
        (8, 8192, False, [2, 24, 2, 2, 24, 8]),
        (16, 16384, False, []),
    ],
)
def test_a_shape_gets_nvidias_settings_for_its_group_and_width(tensor, hidden, fp8, expected):
    assert multiprocessors(tensor, hidden, fp8) == expected


def test_bulk_transfers_take_no_multiprocessors_from_the_matmul():
    for each in overlap_settings(4, 6144, False).values():
        assert each["set_sm_margin"] == (each["method"] != "bulk")
