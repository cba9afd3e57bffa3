"""For `train_in_turn`: also records what each run's model gives.

Beside each run's directory it leaves the logits before and after, and what Megatron's saver wrote.
"""

import json
import sys
from pathlib import Path

from outlast.train.cpu import adapt_megatron

adapt_megatron()

from argparse import Namespace  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
from megatron.core import dist_checkpointing, parallel_state  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402

from outlast.train.callbacks.base import Callback  # noqa: E402
from support import in_turn  # noqa: E402

TOKENS = json.loads(sys.argv[1])


@torch.no_grad()
def save_logits(trainer, path):
    def forward(_, ddp_chunk):
        output = ddp_chunk(torch.tensor([TOKENS]), None, None, runtime_gather_output=True)
        return output, lambda logits, non_loss_data: logits.clone()

    outputs = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None],
        model=trainer.ddp_chunks,
        num_microbatches=1,
        seq_length=len(TOKENS),
        micro_batch_size=1,
        forward_only=True,
        collect_non_loss_data=True,
    )
    if outputs and parallel_state.get_tensor_model_parallel_rank() == 0:
        np.save(path, outputs[0][0].numpy())


def save_with_megatron(trainer, folder, stacked):
    (chunk,) = trainer.chunks
    folder.mkdir(parents=True, exist_ok=True)
    model = chunk.sharded_state_dict(metadata={"non_homogeneous_layers": not stacked})
    moment = dist_checkpointing.ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.decoder.final_layernorm.weight",
        torch.zeros(4),
        replica_id=torch.distributed.get_rank(),
    )
    swiglu = chunk.config.activation_func is torch.nn.functional.silu
    arguments = Namespace(rotary_base=trainer.settings.model.rope_theta, swiglu=swiglu)
    dist_checkpointing.save({"model": model, "optimizer": moment, "args": arguments}, str(folder))


class RecordModel(Callback):
    def __init__(self, trainer):
        self.trainer = trainer
        self.beside = Path(trainer.settings.run.dir).parent

    def before_training(self, restored_step):
        save_logits(self.trainer, self.beside / "before.npy")

    def after_step(self, step):
        if step.number < step.settings.train.steps:
            return
        trainer, beside = self.trainer, self.beside
        for ddp_chunk in trainer.ddp_chunks:
            ddp_chunk.start_param_sync(force_sync=True)
        save_logits(trainer, beside / "after.npy")
        save_with_megatron(trainer, beside / "saved" / "iter_0000003", stacked=True)
        save_with_megatron(trainer, beside / "saved-by-layer", stacked=False)
        (beside / "saved" / "latest_checkpointed_iteration.txt").write_text("3")


in_turn.main(Path(sys.argv[2]), [RecordModel])
