"""Prepares a process to run the whole Megatron model by itself."""

import logging
import os
import warnings

import torch

from ...run.link.messages import Device
from ...run.settings import Settings
from ..engine import hide_engine


def start_single_process(settings: Settings) -> tuple[Settings, torch.device]:
    """Joins a world of one rank, and gives its device and the settings for that layout.

    Call it before Megatron is imported.
    """
    # Every token makes a new sequence length, and each would be compiled anew.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    for library in ("GLOO", "NCCL"):
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    for library in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(library).setLevel(logging.ERROR)
    hide_engine()  # the model is built from torch's layers
    kind: Device = "cuda" if settings.train.device != "cpu" and torch.cuda.is_available() else "cpu"
    if kind == "cpu":
        from ..cpu import adapt_megatron

        adapt_megatron()

    from ...run.model.layout import Layout
    from ...run.settings.schema import Parallel
    from ..setup.groups import claim_device, join_world, split_world

    train = settings.train.model_copy(update={"recompute": "none", "deterministic": False})
    settings = settings.model_copy(update={"parallel": Parallel(), "train": train})
    device, timeout = claim_device(kind, 0), settings.watchdog.startup_seconds
    store = torch.distributed.HashStore()
    join_world(store, 0, 1, device, timeout)
    split_world(Layout.of(settings, 1), settings.run.seed, timeout)
    return settings, device
