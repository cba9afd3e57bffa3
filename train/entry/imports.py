"""A rank's heavy imports, which take most of a cold start and so are done ahead of need."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from ...run.link.messages import STANDBY
from ...run.system.processes import nice_session
from ..engine import hide_engine, load_engine

# Three quarters of a rank's imports. Megatron is not here, because importing it starts CUDA.
_SHARED_IMPORTS = (
    "torch.distributed.run",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor",
    "torch._dynamo",
)
# Megatron leaves these until it builds a model, when every second is downtime.
_LATE_IMPORTS = (
    "megatron.core.models.mimo",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.ssm.gated_delta_net.common",
)
_LOWEST_PRIORITY = 19


def import_shared() -> None:
    """Imports what torchrun can import once for all the ranks that it forks."""
    for module in _SHARED_IMPORTS:
        import_module(module)


def import_training(device: str, engine: bool = True) -> None:
    """Imports Megatron and the training code. Call it before anything else imports Megatron.

    `engine` is whether the run may use Transformer Engine.
    """
    # Megatron imports wandb wherever it is installed, which is a twentieth of a cold start.
    sys.modules["wandb"] = None  # type: ignore[assignment]
    if device == "cpu":
        import_module("..cpu", __package__).adapt_megatron()
    elif engine:
        load_engine()  # a fault is raised by choose_kernels, once the rank has a place to report it
    else:
        hide_engine()
    for module in ("..rank", *_LATE_IMPORTS):
        import_module(module, __package__)


def run_imports[T](imports: Callable[[], T]) -> T:
    """Calls `imports`, in a standby at low priority so that it does not slow the training ranks."""
    # Imports make a million objects and no garbage, so collecting meanwhile only costs time.
    gc.disable()
    result = _at_low_priority(imports) if STANDBY in os.environ else imports()
    gc.freeze()
    gc.enable()
    return result


def _at_low_priority[T](imports: Callable[[], T]) -> T:
    """Uses a thread of its own, because an ordinary user cannot raise a thread's priority again."""

    def lower_and_import() -> T:
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        return imports()

    nice_session(os.getpid(), _LOWEST_PRIORITY)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(lower_and_import).result()
    nice_session(os.getpid(), 0)
    return result
