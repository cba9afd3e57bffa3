"""torchtitan's trainer, with in-memory recovery. It takes the arguments of `torchtitan.train`.

outlast run cluster.yaml -- -m outlast.train.adapters.torchtitan --module llama3 --config ...
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torchtitan.trainer
from torch import Tensor
from torchdata.stateful_dataloader import StatefulDataLoader
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.config import ConfigManager
from torchtitan.observability import structured_logger
from torchtitan.tools.logging import init_logger

from ...run.errors import UserError
from .reporter import Accessors, StepReporter, is_supervised, own_checkpoint_error

__all__ = ["Trainer"]


class Trainer(torchtitan.trainer.Trainer):
    """A torchtitan `Trainer` whose state Outlast keeps."""

    _reporter: StepReporter | None = None

    def train(self) -> None:
        if not is_supervised():
            super().train()
            return
        self._reporter = StepReporter(
            self._tracked_state(),
            self.config.training.steps,
            tokens_per_step=self.gradient_accumulation_steps
            * self.config.training.local_batch_size
            * self.config.training.seq_len
            * self.parallel_dims.dp_replicate
            * self.parallel_dims.dp_shard,
            flops_per_token=self.metrics_processor.num_flops_per_token,
        )
        self._saves = self.checkpointer.enable
        if self._reporter.restored_step:
            self.checkpointer.enable = False  # until the loop begins, so that it loads nothing
        super().train()
        self._reporter.pause()

    def _tracked_state(self) -> dict[str, Any]:
        loader = self.dataloader
        if isinstance(loader, ParallelAwareDataloader):
            # Its own state is a pickle of this one, which its workers renew only for its saves.
            reads = self.gradient_accumulation_steps * self.num_pipeline_parallel_microbatches
            loader.snapshot_every_n_steps = reads
            loader = Accessors(
                # Asked before the first step, it would start its workers and draw their seed.
                lambda: StatefulDataLoader.state_dict(self.dataloader) if self.step else None,
                partial(StatefulDataLoader.load_state_dict, loader),
            )
        return {
            **{f"model.{index}": part for index, part in enumerate(self.model_parts)},
            # Not their container, whose state_dict() makes an update if there has been none.
            **{f"optimizer.{index}": each for index, each in enumerate(self.optimizers)},
            "schedulers": self.lr_schedulers,
            "loader": loader,
            "trainer": self,
        }

    def batch_generator(self, data_iterable: Any) -> Iterator[Any]:
        if self._reporter:
            if self.step != self._reporter.restored_step:
                raise own_checkpoint_error(f"step {self.step} in {self.config.dump_folder}")
            self.checkpointer.enable = self._saves
            if self.step:
                # A loader draws a seed as it is begun, which the restored generators have given.
                with torch.random.fork_rng(devices=[]):
                    data_iterable = iter(data_iterable)
        batches: Iterator[Any] = super().batch_generator(data_iterable)
        return batches

    def should_continue_training(self) -> bool:
        if self._reporter:
            self._reporter.report(self.step)
        return bool(super().should_continue_training())

    def forward_backward_step(self, **kwargs: Any) -> Tensor:
        loss: Tensor = super().forward_backward_step(**kwargs)
        layout = self.parallel_dims
        if self._reporter and (not layout.pp_enabled or self.pp_has_last_stage):
            # Each rank has its share of the loss, and the tracker takes their mean.
            self._reporter.add_loss(loss * (layout.dp_replicate * layout.dp_shard * layout.cp))
        return loss

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        super().train_step(data_iterator)
        if self._reporter and self._is_about_to_save_or_validate():
            self._reporter.pause()

    def _is_about_to_save_or_validate(self) -> bool:
        config, step = self.config, self.step
        saves = step % config.checkpoint.interval == 0 or step in (1, config.training.steps)
        validates = config.validator.enable and self.validator.should_validate(step)
        return bool((self._saves and saves) or validates)


def main() -> None:
    init_logger()
    config = ConfigManager().parse_args()
    if type(config) is not torchtitan.trainer.Trainer.Config:
        raise UserError(
            f"This config is for {type(config).__qualname__}, not torchtitan's own trainer. "
            f"Derive a class from {__spec__.name}.Trainer and that one."
        )
    if config.checkpoint.create_seed_checkpoint or config.comm.mode == "local_tensor":
        raise UserError("This config trains nothing. Run it with torchtitan.train.")
    structured_logger.init_structured_logger(
        source="training",
        output_dir=config.dump_folder,
        enable=config.debug.enable_structured_logging,
    )
    trainer = Trainer(config)
    try:
        trainer.train()
    finally:
        trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
