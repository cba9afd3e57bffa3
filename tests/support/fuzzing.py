"""Seeded damage for the parsers' property tests. OUTLAST_FUZZ=50 runs fifty times the rounds."""

import copy
import json
import os
import random
from collections import Counter

SCALE = int(os.environ.get("OUTLAST_FUZZ", "1"))

DEEP = b"[" * 20_000
JUNK = [
    *(bytes([byte]) for byte in b"[]{}-,=\\#:\"'&*!?|>%@~. \n\r\t\0\x1b\xff09"),
    *(b"", b"9" * 30, b"9" * 5000, b"-1", b"1e999", b"null", b"\\ud800", b'"x":' + DEEP + b","),
    *(text.encode() for text in "é²٣\ufeff\u2028\xa0"),
]
ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 2**31, 2**63, 10**400, 0.5, -0.0, 1e308, 5e-324),
    *("", " ", "x", "auto", "1", "٣", "9" * 5000, "a\nb", "\0", "\ud800", "~nobody-at-all", "../x"),
    *([], [[]], [None], [1, "a"], {}, {"": None}, {"a": {"b": 1}}),
]


def damage_bytes(draw, content, junk=()):
    """Splices in junk, flips a bit, repeats a stretch or cuts the end off, up to three times."""
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(content) + 1)
        before, after = content[:at], content[at:]
        match draw.randrange(8):
            case 0:
                content = before
            case 1:
                content = before + after[: draw.randrange(80)] + after
            case 2 if after:
                content = before + bytes([after[0] ^ 1 << draw.randrange(8)]) + after[1:]
            case _:
                content = before + draw.choice([*JUNK, *junk]) + after[draw.choice([0, 1, 9]) :]
    return content


def damage_tree(draw, tree):
    """A copy, with one value at any depth replaced or removed."""
    root = [copy.deepcopy(tree)]
    parent, key = draw.choice(list(_places(root)))
    if parent is not root and draw.random() < 0.15:
        del parent[key]
    else:
        parent[key] = draw.choice(ODD_VALUES)
    return root[0]


def damage_json(draw, content):
    """As often valid JSON of the wrong shape as broken JSON."""
    if draw.random() < 0.5:
        return damage_bytes(draw, content)
    return json.dumps(damage_tree(draw, json.loads(content))).encode()


def _places(parent):
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        yield parent, key
        if isinstance(value, dict | list):
            yield from _places(value)


def fuzz(rounds, attempt, refusal=()):
    """Calls `attempt(draw)`, which may only return or raise `refusal`, and must do both at times.

    Where nothing is ever refused, it must at least give different answers.
    """
    outcomes = Counter()
    for seed in range(rounds * SCALE):
        try:
            answer = attempt(random.Random(seed))
        except refusal as error:
            assert 0 < len(str(error)) < 3000, f"seed {seed}: {str(error)[:300]}"
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        else:
            outcomes["read" if refusal else answer] += 1
    assert len(outcomes) > 1, outcomes
