"""Snapshots of one small weight, without torch."""

from pathlib import Path

import numpy as np

from outlast.run.checkpoint.snapshot import ADAM_PARTS, Block, Counters, Header, Snapshot, seal
from outlast.run.model.weights import Region

WHOLE = Region("weight", 0, 0, 6, 10)


def values(step, part):
    numbers = np.arange(WHOLE.size, dtype=np.float32).reshape(WHOLE.rows, WHOLE.columns)
    return numbers + 1000 * step + 100 * ADAM_PARTS.index(part)


def snapshot_bytes(step, rank=0, ranks=1, attempt=1, values_bytes=0):
    share, blocks = WHOLE.size // ranks, []
    for region in WHOLE.flat_range(rank * share, (rank + 1) * share):
        blocks.append(Block(region, sum(block.region.size for block in blocks), False))
    header = Header.build(rank, ranks, blocks, {"cpu": 5}, values_bytes=values_bytes)
    content = bytearray(header.size)
    snapshot = Snapshot(content, header)
    snapshot.label(Counters(attempt, step, 8 * step))
    for part in ADAM_PARTS:
        for block in blocks:
            snapshot.block(part, block)[:] = values(step, part)[block.region.inside(WHOLE)]
    seal(content)
    return content


def write_as_a_rank(path, content):
    with Path(path).open("r+b") as file:  # which may lengthen it
        file.write(content)
