"""The `corrupt` fault: a device whose backward passes give finite, wrong numbers."""

import random
from typing import Any

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from ...run.settings.schema import Fault
from ..trainer import Trainer

# One value in so many goes wrong, as if one lane of the device were bad.
_LANES = 61
_FACTORS = {"small": 1.01, "large": 1e4}


def corrupt_device(fault: Fault, trainer: Trainer, device: tuple[str, int]) -> None:
    """Spoils the gradient at one layer's output, in any model that this process runs from now on.

    It cannot tell training from a check. With a chance of 1 the same input gives the same error, so
    that no repetition on this device alone can show it.
    """
    layer_number = trainer.chunks[0].decoder.layers[0].layer_number
    lane, dice = random.Random(repr(device)).randrange(_LANES), random.Random()

    def spoil(gradient: Tensor) -> Tensor | None:
        if dice.random() >= fault.chance:
            return None
        wrong = gradient.clone(memory_format=torch.contiguous_format)
        values = wrong.view(-1)[lane::_LANES]
        if fault.error == "bit":
            values.view(torch.int16 if values.element_size() == 2 else torch.int32).bitwise_xor_(1)
        else:
            values *= _FACTORS[fault.error]
        return wrong

    def attach(module: Any, inputs: Any, outputs: Any) -> None:
        is_layer = isinstance(module, TransformerLayer) and module.layer_number == layer_number
        if is_layer and outputs[0].requires_grad:
            outputs[0].register_hook(spoil)

    torch.nn.modules.module.register_module_forward_hook(attach)
