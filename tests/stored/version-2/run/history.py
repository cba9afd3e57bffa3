"""A callback with state of several kinds, all of which its metric depends on."""

import random
from collections import deque

import numpy as np
import torch

from outlast.train.api import Callback


class History(Callback):
    def __init__(self):
        self.state = {
            "recent": deque(maxlen=3),
            "total": torch.zeros(2, dtype=torch.bfloat16),
            "counts": np.zeros(3, np.int16),
            "best": (float("inf"), 0),
            "generator": random.Random(1).getstate(),
        }

    def before_step(self, step):
        state, generator = self.state, random.Random()
        generator.setstate(state["generator"])
        kept = sum(state["recent"]) + float(state["total"].sum()) + int(state["counts"][1])
        self.record("kept", kept + state["best"][1] + generator.random())
        state["generator"] = generator.getstate()

    def after_step(self, step, result):
        state = self.state
        state["recent"].append(result.loss)
        state["total"] += step.number
        state["counts"][step.number % 3] += 1
        state["best"] = min(state["best"], (result.loss, step.number))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
