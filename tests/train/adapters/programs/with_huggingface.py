"""A user's script for Hugging Face's Trainer: `with_huggingface.py FOLDER [stock] [fsdp2]`."""

import sys
from pathlib import Path

import torch
import transformers
from common import Stream, in_pause, in_step, save_weights, tokens

from outlast.train.adapters import huggingface


def mask_at_random(rows):
    """Draws from the global generator, as a collator for masked language modelling does."""
    inputs = torch.stack(rows)
    return {"input_ids": inputs * (torch.rand(inputs.shape) > 0.2), "labels": inputs}


class Cues(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        in_step(state.global_step + 1)

    def on_prediction_step(self, args, state, control, **_):
        in_pause("evaluation")

    def on_save(self, args, state, control, **_):
        in_pause("save")


def build(folder, stock=False, rows=14, stream=False, patience=None, **changes):
    """An epoch has seven batches a rank, so its last step has one and the others have two."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    config.attn_pdrop = 0  # which the emulated GPU lacks. The other two dropouts stay.
    config.bos_token_id = config.eos_token_id = 0
    settings = {
        "output_dir": str(folder),
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 6,
        "use_cpu": not torch.cuda.is_available(),
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    stopping = [transformers.EarlyStoppingCallback(patience, 9.0)] if patience else []
    return (transformers if stock else huggingface).Trainer(
        model=transformers.GPT2LMHeadModel(config),
        args=transformers.TrainingArguments(**settings | changes),
        train_dataset=Stream(tokens(rows)) if stream else tokens(rows),
        eval_dataset=tokens(4),
        data_collator=mask_at_random,
        callbacks=[Cues(), *stopping],
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    options = {"ddp_backend": "gloo"}
    if "fsdp2" in sys.argv[2:]:
        options = {"fsdp": True, "fsdp_config": {"version": 2}}
    trainer = build(folder, stock="stock" in sys.argv[2:], rows=28, **options)
    trainer.train()
    in_pause("end")
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    save_weights(folder, trainer.model, losses)
