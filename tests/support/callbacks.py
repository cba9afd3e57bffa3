"""Users' callbacks for the tests, which load this file by its path."""

import os
import threading

import torch

from outlast.train.api import Callback


class Everything(Callback):
    """Uses each tensor of the pass, changes the gradients, and keeps a tensor as state."""

    def __init__(self, decay):
        self.decay, self.history = decay, torch.zeros(0)

    def setup(self, model):
        # This also runs in evaluations, whose values must not reach the next step.
        if model[-1].post_process:
            model[-1].output_layer.register_forward_hook(self.note_mode)

    def note_mode(self, *_):
        self.record("had_gradients", torch.is_grad_enabled(), reduce="min")

    def before_step(self, step):
        self.record("steps_remembered", len(self.history))

    def extra_loss(self, step, forward):
        with torch.no_grad():
            self.record("accuracy", forward.logits.argmax(-1) == forward.labels)
        self.record("tokens", torch.ones_like(forward.tokens), reduce="sum")
        self.record("loss", forward.losses)
        if step.number % 2:
            self.record("least_log_z", forward.log_z, reduce="min")
        entropy = forward.log_z - (forward.logits.softmax(-1) * forward.logits).sum(-1)
        return forward.hidden[..., 0].square() - entropy / (1 + self.history.sum().item())

    def before_update(self, step, shards):
        for shard in shards:
            shard.gradient.add_(shard.weight, alpha=self.decay)
            if not shard.is_copy:
                self.record("gradient_squares", shard.gradient.square(), reduce="sum")

    def after_step(self, step, result):
        self.history = torch.cat([self.history, torch.tensor([result.metrics["loss"] / 10])])

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


class ZLoss(Callback):
    def extra_loss(self, step, forward):
        return 0.05 * forward.log_z.square()


class CountsPasses(Callback):
    """Its state differs between the stages of a pipeline."""

    passes = 0

    def extra_loss(self, step, forward):
        self.passes += 1

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class CountsWaits(Callback):
    """On the emulated GPU, records what each step before has asked of it.

    Step 3 records nothing else, step 4 every kind of metric, and step 5 reads a value.
    """

    recording = None

    def before_step(self, step):
        from emulated_gpu import calls

        if self.recording:
            self.recording.__exit__(None, None, None)
        if step.number == 3:
            self.steps = {}
        if step.number > 3:
            self.steps[step.number - 1] = [call.kind for call in self.seen]
        if step.number == 6:
            for number, kinds in self.steps.items():
                for kind in ("wait", "collective", "launch"):
                    self.record(f"{kind} {number}", kinds.count(kind), reduce="sum")
        self.recording = calls.recording() if step.number < 6 else None
        self.seen = self.recording and self.recording.__enter__()

    def extra_loss(self, step, forward):
        if step.number == 4:
            self.record("number", 1.5)
            for reduce in ("mean", "sum", "max", "min"):
                self.record(reduce, forward.losses, reduce)
        if step.number == 5:
            self.record("read", forward.losses.sum().item())
        return 0.01 * forward.log_z.square()

    def before_update(self, step, shards):
        if step.number == 4:
            self.record("gradient", shards[0].gradient.abs(), "max")


class AwaitsKill(Callback):
    """Keeps the first two attempts from running on, should the test be slow to kill them."""

    def before_step(self, step):
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
        if attempt <= 2 and step.number == 12 * attempt:
            threading.Event().wait()


class Jolt(Callback):
    """Causes a spike in the gradient norm that no repetition without it can find."""

    def before_update(self, step, shards):
        for shard in shards if step.number == 13 else ():
            shard.gradient.mul_(1000)
