"""What only a rank can find wrong with a callback."""

from support.one_rank import one_rank  # isort: skip

from functools import partial

import pytest
import torch.distributed as dist

from outlast.train.callbacks.users import UserCallbacks, make_callbacks, stateful
from outlast.train.failures import describe_failure
from outlast.train.metrics import Metrics
from outlast.train.step import StepInfo

TERM = "def extra_loss(self, step, forward): return "
LOADS = "def load_state_dict(self, state): pass"
SETS_UP = "def setup(self, model): pass"
CASES = {
    "has none of the hooks": ["def before_stp(self, step): pass"],
    "needs both state_dict and load_state_dict": [SETS_UP, LOADS],
    "Mine/lock": [SETS_UP, LOADS, "def state_dict(self): return {'lock': object()}"],
    "missing a required argument: 'rate'": [SETS_UP, "def __init__(self, rate): pass"],
    "cannot import": ["import no_such_library"],
    "It gave shape ()": [TERM + "forward.losses.mean()"],
    "It gave float": [TERM + "0.5"],
    "no gradient": [TERM + "forward.losses.detach()"],
    "in before_update": [TERM + "forward.losses + forward.model.output_layer.weight.norm()"],
    "recorded in after_step": ["def after_step(self, step, result): self.record('a', 1)"],
    "before there is a step": [SETS_UP, "def __init__(self): self.record('a', 1)"],
    "SystemExit": ["def before_step(self, step): raise SystemExit"],
    "ConnectionRefusedError": ["def before_step(self, step): raise ConnectionRefusedError"],
}


def take_a_step(rank):
    users = make_callbacks(rank.settings.train.callbacks)
    rank.state.track(stateful(users))
    rank.state.capture()
    metrics = Metrics(dist.HashStore(), 8, rank.trainer.device)
    hooks = UserCallbacks(users, rank.trainer, rank.state, metrics)
    step, batch = StepInfo(1, rank.settings, 0.0, True), rank.batches.training(range(4))
    hooks.before_forward(step, batch)
    rank.trainer.compute_gradients(batch, partial(hooks.extra_loss, step))
    hooks.before_update(step)
    hooks.before_report(step, None)


@pytest.mark.parametrize("problem", CASES)
def test_it_is_a_users_error_that_says_what_is_wrong(problem, tmp_path):
    lines = ["from outlast.train.api import Callback\nclass Mine(Callback):", *CASES[problem]]
    (tmp_path / "mine.py").write_text("\n    ".join(lines))
    listed = f"train.callbacks=[{tmp_path}/mine.py:Mine]"
    with one_rank(listed) as rank, pytest.raises(Exception) as raised:
        take_a_step(rank)
    failed = describe_failure(raised.value)
    assert failed.cause == "user_error" and problem in failed.text
