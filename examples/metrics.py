"""Records how well the model predicts, and how large its gradients get.

outlast run toy run.dir=runs/metrics 'train.callbacks=[examples/metrics.py:Diagnostics]'
"""

from collections.abc import Sequence

from outlast.train.api import Callback, ForwardPass, Shard, StepInfo


class Diagnostics(Callback):
    """Each call to `record` is one more curve in the report, W&B and Prometheus."""

    def extra_loss(self, step: StepInfo, forward: ForwardPass) -> None:
        self.record("confident_share", forward.losses < 0.7)
        self.record("hardest_token", forward.losses, reduce="max")

    def before_update(self, step: StepInfo, shards: Sequence[Shard]) -> None:
        if step.number % 10 == 0:
            for shard in shards:
                self.record("largest_gradient", shard.gradient.abs(), reduce="max")
