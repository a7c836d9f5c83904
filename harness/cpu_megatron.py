"""Builds and runs a real megatron-core `GPTModel` on CPU ranks.

megatron-core assumes CUDA in a few places. Importing this module patches those, for the whole
process, which is why it is no part of the library. A model on GPUs needs none of it.
"""

import contextlib
import os
import types
import warnings
from dataclasses import dataclass, field

# Megatron wraps its small kernels in torch.compile, which would build C++ in every process.
os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")

import torch
import torch.distributed as dist

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # One for each GPU library that is absent.
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import grouped_gemm_util, moe_utils
    from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig


def _grouped_matmul(rows, weights, counts, trans_b):
    parts = zip(rows.split(counts.tolist()), weights, strict=True)
    return torch.cat([part @ (weight.T if trans_b else weight) for part, weight in parts])


warnings.filterwarnings("ignore", module=r"megatron\.")
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
torch.cuda.current_device = lambda: str(torch.get_default_device())
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
rotary_pos_embedding.get_pos_emb_on_this_cp_rank = lambda table, *_: _own_context(table)
multi_latent_attention.HAVE_TE = False
moe_utils.te_general_gemm = None
grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None
grouped_gemm_util.ops = types.SimpleNamespace(gmm=_grouped_matmul)


@dataclass(frozen=True)
class Parallel:
    tp: int = 1
    pp: int = 1
    vpp: int | None = None
    ep: int = 1
    etp: int | None = None
    cp: int = 1
    dp: int = 1
    # Further TransformerConfig fields.
    config: dict = field(default_factory=dict)

    @property
    def world(self):
        return self.tp * self.pp * self.cp * self.dp


def _context_positions(length, rank):
    """The tokens of a context-parallel rank: one slice from each end of the sequence."""
    slices = torch.arange(length).chunk(2 * parallel_state.get_context_parallel_world_size())
    return torch.cat([slices[rank], slices[-1 - rank]])


def _gather_context(part):
    ranks = parallel_state.get_context_parallel_world_size()
    if ranks == 1:
        return part
    parts = [torch.empty(part.shape, dtype=part.dtype) for _ in range(ranks)]
    dist.all_gather(parts, part.contiguous(), group=parallel_state.get_context_parallel_group())
    order = torch.cat([_context_positions(ranks * len(part), rank) for rank in range(ranks)])
    return torch.cat(parts)[order.argsort()]


def _own_context(whole):
    if parallel_state.get_context_parallel_world_size() == 1:
        return whole
    return whole[_context_positions(len(whole), parallel_state.get_context_parallel_rank())]


class _Attention(DotProductAttention):
    """Megatron's, with two things that only Transformer Engine's has: MLA's sizes, and CP."""

    def __init__(self, config, *args, k_channels=None, v_channels=None, **kwargs):
        ranks, config.context_parallel_size = config.context_parallel_size, 1
        super().__init__(config, *args, **kwargs)
        config.context_parallel_size = ranks

    def forward(self, query, key, value, _mask, **kwargs):
        query, key, value = map(_gather_context, (query, key, value))
        future = torch.ones(len(query), len(query), dtype=torch.bool).triu(1)
        return _own_context(super().forward(query, key, value, future[None, None], **kwargs))


def _config(hf, parallel):
    settings = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": getattr(hf, "head_dim", None),
        "layernorm_epsilon": hf.rms_norm_eps,
        "add_bias_linear": getattr(hf, "mlp_bias", False),
        "add_qkv_bias": hf.model_type == "qwen2",
        "qk_layernorm": hf.model_type.startswith(("qwen3", "deepseek")),
        "normalization": "RMSNorm",
        "activation_func": torch.nn.functional.silu,
        "gated_linear_unit": True,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "transformer_impl": "local",
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": parallel.tp,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": parallel.etp,
        "context_parallel_size": parallel.cp,
    }
    if hasattr(hf, "moe_intermediate_size"):
        settings |= {
            "num_moe_experts": hf.num_local_experts,
            "moe_ffn_hidden_size": hf.moe_intermediate_size,
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_router_pre_softmax": not hf.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
            "moe_token_dispatcher_type": "allgather",
        }
    if hf.model_type != "deepseek_v3":
        return TransformerConfig(**settings | parallel.config)
    layers = range(hf.num_hidden_layers)
    settings |= {
        "moe_layer_freq": [int(layer >= hf.first_k_dense_replace) for layer in layers],
        "moe_shared_expert_intermediate_size": hf.n_shared_experts * hf.moe_intermediate_size,
        "moe_router_enable_expert_bias": True,
        "moe_router_score_function": "sigmoid",
        "moe_router_num_groups": hf.n_group,
        "moe_router_group_topk": hf.topk_group,
        "moe_router_topk_scaling_factor": hf.routed_scaling_factor,
        "q_lora_rank": hf.q_lora_rank,
        "kv_lora_rank": hf.kv_lora_rank,
        "qk_head_dim": hf.qk_nope_head_dim,
        "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
        "v_head_dim": hf.v_head_dim,
        "kv_channels": hf.v_head_dim,
        "rope_type": "rope",
        "rotary_base": hf.rope_parameters["rope_theta"],
        "rotary_scaling_factor": 1.0,
    }
    return MLATransformerConfig(**settings | parallel.config)


def build(hf, parallel, *, vocab=None, tied=None, key_map=None, device="cpu"):
    """This rank's chunks of the model that the transformers config `hf` describes.

    The process group must be up. `key_map` replaces the spec's own renaming of sharded keys. Every
    weight starts as NaN, so that one which a load misses cannot go unnoticed.
    """
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        parallel.tp,
        parallel.pp,
        parallel.vpp,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.etp,
        create_gloo_process_groups=False,
    )
    config, chunks = _config(hf, parallel), []
    for stage in range(parallel.vpp) if parallel.vpp else [None]:
        spec = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=stage)
        for layer in spec.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = _Attention
            if key_map is not None:
                layer.submodules.sharded_state_dict_keys_map = key_map
        position = {"ignore_virtual": False, "vp_stage": stage}
        with torch.device(device):
            chunk = GPTModel(
                config,
                spec,
                vocab or hf.vocab_size,
                hf.max_position_embeddings,
                pre_process=parallel_state.is_pipeline_first_stage(**position),
                post_process=parallel_state.is_pipeline_last_stage(**position),
                share_embeddings_and_output_weights=hf.tie_word_embeddings
                if tied is None
                else tied,
                position_embedding_type="rope",
                rotary_base=hf.rope_parameters["rope_theta"],
                parallel_output=False,
                vp_stage=stage,
            )
        for tensor in weights([chunk]).values():
            tensor.fill_(torch.nan)
        chunks.append(chunk.eval())
    # GroupedMLP asserts this for its CUDA kernel's sake. Nothing that is already built reads it.
    config.bf16 |= config.moe_grouped_gemm
    return chunks


def weights(chunks):
    """The parameters and persistent buffers, by chunk and local name."""
    return {
        (index, name): tensor
        for index, chunk in enumerate(chunks)
        for name, tensor in chunk.state_dict().items()
        if tensor is not None and not name.endswith("_extra_state")
    }


@torch.no_grad()
def logits(chunks, tokens):
    """Runs the pipeline stage by stage. Only the last stage gets [batch, sequence, vocabulary]."""
    tokens = _own_context(tokens.T).T
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(*tokens.T.shape, chunk.config.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        output = chunk(tokens, positions, None)
        if chunk.post_process:
            return _gather_context(output.transpose(0, 1)).transpose(0, 1)
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None
