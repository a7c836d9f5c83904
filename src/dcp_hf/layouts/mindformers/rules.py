"""This module declares MindFormers' tensors in terms of a family's roles."""

from functools import partial
from typing import NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.framework import ConversionSource, CopiedEntry
from dcp_hf.layouts.mindformers.options import GROUPED, INFERENCE, UNGROUPED
from dcp_hf.layouts.rank import NamedExprs
from dcp_hf.pieces import Expr, concat, stack

EXPERTS = "feed_forward.routed_experts.ffn."

_MLP = {"w1": "gate", "w2": "down", "w3": "up"}
_ROUTERS = {
    GROUPED: ("router_dense.weight", "topk_bias"),
    UNGROUPED: ("router.dense.weight", "router.router.topk_bias"),
    INFERENCE: ("router.dense.weight", "router.e_score_correction_bias"),
}
# Each MTP role has one module in training and another in inference.
_MTP = {
    "mtp_embedding_norm": ("mtp_hidden_fusers.{}.norm_emb", "enorm"),
    "mtp_hidden_norm": ("mtp_hidden_fusers.{}.norm", "hnorm"),
    "mtp_projection": ("mtp_hidden_fusers.{}.dense", "eh_proj"),
    "mtp_final_norm": ("mtp_norms.{}", "shared_head.norm"),
}
# Training keeps the tensors in fp32 that have one of these in their name.
_FP32 = ("norm", "router.dense", "router_dense", "topk_bias")


class _Halves(NamedTuple):
    """`_Halves` splits rows that come in groups into the first rows of each group and the rest."""

    first: Expr
    rest: Expr

    @classmethod
    def of(cls, rows: Expr, groups: int, first: int) -> "_Halves":
        grouped = rows.unflatten(0, (groups, -1))
        return cls(grouped.narrow(1, 0, first), grouped.narrow(1, first, grouped.shape[1] - first))

    def apart(self, *modules: str) -> NamedExprs:
        """Yields the halves as two matrices, under the names of two modules."""
        return zip(modules, (half.flatten(0, 1) for half in self), strict=True)

    def joined(self) -> Expr:
        """Returns one matrix in which each group has both of its halves again."""
        return concat(self, 1).flatten(0, 1)


class MindFormersRules:
    """This class declares the tensors of one variant.

    Layer numbers continue through the MTP layers, of which a checkpoint has all or none.
    """

    def __init__(self, source: ConversionSource, variant: str) -> None:
        self._source, self._variant, self._trains = source, variant, variant != INFERENCE
        self._sizes = sizes = source.sizes
        self._tensor = source.architecture.tensor
        has_mtp = any(map(source.architecture.mtp.holds, source.catalog.names))
        self.layers = sizes.layers + (sizes.mtp_layers if has_mtp else 0)
        if self._trains and not sizes.q_rank:
            raise Error(
                "config.json has no q_lora_rank, without which MindFormers cannot train the model: "
                f"only the {INFERENCE} variant can hold it."
            )
        if sizes.rope_dim % 2:
            raise Error("config.json gives an odd qk_rope_head_dim: correct the file.")

    def before_layers(self) -> dict[str, CopiedEntry]:
        """Returns the entry of the embedding."""
        return self._entries({"model.tok_embeddings.embedding_weight": self._tensor("embedding")})

    def after_layers(self) -> dict[str, CopiedEntry]:
        """Returns the entries of the final norm and the head."""
        norm, head = self._tensor("final_norm"), self._tensor("head")
        return self._entries({"model.norm_out.weight": norm, "lm_head.weight": head})

    def routed(self, layer: int) -> bool:
        return self._source.family.routed(self._sizes, layer)

    def layer(self, layer: int) -> dict[str, CopiedEntry]:
        """Returns the entries of a decoder layer or an MTP layer."""
        mtp_index, prefix = layer - self._sizes.layers, f"model.layers.{layer}."
        place = Place(layer=layer) if mtp_index < 0 else Place(layer=mtp_index, stack="mtp")
        tensors = {
            f"{prefix}attention_norm.weight": self._tensor("attention_norm", place),
            f"{prefix}ffn_norm.weight": self._tensor("mlp_norm", place),
            **{f"{prefix}attention.{name}.weight": expr for name, expr in self._attention(place)},
        }
        mlp = self._moe(place) if self.routed(layer) else self._mlp("feed_forward", "", place)
        tensors |= {prefix + name: expr for name, expr in mlp}
        return self._entries(
            tensors | (dict(self._mtp(mtp_index, prefix)) if mtp_index >= 0 else {})
        )

    def _entries(self, tensors: dict[str, Expr]) -> dict[str, CopiedEntry]:
        """Returns the entries for expressions, in fp32 where training needs that."""
        widened = _FP32 if self._trains else ()
        return {
            name: self._source.entry(
                expr, torch.float32 if any(w in name for w in widened) else None
            )
            for name, expr in tensors.items()
        }

    def _attention(self, place: Place) -> NamedExprs:
        sizes, tensor = self._sizes, partial(self._tensor, place=place)
        query = self._rotary(tensor("q_up" if sizes.q_rank else "q"), sizes.heads, sizes.nope_dim)
        latent = self._rotary(tensor("kv_down"), 1, sizes.kv_rank)
        if sizes.q_rank:
            yield from {"q2l_proj": tensor("q_down"), "lq_norm": tensor("q_norm")}.items()
        if self._trains:
            yield from query.apart("l2q_nope_proj", "l2q_pe_proj")
            yield from latent.apart("kv2l_latent_kv", "kv2l_k_pe")
        else:
            yield "l2q_proj" if sizes.q_rank else "q_proj", query.joined()
            yield "kv2l", latent.joined()
        keys_values = _Halves.of(tensor("kv_up"), sizes.heads, sizes.nope_dim)
        yield from keys_values.apart("lkv2kv_k_nope", "lkv2kv_v")
        yield from {"lkv_norm": tensor("kv_norm"), "wo": tensor("o")}.items()

    def _rotary(self, rows: Expr, groups: int, plain: int) -> _Halves:
        """Splits each group into its first `plain` rows and its rotary rows, in MindFormers' order.

        MindFormers pairs each rotary row with the one that is half a rotary width further on.
        """
        halves = _Halves.of(rows, groups, plain)
        if not self._sizes.rope_interleaved:
            return halves
        return halves._replace(rest=halves.rest.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2))

    def _mlp(self, module: str, kind: str, place: Place) -> NamedExprs:
        for name, role in _MLP.items():
            yield f"{module}.{name}.weight", self._tensor(kind + role, place)

    def _moe(self, place: Place) -> NamedExprs:
        for name, role in zip(_ROUTERS[self._variant], ("router", "router_bias"), strict=True):
            yield f"feed_forward.routed_experts.{name}", self._tensor(role, place)
        if self._sizes.shared_ffn:
            yield from self._mlp("feed_forward.shared_experts", "shared_", place)
        places = [place._replace(expert=expert) for expert in range(self._sizes.experts)]
        stacks = {
            name: stack([self._tensor(f"expert_{role}", one) for one in places], 0)
            for name, role in _MLP.items()
        }
        if self._variant != UNGROUPED:
            stacks = {name: one.transpose(1, 2) for name, one in stacks.items()}
        if self._variant == GROUPED:
            yield f"{EXPERTS}w1", concat([stacks["w1"], stacks["w3"]], 2)
            yield f"{EXPERTS}w2", stacks["w2"]
        else:
            yield from ((f"{EXPERTS}{name}.weight", one) for name, one in stacks.items())

    def _mtp(self, index: int, prefix: str) -> NamedExprs:
        for role, (training, inference) in _MTP.items():
            module = f"model.{training.format(index)}" if self._trains else prefix + inference
            yield f"{module}.weight", self._tensor(role, Place(layer=index, stack="mtp"))
        if self._trains:
            return
        # Training shares the model's own embedding and head. Inference wants copies.
        modules = {"tok_embeddings": "embedding", "shared_head.head": "head"}
        copies = self._source.architecture.mtp.copies_in(index)
        for (module, role), copy in zip(modules.items(), copies, strict=True):
            stored = copy in self._source.catalog.names
            expr = self._source.weight(copy) if stored else self._tensor(role)
            yield f"{prefix}{module}.weight", expr
