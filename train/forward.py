"""What the last pipeline stage has computed for a micro-batch, as callbacks see it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from .data.batches import MicroBatch
from .model.loss import token_losses


class ForwardPass:
    """One micro-batch's tensors, each with a row for each sequence and a column for each token.

    Under context parallelism they hold this rank's share of each sequence. All tensor-parallel
    ranks see the same values.
    """

    def __init__(self, micro: MicroBatch, model: nn.Module) -> None:
        self.tokens = micro.tokens
        self.labels = micro.labels
        self.mask = micro.weights.t() > 0 if micro.weights.dim() > 1 else None
        """Which tokens are not padding, if any may be. Padding is left out of terms and metrics."""
        self.model = model
        """This rank's last chunk of Megatron's `GPTModel`."""

    @property
    def losses(self) -> Tensor:
        """Each token's cross-entropy."""
        return self._output[0].t()

    @property
    def log_z(self) -> Tensor:
        """Each token's log-partition, which is the logsumexp of its logits."""
        return self._output[1].t()

    @cached_property
    @torch.enable_grad()  # the next callback may need what an earlier one only looked at
    def hidden(self) -> Tensor:
        """Each token's last hidden state, after the final norm. It may have to be gathered."""
        hidden = self._hidden
        if self._is_sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False
            )
        return hidden.transpose(0, 1)

    @cached_property
    @torch.enable_grad()
    def logits(self) -> Tensor:
        """Each token's logits. They are large, and under tensor parallelism they are gathered."""
        logits: Tensor = tensor_parallel.gather_from_tensor_model_parallel_region(self._logits)
        return logits.transpose(0, 1)

    def process_output(
        self,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        labels: Tensor,
        **_: Any,
    ) -> Tensor:
        """GPTModel's output processor. Gives each token's loss and log-partition, stacked."""
        self._hidden, self._is_sequence_parallel = hidden_states, output_layer.sequence_parallel

        def keep_logits(hidden: Tensor, weight: Tensor | None) -> tuple[Tensor, None]:
            self._logits: Tensor = output_layer(hidden, weight=weight)[0]
            return self._logits, None

        self._output = token_losses(hidden_states, keep_logits, output_weight, labels)
        return self._output

    def is_sole_source_of(self, term: Tensor) -> bool:
        """Whether all of a term's gradient flows through the tensors that this object gives."""
        seen = {each.grad_fn for each in (self._output, self._hidden, self._logits)}
        nodes = [term.grad_fn]
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            if hasattr(node, "variable"):
                return False
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
        return not (term.is_leaf and term.requires_grad)


type ExtraLoss = Callable[[ForwardPass], Tensor | None]
"""Gives what to add to each token's loss, in the shape of `losses`."""
