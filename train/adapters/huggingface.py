"""Hugging Face's `Trainer`, with in-memory recovery.

    from outlast.train.adapters.huggingface import Trainer

A subclass, such as `Seq2SeqTrainer`, gets it by `class Mine(Trainer, Seq2SeqTrainer)`.

The trainer's loop can only be started in the middle from a checkpoint folder. So a restored run
starts it from the top, gives it the right epoch's data, and gives it no batches for the steps of
that epoch that are done.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import transformers
from torch import Tensor
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from ...run.errors import UserError
from .generators import get_generators, set_generators
from .reporter import Accessors, StepReporter, is_supervised, own_checkpoint_error

__all__ = ["Trainer"]

# The rest of a TrainerState follows from the arguments, which may have changed.
_PROGRESS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history")
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose state Outlast keeps. The two counts give tokens/s and MFU."""

    def __init__(
        self, *args: Any, tokens_per_step: int = 0, flops_per_token: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._counts = {"tokens_per_step": tokens_per_step, "flops_per_token": flops_per_token}
        self._recovery: _Recovery | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not is_supervised():
            return super().train(resume_from_checkpoint, *args, **kwargs)
        self._refuse_unsupported()
        self._recovery = _Recovery(self, self._counts, bool(resume_from_checkpoint))
        callbacks = self.callback_handler.callbacks
        callbacks[:] = [self._recovery, *callbacks, _AfterOtherCallbacks(self._recovery)]
        return super().train(None, *args, **kwargs)

    def _refuse_unsupported(self) -> None:
        fsdp = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        unsupported = {
            "DeepSpeed. Use DDP or FSDP2": self.is_deepspeed_enabled,
            "FSDP1. Use FSDP2": fsdp and fsdp.fsdp_version != 2,
            "auto_find_batch_size. Set the batch size": self.args.auto_find_batch_size,
            "enable_jit_checkpoint, which ends it at SIGTERM": self.args.enable_jit_checkpoint,
            "a hyperparameter search. Make each trial a run": self.hp_search_backend,
            "a second call of train(). Make each stage a run": self._recovery,
        }
        for what, is_used in unsupported.items():
            if is_used:
                raise UserError(f"Outlast cannot recover a Trainer with {what}.")
        # Where it finds no GPU, the trainer ignores torchrun's variables.
        if self.args.world_size < (ranks := int(os.environ.get("WORLD_SIZE", 1))):
            raise UserError(
                f"The Trainer has not joined the run's {ranks} ranks, so each would train a model "
                "of its own. It may have found no GPU: to train on CPUs, set use_cpu=True."
            )

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """The last thing that the trainer makes before its loop, so the state is restored here."""
        scheduler = super().create_scheduler(*args, **kwargs)
        if self._recovery:
            self._recovery.restore()
        return scheduler

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if not self._recovery:
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        if (iterator := self._recovery.before_fetch(epoch_iterator)) is None:
            return [], None
        batches, items = super().get_batch_samples(iterator, *args, **kwargs)
        self._recovery.position.count_fetch(len(batches))
        return batches, items

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss: Tensor = super().training_step(*args, **kwargs)
        if self._recovery:
            self._recovery.reporter.add_loss(loss)
        return loss


@dataclass
class _Position:
    """How far the data has been read. A fetch reads all the batches of one step."""

    epoch: int = 0
    fetches: int = 0
    batches: int = 0
    last_fetch: int = 0
    generators_at_epoch: dict[str, Any] = field(default_factory=dict)
    generators_at_last_fetch: dict[str, Any] = field(default_factory=dict)

    def count_fetch(self, batches: int) -> None:
        self.fetches += 1
        self.batches += batches
        self.last_fetch = batches


class _Recovery(transformers.TrainerCallback):
    """One call of `train` under Outlast. It is the first callback, so others see the true epoch."""

    reporter: StepReporter

    def __init__(self, trainer: Trainer, counts: dict[str, Any], has_checkpoint: bool) -> None:
        self._trainer = trainer
        self._counts = counts
        self._has_checkpoint = has_checkpoint
        self._loader: Any = None
        self._iterator: Iterator[Any] | None = None
        self._epochs_begun = 0
        self._fetches_to_skip = 0
        self._stopped_early = False
        self._restored_generators: dict[str, Any] | None = None
        self.position = _Position()
        self.was_finished = False

    def restore(self) -> None:
        trainer = self._trainer
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer.optimizer,  # inside Accelerate's wrapper
            "scheduler": trainer.lr_scheduler,
            "trainer": Accessors(self._state_dict, self._load_state_dict),
        }
        if trainer.accelerator.scaler:
            state["scaler"] = trainer.accelerator.scaler
        self.reporter = StepReporter(state, trainer.state.max_steps, **self._counts)
        if step := self.reporter.restored_step:
            self.was_finished = self._stopped_early or step >= trainer.state.max_steps
            self._fetches_to_skip = self.position.fetches
            self._restored_generators = get_generators(None)
        elif self._has_checkpoint:
            raise own_checkpoint_error("resume_from_checkpoint")

    def _stateful_callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        stateful = (each for each in callbacks if isinstance(each, ExportableState))
        return {f"{index}.{type(each).__name__}": each for index, each in enumerate(stateful)}

    def _state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            # As the trainer itself stores it, and quicker than a walk through a long log.
            "state": json.dumps({name: getattr(trainer.state, name) for name in _PROGRESS + _BEST}),
            "flos": trainer.current_flos,
            "callbacks": {
                name: callback.state().get("attributes", {})
                for name, callback in self._stateful_callbacks().items()
            },
            "position": vars(self.position),
            "stopped_early": self._stopped_early,
        }

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, value in json.loads(saved["state"]).items():
            setattr(self._trainer.state, name, value)
        self._trainer.current_flos = saved["flos"]
        for name, callback in self._stateful_callbacks().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        self.position = _Position(**saved["position"])
        self._stopped_early = saved["stopped_early"]

    def before_fetch(self, iterator: Iterator[Any]) -> Iterator[Any] | None:
        """Reports the last step. Gives where to read the next one from, or None if it is done."""
        if self.was_finished:
            return None
        if self._fetches_to_skip:
            self._fetches_to_skip -= 1
            return None
        if self._iterator is None:
            self._iterator = self._wind_forward() if self.position.batches else iterator
            if self.position.epoch != self._epochs_begun - 1 and not self.position.batches:
                _set_epoch(self._loader, self.position.epoch)
        self.reporter.report(self._trainer.state.global_step)
        self.position.generators_at_last_fetch = get_generators(self._loader)
        return self._iterator

    def _wind_forward(self) -> Iterator[Any]:
        """Gives the restored epoch's remaining batches.

        Accelerate's loader reads one batch ahead, and a collator may draw random masks. So the
        last fetch is made again, with the generators as they were for it.
        """
        position, loader = self.position, self._loader
        earlier = position.batches - position.last_fetch
        if earlier > 1:
            loader = self._trainer.get_resumed_dataloader(loader, earlier - 1)
        _set_epoch(self._loader, position.epoch)
        _set_epoch(loader, position.epoch)
        set_generators(self._loader, position.generators_at_epoch)
        iterator: Iterator[Any] = iter(loader)
        if earlier:
            next(iterator)  # which shuffles
            set_generators(self._loader, position.generators_at_last_fetch)
        list(islice(iterator, position.last_fetch))
        self._reset_generators()
        return iterator

    def _reset_generators(self) -> None:
        """Undoes whatever has been drawn since the state was restored."""
        if self._restored_generators:
            set_generators(None, self._restored_generators)
            self._restored_generators = None

    def note_epoch_generators(self) -> None:
        if not self.position.batches:
            self.position.generators_at_epoch = get_generators(self._loader)

    def on_train_begin(self, *_: Any, train_dataloader: Any, **__: Any) -> None:
        if not hasattr(self, "reporter"):
            raise UserError("Outlast restores in create_scheduler, so call super() in yours.")
        self._loader = train_dataloader

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._epochs_begun:
            self.position = _Position(self.position.epoch + 1)
            self.position.generators_at_epoch = get_generators(self._loader)
        elif self.reporter.restored_step and not self.position.batches:
            set_generators(self._loader, self.position.generators_at_epoch)
            self._reset_generators()
        self._epochs_begun += 1
        self._iterator = None
        control.should_training_stop |= self.was_finished
        self.reporter.report(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        at_most = state.max_steps * args.gradient_accumulation_steps
        per_epoch = len(self._loader) if has_length(self._loader) else at_most
        state.epoch = self.position.epoch + self.position.batches / per_epoch

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The trainer takes an epoch with no batches for the end of the data.
        if state.global_step == self.reporter.restored_step and self.position.batches:
            control.should_training_stop = self.was_finished
        control.should_training_stop |= self.position.epoch + 1 >= state.num_train_epochs

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """The summary is logged after the last step, and before the best model is loaded."""
        if "train_runtime" in logs:
            self._stopped_early = state.global_step < state.max_steps
            self.reporter.finish(state.global_step)


class _AfterOtherCallbacks(transformers.TrainerCallback):
    """Acts on what the other callbacks have decided."""

    def __init__(self, recovery: _Recovery) -> None:
        self._recovery = recovery

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._recovery.note_epoch_generators()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._recovery.was_finished:
            control.should_evaluate = control.should_save = False
        if control.should_evaluate or control.should_save:
            self._recovery.reporter.pause()

    on_epoch_end = on_step_end


def _set_epoch(loader: Any, epoch: int) -> None:
    """As the trainer does: Accelerate's loader does not pass it on to a batch sampler."""
    batch_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
    for each in (loader, batch_sampler):
        if each is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
