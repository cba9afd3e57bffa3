"""Builds fp8 weights without the copies that Megatron would make to fill their masters.

Outlast fills the masters from a seed or a checkpoint, and rebuilds the weights from them. Left
alone, every start would first copy each uninitialised matrix to the host, in bf16.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core.fp8_utils import is_float8tensor
from megatron.core.transformer import TransformerConfig


@contextmanager
def without_host_copies(config: TransformerConfig) -> Iterator[None]:
    """Encloses the building of the model, and hides the option that keeps initial values.

    Megatron asks for the copies wherever Transformer Engine has that option.
    """
    if not config.fp8_param:
        yield
        return
    import transformer_engine.pytorch as engine

    with_option = engine.fp8_model_init
    engine.fp8_model_init = lambda enabled, recipe: engine.quantized_model_init(enabled, recipe)
    try:
        yield
    finally:
        engine.fp8_model_init = with_option


def leave_masters_blank(chunks: Sequence[Any]) -> None:
    """Makes the optimizer start each fp8 weight's master as zeros. Call it before building that.

    With no initial value at all, it would keep the whole matrix in fp32 behind this rank's share.
    """
    for weight in (each for chunk in chunks for each in chunk.parameters()):
        if is_float8tensor(weight):
            zero = torch.zeros((), device=weight.device)
            weight.get_high_precision_init_val = partial(zero.expand, weight.numel())
            weight.clear_high_precision_init_val = lambda: None
