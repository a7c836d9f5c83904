"""This module imitates other libraries' versions of Megatron's layers, whose row orders differ.

The real ones need Transformer Engine or a newer megatron-core. These have their names and orders,
and put activations, never weights, into the order that the stock forward pass expects.
"""

import torch

from harness import cpu_megatron  # noqa: F401  (First, for its patches.)

# isort: split
from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

STOCK_LEADS = hasattr(TransformerConfig, "dsa_indexer_rope_interleaved")


def _apart(values, groups, widths):
    """Reorders the last dimension from `groups` that each hold a run of every width, so that the
    runs of each width are together.
    """
    runs = values.unflatten(-1, (groups, -1)).split(widths, -1)
    return torch.cat([run.flatten(-2) for run in runs], -1)


class GatedSelfAttention(SelfAttention):
    """This is mcore-bridge's attention, in which each query is followed by its gate."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.linear_qkv.register_forward_hook(lambda _, __, output: (self._sorted(output[0]), None))

    def _sorted(self, mixed):
        size, groups = self.config.kv_channels, self.num_query_groups_per_partition
        mixed = mixed.unflatten(-1, (groups, -1))
        heads = self.num_attention_heads_per_partition // groups
        queries = _apart(mixed[..., : -2 * size], heads, [size, size])
        return torch.cat([queries, mixed[..., -2 * size :]], -1).flatten(-2)


class ByKeyHead(GatedDeltaNet):
    """This is mcore-bridge's DeltaNet. Each key head's rows are together, and no tensor is split
    when saved.
    """

    split = False

    def __init__(self, config, *arguments, **options):
        super().__init__(config, *arguments, **options)
        self.groups, share = (
            self.num_key_heads // self.tp_size,
            self.num_value_heads // self.num_key_heads,
        )
        values = share * self.value_head_dim
        self.widths = [self.key_head_dim, self.key_head_dim, values, values, share, share]
        if self.split:
            del self.in_proj
            self.in_proj_qkvz, self.in_proj_ba = (
                ColumnParallelLinear(
                    config.hidden_size,
                    sum(widths) * self.num_key_heads,
                    config=config,
                    init_method=config.init_method,
                    bias=False,
                )
                for widths in (self.widths[:4], self.widths[4:])
            )
            self.in_proj = self._project
        else:
            self.in_proj.register_forward_hook(
                lambda _, __, output: (_apart(output[0], self.groups, self.widths), None)
            )
        order = _apart(torch.arange(self.conv_dim_local_tp), self.groups, self.widths[:3])
        self.conv1d.register_forward_pre_hook(lambda _, x: x[0][:, order.argsort()])
        self.conv1d.register_forward_hook(lambda _, __, y: y[:, order])

    def _project(self, hidden):
        wide = _apart(self.in_proj_qkvz(hidden)[0], self.groups, self.widths[:4])
        narrow = _apart(self.in_proj_ba(hidden)[0], self.groups, self.widths[4:])
        return torch.cat([wide, narrow], -1), None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = dict(self.named_parameters())
        axes = {name: int("out_proj" in name) for name in state if "out_norm" not in name}
        return make_sharded_tensors_for_checkpoint(state, prefix, axes, sharded_offsets)


class SplitByKeyHead(ByKeyHead):
    split = True


def transformers_delta_net(kind, hf):
    """Returns transformers' own module, adapted to a Megatron layer and whole on each rank."""

    class DeltaNet(kind):
        def __init__(self, *, layer_number, **_):
            super().__init__(hf, layer_number - 1)

        def forward(self, hidden, **_):
            return super().forward(hidden.transpose(0, 1)).transpose(0, 1), None

    return DeltaNet


class LeadingIndexer(DSAIndexer):
    """This is the indexer from megatron-core 0.19 on. Its rotary dimensions come first, in the
    order that the config says.
    """

    def _apply_rope(self, x, angles, mscale):
        rotary, plain = x.tensor_split([self.qk_pos_emb_head_dim], -1)
        adjacent = self.config.dsa_indexer_rope_interleaved
        return torch.cat(
            [_apply_rotary_pos_emb_bshd(rotary, angles, False, adjacent, mscale), plain], -1
        )
