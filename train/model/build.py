"""Builds this rank's chunks of the model. The only file that names GPTModel."""

import os

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer import TransformerConfig

from ...run.settings import Settings
from .. import private
from . import fp8_weights, torch_layers
from .names import TensorShare, check_parameters
from .overlap import reserve_user_buffers

_UNFUSED_ATTENTION = "NVTE_UNFUSED_ATTN"


def build_chunks(settings: Settings, config: TransformerConfig) -> list[GPTModel]:
    """Builds one chunk per virtual stage, with weights that are not yet initialised."""
    private.offer_weight_gradient_kernel(torch_layers.accumulate_weight_gradient)
    if config.transformer_impl == "local":
        private.compile_rope()
    if config.tp_comm_overlap:
        reserve_user_buffers(settings)
    stages = config.virtual_pipeline_model_parallel_size
    os.environ.pop(_UNFUSED_ATTENTION, None)  # GPTModel insists on setting it to 1
    with fp8_weights.without_host_copies(config):
        chunks = [_chunk(settings, config, each) for each in (range(stages) if stages else [None])]
    fp8_weights.leave_masters_blank(chunks)
    if config.transformer_impl != "local" and config.bf16:
        # Better an error than Transformer Engine's silent fall back to its slowest attention.
        os.environ[_UNFUSED_ATTENTION] = "0"
    return chunks


def _chunk(settings: Settings, config: TransformerConfig, stage: int | None) -> GPTModel:
    local = config.transformer_impl == "local"
    chunk = GPTModel(
        config,
        torch_layers.layer_specs(config, stage)
        if local
        else get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm),
        vocab_size=settings.model.vocab,
        max_sequence_length=settings.train.seq_len,
        position_embedding_type="rope",
        rotary_base=settings.model.rope_theta,
        share_embeddings_and_output_weights=settings.model.tied_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        vp_stage=stage,
    )
    if settings.model.rope_scaling:
        private.scale_rope(chunk.rotary_pos_emb, settings.model.rope_scaling)
    for parameter in chunk.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    rank = parallel_state.get_tensor_model_parallel_rank()
    check_parameters(chunk, settings.model, TensorShare(rank, config.tensor_model_parallel_size))
    return chunk
