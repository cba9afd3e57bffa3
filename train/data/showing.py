"""A step's batch as text."""

from dataclasses import dataclass

import numpy as np

from ...run.data import load_tokenizer
from ...run.data.checksums import DataChanged
from ...run.data.record import DataRecord
from ...run.pretrained.copies import readable_tokenizer
from ...run.schedule import TrainingSchedule
from .stream import Stream

BETWEEN_DOCUMENTS = "<|end of text|>"
GONE = "<|this shard was dropped, and its files are damaged or gone|>"


@dataclass
class BatchRow:
    """One sequence of a batch, and where it came from."""

    row: int
    source: str
    position: int
    """How many samples that source gave before it."""
    shard: str
    text: str
    tokens: list[int]


def read_batch(schedule: TrainingSchedule, record: DataRecord, step: int) -> list[BatchRow]:
    """Reads and decodes the global batch of a step."""
    stream = Stream(schedule, lambda _: None, record.with_checksums(schedule.base))
    tokenizer = load_tokenizer(readable_tokenizer(schedule.base))
    batch = []
    for row, index in enumerate(schedule.samples(step)):
        source, position, shard = stream.origin(index)
        try:
            tokens = stream.sample(index)
        except DataChanged:
            if not shard.dropped:
                raise
            batch.append(BatchRow(row, source, position, shard.prefix, GONE, []))
            continue
        documents = np.split(tokens, np.flatnonzero(tokens == shard.closing_token) + 1)
        text = BETWEEN_DOCUMENTS.join(tokenizer.decode(part.tolist()) for part in documents)
        batch.append(BatchRow(row, source, position, shard.prefix, text, tokens.tolist()))
    return batch
