"""Ranks as forks of their torchrun, so that a node imports torch once and not once per rank."""

import ctypes
import os
import signal
from importlib import import_module

from ...run.processes import name_process
from . import supervised

# Three quarters of a rank's imports. Megatron is not here, because importing it starts CUDA.
_SHARED = (
    "torch.distributed.run",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor",
    "torch._dynamo",
)
_CUDA_ERROR_NOT_INITIALIZED = 3


def import_shared() -> None:
    for module in _SHARED:
        import_module(module)


def cuda_has_started() -> bool:
    """A fork could then not use a GPU. The driver is asked, since any library may have done it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    status: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED


def become_rank() -> None:
    """With a session of its own and none of torchrun's handlers, like a rank that is not forked."""
    os.setsid()
    name_process("outlast-rank")
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    supervised.main()
