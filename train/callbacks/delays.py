"""The faults that slow a rank down, each in the place where the real cause would."""

import time
from dataclasses import dataclass

from ..data.batches import Batches
from ..trainer import Trainer
from ..watch.collectives import CollectiveTracker


@dataclass
class Delays:
    """Slows this rank's data, computation or link for the rest of the attempt."""

    batches: Batches
    trainer: Trainer
    collectives: CollectiveTracker

    def slow_data(self, seconds: float) -> None:
        """Delays each batch, beginning with the next."""
        self.batches.injected_delay = seconds

    def slow_link(self, seconds: float) -> None:
        """Delays the end of each transfer."""
        self.collectives.injected_delay = seconds

    def slow_next_pass(self, seconds: float) -> None:
        """Delays the next forward pass, once."""

        def sleep(*_: object) -> None:
            hook.remove()
            time.sleep(seconds)

        hook = self.trainer.chunks[0].register_forward_pre_hook(sleep)
