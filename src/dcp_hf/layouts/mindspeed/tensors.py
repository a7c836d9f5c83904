"""This module declares a MindSpeed rank's parameters in terms of a family's roles.

An option that changes a name need not be given for a live model or a file, whose names show it.
"""

import re
from collections.abc import Sequence

from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.megatron import arrangements
from dcp_hf.layouts.megatron.arrangements import RoleTensors, RowOrder
from dcp_hf.layouts.megatron.rules import EMBEDDING, FINAL_NORM, HEAD
from dcp_hf.layouts.mindspeed.options import MindSpeedOptions
from dcp_hf.layouts.options import stages
from dcp_hf.layouts.rank import FrameworkRank, NamedExprs, check_family, check_heads, prefixed
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.pieces import Expr, concat, stack

_TESTED_FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl"),
    *("deepseek_v2", "deepseek_v3", "kimi_k2"),
)
_RENAMED = [
    (re.compile(pattern), name)
    for pattern, name in (
        (r"^(?:module\.)+|\bbase_model\.model\.|\bbase_layer\.", ""),
        (r"\.linear_(q|kv)b\.", r".linear_\1_up_proj."),
    )
]
_CHUNK = re.compile(r"(?:model)?([0-9]{1,4})")
_MTP_NORMS = {"enorm": "mtp_embedding_norm", "hnorm": "mtp_hidden_norm"}


class MindSpeedRank(FrameworkRank):
    """This class declares the parameters of one rank of a MindSpeed model."""

    name, options_class, axes = "mindspeed", MindSpeedOptions, ("tp_rank", "pp_rank", "ep_rank")
    options: MindSpeedOptions

    @staticmethod
    def tensor_name(key: str) -> str | None:
        key = unwrapped(key)
        for pattern, name in _RENAMED:
            key = pattern.sub(name, key)
        return None if key.endswith(("_extra_state", ".inv_freq")) else key

    @staticmethod
    def chunk(options: MindSpeedOptions, outer: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
        if options.vpp == 1:
            return outer, ""
        if not (match := _CHUNK.fullmatch(outer[-1]) if outer else None):
            raise Error('With vpp, give each chunk its own dict: {"model0": ..., "model1": ...}.')
        return outer[:-1], f"model{int(match[1])}."

    def _declare(self) -> dict[str, Expr]:
        self._check()
        options, tensors = self.options, dict[str, Expr]()
        blocks = options.blocks(self.sizes.layers)
        # Beside a tower, the language model starts and ends with its layers.
        has_tower = bool(self.architecture.family.towers)
        first, *_, last = [n for n, block in enumerate(blocks) if block or not has_tower] * 2
        for chunk in range(options.vpp):
            top = f"model{chunk}." * (options.vpp > 1) + "text_decoder." * has_tower
            number = options.block(self.coordinates.pp_rank, chunk)
            for local, layer in blocks[number].items():
                block = self._layer(Place(layer=layer), layer)
                tensors.update(prefixed(f"{top}decoder.layers.{local}.", block))
            tensors.update(self._outside_layers(top, first=number == first, last=number == last))
        if has_tower:
            tensors.update(prefixed("image_encoder.", self._tower()))
        return tensors

    def _check(self) -> None:
        """Raises if MindSpeed cannot build the model with these options."""
        family, sizes, options = self.architecture.family, self.sizes, self.options
        check_family(self.name, self.architecture, _TESTED_FAMILIES)
        check_heads(sizes.heads, options.tp)
        if "kv_up" not in family.roles:
            check_heads(sizes.kv_heads, options.tp, "KV heads")
        if family.towers and options.vpp > 1:
            raise Error("MindSpeed has no virtual stages beside a vision tower: leave vpp out.")
        if options.tower_layers and not family.towers:
            raise Error(f"A {family.name} model has no vision tower: leave tower_layers out.")
        if "router" not in family.roles:
            if options.ep > 1:
                raise Error(f"ep is {options.ep}, but the model has no experts: leave it out.")
        elif options.tp > 1 and options.moe_tp_extend_ep is None:
            raise Error(
                "Say whether the model is built with moe_tp_extend_ep: a rank's grouped experts "
                "have the same shapes with and without it."
            )

    def _has(self, part: str) -> bool:
        """Returns whether any name of the live or saved model contains `part`."""
        return any(part in name for name in self.live_shapes)

    def _outside_layers(self, top: str, *, first: bool, last: bool) -> NamedExprs:
        """Yields the embedding, final norm, head and MTP layers, on the stages that have them."""
        tensor, tp, vocab = self.architecture.tensor, self.options.tp, self.sizes.vocab
        has_mtp = last and (self.options.mtp or self._has("mtp.layers."))

        def padded(name: str, role: str) -> tuple[str, Expr]:
            shape = self.live_shapes.get(top + name)
            rows = self.options.padded_vocab or (shape[0] * tp if shape else -(-vocab // tp) * tp)
            if rows < vocab:
                raise Error(
                    f"{name} would have {rows} rows on {tp} ranks, and the vocabulary has {vocab}: "
                    "check tp and padded_vocab."
                )
            return top + name, self._shard(tensor(role).padded(rows), 0)

        if first or has_mtp:
            yield padded(EMBEDDING, "embedding")
        if not last:
            return
        # With MTP, the last norm moves out of the decoder.
        moved = top + FINAL_NORM.removeprefix("decoder.")
        is_moved = moved in self.live_shapes if self.live_shapes else has_mtp
        yield moved if is_moved else top + FINAL_NORM, tensor("final_norm")
        if self.live_shapes or not (self.architecture.tied and first):
            yield padded(HEAD, "head")
        yield from prefixed(top + "mtp.", self._mtp()) if has_mtp else ()

    def _mtp(self) -> NamedExprs:
        sizes, tensor = self.sizes, self.architecture.tensor
        if not sizes.mtp_layers:
            raise Error("config.json gives no MTP layers: leave mtp out, and build none.")
        for layer in range(sizes.mtp_layers):
            block, place = f"layers.{layer}.", Place(layer=layer, stack="mtp")
            for module, role in _MTP_NORMS.items():
                yield f"{block}{module}.weight", tensor(role, place)
            yield block + "eh_proj.weight", self._shard(tensor("mtp_projection", place), 0)
            yield from prefixed(block + "transformer_layer.", self._layer(place, sizes.layers - 1))
            yield f"final_layernorms.{layer}.weight", tensor("mtp_final_norm", place)

    def _layer(self, place: Place, like: int) -> NamedExprs:
        """Yields the tensors of a layer that is built as the decoder's layer `like` is."""
        family, sizes, tensor = self.architecture.family, self.sizes, self.architecture.tensor
        yield "input_layernorm.weight", tensor("attention_norm", place)
        roles = family.attention(sizes, like)
        attention = (
            self._latent_attention(place)
            if "kv_up" in roles
            else self._grouped_attention(place, roles)
        )
        yield from prefixed("self_attention.", attention)
        yield from self._module("self_attention.linear_proj", place, 1, "o")
        yield "pre_mlp_layernorm.weight", tensor("mlp_norm", place)
        if not family.routed(sizes, like):
            yield from self._mlp("mlp", place, "")
            return
        yield "mlp.router.weight", tensor("router", place)
        if "router_bias" in (beside := family.beside_experts(sizes)):
            yield "mlp.router.expert_bias", tensor("router_bias", place)
        if "shared_up" in beside:
            yield from self._mlp("mlp.shared_experts", place, "shared_")
        yield from prefixed("mlp.experts.", self._experts(place))

    def _grouped_attention(self, place: Place, roles: Sequence[str]) -> NamedExprs:
        """Yields the input projection and norms of grouped-query attention."""
        for param in self.params("q"):
            fused = arrangements.by_query_group(self._parts(place, param), ("q", "k", "v"))
            yield f"linear_qkv.{param}", self._shard(fused, 0)
        for kind in "qk" if "q_norm" in roles else ():
            yield f"{kind}_layernorm.weight", self.architecture.tensor(f"{kind}_norm", place)

    def _latent_attention(self, place: Place) -> NamedExprs:
        """Yields the input projections and norms of multi-head latent attention."""
        sizes, parts = self.sizes, self._parts(place)
        for param in self.params("kv_down"):
            of_param = self._parts(place, param)
            query = (
                of_param["q_down"] if sizes.q_rank else arrangements.latent_query(of_param, ["q"])
            )
            keys = arrangements.latent_key(of_param, ["kv_down"])
            yield f"linear_qkv.{param}", concat([query, keys], 0)
        if sizes.q_rank:
            yield "q_layernorm.weight", parts["q_norm"]
            rows = arrangements.latent_query(parts, ["q_up"])
            yield from self._up_projection(rows, "q_up_proj", "qk_nope", "qk_rope")
        older = self._has(".self_attention.k_layernorm.")
        yield "k_layernorm.weight" if older else "kv_layernorm.weight", parts["kv_norm"]
        yield from self._up_projection(parts["kv_up"], "kv_up_proj", "kv_nope", "v")

    def _up_projection(self, rows: Expr, whole: str, first: str, rest: str) -> NamedExprs:
        """Yields an up-projection of latent attention, which is either whole or split in two.

        If it is split, the module `first` has each head's rows without RoPE, and `rest` the others.
        """
        halves, nope_dim = {whole: rows}, self.sizes.nope_dim
        if self.options.mla_mm_split or self._has(".linear_kv_nope."):
            heads = rows.unflatten(0, (self.sizes.heads, -1))
            spans = {first: (0, nope_dim), rest: (nope_dim, heads.shape[1] - nope_dim)}
            halves = {name: heads.narrow(1, *span).flatten(0, 1) for name, span in spans.items()}
        return ((f"linear_{name}.weight", self._shard(half, 0)) for name, half in halves.items())

    def _experts(self, place: Place) -> NamedExprs:
        """Yields this rank's experts, joined for a grouped GEMM or else one by one."""
        options, coordinates, experts = self.options, self.coordinates, self.sizes.experts
        groups, group, ranks, rank = (
            options.ep,
            coordinates.ep_rank,
            options.tp,
            coordinates.tp_rank,
        )
        if options.moe_tp_extend_ep:
            groups, group, ranks, rank = groups * ranks, group * ranks + rank, 1, 0
        if experts % groups:
            raise Error(
                f"{experts} experts cannot be spread over {groups} ranks: choose another ep."
            )
        local_experts = range(group * experts // groups, (group + 1) * experts // groups)
        pairs = [self._expert(place, expert, ranks, rank) for expert in local_experts]
        if options.moe_grouped_gemm or self._has(".experts.weight1"):
            # The kernel views each as a stack of [in, out] matrices again, so the rows of weight1
            # mean nothing by themselves.
            gate_up, down = (stack(part, 0).transpose(1, 2) for part in zip(*pairs, strict=True))
            yield "weight1", gate_up.reshape([self.sizes.hidden, -1])
            yield "weight2", down.flatten(0, 1)
            return
        for local, pair in enumerate(pairs):
            for number, weight in enumerate(pair, 1):
                yield f"local_experts.{local}.linear_fc{number}.weight", weight

    def _tower(self) -> NamedExprs:
        sizes, options, outside = self.sizes, self.options, Place(stack="tower")
        check_heads(sizes.tower_heads, options.tp, "vision heads")
        counts = options.tower_layers or [sizes.tower_layers, *[0] * (options.pp - 1)]
        layers = stages(counts, options.pp, sizes.tower_layers, "tower_layers")[
            self.coordinates.pp_rank
        ]
        if 0 in layers:
            yield from self._module("encoder.patch_embed.proj", outside, None, "tower_patches")
        for local, layer in enumerate(layers):
            block = self._tower_layer(outside._replace(layer=layer))
            yield from prefixed(f"encoder.blocks.layers.{local}.", block)
        if sizes.tower_layers - 1 in layers:
            yield from self._module("projector.layernorm", outside, None, "tower_final_norm")
            yield from self._module("projector.encoder.linear_fc1", outside, 0, "merger_in")
            yield from self._module("projector.encoder.linear_fc2", outside, 1, "merger_out")

    def _tower_layer(self, place: Place) -> NamedExprs:
        yield from self._module("input_layernorm", place, None, "tower_attention_norm")
        by_head = arrangements.grouped_by("tower_heads")
        for param in self.params("tower_q"):
            fused = by_head(self._parts(place, param), ("tower_q", "tower_k", "tower_v"))
            yield f"self_attention.linear_qkv.{param}", self._shard(fused, 0)
        yield from self._module("self_attention.linear_proj", place, 1, "tower_o")
        yield from self._module("pre_mlp_layernorm", place, None, "tower_mlp_norm")
        yield from self._mlp("mlp", place, "tower_")

    def _mlp(self, module: str, place: Place, kind: str) -> NamedExprs:
        yield from self._module(f"{module}.linear_fc1", place, 0, kind + "gate", kind + "up")
        yield from self._module(f"{module}.linear_fc2", place, 1, kind + "down")

    def _parts(self, place: Place, param: str = "weight") -> RoleTensors:
        return RoleTensors(self.architecture, place._replace(param=param), RowOrder())
