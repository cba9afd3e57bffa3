"""Ranks as forks of their torchrun, so that a node imports torch once and not once per rank."""

import ctypes
import os
import signal
from collections.abc import Callable
from importlib import import_module

from ...run.system.processes import name_process
from . import supervised

# Three quarters of a rank's imports. Megatron is not here, because importing it starts CUDA.
_SHARED = (
    "torch.distributed.run",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor",
    "torch._dynamo",
)
_CUDA_ERROR_NOT_INITIALIZED = 3
_is_rank = False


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


def guard_forks(instead: Callable[[], None]) -> None:
    """Calls `instead`, which must not return, when this process is about to fork with CUDA started.

    No earlier check will do, since torchrun's own code runs up to the fork. Nor will a later one:
    the driver tells a forked process that it has not started.
    """

    def check() -> None:
        if not _is_rank and cuda_has_started():
            instead()

    os.register_at_fork(before=check)


def become_rank() -> None:
    """With a session of its own and none of torchrun's handlers, like a rank that is not forked."""
    global _is_rank
    _is_rank = True
    os.setsid()
    name_process("outlast-rank")
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    supervised.main()
