"""Builds and runs a real megatron-core `GPTModel` on CPU ranks.

megatron-core assumes CUDA in a few places. Importing this module patches those, for the whole
process, which is why it is no part of the library. A model on GPUs needs none of it.
"""

import contextlib
import copy
import functools
import os
import types
import warnings
from dataclasses import dataclass, field
from unittest import mock

# Megatron wraps its small kernels in torch.compile, which would build C++ in every process.
os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")

import torch
import torch.distributed as dist

import dcp_hf

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # One for each GPU library that is absent.
    from megatron.core import parallel_state, process_groups_config
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.models.common.language_module import language_module
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import (
        get_gpt_decoder_block_spec,
        get_gpt_mtp_block_spec,
    )
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import (
        TransformerConfig,
        multi_latent_attention,
        multi_token_prediction,
    )
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.moe import experts, moe_utils
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    from harness import layers


def _grouped_matmul(rows, weights, counts, trans_b):
    parts = zip(rows.split(counts.tolist()), weights, strict=True)
    return torch.cat([part @ (weight.T if trans_b else weight) for part, weight in parts])


def _uncached_angles(rope, length, offset, *_):
    table, scale = rope._get_emb_and_scale(length, offset)
    return _own_context(table), scale


@functools.cache
def _group(ranks):
    """Returns a cached group, since each keeps its threads and every model would make
    twenty more.
    """
    return dist.new_group(list(ranks))


warnings.filterwarnings("ignore", module=r"megatron\.")
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
# In 0.21 these pass `warnings.warn` an argument that Python 3.11 lacks.
language_module.warnings = types.SimpleNamespace(warn=lambda *_, **__: None)
process_groups_config.warn_process_group_deprecation = lambda *_, **__: None
torch.cuda.current_device = lambda: str(torch.get_default_device())
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
rotary_pos_embedding.get_pos_emb_on_this_cp_rank = lambda table, *_: _own_context(table)
torch.cuda.is_current_stream_capturing = lambda: False
# Where it has a cache, that names a GPU.
rotary_pos_embedding.RotaryEmbedding._get_cached_emb = _uncached_angles
multi_latent_attention.HAVE_TE = False
multi_latent_attention.QuantizedTensor = ()
if resolver := getattr(multi_latent_attention, "QKNormConfigResolver", None):
    # It would fold a norm into a query projection that has none.
    resolver._mla_fused_linear_or_default = lambda _, linear, __: linear
multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
moe_utils.te_general_gemm = None
# Later releases have grouped experts only with Transformer Engine.
if HAS_GROUPED := hasattr(experts, "GroupedMLP"):
    experts.gg.assert_grouped_gemm_is_available = lambda: None
    experts.gg.ops = types.SimpleNamespace(gmm=_grouped_matmul)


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
    # Arguments of GPTModel, and attributes of its config, in place of the checkpoint's.
    arguments: dict = field(default_factory=dict)
    attributes: dict = field(default_factory=dict)

    @property
    def world(self):
        return self.tp * self.pp * self.cp * self.dp


def _context_positions(length, rank):
    """Returns a context-parallel rank's positions: one slice from each end of the sequence."""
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
    """This is Megatron's attention, with MLA's sizes and CP, which only Transformer
    Engine's has.
    """

    # It follows the config as the class that it stands in for does, so its settings are checked.
    __module__ = "megatron.core.extensions.transformer_engine"

    def __init__(self, config, *args, k_channels=None, v_channels=None, **kwargs):
        ranks, config.context_parallel_size = config.context_parallel_size, 1
        super().__init__(config, *args, **kwargs)
        config.context_parallel_size = ranks
        # It would make the window's mask on a GPU.
        self.window, self.scale_mask_softmax.window_size = self.scale_mask_softmax.window_size, None

    def forward(self, query, key, value, _mask, attn_mask_type=None, **kwargs):
        query, key, value = map(_gather_context, (query, key, value))
        every = torch.ones(len(query), len(query), dtype=torch.bool)
        behind, _ = self.window or (len(query), 0)
        hidden = every.triu(1) | every.tril(-behind - 1)
        return _own_context(
            super().forward(query, key, value, hidden[None, None], attn_mask_type, **kwargs)
        )


def settings(hf, parallel):
    on_cpu = {
        "transformer_impl": "local",
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "params_dtype": torch.float32,
        "moe_token_dispatcher_type": "allgather",
        "moe_router_load_balancing_type": "none",
        # Gated DeltaNet then runs without its Triton kernels.
        "deterministic_mode": True,
    }
    if hasattr(TransformerConfig, "gdn_kernel_backend"):
        on_cpu["gdn_kernel_backend"] = "torch"
    sizes = {kind: getattr(parallel, kind) for kind in ("tp", "pp", "vpp", "ep", "etp", "cp")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About what `layers` supplies.
        fields = on_cpu | sizes | parallel.config
        config, arguments = dcp_hf.megatron.config(hf, strict=False, **fields)
    vars(config).update(parallel.attributes)
    return config, arguments | parallel.arguments


def start(parallel):
    parallel_state.destroy_model_parallel()
    with mock.patch.object(parallel_state, "create_group", lambda ranks, **_: _group(tuple(ranks))):
        parallel_state.initialize_model_parallel(
            parallel.tp,
            parallel.pp,
            parallel.vpp,
            context_parallel_size=parallel.cp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=parallel.etp,
            create_gloo_process_groups=False,
        )


def build(hf, parallel, *, vocab=None, tied=None, key_map=None, device="cpu", edit=None):
    """Returns this rank's chunks of the model that `hf`, a checkpoint or its config, describes.

    The process group must be up. `key_map` replaces the spec's own renaming of sharded keys, and
    `edit` may change each layer's submodules. Every weight starts as NaN, so that one which a load
    misses cannot go unnoticed.
    """
    start(parallel)
    (config, arguments), chunks = settings(hf, parallel), []
    arguments |= {"vocab_size": vocab} if vocab else {}
    arguments |= {} if tied is None else {"share_embeddings_and_output_weights": tied}
    additions = layers.Additions(hf)
    for stage in range(parallel.vpp) if parallel.vpp else [None]:
        spec = block_spec(config, stage, additions)
        for layer in spec.layer_specs:
            if key_map is not None:
                layer.submodules.sharded_state_dict_keys_map = key_map
            if edit:
                edit(layer.submodules)
        position = {"ignore_virtual": False, "vp_stage": stage}
        last = parallel_state.is_pipeline_last_stage(**position)
        predicts = config.mtp_num_layers and last
        with torch.device(device):
            chunk = GPTModel(
                config,
                spec,
                pre_process=parallel_state.is_pipeline_first_stage(**position),
                post_process=last,
                mtp_block_spec=get_gpt_mtp_block_spec(config, spec, False, stage)
                if predicts
                else None,
                parallel_output=False,
                vp_stage=stage,
                **arguments,
            )
            additions.to_model(chunk)
        chunks.append(blanked(chunk))
    # GroupedMLP asserts this for its CUDA kernel's sake. Nothing that is already built reads it.
    config.bf16 |= bool(config.moe_grouped_gemm and HAS_GROUPED)
    return chunks


def block_spec(config, stage, additions, **position):
    # The stock builder has these two variants only with Transformer Engine.
    plain = copy.copy(config)
    plain.experimental_attention_variant = None
    spec = get_gpt_decoder_block_spec(
        plain,
        False,
        normalization="RMSNorm",
        qk_l2_norm=config.qk_l2_norm,
        vp_stage=stage,
        **position,
    )
    spec.layer_specs = [copy.deepcopy(layer) for layer in spec.layer_specs]
    for number, layer in enumerate(
        spec.layer_specs, get_transformer_layer_offset(config, stage, **position)
    ):
        layer.submodules.self_attention.submodules.core_attention = _Attention
        if config.multi_latent_attention and not config.q_lora_rank:
            layer.submodules.self_attention.submodules.q_layernorm = IdentityOp
        layers.add_variant(layer.submodules, config, number)
        additions.to_spec(layer.submodules)
    return spec


def blanked(module):
    for tensor in weights([module]).values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    return module.eval()


def _host_tables(chunk):
    modules = chunk.named_modules()
    return {f"{name}.host_table": m.host_table for name, m in modules if "host_table" in vars(m)}


def weights(chunks):
    """Returns the parameters, persistent buffers and host tables, by chunk and local name."""
    return {
        (index, name): tensor
        for index, chunk in enumerate(chunks)
        for name, tensor in (chunk.state_dict() | _host_tables(chunk)).items()
        if tensor is not None and not name.endswith("_extra_state")
    }


def _shape_between_stages(config, tokens):
    (batch, length), width = tokens.shape, config.hidden_size
    length //= config.tensor_model_parallel_size if config.sequence_parallel else 1
    if getattr(config, "enable_mhc_connections", False):
        width *= config.mhc_num_residual_streams
    return length, batch, width


@torch.no_grad()
def logits(chunks, tokens, positions=None, **options):
    """Runs the pipeline stage by stage. Only the last stage gets [batch, sequence, vocabulary]."""
    tokens = _own_context(tokens.T).T.contiguous()
    if positions is None:
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        if getattr(chunks[0], "position_embedding_type", None) == "mrope":
            positions = positions.expand(3, -1, -1)
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(_shape_between_stages(chunk.config, tokens))
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        output = chunk(tokens, position_ids=positions, attention_mask=None, **options)
        if chunk.post_process:
            return _gather_context(output.transpose(0, 1)).transpose(0, 1)
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None
