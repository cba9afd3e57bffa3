"""Cross-entropy over a vocabulary that is split between ranks.

Megatron's keeps an fp32 softmax for the backward pass and hides the log-partition that z-loss
needs. This one keeps only the logits, and needs one collective.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(logits.size(-1), device=logits.device) == labels.unsqueeze(-1)


@torch.compile(dynamic=False)
def local_statistics(logits: Tensor, labels: Tensor) -> Tensor:
    """Gives each token's log-partition and label logit, over this rank's part of the vocabulary."""
    wide = logits.float()
    chosen = torch.where(_is_label(logits, labels), wide, 0).sum(-1)
    return torch.stack([wide.logsumexp(-1), chosen])


@torch.compile(dynamic=False)
def logit_gradient(logits: Tensor, labels: Tensor, log_z: Tensor, upstream: Tensor) -> Tensor:
    """Gives the logits' gradient, from those of each token's loss and log-partition."""
    of_loss, of_log_z = upstream.unsqueeze(-1)
    softmax = torch.exp(logits.float() - log_z.unsqueeze(-1))
    gradient: Tensor = softmax * (of_loss + of_log_z) - _is_label(logits, labels) * of_loss
    return gradient.type_as(logits)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        group = parallel_state.get_tensor_model_parallel_group()
        labels = labels - group.rank() * logits.size(-1)
        # Detached, so that training and evaluation share one compiled function.
        gathered = local = local_statistics(logits.detach(), labels)
        if group.size() > 1:
            gathered = local.new_empty(group.size() * 2, *labels.shape)
            dist.all_gather_into_tensor(gathered, local, group=group)
        log_z = gathered[0::2].logsumexp(0)
        ctx.save_for_backward(logits, labels, log_z)
        return torch.stack([log_z - gathered[1::2].sum(0), log_z])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        logits, labels, log_z = ctx.saved_tensors
        return logit_gradient(logits, labels, log_z, upstream), None


def token_losses(
    hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, labels: Tensor, **_: Any
) -> Tensor:
    """GPTModel's output processor. Gives each token's loss and log-partition, stacked."""
    logits, _bias = output_layer(hidden_states, weight=output_weight)
    losses: Tensor = _CrossEntropy.apply(logits, labels.t())
    return losses
