"""The two computations whose fingerprints a check compares: forward and backward, on one device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from ..data.batches import MicroBatch
from ..forward import ForwardPass
from ..trainer import Trainer
from .fingerprint import Fingerprint
from .isolation import seeded_generators, without_traffic
from .shadow import shadow, stand_in

# Made-up gradients are this small, so that they cannot grow from layer to layer.
_DAMPING = 1 / 16


class Replayer:
    """Fingerprints this rank's work. It overwrites the gradients, and changes nothing else.

    Make it before users' callbacks have seen the model. On a GPU, attention's backward pass and the
    embedding's gradient add in no fixed order, so they count only with `train.deterministic`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._chunks = [shadow(chunk) for chunk in trainer.chunks]
        self._config = trainer.chunks[0].config
        settings = trainer.settings
        self.is_whole = trainer.device.type == "cpu" or settings.train.deterministic
        self._stage_layers = settings.model.layers // settings.parallel.pipeline
        self.first_layer: int = self._chunks[0].decoder.layers[0].layer_number

    def gather_weights(self) -> None:
        """Gathers the weights now, where the next forward pass would have. All ranks call it.

        It must not come before a step's update, or the next step would take them for gathered.
        """
        for ddp_chunk in self._trainer.ddp_chunks:
            if ddp_chunk.ddp_config.overlap_param_gather:
                ddp_chunk.start_param_sync(force_sync=True)

    def real_weights(self, micro: MicroBatch) -> int:
        """Runs each chunk on a micro-batch. What another stage would send is made up."""
        with self._isolated() as fingerprint:
            for chunk in self._chunks:
                self._run_chunk(self._watched(chunk, fingerprint), micro, fingerprint)
        return fingerprint.value()

    def fixed_weights(self, micro: MicroBatch) -> int:
        """Runs one layer with seeded weights, as many times as a stage has layers.

        The result is the same at any step, in any stage and on any tensor-parallel rank.
        """
        chunk = self._chunks[0]
        with self._isolated() as fingerprint:
            layer = chunk.decoder.layers[0]
            values = self._random(max(weight.numel() for weight in layer.parameters()))
            values *= self._config.hidden_size**-0.5

            def seeded(weight: Tensor) -> Tensor:
                part = values[: weight.numel()].view(weight.shape)
                return part + 1 if weight.dim() == 1 else part

            layer = self._watched(layer, fingerprint, seeded)
            for part in layer.modules():  # Transformer Engine must not keep these weights
                vars(part)["disable_parameter_transpose_cache"] = True
            rope = chunk.rotary_pos_emb(micro.tokens.size(1) * self._config.context_parallel_size)
            for _ in range(self._stage_layers):
                hidden = self._hidden(micro).requires_grad_()
                with get_fp8_context(self._config):
                    output, _ = layer(hidden, attention_mask=micro.visible(), rotary_pos_emb=rope)
                output.backward(self._hidden(micro))
                assert hidden.grad is not None
                fingerprint.add(hidden.grad)
        return fingerprint.value()

    @contextmanager
    def _isolated(self) -> Iterator[Fingerprint]:
        fingerprint = Fingerprint()
        device = self._trainer.device
        self._trainer.optimizer.zero_grad()  # it may hold an fp32 copy of the gradients
        with seeded_generators(device), without_traffic(fingerprint.add), torch.enable_grad():
            yield fingerprint

    def _run_chunk(self, chunk: Any, micro: MicroBatch, fingerprint: Fingerprint) -> None:
        received = None if chunk.pre_process else self._hidden(micro).requires_grad_()
        chunk.set_input_tensor(received)
        output = chunk(
            self._in_own_vocabulary(micro.tokens),
            None,
            micro.visible(),
            labels=self._in_own_vocabulary(micro.labels),
            output_processor=ForwardPass(micro, chunk).process_output,
        )
        fingerprint.add(output)
        if chunk.post_process:
            output[0].sum().backward()
        else:
            output.backward(self._hidden(micro))
        if received is not None and received.grad is not None:
            fingerprint.add(received.grad)
        chunk.set_input_tensor(None)

    def _watched(
        self,
        module: Any,
        fingerprint: Fingerprint,
        values: Callable[[Tensor], Tensor] | None = None,
    ) -> Any:
        """Gives a shadow whose layers' outputs and gradients go into the fingerprint."""
        embedding = getattr(module, "embedding", None)
        left_out = None if self.is_whole or not embedding else embedding.word_embeddings.weight

        def weight_for(weight: Any) -> Tensor:
            parameter = stand_in(weight, values(weight) if values else weight)
            weight.main_grad.zero_()
            into = None if weight is left_out else fingerprint
            parameter.register_post_accumulate_grad_hook(partial(_take_gradient, into))
            return parameter

        copy = shadow(module, weight_for)
        for part in copy.modules():
            if isinstance(part, TransformerLayer):
                part.register_forward_hook(partial(_take_output, fingerprint))
            elif isinstance(part, Attention) and not self.is_whole:
                part.core_attention.register_forward_hook(_make_up_input_gradients)
        return copy

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._config.params_dtype, device=self._trainer.device)

    def _hidden(self, micro: MicroBatch) -> Tensor:
        sequences, length = micro.tokens.shape
        if self._config.sequence_parallel:
            length //= self._config.tensor_model_parallel_size
        return self._random(length, sequences, self._config.hidden_size)

    def _in_own_vocabulary(self, tokens: Tensor) -> Tensor:
        """Moves tokens into this rank's share, since all others would embed as zeros."""
        share: int = self._trainer.settings.model.vocab // self._config.tensor_model_parallel_size
        first: int = share * parallel_state.get_tensor_model_parallel_rank()
        return tokens % share + first


def _take_output(fingerprint: Fingerprint, layer: Any, inputs: Any, outputs: Any) -> None:
    fingerprint.add(outputs[0])
    if outputs[0].requires_grad:
        outputs[0].register_hook(fingerprint.add)


def _take_gradient(fingerprint: Fingerprint | None, weight: Any) -> None:
    """Completes a weight's gradient as Megatron's DDP does, and fingerprints it."""
    if not weight.grad_added_to_main_grad or getattr(weight, "zero_out_wgrad", False):
        weight.main_grad.add_(weight.grad)
    weight.grad = None
    if fingerprint:
        fingerprint.add(weight.main_grad)


def _make_up_input_gradients(attention: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Replaces what attention's backward pass gives by parts of the gradient that it was given."""
    if not output.requires_grad:
        return
    given: list[Tensor] = []
    output.register_hook(lambda gradient: given.extend([gradient] * 3))

    def replace(gradient: Tensor) -> Tensor:
        return given.pop().reshape(-1)[: gradient.numel()].view(gradient.shape) * _DAMPING

    for tensor in inputs[:3]:
        tensor.register_hook(replace)
