"""Joins the attempt's process groups."""

from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from ..run.errors import UserError
from ..run.layout import Layout
from ..run.link.messages import Device


def claim_device(device: Device, local_rank: int) -> torch.device:
    if device == "cpu":
        return torch.device("cpu")
    if not torch.backends.cuda.is_built():
        raise UserError(
            f"torch {torch.__version__} was built without CUDA. Install one with it, or try "
            "train.device=cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def join_world(
    store: dist.Store, rank: int, ranks: int, device: torch.device, timeout: float
) -> None:
    # No device_id: with it, every one of Megatron's groups is connected at once, used or not.
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=timeout)
    )


def split_world(layout: Layout, seed: int, timeout: float) -> None:
    """Tensor-parallel ranks are neighbours, then context, then data; stages are furthest apart."""
    parallel_state.initialize_model_parallel(
        layout.tensor,
        layout.pipeline,
        layout.virtual_stages if layout.virtual_stages > 1 else None,
        context_parallel_size=layout.context,
        order="tp-cp-ep-dp-pp",
        distributed_timeout_minutes=timeout / 60,
        create_gloo_process_groups=False,
    )
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
