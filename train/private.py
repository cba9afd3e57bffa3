"""Training's uses of private Megatron, torch and Transformer Engine names. Tests pin each one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers
from megatron.core.utils import local_multi_tensor_l2_norm
from torch import Tensor

from ..run.settings.schema import RopeScaling


def master_shards(optimizer: Any) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Gives each parameter that this rank updates, its share's start, and that share in fp32."""
    for parameter in optimizer.model_param_group_index_map:
        start = optimizer._get_model_param_range_map(parameter)["param"].start
        yield parameter, start, optimizer._get_main_param_and_optimizer_states(parameter)["param"]


def stall_stream() -> None:
    """Blocks the current CUDA stream for ever, while the host runs on."""
    torch.cuda._sleep(2**62)


def copy_masters_to_model(optimizer: Any) -> None:
    """Casts this rank's fp32 masters into its share of the model's weights."""
    optimizer._copy_main_params_to_model_params()


def scale_rope(rotary: Any, scaling: RopeScaling) -> None:
    """Applies Llama 3.1's RoPE scaling, of whose numbers GPTModel passes on only the factor."""
    rotary.inv_freq = rotary._apply_scaling(
        rotary.inv_freq,
        scaling.factor,
        scaling.low_freq_factor,
        scaling.high_freq_factor,
        scaling.original_seq_len,
    )


_plain_rope = rope_utils._apply_rotary_pos_emb_bshd


def compile_rope() -> None:
    """Replaces Megatron's unfused RoPE by a compiled one."""
    rope_utils._apply_rotary_pos_emb_bshd = torch.compile(_plain_rope, dynamic=False)


def offer_weight_gradient_kernel(kernel: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Lets Megatron's linear layers fuse gradient accumulation without Apex's extension."""
    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
            wgrad_gemm_accum_fp32=kernel, wgrad_gemm_accum_fp16=kernel
        )
        layers._grad_accum_fusion_available = True


def _total_norm(
    _chunk: int, _overflow: Tensor, lists: Sequence[list[Tensor]], _per_tensor: bool
) -> tuple[Tensor, None]:
    (tensors,) = lists
    return torch.stack(torch._foreach_norm(tensors)).norm().view(1), None


def offer_gradient_norm_kernel() -> None:
    """Gives Megatron a gradient norm that stays on the device.

    Without Transformer Engine or Apex, it would read each tensor's norm back to the host.
    """
    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = _total_norm


def sum_gradient_norm_over_world(optimizer: Any) -> None:
    """Saves a communicator: Megatron gives the norm a group of its own, which has all ranks too."""
    for part in optimizer.chained_optimizers:
        part.grad_stats_parallel_group = dist.group.WORLD


@contextmanager
def lending_groups(tensor: dist.ProcessGroup) -> Iterator[None]:
    """Hands `initialize_ub` the world and the tensor-parallel group when it asks for new ones.

    It takes no groups as arguments, and would connect all ranks again for its start-up alone.
    """

    def tensor_group(domains: list[list[int]], **_: Any) -> tuple[dist.ProcessGroup, None]:
        if dist.get_process_group_ranks(tensor) not in domains:
            raise RuntimeError("user buffers need tensor-parallel ranks that are neighbours")
        return tensor, None

    makers = vars(dist)
    lenders = {
        "new_group": lambda *, backend: dist.group.WORLD,
        "new_subgroups_by_enumeration": tensor_group,
    }
    originals = {name: makers[name] for name in lenders}
    makers.update(lenders)
    try:
        yield
    finally:
        makers.update(originals)
