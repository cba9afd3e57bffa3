"""Translates Outlast's settings into Megatron's three configs."""

from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from ...run.model.layout import Layout
from ...run.settings import Settings
from .kernels import Kernels
from .options import with_spec_options

# Padding a bucket to a multiple of 65,536 would leave all of a toy's weights to one rank.
_MANY_RANKS = 64
# Scales come from each tensor as it is. The default, `delayed`, has state to checkpoint.
_FP8_RECIPE = "tensorwise"
_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
    "full": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
}


def weight_dtype(settings: Settings) -> torch.dtype:
    return torch.float32 if settings.train.precision == "fp32" else torch.bfloat16


def transformer_config(settings: Settings, layout: Layout, kernels: Kernels) -> TransformerConfig:
    model, dtype = settings.model, weight_dtype(settings)
    interleaved = layout.virtual_stages > 1
    ours = dict(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_size,
        layernorm_epsilon=model.norm_eps,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        # Weights always come from the fp32 masters, which a seed or a checkpoint fills.
        perform_initialization=False,
        deterministic_mode=settings.train.deterministic,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=settings.sequence_parallel,
        context_parallel_size=layout.context,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.virtual_stages if interleaved else None,
        pipeline_model_parallel_layout=_pipeline_layout(model.layers, layout),
        microbatch_group_size_per_vp_stage=layout.interleave_group,
        overlap_p2p_comm=interleaved,
        batch_p2p_comm=not interleaved,
        batch_p2p_sync=False,  # a host synchronisation per micro-batch, for a bug in old torch
        deallocate_pipeline_outputs=True,
        # Dividing by the tokens counted lets a padding micro-batch weigh nothing.
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
        gradient_accumulation_fusion=True,
        **_RECOMPUTE[settings.train.recompute],
        **(
            _engine_options(settings)
            if kernels == "transformer_engine"
            else {"transformer_impl": "local"}
        ),
    )
    return with_spec_options(ours, model.spec, kernels)


def _pipeline_layout(layers: int, layout: Layout) -> list[list[str]]:
    """Lists the layers of each chunk, in the form that Megatron takes."""
    chunks = [["decoder"] * count for count in layout.chunk_layers(layers)]
    chunks[0].insert(0, "embedding")
    chunks[-1].append("loss")
    return chunks


def _engine_options(settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "transformer_impl": "transformer_engine",
        "apply_rope_fusion": True,
        # With no bias and no dropout it would compile one addition, in every restart's first step.
        "bias_dropout_fusion": False,
        "tp_comm_overlap": settings.user_buffers,
    }
    if settings.train.precision == "fp8":
        options |= {"fp8": "hybrid", "fp8_recipe": _FP8_RECIPE, "fp8_param": settings.fp8_weights}
    return options


def data_parallel_config(settings: Settings) -> DistributedDataParallelConfig:
    parallel = settings.parallel
    return DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=settings.train.gradient_precision == "fp32",
        fp8_param_gather=settings.fp8_weights,
        overlap_grad_reduce=parallel.overlap_data,
        overlap_param_gather=parallel.overlap_data,
        align_param_gather=parallel.overlap_data and parallel.virtual_stages > 1,
        bucket_size=parallel.bucket_size,
        # With many replicas, NCCL is at its fastest only on shares that a power of two divides.
        pad_buckets_for_high_nccl_busbw=settings.ranks >= _MANY_RANKS,
    )


def optimizer_config(settings: Settings) -> OptimizerConfig:
    """Gives AdamW's config. Megatron does not decay one-dimensional parameters: norms, biases."""
    optimizer, dtype = settings.optimizer, weight_dtype(settings)
    return OptimizerConfig(
        lr=optimizer.lr,
        min_lr=0.0,
        weight_decay=optimizer.weight_decay,
        adam_beta1=optimizer.beta1,
        adam_beta2=optimizer.beta2,
        adam_eps=optimizer.eps,
        clip_grad=optimizer.clip,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        fp8_recipe=_FP8_RECIPE if settings.train.precision == "fp8" else None,
        use_distributed_optimizer=True,
        overlap_param_gather=settings.parallel.overlap_data,
    )
