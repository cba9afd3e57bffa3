"""Joins the attempt's process groups."""

from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

from ...run.errors import UserError
from ...run.link.messages import Device
from ...run.model.layout import Layout


def claim_device(device: Device, local_rank: int) -> torch.device:
    """Gives this rank's device, and makes it the current one if it is a GPU."""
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
    """Creates the process group of all ranks."""
    # With a device_id, torch would connect every one of Megatron's groups at once, used or not.
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=timeout)
    )


def split_world(layout: Layout, seed: int, timeout: float) -> None:
    """Creates Megatron's process groups, and seeds the random generators.

    Tensor-parallel ranks are neighbours, then come context and data parallelism. Pipeline stages
    are furthest apart.
    """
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


def connect_groups(layout: Layout, device: torch.device) -> None:
    """Makes the communicators that a step uses. All ranks call it, right after `split_world`.

    NCCL would otherwise make each at its first use, and a stage would wait for the one before it.
    Every rank takes its groups in the same order, so none waits for a peer that waits for it.
    """
    value = torch.zeros(1, device=device)
    dist.all_reduce(value)
    dist.all_reduce(value, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    if layout.tensor > 1:
        dist.all_reduce(value, group=parallel_state.get_tensor_model_parallel_group())
    if layout.context > 1:
        dist.all_reduce(value, group=parallel_state.get_context_parallel_group())
    pipeline = parallel_state.get_pipeline_model_parallel_group()
    dist.broadcast(value, group=pipeline, group_src=layout.pipeline - 1)
    if layout.pipeline > 1:
        _connect_stages(pipeline, layout.virtual_stages > 1, value)
    value.item()  # waits for the device


def _connect_stages(pipeline: dist.ProcessGroup, interleaved: bool, value: torch.Tensor) -> None:
    """Sends through Megatron, whose schedule decides which communicator carries each direction."""
    config = ModelParallelConfig(
        pipeline_dtype=value.dtype, batch_p2p_comm=not interleaved, batch_p2p_sync=False
    )
    stages = P2PCommunicator(pipeline, config)
    # An interleaved pipeline is a ring.
    has_previous = interleaved or not stages.is_pp_first_stage
    has_next = interleaved or not stages.is_pp_last_stage
    stages.send_forward_recv_forward(value if has_next else None, has_previous, value.shape)
    stages.send_backward_recv_backward(value if has_previous else None, has_next, value.shape)
