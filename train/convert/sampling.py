"""Continues a text with Megatron's model. Call `start_single_process` before importing this."""

from collections.abc import Container, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from ...run.data import Tokenizer
from ...run.errors import UserError
from ...run.model.arithmetic import parameters
from ...run.model.layout import Layout
from ...run.model.weights import WeightSource
from ...run.settings import Settings
from ...run.text import size
from ..model.build import build_chunks
from ..model.config import transformer_config, weight_dtype
from ..model.filling import fill_weights


def load_model(settings: Settings, weights: WeightSource, device: torch.device) -> Any:
    """Builds the whole model on one device, and fills it from `weights`."""
    _check_memory(settings, device)
    (model,) = build_chunks(settings, transformer_config(settings, Layout.of(settings, 1), "torch"))
    fill_weights(model, settings.model, weights)
    return model.eval()


def _check_memory(settings: Settings, device: torch.device) -> None:
    needed = parameters(settings.model) * weight_dtype(settings).itemsize
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    if needed > free:
        raise UserError(
            f"the weights take {size(needed)}, and the {'GPU' if on_gpu else 'host'} has "
            f"{size(free)} free. `outlast export` works with little memory."
        )


def continue_text(
    model: Any,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    stops: Container[int],
    window: int,
    count: int,
    temperature: float,
    seed: int,
) -> Iterator[str]:
    """Gives the continuation piece by piece, until `count` tokens or one of `stops`."""
    vocabulary = tokenizer.vocabulary
    # In training, a document with no BOS starts after the end of another.
    tokens = [*vocabulary.begin_of_text, *tokenizer.encode(prompt)] or [vocabulary.end_of_text]
    generator = torch.Generator().manual_seed(seed)
    shown = len(tokenizer.decode(tokens))
    for _ in range(count):
        # Rows beyond the tokenizer's only pad the vocabulary.
        logits = _next_logits(model, tokens[-window:])[: vocabulary.size]
        token = _draw(logits, temperature, generator)
        if token in stops:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens)
        # The next token may complete a character that is split between tokens.
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(tokens)[shown:]


@torch.no_grad()
def _next_logits(model: Any, tokens: list[int]) -> Tensor:
    def of_last(
        hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any
    ) -> Any:
        return output_layer(hidden_states[-1:], weight=output_weight)[0]

    inputs = torch.tensor([tokens], device=next(model.parameters()).device)
    logits: Tensor = model(inputs, None, None, output_processor=of_last)
    return logits.flatten().cpu().double()


def _draw(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    probabilities = ((logits - logits.max()) / temperature).softmax(0)
    return int(torch.multinomial(probabilities, 1, generator=generator))
