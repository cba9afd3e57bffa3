"""The environment that ranks need. Its variables are read early, some at import."""

import resource

from ..link.messages import Device
from ..settings import Settings
from . import kernel_cache


def collective_timeout(settings: Settings) -> float:
    """Gives torch's timeout, which outlasts every wait of the watchdog and is only a backstop."""
    watchdog = settings.watchdog
    hang = 0 if watchdog.hang_seconds == "auto" else watchdog.hang_seconds
    return max(watchdog.storage_seconds, watchdog.startup_seconds, hang) + 600


def watch_environment(settings: Settings) -> dict[str, str]:
    """Gives the variables for every supervised rank, a script's too. The user's values win."""
    return {
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        # Exit without aborting communicators: the abort itself can hang on a sick GPU.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
        # After a network error, torch sleeps four times this before it exits: by default a minute,
        # in which the watchdog would end the attempt as a hang and never hear of the error.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(round(collective_timeout(settings))),
        "NCCL_DEBUG": "WARN",
        # CUDA must number the GPUs as NVML does, by which health is judged and cores are chosen.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        # torchrun asks whether there is a GPU. Asking the driver would start CUDA before the fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }


def training_environment(settings: Settings, device: Device) -> dict[str, str]:
    """Gives further variables for Outlast's own training on this node. The user's values win."""
    if device == "cpu":
        # Compiling would take far longer than a CPU run does.
        return {"TORCHDYNAMO_DISABLE": "1"}
    environment = {
        **kernel_cache.variables(settings),
        # A pool of compile workers per rank would outweigh these few small kernels.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # The static launcher holds the GIL, so a full launch queue would silence a healthy rank.
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",
        # Reductions that are tuned by timing add in an order that differs from node to node, which
        # would look like corruption. Setting it from Python misses autograd's thread.
        "TORCHINDUCTOR_DETERMINISTIC": "1",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        # NVLink SHARP's buffers cost GPU memory in every communicator.
        "NCCL_NVLS_ENABLE": "0",
        "TORCH_NCCL_HIGH_PRIORITY": "1",
        # A user buffer that has waited this long for a peer goes on with stale data, and raises
        # nothing. The default of 110 s is shorter than the stalls that a run waits out.
        "UB_TIMEOUT": str(round(2 * collective_timeout(settings))),
    }
    if settings.parallel.tensor > 1 or settings.parallel.context > 1:
        # Kernels then start in launch order: a collective before the matmul that hides it.
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if settings.ranks > 1 and settings.parallel.overlap_data:
        # Norm kernels would otherwise wait for the cores that overlapped collectives hold.
        environment |= {f"NVTE_{way}_LAYERNORM_SM_MARGIN": "20" for way in ("FWD", "BWD")}
    if settings.parallel.pipeline > 1:
        # A stage sends tens of megabytes at once, which NCCL would cut into pieces of 128 kB.
        environment["NCCL_P2P_NET_CHUNKSIZE"] = str(2 << 20)
    if settings.train.precision == "fp8":
        # Transformer Engine's own norm clears its fp8 scale with the GIL held.
        environment["NVTE_NORM_FWD_USE_CUDNN"] = "1"
    if settings.train.norm_kernels == "cudnn":
        environment |= {f"NVTE_NORM_{way}_USE_CUDNN": "1" for way in ("FWD", "BWD")}
    if settings.train.deterministic:
        environment |= {
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "NCCL_ALGO": "Ring",
            "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
        }
    return environment


def allow_pinned_memory() -> None:
    """Raises the limit on locked memory, which RDMA needs and Slurm copies from the login shell."""
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
