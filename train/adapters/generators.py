"""The generators that shuffle and augment data, so that a data loader can be wound forward."""

import random
from typing import Any

import numpy as np
import torch


def get_generators(loader: object) -> dict[str, Any]:
    """Gives the states of the global generators on the host, and of the loader's own."""
    own = getattr(loader, "generator", None)
    return {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "loader": own.get_state() if own else None,
    }


def set_generators(loader: object, states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if (own := getattr(loader, "generator", None)) and states["loader"] is not None:
        own.set_state(states["loader"])
