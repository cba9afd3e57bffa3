"""Lightning's strategies, with in-memory recovery.

    from outlast.train.adapters.lightning import DDPStrategy

    trainer = lightning.Trainer(strategy=DDPStrategy(), ...)

They are strategies and not a callback, because only a strategy is handed the data loader.
"""

import signal
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Callback, LightningModule, __version__, strategies
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from ...run.errors import UserError
from .generators import get_generators
from .lightning_loader import ResumableLoader, StatefulResumableLoader, samplers_of
from .reporter import Accessors, StepReporter, is_supervised, own_checkpoint_error

__all__ = ["DDPStrategy", "ModelParallelStrategy"]


def _unsupported(what: str) -> UserError:
    return UserError(f"Outlast cannot recover a Lightning run with {what}.")


class _Recovering(strategies.Strategy):
    """The hooks that both strategies add. The two counts give tokens/s and MFU."""

    def __init__(
        self, *args: Any, tokens_per_step: int = 0, flops_per_token: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._counts = {"tokens_per_step": tokens_per_step, "flops_per_token": flops_per_token}
        self._reporter: StepReporter | None = None
        self._train_loader: ResumableLoader | None = None
        self._own_checkpoint: dict[str, Any] = {}
        self._restored: dict[str, Any] | None = None

    @property
    def _trainer(self) -> Any:
        return self.lightning_module.trainer

    @property
    def _is_fitting(self) -> bool:
        return is_supervised() and self._trainer.state.fn == TrainerFn.FITTING

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return super().restore_checkpoint_after_setup and not self._is_fitting

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Reads nothing for `fit`, since `setup` either restores something newer or refuses."""
        if not self._is_fitting:
            return super().load_checkpoint(*args, **kwargs)
        self._own_checkpoint = {
            "pytorch-lightning_version": __version__,
            "state_dict": self.lightning_module.state_dict(),
        }
        return self._own_checkpoint

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if not self._is_fitting:
            return
        self._refuse_unsupported()
        state = {
            "model": self.lightning_module,
            **{f"optimizer.{i}": each for i, each in enumerate(self.optimizers)},
            **{f"scheduler.{i}": c.scheduler for i, c in enumerate(self.lr_scheduler_configs)},
            "precision": self.precision_plugin,
            "trainer": Accessors(self._state_dict, self._load_state_dict),
        }
        if trainer.datamodule:
            state["datamodule"] = trainer.datamodule
        steps = trainer.max_steps if trainer.max_steps > 0 else None
        self._reporter = StepReporter(state, steps, **self._counts)
        self._restored_generators = get_generators(None)
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        if self._own_checkpoint and not self._reporter.restored_step:
            raise own_checkpoint_error("ckpt_path")
        self._own_checkpoint.clear()  # or the trainer would look for optimizers in it next
        if self._train_loader is not None:
            self._resume_loader(self._train_loader)

    def _refuse_unsupported(self) -> None:
        if self._reporter:
            raise _unsupported("a second call of fit(). Make each stage a run")
        hooks = [(self.lightning_module, LightningModule)]
        for each, base in hooks + [(each, Callback) for each in self._trainer.callbacks]:
            if type(each).on_load_checkpoint is not base.on_load_checkpoint:
                name = type(each).__name__
                raise _unsupported(f"{name}.on_load_checkpoint. Keep its state in state_dict()")
        if any(c.reduce_on_plateau and c.interval == "step" for c in self.lr_scheduler_configs):
            raise _unsupported('a plateau scheduler whose interval is "step". Use "epoch"')
        if (loader := self._train_loader) is not None and loader.has_read_ahead:
            raise _unsupported(
                "estimated_stepping_batches and a loader that has no length. Use max_steps"
            )

    def _state_dict(self) -> dict[str, Any]:
        trainer, loader = self._trainer, self._train_loader
        loop = trainer.fit_loop.state_dict()
        loop["state_dict"].pop("combined_loader", None)
        epochs, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
        done = batches["current"]["completed"]
        if epochs["ready"] == epochs["completed"] > 0:  # it has ended, and may be made longer
            done = None
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        return {
            "loop": loop,
            "loader": None if loader is None else loader.position(done),
            "callbacks": {each.state_key: each.state_dict() for each in trainer.callbacks},
            "metrics": dict(trainer.callback_metrics),
            "should_stop": trainer.should_stop,
        }

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.fit_loop.load_state_dict(saved["loop"])
        for callback in trainer.callbacks:
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        trainer.callback_metrics.update(saved["metrics"])
        trainer.should_stop = saved["should_stop"]
        self._restored = saved
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def process_dataloader(self, dataloader: Any) -> Any:
        dataloader = super().process_dataloader(dataloader)
        if not (self._is_fitting and self._trainer.training):
            return dataloader
        is_stateful = hasattr(dataloader, "state_dict")
        samplers = samplers_of(dataloader)
        if is_stateful and any(isinstance(each, DistributedSamplerWrapper) for each in samplers):
            raise _unsupported(
                "a stateful loader whose sampler Lightning has wrapped, which hides its state. "
                "Give it torchdata's StatefulDistributedSampler"
            )
        kind = StatefulResumableLoader if is_stateful else ResumableLoader
        self._train_loader = kind(dataloader, self._before_fetch)
        self._resume_loader(self._train_loader)
        return self._train_loader

    def _resume_loader(self, loader: ResumableLoader) -> None:
        if self._restored:
            epoch = self._trainer.current_epoch
            loader.resume_at(self._restored["loader"], epoch, self._restored_generators)

    def _before_fetch(self) -> None:
        if self._reporter:
            self._reporter.report(self._trainer.global_step, is_mean=True)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._take_back_sigterm()
        if self._reporter and self._trainer.train_dataloader is not self._train_loader:
            raise _unsupported("several training loaders. Combine their data sets in one")

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_start(*args, **kwargs)
        if self._restored:
            # A resumed loop may count one step too many for the loggers, and would leave its
            # plateau schedulers out at the end of this epoch.
            loop = self._trainer.fit_loop
            loop.epoch_loop.on_load_checkpoint(self._restored["loop"]["epoch_loop.state_dict"])
            loop.on_iteration_done()
            self._restored = None

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._reporter and isinstance(loss, Tensor):
            self._reporter.add_loss(loss)
        return output

    def on_validation_start(self) -> None:
        self._take_back_sigterm()  # the sanity check comes before on_train_start
        self._pause()
        super().on_validation_start()

    def _take_back_sigterm(self) -> None:
        """Lightning's handler would exit with status 0, and a preempted run would be finished."""
        if self._reporter and self._is_fitting:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def lightning_module_state_dict(self) -> Any:
        """The first thing that the trainer asks for when it saves."""
        self._pause()
        return super().lightning_module_state_dict()

    def _pause(self) -> None:
        if self._reporter:
            self._reporter.pause()

    def teardown(self) -> None:
        if self._reporter and self._is_fitting and not self._trainer.interrupted:
            self._reporter.finish(self._trainer.global_step, is_mean=True)
        super().teardown()


class DDPStrategy(_Recovering, strategies.DDPStrategy):
    """Lightning's `DDPStrategy`, whose state Outlast keeps. It serves a single GPU too."""


class ModelParallelStrategy(_Recovering, strategies.ModelParallelStrategy):
    """Lightning's strategy for FSDP2 and tensor parallelism, whose state Outlast keeps."""
