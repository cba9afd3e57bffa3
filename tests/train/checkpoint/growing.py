"""A callback whose state grows at every step, and whose metrics show what it remembers."""

import torch

from outlast.train.api import Callback


class History(Callback):
    def __init__(self, width):
        self.losses, self.rows = [], torch.zeros(0, width, dtype=torch.float64)

    def before_step(self, step):
        self.record("listed", sum(self.losses))
        self.record("stacked", self.rows[:, -1].sum())

    def after_step(self, step, result):
        self.losses.append(result.loss)
        row = self.rows.new_full((1, self.rows.shape[1]), result.loss)
        self.rows = torch.cat([self.rows, row])

    def state_dict(self):
        return {"losses": self.losses, "rows": self.rows}

    def load_state_dict(self, state):
        self.losses, self.rows = state["losses"], state["rows"]
