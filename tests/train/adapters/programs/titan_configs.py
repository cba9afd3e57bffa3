"""A user's config for torchtitan: `--module titan_configs --config tiny`."""

import os
from pathlib import Path

import torch
from common import in_pause, in_step
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3.config_registry import llama3_debugmodel


def add_dropout_and_cues(optimizers, model_parts, parallel_dims):
    """torchtitan's Llama has no dropout."""
    (model,) = model_parts

    def before_forward(module, inputs):
        if module.training:
            step = next(iter(optimizers.optimizers[0].state.values()), {}).get("step", 0)
            in_step(int(step) + 1)
        else:
            in_pause("evaluation")

    def dropout(module, inputs, output):
        # The emulated GPU's dropout draws from the host's generator, and its rand from its own.
        dropped = torch.nn.functional.dropout(output, 0.2, module.training)
        return dropped * (torch.rand_like(output) > 0.1)

    for module in model.modules():
        if isinstance(module, FSDPModule):  # the emulated NCCL has no PreMulSum
            module.set_force_sum_reduction_for_comms(True)
    model.register_forward_pre_hook(before_forward)
    model.layers["0"].feed_forward.register_forward_hook(dropout)


def tiny():
    """Its data is shuffled from the second epoch on, which begins in step 2."""
    assets = Path(os.environ["TITAN_ASSETS"])
    config = llama3_debugmodel()
    model = config.model_spec.model
    del model.layers[1:]
    # FlexAttention is compiled, which the emulated GPU cannot compute.
    model.layers[0].attention.inner_attention = ScaledDotProductAttention.Config()
    config.model_spec.post_optimizer_build_fn = add_dropout_and_cues
    config.loss = CrossEntropyLoss.Config()
    config.activation_checkpoint = None
    config.hf_assets_path = str(assets)
    config.debug.seed = 0
    training = config.training
    training.steps, training.seq_len, training.disable_cuda_graphs = 12, 16, True
    training.local_batch_size, training.global_batch_size = 1, 4
    training.mixed_precision_param = "float32"
    data = HuggingFaceTextDataLoader.Config(dataset="c4_test", dataset_path=str(assets / "text"))
    config.dataloader = config.validator.dataloader = data
    config.validator.enable, config.validator.freq, config.validator.steps = True, 3, 1
    config.checkpoint.enable, config.checkpoint.interval = True, 6
    return config
