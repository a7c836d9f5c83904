"""The shards that any rank of a `GPTModel` would hold, on the meta device and with no model built.

They are those of megatron-core's layer specs for Transformer Engine, in its default order of ranks.
"""

import math
import re
from collections import defaultdict
from typing import NamedTuple

import torch

from dcp_hf.catalog import Catalog, TensorInfo
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, registry
from dcp_hf.layouts.megatron.arrangements import RowOrder
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.layouts.megatron.rules import EMBEDDING, rule_for
from dcp_hf.layouts.megatron.torch_dist.keys import Keys
from dcp_hf.layouts.megatron.torch_dist.options import DistOptions
from dcp_hf.layouts.options import MAX_SIZE, stages
from dcp_hf.layouts.rank import check_heads
from dcp_hf.pieces import Window
from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.local import LocalTensor, Shard

# What tensor parallelism cuts by rows, and by columns. The rest is whole on each rank.
_ROWS = re.compile(
    r"(?:word_embeddings|output_layer|linear_(?:qkv|q_proj|q_up_proj|kv_up_proj|fc1))"
    r"\.(?:weight|bias)$|\.(?:in_proj|conv1d)\.weight\.|\.(?:A_log|dt_bias|softmax_offset)$"
)
_COLUMNS = re.compile(r"\.(?:linear_proj|linear_fc2|out_proj)\.weight$")
_GLU = re.compile(r"\.linear_fc1\.(?:weight|bias)$")


class RankCoordinates(NamedTuple):
    """Ranks with the same one are replicas."""

    pp_rank: int
    tp_rank: int
    ep_rank: int
    etp_rank: int


class SimulatedModel:
    """Without MTP layers and towers. Its dtypes are the checkpoint's, dequantized."""

    def __init__(self, catalog: Catalog, split: ParallelSizes) -> None:
        if not catalog.config.get("model_type"):
            raise Error(
                "A plan needs a whole model, whose config.json has its model_type. For an adapter, "
                "give its base."
            )
        family = registry.family(catalog.config["model_type"])
        self._architecture = architecture = Architecture(family, catalog.config, catalog)
        sizes, self._split = architecture.sizes, split
        self.etp = split.etp or (split.tp if "router" in family.roles else 1)
        group = self.etp * split.ep
        self.dp = split.dp or group // math.gcd(group, split.tp)
        self.world = split.tp * split.pp * self.dp
        self._check()
        self._model_settings = MegatronSettings(
            layers=sizes.layers,
            mtp_layers=0,
            zero_centred_norms=family.centred("attention_norm"),
            centred_roles=(),
            row_order=RowOrder(False, False, (True, bool(getattr(sizes, "index_interleaved", 0)))),
            rotary_interleaved=None,
            sizes=(),
            tied=architecture.tied,
        )
        self.layout = MegatronLayout(catalog, self._model_settings)
        self.stages = stages(
            split.stage_layers or self._even(), split.pp, sizes.layers, "stage_layers"
        )
        stage_of = {layer: stage for stage, layers in enumerate(self.stages) for layer in layers}
        # By stage, and by the expert-parallel rank; None for what is no expert's.
        self._names = defaultdict[tuple[int, int | None], list[str]](list)
        for key in (key for key in Keys(architecture, DistOptions(), 0) if not key.is_object):
            found = rule_for(key.name)
            _, layer, expert, _ = found[1] if found else (None, None, None, None)
            last = 0 if key.name == EMBEDDING else split.pp - 1
            holder = None if expert is None else expert * split.ep // sizes.experts
            self._names[last if layer is None else stage_of[layer], holder].append(key.name)
        if architecture.tied and split.pp > 1:
            self._names[split.pp - 1, None].append(EMBEDDING)
        self._values: dict[tuple[str, int], Resolved] = {}

    def coordinates(self, rank: int) -> RankCoordinates:
        split = self._split
        stage, within = divmod(rank, split.tp * self.dp)
        return RankCoordinates(
            stage, within % split.tp, within // self.etp % split.ep, within % self.etp
        )

    def items(self, seat: RankCoordinates) -> Items:
        """A state dict, as `dcp_hf.megatron.state_dict` would give it."""
        items = []
        for name in self._names[seat.pp_rank, None]:
            if (name, seat.tp_rank) not in self._values:
                self._values[name, seat.tp_rank] = self._value(
                    name, self._split.tp, seat.tp_rank, "tp"
                )
            items.append(((name,), self._values[name, seat.tp_rank]))
        experts = self._names[seat.pp_rank, seat.ep_rank]
        return items + [((n,), self._value(n, self.etp, seat.etp_rank, "etp")) for n in experts]

    def _check(self) -> None:
        family, sizes, split = self._architecture.family, self._architecture.sizes, self._split
        experts = self._architecture.count_experts()
        check_heads(sizes.heads, split.tp)
        if "kv_up" not in family.roles and split.tp % sizes.kv_heads:
            check_heads(sizes.kv_heads, split.tp, "KV heads")
        if "delta_q" in family.roles:
            check_heads(sizes.key_heads, split.tp, "linear-attention key heads")
        if (experts or 1) % split.ep:
            has = experts or "no"
            raise Error(f"The model has {has} experts, for {split.ep} ranks: choose another ep.")
        if split.tp * self.dp % (self.etp * split.ep):
            raise Error(
                f"tp * dp is {split.tp * self.dp}, but must be a multiple of etp * ep, which is "
                f"{self.etp * split.ep}: choose other sizes."
            )
        if self.world > MAX_SIZE:
            raise Error(f"{self.world:,} ranks are over the limit of {MAX_SIZE:,}: choose fewer.")
        if split.pp > sizes.layers and not split.stage_layers:
            raise Error(f"{sizes.layers} layers cannot fill {split.pp} stages: choose another pp.")

    def _even(self) -> list[int]:
        """Layers that are left over go to the middle, since the ends have the vocabulary."""
        pp = self._split.pp
        each, left = divmod(self._architecture.sizes.layers, pp)
        first = (pp - left + 1) // 2
        return [each + (first <= stage < first + left) for stage in range(pp)]

    def _weight(self, name: str) -> TensorInfo:
        if (binding := self.layout.bind(name)) is None:
            raise Error(f"The family lacks a role that Megatron's {name} holds: declare it.")
        shape, tp, catalog = binding.expr.shape, self._split.tp, self.layout.catalog
        shape = (-(-shape[0] // tp) * tp, *shape[1:]) if binding.padded else shape
        stored = (each.name for each in binding.expr.sources() if each.name in catalog.names)
        first = next(stored, None)
        return TensorInfo(shape, catalog.info(first).dtype if first else torch.bfloat16)

    def _value(self, name: str, count: int, index: int, by: str) -> Resolved:
        shape, dtype = self._weight(name)
        dim, halves = int(bool(_COLUMNS.search(name))), 2 if _GLU.search(name) else 1
        if not (dim or _ROWS.search(name)):
            count, index = 1, 0
        if shape[dim] % (count * halves):
            raise Error(f"{name}, of {shape}, cannot be cut into {count}: choose another {by}.")
        length = shape[dim] // count // halves
        part = (*shape[:dim], length, *shape[dim + 1 :])
        tensor = torch.empty((halves * part[0], *part[1:]), dtype=dtype, device="meta")
        strides, windows = tensor.stride(), list[Window]()
        for half in range(halves):
            start = [(half * count + index) * length * (at == dim) for at in range(len(shape))]
            windows += Window.box(start, part, strides, half * length * strides[0])
        local = LocalTensor(name, tensor, [Shard(name, shape, tuple(windows))])
        return Resolved([local], True, self._model_settings, name)
