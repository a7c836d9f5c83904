"""This module builds multimodal Megatron models, laid out as the bridges lay them out."""

import dataclasses

import torch
import torch.distributed as dist

from harness import cpu_megatron  # First, for its patches.

# isort: split
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.vision.multimodal_projector import MultimodalProjector
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock


class Multimodal(MegatronModule):
    """This model has its towers beside the language model, as in Megatron-Bridge, or within
    `visual`, as in mcore-bridge.
    """

    def __init__(self, language_model, towers, *, gathered=False):
        super().__init__(language_model.config)
        self.language_model, self.tp_group = language_model, language_model.pg_collection.tp
        for name, tower in (
            {"visual": torch.nn.ModuleDict(towers)} if gathered else towers
        ).items():
            self.add_module(name, cpu_megatron.blanked(tower))


class Thinking(MegatronModule):
    """This model has another as its `thinker`, as Megatron-Bridge's Qwen models that hear do."""

    def __init__(self, thinker):
        super().__init__(thinker.config)
        self.thinker, self.tp_group = thinker, thinker.tp_group


def holder(tensors, prefix):
    """Returns a module that only has parameters, named and shaped like those under `prefix`."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        if name.startswith(prefix + "."):
            *path, last = name.removeprefix(prefix + ".").split(".")
            module = root
            for step in path:
                module = module._modules.setdefault(step, torch.nn.Module())
            module.register_parameter(last, torch.nn.Parameter(torch.empty_like(tensor)))
    return root


class QwenTower(MegatronModule):
    """This is Qwen2.5-VL's tower in megatron-core's layers, for an image of one attention
    window.
    """

    def __init__(self, language, vision):
        width, heads = vision.hidden_size, vision.num_heads
        config = dataclasses.replace(
            language,
            num_layers=vision.depth,
            hidden_size=width,
            ffn_hidden_size=vision.intermediate_size,
            num_attention_heads=heads,
            num_query_groups=heads,
            kv_channels=width // heads,
            add_bias_linear=True,
            layernorm_epsilon=1e-6,
            mrope_section=None,
        )
        super().__init__(config)
        self.tp_group = parallel_state.get_tensor_model_parallel_group()
        self.first = parallel_state.is_pipeline_first_stage()
        self.last = parallel_state.is_pipeline_last_stage()
        spec = get_gpt_layer_local_spec(normalization="RMSNorm")
        spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
        self.decoder = TransformerBlock(
            config, spec, pre_process=self.first, post_process=self.last
        )
        if self.first:
            self.patch = (vision.temporal_patch_size, vision.patch_size, vision.patch_size)
            convolution = torch.nn.Conv3d(vision.in_channels, width, self.patch, bias=False)
            self.patch_embed = torch.nn.ModuleDict({"proj": convolution})
        if self.last:
            self.merged = width * vision.spatial_merge_size**2
            merger = dataclasses.replace(
                config,
                hidden_size=vision.out_hidden_size,
                ffn_hidden_size=self.merged,
                gated_linear_unit=False,
                activation_func=torch.nn.functional.gelu,
            )
            linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
            self.projection = MultimodalProjector(merger, linears, "mlp", self.merged)

    @torch.no_grad()
    def forward(self, pixels, angles):
        """Runs the pipeline stage by stage. Only the last gets the image's embeddings."""
        hidden = torch.empty(len(pixels), 1, self.config.hidden_size)
        if self.first:
            patches = pixels.view(len(pixels), -1, *self.patch)
            hidden = self.patch_embed["proj"](patches).view_as(hidden)
        else:
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            self.decoder.set_input_tensor(hidden)
        hidden = self.decoder(hidden, None, rotary_pos_emb=angles[:, None, None])
        if self.last:
            return self.projection(hidden.reshape(-1, 1, self.merged))[:, 0]
        dist.send(hidden.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
        return None
