"""Which kernels a run uses. Asking for ones that are missing is an error."""

from importlib import import_module
from typing import Literal

from ...run.errors import UserError
from ...run.link.messages import Device
from ...run.settings import Settings

Kernels = Literal["transformer_engine", "torch"]


def choose_kernels(settings: Settings, device: Device) -> Kernels:
    train = settings.train
    if train.kernels == "torch" or device == "cpu":
        return "torch"
    if train.kernels == "auto" and train.precision == "fp32":
        return "torch"  # Transformer Engine has no fused attention in fp32
    try:
        import_module("transformer_engine.pytorch")
    except ImportError as error:
        if train.kernels == "auto" and train.precision != "fp8":
            return "torch"
        asked = (
            "train.precision=fp8" if train.kernels == "auto" else f"train.kernels={train.kernels}"
        )
        raise UserError(
            f"{asked} needs Transformer Engine, which cannot be imported ({error}). Install the "
            "transformer-engine extra, or try train.kernels=torch train.precision=bf16."
        ) from None
    if train.mask_documents and (train.micro_batch > 1 or settings.parallel.context > 1):
        raise UserError(
            "train.mask_documents=true: with Transformer Engine this needs train.micro_batch=1 "
            "and parallel.context=1. Try those, or train.kernels=torch."
        )
    return "transformer_engine"


def describe_kernels(kernels: Kernels, device: Device) -> str:
    if kernels == "transformer_engine":
        return "Transformer Engine"
    if device == "cpu":
        return "torch's kernels (SDPA attention, nothing compiled)"
    return "torch's kernels (SDPA attention; fused norms, RoPE, SwiGLU and cross-entropy)"
