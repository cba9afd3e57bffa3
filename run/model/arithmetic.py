"""Parameters and FLOPs of a model, and the peak rates that MFU is measured against."""

from ..settings.schema import Model
from .weights import EMBEDDING, OUTPUT, is_norm, weight_shapes

# Dense TFLOP/s from NVIDIA's datasheets, by the name that NVML and CUDA report.
_PEAK_TFLOPS: dict[str, dict[str, float]] = {
    "NVIDIA H100 80GB HBM3": {"bf16": 989, "fp8": 1979},
    "NVIDIA H100 PCIe": {"bf16": 756, "fp8": 1513},
    "NVIDIA H100 NVL": {"bf16": 835, "fp8": 1671},
    "NVIDIA H200": {"bf16": 989, "fp8": 1979},
    "NVIDIA H200 NVL": {"bf16": 835, "fp8": 1671},
    "NVIDIA A100-SXM4-40GB": {"bf16": 312},
    "NVIDIA A100-SXM4-80GB": {"bf16": 312},
    "NVIDIA A100-PCIE-40GB": {"bf16": 312},
    "NVIDIA A100 80GB PCIe": {"bf16": 312},
    "NVIDIA B200": {"bf16": 2250, "fp8": 4500},
    "NVIDIA GB200": {"bf16": 2450, "fp8": 4900},
    "NVIDIA L40S": {"bf16": 362, "fp8": 733},
}


def datasheet_peak(device_name: str, precision: str) -> float | None:
    """FLOP/s, or None for a card or precision that is not listed: a peak is never guessed."""
    tflops = _PEAK_TFLOPS.get(device_name, {}).get(precision)
    return None if tflops is None else tflops * 1e12


def parameters(model: Model) -> int:
    return sum(rows * columns for rows, columns in weight_shapes(model).values())


def matmul_weights(model: Model) -> int:
    """Weights that a token is multiplied by: the output layer counts, the embedding does not."""
    shapes = weight_shapes(model)
    shapes[OUTPUT] = shapes.pop(EMBEDDING)
    return sum(rows * columns for name, (rows, columns) in shapes.items() if not is_norm(name))


def flops_per_token(model: Model, seq_len: int) -> int:
    """Forward and backward, counting only the causal half of attention, as Megatron-LM does."""
    return 6 * matmul_weights(model) + 6 * model.layers * model.hidden * seq_len
