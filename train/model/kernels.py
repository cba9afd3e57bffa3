"""Which kernels a run uses. Asking for ones that are missing or broken is an error."""

from ...run.errors import UserError
from ...run.link.messages import Device
from ...run.settings import Settings
from ...run.settings.kernels import HOW_TO_INSTALL, check_kernels, may_use_engine, needs_engine
from ...run.settings.kernels import Kernels as Kernels
from ..engine import has_engine, load_engine


def choose_kernels(settings: Settings, device: Device) -> Kernels:
    """Resolves `train.kernels` for this device. Raises UserError if that cannot work here."""
    if device == "cpu":
        return "torch"
    kernels: Kernels = "transformer_engine" if _takes_engine(settings) else "torch"
    check_kernels(settings, kernels)
    return kernels


def _takes_engine(settings: Settings) -> bool:
    """Whether to use Transformer Engine. A broken one is an error, even under `auto`."""
    if not may_use_engine(settings):
        return False
    train = settings.train
    without = "To train more slowly without it, set train.kernels=torch"
    without += " train.precision=bf16." if train.precision == "fp8" else "."
    if fault := load_engine():
        raise UserError(f"Transformer Engine is installed but unusable: {fault}\n{without}")
    if needs_engine(settings) and not has_engine():
        asked = "precision=fp8" if train.kernels == "auto" else f"kernels={train.kernels}"
        raise UserError(
            f"train.{asked} needs Transformer Engine, which is not installed. "
            f"{HOW_TO_INSTALL}\n{without}"
        )
    return has_engine()


def describe_kernels(kernels: Kernels, device: Device) -> str:
    """Names the kernels, for the journal and the report."""
    if kernels == "transformer_engine":
        return "Transformer Engine"
    if device == "cpu":
        return "torch's kernels (SDPA attention, nothing compiled)"
    return "torch's kernels (SDPA attention; fused norms, RoPE, SwiGLU and cross-entropy)"
