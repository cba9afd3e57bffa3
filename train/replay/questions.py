"""Names a computation by all that may change its bits, so that only equals are compared."""

import hashlib
import os
from pathlib import Path

import torch

from ...run.settings import Settings

_VARIABLES = ("NVTE_", "CUBLAS", "CUDNN_", "NVIDIA_TF32", "TORCH_BLAS", "MKL_", "ONEDNN_", "DNNL_")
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
    return [variables, gpu.name, gpu.multi_processor_count, driver, libraries]


def describe_work(settings: Settings) -> list[object]:
    """Gives the settings that shape a micro-batch's computation."""
    train = settings.train.model_dump_json(include=_TRAIN_FIELDS)
    return [settings.model.model_dump_json(), settings.parallel.model_dump_json(), train]


def question(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
