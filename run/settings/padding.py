"""The room that a micro-batch needs when its documents are padded for context parallelism."""

from .kernels import Kernels
from .schema import Settings

# Padding adds about `parallel.context` tokens to a document. There is room for that as long as
# documents average this many tokens.
_SHORTEST_MEAN_DOCUMENT = 512


def pads_documents(settings: Settings, kernels: Kernels) -> bool:
    """Whether documents are padded. Transformer Engine shares out each document by itself."""
    is_shared = settings.train.mask_documents and settings.parallel.context > 1
    return is_shared and kernels == "transformer_engine"


def padded_seq_len(settings: Settings, kernels: Kernels) -> int:
    """Gives the tokens in a row of a micro-batch, over all context-parallel ranks.

    It is fixed, because pipeline transfers, user buffers and compiled kernels have one shape.
    """
    length, parallel = settings.train.seq_len, settings.parallel
    if not pads_documents(settings, kernels):
        return length
    wanted = length + max(length * parallel.context // _SHORTEST_MEAN_DOCUMENT, 1)
    multiple = 16 * parallel.context * parallel.tensor  # as fp8 needs on each rank
    return -(-wanted // multiple) * multiple
