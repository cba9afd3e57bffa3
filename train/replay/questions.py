"""Names a computation by all that may change its bits, so that only equals are compared."""

import hashlib
import os
import re
from collections import Counter
from pathlib import Path

import torch

from ...run.settings import Settings

_VARIABLES = (
    *("NVTE_", "CUBLAS", "CUDNN_", "NVIDIA_TF32", "TORCH_BLAS", "MKL_", "ONEDNN_", "DNNL_"),
    *("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHINDUCTOR_DETERMINISTIC"),
)
# Only the code, since how the rest is mapped depends on the node's kernel.
_KERNEL_LIBRARY = re.compile(
    r"^(\w+)-(\w+) r-xp .*/((?:libcublas|libtransformer_engine|flash_attn)\w*)[^/\n]*$",
    re.MULTILINE,
)
_CPU_FIELDS = ("vendor_id", "model name", "flags", "CPU part")
_TRAIN_FIELDS = {
    *("seq_len", "micro_batch", "precision", "gradient_precision", "kernels"),
    *("recompute", "deterministic", "mask_documents"),
}


def describe_device(device: torch.device) -> list[object]:
    """Gives what decides which kernels this rank gets. Unlike GPUs round differently."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    if device.type == "cpu":
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        model = [line for line in first_core if line.startswith(_CPU_FIELDS)]
        return [variables, model, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    gpu = torch.cuda.get_device_properties(device)
    driver = [file.read_text() for file in Path("/sys/module/nvidia").glob("version")]
    libraries = torch.version.cuda, torch.backends.cudnn.version()
    matmul = torch.backends.cuda.matmul  # a callback may set these
    rounding = matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction
    builds = loaded_kernels(Path("/proc/self/maps").read_text())
    return [variables, gpu.name, gpu.multi_processor_count, driver, libraries, rounding, builds]


def loaded_kernels(maps: str) -> list[tuple[str, int]]:
    """Tells builds of the kernels' libraries apart by their sizes, in a process's memory map.

    They are upgraded, or found on a node's library path, with no change in any version of torch's.
    """
    sizes: Counter[str] = Counter()
    for first, last, name in _KERNEL_LIBRARY.findall(maps):
        sizes[name] += int(last, 16) - int(first, 16)
    return sorted(sizes.items())


def describe_work(settings: Settings) -> list[object]:
    """Gives the settings that shape a micro-batch's computation."""
    train = settings.train.model_dump_json(include=_TRAIN_FIELDS)
    return [settings.model.model_dump_json(), settings.parallel.model_dump_json(), train]


def question(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
