import random

import pytest

from outlast.launch.topology.hostlist import MOST_NAMES, compress, expand
from outlast.run.errors import UserError


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("a,b c\n", "a b c"),
        ("n[8-10]", "n8 n9 n10"),
        ("gpu[08-10,3],login", "gpu08 gpu09 gpu10 gpu3 login"),
        ("r[1-2]n[1,3]-ib", "r1n1-ib r1n3-ib r2n1-ib r2n3-ib"),
        ("[1-2]", "1 2"),
    ],
)
def test_expands(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("n[1-999999999]", "over 100,000"),
        ("n[1-999]" * 9, "over 100,000"),
        (f"n[1-{MOST_NAMES}],one-more", "over 100,000"),
        ("n[3-1]", "backwards"),
        ("n[1-2", "pair up"),
        ("n1]", "pair up"),
        ("n[]", "only numbers"),
        ("n[a-c]", "only numbers"),
        ("n\x1b1", "control"),
        ("n" * 300, "255 characters"),
        ("[111111111111111111]" * 15, "255 characters"),
    ],
)
def test_refuses(text, why):
    with pytest.raises(UserError, match=why):
        expand(text)


def test_compresses_in_the_given_order():
    assert compress(["n9", "n10", "n3", "login", "g01", "g02", "x7"]) == (
        "n[9-10,3],login,g[01-02],x7"
    )


def test_what_is_compressed_expands_to_the_same():
    rng = random.Random(0)
    for _ in range(300):
        names = [
            rng.choice(["n", "r1n", "n0"])
            + str(rng.randrange(8, 12)).zfill(rng.randrange(4))
            + rng.choice(["", "", "", "-ib"])
            for _ in range(rng.randrange(20))
        ]
        assert expand(compress(names)) == names
