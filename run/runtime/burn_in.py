"""What train/burn_in.py tells the process that started it."""

import msgspec

# The exit status of a test that could not be made, which is no evidence against the node.
CANNOT_TEST = 2


class PairRate(msgspec.Struct, frozen=True):
    """The last line that a pair test prints, if it has passed."""

    bytes_per_second: float
    """The rate of the slowest device, each at its best."""


class BurnInResult(msgspec.Struct, frozen=True):
    """One rank's results. The rates are medians over the rounds."""

    rank: int
    rounds: int
    wrong: tuple[str, ...]
    """The tests that gave a wrong answer: matmul, memory or all_reduce."""
    matmul_flops: float
    memory_bytes_per_second: float
    all_reduce_bytes_per_second: float
