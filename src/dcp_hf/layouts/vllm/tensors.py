"""This module declares a vLLM rank's parameters in terms of a family's roles."""

from functools import cached_property

from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.framework import shard
from dcp_hf.layouts.options import stages
from dcp_hf.layouts.rank import FrameworkRank, NamedExprs, check_family, check_heads
from dcp_hf.layouts.vllm.options import VllmOptions
from dcp_hf.pieces import Expr, stack

_QKV = ("q", "k", "v")
# The families that this layout was tested with, each with the roles that vLLM can give a bias.
_TESTED_FAMILIES = {
    "llama": (*_QKV, "o", "gate", "up", "down"),
    "qwen2": _QKV,
    "qwen3": _QKV,
    "qwen3_moe": _QKV,
    "deepseek_v2": (),
    "deepseek_v3": (),
    "qwen2_5_vl": _QKV,
}
# Each attention module has a name, the dimension that is sharded, and its roles. A layer has the
# modules whose roles it has.
_Modules = tuple[tuple[str, int | None, tuple[str, ...]], ...]
_GROUPED: _Modules = (
    ("qkv_proj", 0, _QKV),
    ("o_proj", 1, ("o",)),
    ("q_norm", None, ("q_norm",)),
    ("k_norm", None, ("k_norm",)),
)
_LATENT: _Modules = (
    ("fused_qkv_a_proj", None, ("q_down", "kv_down")),
    ("kv_a_proj_with_mqa", None, ("kv_down",)),
    ("q_a_layernorm", None, ("q_norm",)),
    ("kv_a_layernorm", None, ("kv_norm",)),
    ("q_proj", 0, ("q",)),
    ("q_b_proj", 0, ("q_up",)),
    ("kv_b_proj", 0, ("kv_up",)),
    ("o_proj", 1, ("o",)),
)
_TOWER_QKV = ("tower_q", "tower_k", "tower_v")
_VOCABULARY_MULTIPLE = 64
EXPERTS = "mlp.experts.routed_experts."


class VllmRank(FrameworkRank):
    """This class declares the parameters of one rank of a vLLM model."""

    name = "vllm"
    options: VllmOptions

    @cached_property
    def top(self) -> str:
        """The prefix of the language model's names."""
        return "language_model." if self.architecture.family.towers else ""

    @cached_property
    def layers(self) -> range:
        """This stage's layers. By default the stages before the last take the remainder."""
        layers, pp = self.sizes.layers, self.options.pp
        per_stage, remainder = divmod(layers, pp)
        if not (per_stage or self.options.stage_layers):
            raise Error(f"{layers} layers cannot fill {pp} stages: choose a smaller pp.")
        even = [per_stage + (pp - 1 - remainder <= stage < pp - 1) for stage in range(pp)]
        counts = self.options.stage_layers or even
        return stages(counts, pp, layers, "stage_layers")[self.coordinates.pp_rank]

    def _declare(self) -> dict[str, Expr]:
        self._check()
        tensors = dict(self._outside_layers())
        for layer in self.layers:
            block, place = f"{self.top}model.layers.{layer}.", Place(layer=layer)
            tensors |= {block + name: expr for name, expr in self._layer(place)}
        # Older releases have the tower on every stage.
        has_tower = any(name.startswith("visual.") for name in self.live_shapes)
        if self.top and (self.coordinates.pp_rank == 0 or has_tower):
            tensors |= {f"visual.{name}": expr for name, expr in self._tower()}
        return tensors

    def _check(self) -> None:
        """Raises if vLLM cannot run the model, or cannot with these parallel sizes."""
        family, sizes, options = self.architecture.family, self.sizes, self.options
        check_family(self.name, self.architecture, list(_TESTED_FAMILIES))
        check_heads(sizes.heads, options.tp)
        if "k" in family.attention(sizes, 0) and options.tp % sizes.kv_heads:
            check_heads(sizes.kv_heads, options.tp, "KV heads")
        if lost := sorted(set(family.biased(sizes)) - set(_TESTED_FAMILIES[family.name])):
            raise Error(
                f"config.json gives {', '.join(lost)} a bias, which vLLM's {family.name} model "
                "does not have: it cannot run this checkpoint."
            )
        if "kv_up" in family.roles and not sizes.rope_interleaved:
            raise Error(
                "config.json turns rope_interleave off, and vLLM would rotate the wrong pairs: it "
                "cannot run this checkpoint."
            )
        if options.ep > (experts := getattr(sizes, "experts", 1)):
            has = f"only {experts}" if "router" in family.roles else "no"
            raise Error(f"ep is {options.ep}, but the model has {has} experts: leave it out.")

    def _outside_layers(self) -> NamedExprs:
        """Yields the embedding, the final norm and the head, on the stages that have them."""
        role, stage = self.architecture.tensor, self.coordinates.pp_rank
        rows = -(-self.sizes.vocab // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        last = stage == self.options.pp - 1
        embedding = f"{self.top}model.embed_tokens.weight"
        # Some releases, and any with a draft model, keep it on other stages too.
        if stage == 0 or (last and self.architecture.tied) or embedding in self.live_shapes:
            yield embedding, self._shard(role("embedding").padded(rows), 0)
        if last or f"{self.top}model.norm.weight" in self.live_shapes:
            yield f"{self.top}model.norm.weight", role("final_norm")
        if last or f"{self.top}lm_head.weight" in self.live_shapes:
            yield f"{self.top}lm_head.weight", self._shard(role("head").padded(rows), 0)

    def _layer(self, place: Place) -> NamedExprs:
        family, sizes, layer = self.architecture.family, self.sizes, place.layer or 0
        roles = family.attention(sizes, layer)
        yield from self._module("input_layernorm", place, None, "attention_norm")
        yield from self._module("post_attention_layernorm", place, None, "mlp_norm")
        for module, dim, parts in _LATENT if "kv_up" in roles else _GROUPED:
            if parts[0] in roles and not (parts == ("kv_down",) and "q_down" in roles):
                yield from self._module(f"self_attn.{module}", place, dim, *parts)
        if not family.routed(sizes, layer):
            yield from self._mlp("mlp", place, "")
            return
        beside, options = family.beside_experts(sizes), self.options
        yield from self._module("mlp.gate", place, None, "router")
        if "router_bias" in beside:
            yield "mlp.gate.e_score_correction_bias", self.architecture.tensor("router_bias", place)
        if "shared_up" in beside:
            # With expert, tensor and data parallelism together, each rank has tokens of its own.
            whole = min(options.ep, options.tp, options.replicas) > 1
            yield from self._mlp("mlp.shared_experts", place, "shared_", whole=whole)
        yield from self._experts(place)

    def _experts(self, place: Place) -> NamedExprs:
        """Yields this rank's experts, which are whole with expert parallelism and else shards."""
        options, coordinates = self.options, self.coordinates
        ranks, rank = (
            options.tp * options.replicas,
            coordinates.dp_rank * options.tp + coordinates.tp_rank,
        )
        experts = range(self.sizes.experts)
        if options.ep > 1:
            per_rank, remainder = divmod(len(experts), ranks)
            experts = experts[rank * per_rank + min(rank, remainder) :][
                : per_rank + (rank < remainder)
            ]
            ranks, rank = 1, 0
        pairs = [self._expert(place, expert, ranks, rank) for expert in experts]
        yield EXPERTS + "w13_weight", stack([gate_up for gate_up, _ in pairs], 0)
        yield EXPERTS + "w2_weight", stack([down for _, down in pairs], 0)

    def _tower(self) -> NamedExprs:
        whole, outside = self.options.whole_tower, Place(stack="tower")
        column, row = (None, None) if whole else (0, 1)
        check_heads(self.sizes.tower_heads, 1 if whole else self.options.tp, "vision heads")
        yield from self._module("patch_embed.proj", outside, None, "tower_patches")
        for layer in range(self.sizes.tower_layers):
            block, place = f"blocks.{layer}.", outside._replace(layer=layer)
            yield from self._module(block + "norm1", place, None, "tower_attention_norm")
            yield from self._module(block + "norm2", place, None, "tower_mlp_norm")
            yield from self._module(block + "attn.qkv", place, column, *_TOWER_QKV)
            yield from self._module(block + "attn.proj", place, row, "tower_o")
            yield from self._mlp(block + "mlp", place, "tower_", whole=whole)
        yield from self._module("merger.ln_q", outside, None, "tower_final_norm")
        yield from self._module("merger.mlp.0", outside, column, "merger_in")
        yield from self._module("merger.mlp.2", outside, row, "merger_out")

    def _mlp(self, module: str, place: Place, kind: str, *, whole: bool = False) -> NamedExprs:
        column, row = (None, None) if whole else (0, 1)
        yield from self._module(f"{module}.gate_up_proj", place, column, kind + "gate", kind + "up")
        yield from self._module(f"{module}.down_proj", place, row, kind + "down")

    def _shard(self, whole: Expr, dim: int, role: str = "") -> Expr:
        """Returns this rank's shard. With more ranks than KV heads, neighboring ranks share one."""
        tp = self.options.tp
        count = min(tp, self.sizes.kv_heads) if role in ("k", "v") else tp
        return shard(whole, dim, count, self.coordinates.tp_rank * count // tp)
