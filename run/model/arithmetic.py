"""Parameters and FLOPs of a model, and the peak rates that MFU is measured against."""

from ..settings.schema import Model
from .weights import weight_counts, weight_shapes

TRAINING_PASSES = 3
"""A backward pass costs twice as much as a forward one."""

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
    """Gives a card's FLOP/s, or None if it or the precision is not listed. It never guesses."""
    tflops = _PEAK_TFLOPS.get(device_name, {}).get(precision)
    return None if tflops is None else tflops * 1e12


def parameters(model: Model) -> int:
    """Counts the model's parameters. A tied weight counts once."""
    return sum(rows * columns for rows, columns in weight_shapes(model).values())


def flops_per_token(model: Model, seq_len: int) -> int:
    """Gives the FLOPs of a forward and a backward pass, as Megatron-LM counts them.

    A token is multiplied by the layers' matrices and the output layer, but not by the embedding.
    """
    counts = weight_counts(model)
    matrices = model.layers * counts.layer_matrices + counts.vocab_matrix
    return TRAINING_PASSES * matmul_flops(matrices) + attention_flops_per_token(model, seq_len)


def attention_flops_per_token(model: Model, seq_len: int) -> int:
    """Gives attention's part of `flops_per_token`. Counting the masked half too would double it."""
    query_width = weight_counts(model).query_width
    return TRAINING_PASSES * model.layers * attention_flops(query_width, seq_len)


def matmul_flops(weights: int) -> int:
    """Gives one token's FLOPs in a forward pass through matrices with this many elements."""
    return 2 * weights


def attention_flops(query_width: int, seq_len: int) -> int:
    """Gives one token's FLOPs in a forward pass through one layer's causal attention.

    The scores and the weighted sum are two matmuls, each over half of the sequence on average.
    """
    return 2 * query_width * seq_len
