"""Transformer Engine's user buffers, which overlap tensor-parallel traffic with the matmuls."""

import math
import os
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from ...run.settings import Settings
from ...run.settings.padding import padded_seq_len
from .. import private

_BULK = ("qkv_dgrad", "qkv_wgrad", "fc1_dgrad", "fc1_wgrad")
_FORWARD = ("proj_fprop", "fc2_fprop")
_RING = None


class _Tuning(NamedTuple):
    """The multiprocessors that each transfer gets. A ring exchange uses the copy engines."""

    tensor: int
    hidden: int
    bulk: tuple[int, int, int, int]
    forward_bf16: tuple[int | None, int | None]
    forward_fp8: tuple[int | None, int | None]


# NVIDIA's figures for H100s, from Megatron-Bridge's training/comm_overlap.py.
_TUNINGS = (
    _Tuning(2, 6144, (8, 16, 4, 16), (16, 24), (16, 24)),
    _Tuning(4, 8192, (4, 24, 2, 4), (24, 16), (_RING, _RING)),
    _Tuning(4, 12288, (4, 4, 2, 4), (24, _RING), (_RING, _RING)),
    _Tuning(8, 16384, (2, 24, 2, 2), (24, 8), (_RING, _RING)),
)


def overlap_settings(tensor: int, hidden: int, fp8: bool) -> dict[str, dict[str, Any]]:
    """NVIDIA's settings for this tensor-parallel size and the nearest width, as `ub_cfgs`.

    What is left out keeps Transformer Engine's default, as does any size that NVIDIA has not tuned.
    """
    tunings = [tuning for tuning in _TUNINGS if tuning.tensor == tensor]
    if not tunings:
        return {}
    tuning = min(tunings, key=lambda tuning: abs(math.log(tuning.hidden / hidden)))
    chosen = {
        name: {"method": "bulk", "num_sm": count, "set_sm_margin": False}
        for name, count in zip(_BULK, tuning.bulk, strict=True)
    }
    forward = tuning.forward_fp8 if fp8 else tuning.forward_bf16
    for name, share in zip(_FORWARD, forward, strict=True):
        chosen[name] = (
            {"method": "ring_exchange", "num_sm": 1, "cga_size": 1, "set_sm_margin": True}
            if share is _RING
            else {"method": "pipeline", "num_sm": share, "set_sm_margin": True}
        )
    return chosen


def reserve_user_buffers(settings: Settings) -> None:
    """Sets up the buffers, which Megatron-Core leaves to us. All ranks call it before building."""
    from transformer_engine.pytorch.module.base import UserBufferQuantizationMode, initialize_ub

    _do_without_absent_multicast()
    train, tensor, hidden = settings.train, settings.parallel.tensor, settings.model.hidden
    fp8, modes = train.precision == "fp8", UserBufferQuantizationMode
    length = padded_seq_len(settings, "transformer_engine")
    with private.lending_groups(parallel_state.get_tensor_model_parallel_group()):
        initialize_ub(
            shape=[length * train.micro_batch // settings.parallel.context, hidden],
            tp_size=tensor,
            quantization_modes=[modes.FP8 if fp8 else modes.NONE],
            dtype=torch.bfloat16,
            ub_cfgs=overlap_settings(tensor, hidden, fp8),
            bootstrap_backend="nccl",  # it prefers MPI, which torchrun does not set up
        )


def _do_without_absent_multicast() -> None:
    """Turns multicast off if no GPU has it.

    Where only some lack it, those are faulty, and Transformer Engine refuses them.
    """
    from transformer_engine_torch import device_supports_multicast

    capable = torch.tensor([int(device_supports_multicast())], device="cuda")
    dist.all_reduce(capable)
    if not capable.item() and "UB_SKIPMC" not in os.environ:
        warnings.warn(
            "no GPU here has NVSwitch multicast, so user buffers use CUDA IPC", stacklevel=1
        )
        os.environ["UB_SKIPMC"] = "1"
