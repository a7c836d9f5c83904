"""This module simulates any rank's state dict of a model, without memory or Megatron.

The shards are those of megatron-core's layer specs for Transformer Engine, in its default order of
ranks. Their names and their tensor-parallel dimensions come from `layouts/megatron/modules/`.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import torch

from dcp_hf.catalog import Catalog, TensorInfo
from dcp_hf.errors import Error
from dcp_hf.families import Place, require_architecture
from dcp_hf.layouts.megatron.arrangements import RowOrder
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.modules.rule import Rule
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.layouts.megatron.rules import EMBEDDING, rule_for
from dcp_hf.layouts.megatron.torch_dist.keys import ShardedKeys
from dcp_hf.layouts.megatron.torch_dist.options import DistOptions
from dcp_hf.layouts.options import MAX_SIZE, stages
from dcp_hf.layouts.rank import check_heads
from dcp_hf.pieces import Window
from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.local import LocalTensor, Shard


class RankCoordinates(NamedTuple):
    """`RankCoordinates` place a rank in the model. Ranks with equal ones are replicas."""

    pp_rank: int = 0
    tp_rank: int = 0
    ep_rank: int = 0
    etp_rank: int = 0
    fsdp_rank: int = 0


def check_whole_model(catalog: Catalog) -> None:
    """Raises unless the checkpoint says which model it is."""
    if not catalog.config.get("model_type"):
        raise Error(
            "A plan needs a whole model, whose config.json has its model_type. For an adapter, "
            "give its base."
        )


def check_world(ranks: int) -> None:
    """Raises if a job has too many ranks to plan."""
    if ranks > MAX_SIZE:
        raise Error(f"{ranks:,} ranks are over the limit of {MAX_SIZE:,}: choose fewer.")


class SimulatedModel:
    """A `SimulatedModel` is a checkpoint's language model, sharded at given parallel sizes.

    Its MTP layers are on the last stage, and it has no towers. Its dtypes are those of the
    checkpoint after dequantization.
    """

    def __init__(self, catalog: Catalog, parallel: ParallelSizes) -> None:
        check_whole_model(catalog)
        self._architecture = architecture = require_architecture(catalog)
        family, sizes, self._parallel = architecture.family, architecture.sizes, parallel
        self.etp = parallel.etp or (parallel.tp if "router" in family.roles else 1)
        group = self.etp * parallel.ep
        self.dp = parallel.dp or group // math.gcd(group, parallel.tp)
        self.world = parallel.tp * parallel.pp * self.dp
        self._check()
        self.sizes = {"tp": parallel.tp, "pp": parallel.pp}
        self.sizes |= {"vpp": parallel.vpp} if parallel.vpp > 1 else {}
        self.sizes |= {"ep": parallel.ep, "etp": self.etp, "dp": self.dp}
        self._model_settings = MegatronSettings(
            layers=sizes.layers,
            mtp_layers=parallel.mtp_layers,
            zero_centered_norms=family.centred("attention_norm"),
            row_order=RowOrder(False, False, (True, bool(getattr(sizes, "index_interleaved", 0)))),
            tied=architecture.tied,
        )
        self.layout = MegatronLayout(catalog, self._model_settings)
        # The stages are in the order of their layers. Virtual ones go round the pipeline's ranks.
        counts, last = parallel.stage_layers or self._even_stages(), parallel.pp - 1
        self.stages = stages(counts, parallel.pp * parallel.vpp, sizes.layers, "stage_layers")
        pp_rank_of = {n: at % parallel.pp for at, layers in enumerate(self.stages) for n in layers}
        # The keys are `pp_rank` and `ep_rank`, which is None outside the experts.
        self._names = defaultdict[tuple[int, int | None], list[str]](list)
        keys = ShardedKeys(architecture, DistOptions(), parallel.mtp_layers)
        names = [key.name for key in keys if not key.is_object]
        # Megatron lists an MTP layer's final norm last, and the order decides which replica saves.
        names.sort(key=lambda name: name.startswith("mtp.") and "final_layernorm" in name)
        for name in names:
            rule, (_, layer, expert, stack) = self._rule_of(name)
            pp_rank = 0 if layer is None and "embedding" in rule.roles[0] else last
            if layer is not None and stack == "decoder":
                pp_rank = pp_rank_of[layer]
            ep_rank = None if expert is None else expert * parallel.ep // sizes.experts
            self._names[pp_rank, ep_rank].append(name)
        # A tied head and MTP layers need a copy of the embedding on the last stage.
        if last and (architecture.tied or parallel.mtp_layers):
            self._names[last, None].append(EMBEDDING)
        # The experts' values are not kept, since few ranks share them.
        self._values: dict[tuple[str, int], Resolved] = {}

    def coordinates(self, rank: int) -> RankCoordinates:
        """Returns the coordinates of a global rank."""
        parallel = self._parallel
        stage, within = divmod(rank, parallel.tp * self.dp)
        return RankCoordinates(
            stage, within % parallel.tp, within // self.etp % parallel.ep, within % self.etp
        )

    def items(self, rank: RankCoordinates) -> Items:
        """Returns the state dict that `dcp_hf.megatron.state_dict` would give on a rank."""
        items = []
        for name in self._names[rank.pp_rank, None]:
            if (name, rank.tp_rank) not in self._values:
                self._values[name, rank.tp_rank] = self._value(
                    name, self._parallel.tp, rank.tp_rank, "tp"
                )
            items.append(((name,), self._values[name, rank.tp_rank]))
        experts = self._names[rank.pp_rank, rank.ep_rank]
        return items + [((n,), self._value(n, self.etp, rank.etp_rank, "etp")) for n in experts]

    def _check(self) -> None:
        """Refuses parallel sizes at which Megatron cannot build the model."""
        family, sizes, parallel = (
            self._architecture.family,
            self._architecture.sizes,
            self._parallel,
        )
        experts = self._architecture.count_experts()
        check_heads(sizes.heads, parallel.tp)
        if "kv" in family.roles and parallel.tp > 1:
            raise Error("megatron-core cannot split compressed attention: leave out tp.")
        if "kv_up" not in family.roles and parallel.tp % sizes.kv_heads:
            check_heads(sizes.kv_heads, parallel.tp, "KV heads")
        if "delta_q" in family.roles:
            check_heads(sizes.key_heads, parallel.tp, "linear-attention key heads")
        if "mamba_x" in family.roles:
            check_heads(sizes.mamba_groups, parallel.tp, "groups of Mamba heads")
        if (experts or 1) % parallel.ep:
            has = experts or "no"
            raise Error(f"The model has {has} experts, for {parallel.ep} ranks: choose another ep.")
        if parallel.tp * self.dp % (self.etp * parallel.ep):
            raise Error(
                f"tp * dp is {parallel.tp * self.dp}, but must be a multiple of etp * ep, which is "
                f"{self.etp * parallel.ep}: choose other sizes."
            )
        check_world(self.world)
        if parallel.vpp > 1 and parallel.pp == 1:
            raise Error("Virtual stages need a pipeline: choose a pp over 1, or leave out vpp.")
        if (count := parallel.pp * parallel.vpp) > sizes.layers and not parallel.stage_layers:
            options = "pp or vpp" if parallel.vpp > 1 else "pp"
            raise Error(
                f"{sizes.layers} layers cannot fill {count} stages: choose another {options}."
            )
        if not 0 <= parallel.mtp_layers <= sizes.layers:
            raise Error(f"mtp_layers must be from 0 to {sizes.layers}, not {parallel.mtp_layers}.")

    def _even_stages(self) -> list[int]:
        """Returns the number of layers on each stage.

        Layers that are left over go to the middle stages, since the ends have the vocabulary.
        """
        count = self._parallel.pp * self._parallel.vpp
        each, left = divmod(self._architecture.sizes.layers, count)
        first = (count - left + 1) // 2
        return [each + (first <= stage < first + left) for stage in range(count)]

    def _whole_tensor(self, name: str) -> TensorInfo:
        """Returns the shape and dtype of a whole tensor, with the vocabulary's padding."""
        if (binding := self.layout.bind(name)) is None:
            raise Error(f"The family lacks a role that Megatron's {name} holds: declare it.")
        shape, tp, catalog = binding.expr.shape, self._parallel.tp, self.layout.catalog
        shape = (-(-shape[0] // tp) * tp, *shape[1:]) if binding.padded else shape
        stored = (each.name for each in binding.expr.sources() if each.name in catalog.names)
        first = next(stored, None)
        return TensorInfo(shape, catalog.info(first).dtype if first else torch.bfloat16)

    def _value(self, name: str, count: int, index: int, option: str) -> Resolved:
        """Returns shard `index` of `count` of a tensor. `option` names the size that splits it."""
        shape, dtype = self._whole_tensor(name)
        rule, _ = self._rule_of(name)
        dim, runs = rule.tp_dim, len(rule.roles) if rule.split_by_role else 1
        # A bias has no columns, so it is whole where its weight is split by columns.
        if dim is None or dim >= len(shape):
            dim, count, index = 0, 1, 0
        if shape[dim] % (count * runs):
            raise Error(f"{name}, of {shape}, cannot be cut into {count}: choose another {option}.")
        length = shape[dim] // count // runs
        part = (*shape[:dim], length, *shape[dim + 1 :])
        tensor = torch.empty((runs * part[0], *part[1:]), dtype=dtype, device="meta")
        strides, windows = tensor.stride(), list[Window]()
        for run in range(runs):
            start = [(run * count + index) * length * (at == dim) for at in range(len(shape))]
            windows += Window.box(start, part, strides, run * length * strides[0])
        local = LocalTensor(name, tensor, [Shard(name, shape, tuple(windows))])
        return Resolved([local], True, self._model_settings, name)

    def _rule_of(self, name: str) -> tuple[Rule, Place]:
        found = rule_for(name, self._architecture.family.roles)
        assert found, f"{name} comes from the table, and so must have a rule"
        return found
