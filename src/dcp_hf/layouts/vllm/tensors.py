"""A vLLM rank's parameters, in terms of a family's roles."""

from functools import cached_property

from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.framework import shard
from dcp_hf.layouts.options import stages
from dcp_hf.layouts.rank import FrameworkRank, NamedExprs, check_family, check_heads
from dcp_hf.layouts.vllm.options import VllmOptions
from dcp_hf.pieces import Expr, concat, stack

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
# Attention's modules: the dimension that is cut, and the roles. A layer has those that it can.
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
    name = "vllm"
    options: VllmOptions

    @cached_property
    def top(self) -> str:
        """What precedes the language model's names."""
        return "language_model." if self.architecture.family.towers else ""

    @cached_property
    def layers(self) -> range:
        """Unless told otherwise, the stages before the last take what is left over."""
        layers, pp = self.sizes.layers, self.options.pp
        each, left = divmod(layers, pp)
        if not (each or self.options.stage_layers):
            raise Error(f"{layers} layers cannot fill {pp} stages: choose a smaller pp.")
        even = [each + (pp - 1 - left <= stage < pp - 1) for stage in range(pp)]
        counts = self.options.stage_layers or even
        return stages(counts, pp, layers, "stage_layers")[self.position.pp_rank]

    def _declare(self) -> dict[str, Expr]:
        self._check()
        tensors = dict(self._ends())
        for layer in self.layers:
            block, place = f"{self.top}model.layers.{layer}.", Place(layer=layer)
            tensors |= {block + name: expr for name, expr in self._layer(place)}
        # Older releases have the tower on every stage.
        held = any(name.startswith("visual.") for name in self.held)
        if self.top and (self.position.pp_rank == 0 or held):
            tensors |= {f"visual.{name}": expr for name, expr in self._tower()}
        return tensors

    def _check(self) -> None:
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

    def _ends(self) -> NamedExprs:
        role, stage = self.architecture.tensor, self.position.pp_rank
        rows = -(-self.sizes.vocab // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        last = stage == self.options.pp - 1
        embedding = f"{self.top}model.embed_tokens.weight"
        # Some releases, and any with a draft model, keep it on other stages too.
        if stage == 0 or (last and self.architecture.tied) or embedding in self.held:
            yield embedding, self._cut(role("embedding").padded(rows), 0)
        if last or f"{self.top}model.norm.weight" in self.held:
            yield f"{self.top}model.norm.weight", role("final_norm")
        if last or f"{self.top}lm_head.weight" in self.held:
            yield f"{self.top}lm_head.weight", self._cut(role("head").padded(rows), 0)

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
            # Each rank then has tokens of its own.
            whole = min(options.ep, options.tp, options.replicas) > 1
            yield from self._mlp("mlp.shared_experts", place, "shared_", whole=whole)
        yield from self._experts(place)

    def _experts(self, place: Place) -> NamedExprs:
        options, position = self.options, self.position
        ranks, rank = (
            options.tp * options.replicas,
            position.dp_rank * options.tp + position.tp_rank,
        )
        own = range(self.sizes.experts)
        if options.ep > 1:
            each, left = divmod(len(own), ranks)
            own = own[rank * each + min(rank, left) :][: each + (rank < left)]
            ranks, rank = 1, 0

        def part(role: str, dim: int, expert: int) -> Expr:
            whole = self.architecture.tensor(f"expert_{role}", place._replace(expert=expert))
            return shard(whole, dim, ranks, rank)

        fused = [concat([part("gate", 0, each), part("up", 0, each)], 0) for each in own]
        yield EXPERTS + "w13_weight", stack(fused, 0)
        yield EXPERTS + "w2_weight", stack([part("down", 1, each) for each in own], 0)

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

    def _cut(self, whole: Expr, dim: int, role: str = "") -> Expr:
        """With more ranks than KV heads, neighbors share one."""
        tp = self.options.tp
        count = min(tp, self.sizes.kv_heads) if role in ("k", "v") else tp
        return shard(whole, dim, count, self.position.tp_rank * count // tp)
