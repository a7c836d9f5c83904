"""The keys of a stock `GPTModel`'s sharded state dict, from a family's roles."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.families import Architecture, Family, Place
from dcp_hf.layouts.megatron.arrangements import RowOrder
from dcp_hf.layouts.megatron.rules import EMBEDDING, FINAL_NORM, HEAD
from dcp_hf.layouts.megatron.settings.draft import Draft
from dcp_hf.layouts.megatron.settings.layers import add_biases
from dcp_hf.layouts.megatron.torch_dist.options import ENGINE, INDEXER_ORDERS, DistOptions
from dcp_hf.pieces import Shape

_STATE = "_extra_state"
_ATTENTION = "self_attention."
_INDEXER = _ATTENTION + "core_attention.indexer."
_EXPERTS = "mlp.experts.experts."
_DELTA_PARTS = ("query", "key", "value", "z", "beta", "alpha")

# By the first of the roles that each one fuses.
_LINEAR = {
    "q": _ATTENTION + "linear_qkv.",
    "o": _ATTENTION + "linear_proj.",
    "q_down": _ATTENTION + "linear_q_down_proj.",
    "q_up": _ATTENTION + "linear_q_up_proj.",
    "kv_down": _ATTENTION + "linear_kv_down_proj.",
    "kv_up": _ATTENTION + "linear_kv_up_proj.",
    "index_q": _INDEXER + "linear_wq_b.",
    "index_k": _INDEXER + "linear_wk.",
    "index_weights": _INDEXER + "linear_weights_proj.",
    "delta_out": _ATTENTION + "out_proj.",
    "gate": "mlp.linear_fc1.",
    "down": "mlp.linear_fc2.",
    "shared_gate": "mlp.shared_experts.linear_fc1.",
    "shared_down": "mlp.shared_experts.linear_fc2.",
    "expert_gate": _EXPERTS + "linear_fc1.",
    "expert_down": _EXPERTS + "linear_fc2.",
}
_NORMS = {
    "attention_norm": "input_layernorm.",
    "mlp_norm": "pre_mlp_layernorm.",
    "post_attention_norm": "post_self_attn_layernorm.",
    "post_mlp_norm": "post_mlp_layernorm.",
    "q_norm": _ATTENTION + "q_layernorm.",
    "k_norm": _ATTENTION + "k_layernorm.",
    "kv_norm": _ATTENTION + "kv_layernorm.",
    "index_norm": _INDEXER + "k_norm.",
    "delta_norm": _ATTENTION + "out_norm.",
}
_OTHERS = {
    "sinks": [_ATTENTION + "core_attention.softmax_offset"],
    "delta_q": [
        _ATTENTION + f"in_proj.{end}" for end in (_STATE, *map("weight.{}".format, _DELTA_PARTS))
    ],
    "conv_q": [f"{_ATTENTION}conv1d.weight.{part}" for part in _DELTA_PARTS[:3]],
    "delta_decay": [_ATTENTION + "A_log"],
    "delta_step": [_ATTENTION + "dt_bias"],
    "router_bias": ["mlp.router.expert_bias"],
    "shared_router": ["mlp.shared_experts.gate_weight"],
}


class Key(NamedTuple):
    """The tensor with the global name `name` lies at `start` along the leading axes of `key`."""

    key: str
    name: str
    start: Shape = ()
    axes: Shape = ()

    @property
    def is_object(self) -> bool:
        """A module's extra state holds no weight, but the loader insists on it."""
        return self.key.endswith(_STATE)

    @property
    def unique(self) -> str:
        """What an object is stored under."""
        index, axes = (".".join(map(str, each)) for each in (self.start, self.axes))
        return f"{self.key}/shard_{index or 0}_{axes or 1}"


class Keys:
    def __init__(self, architecture: Architecture, options: DistOptions, mtp_layers: int) -> None:
        self._draft = draft = Draft(architecture)
        self._tied, self._mtp_layers = architecture.tied, mtp_layers
        self._engine = options.transformer_impl == ENGINE
        # From 0.19 the indexer is given the normalized query, so its norm is a module again.
        self._folds_latent = self._engine and options.indexer_rope in (None, "last")
        self._routed = draft.by_layer(draft.family.routed)
        self._biased = draft.family.biased(draft.sizes)
        # For these families Megatron-Bridge and ms-swift list the layers in `moe_layer_freq`, and
        # Megatron then numbers them even if they are all alike.
        listed = "dense_layers" in draft.family.sizes
        differ = len(set(self._routed)) > 1 or "delta_q" in draft.roles
        self.numbered = options.non_homogeneous_layers or listed or differ

    def check_stock(self) -> None:
        """Otherwise the keys are only what a layer spec might call the tensors."""
        draft = self._draft
        if gaps := list(self._gaps()):
            heading = (
                f"Stock megatron-core has no modules for this {draft.family.name} model, so its "
                "keys depend on your layer spec. Load it into your model with HFReader instead:"
            )
            raise Error(listing(heading, gaps))
        if not self._engine and draft.roles & {"delta_q", "index_q"}:
            raise Error(
                f"megatron-core builds a {draft.family.name} model's attention only with "
                "Transformer Engine: leave transformer_impl out."
            )

    def __iter__(self) -> Iterator[Key]:
        layers = self._draft.sizes.layers
        yield Key(EMBEDDING, EMBEDDING)
        for layer in range(layers):
            block = f"decoder.layers.{layer}."
            stacked = Key("decoder.layers.", block, (layer,), (layers,))
            yield from self._layer(Key(block, block) if self.numbered else stacked, layer)
        # Wherever Transformer Engine is installed, the last norm may be its, whatever the spec.
        names = [FINAL_NORM, FINAL_NORM.replace("weight", _STATE), *([] if self._tied else [HEAD])]
        yield from (Key(name, name) for name in names)
        for layer in range(self._mtp_layers):
            block = f"mtp.layers.{layer}."
            for module in ("enorm", "hnorm", "eh_proj", "final_layernorm"):
                ends = ["weight", *[_STATE] * (self._engine or module == "eh_proj")]
                yield from (Key(name, name) for name in (f"{block}{module}.{e}" for e in ends))
            block += "transformer_layer."
            yield from self._layer(Key(block, block), layers - 1)

    def _layer(self, block: Key, layer: int) -> Iterator[Key]:
        of_experts = []
        for name in self._names(layer):
            if name.startswith(_EXPERTS):
                of_experts.append(name)
            else:
                yield Key(block.key + name, block.name + name, block.start, block.axes)
        count = self._draft.sizes.experts if of_experts else 0
        for expert in range(count):
            for name in of_experts:
                own = block.name + name.replace(_EXPERTS, f"{_EXPERTS}{expert}.")
                yield Key(block.key + name, own, (*block.start, expert), (*block.axes, count))

    def _names(self, layer: int) -> Iterator[str]:
        draft, routed = self._draft, self._routed[layer]
        experts = ("router", "expert_gate", "expert_down")
        mlp = (*experts, *draft.family.beside_experts(draft.sizes)) if routed else ("gate", "down")
        folded = self._folded(layer)
        linear = _LINEAR | ({"q": _ATTENTION + "linear_q_proj."} if draft.latent else {})
        for role in (*draft.family.norms, *draft.attention[layer], *mlp):
            ends = ["weight", *["bias"] * (role in self._biased)]
            if role in folded:
                yield from (f"{folded[role]}layer_norm_{end}" for end in ends)
            elif role in _NORMS:
                yield from (_NORMS[role] + end for end in (*ends, *[_STATE] * self._engine))
            elif role in linear:
                yield from (linear[role] + end for end in (*ends, _STATE))
            elif role == "router":
                yield from (f"mlp.router.{end}" for end in ends)
            yield from _OTHERS.get(role, ())
            if role == "sinks" and self._engine:
                yield f"{_ATTENTION}core_attention.{_STATE}"

    def _folded(self, layer: int) -> dict[str, str]:
        """The norms that are keyed as part of the next linear layer."""
        latent, folded = self._draft.latent, {}
        if not latent:
            delta = "delta_q" in self._draft.attention[layer]
            folded["attention_norm"] = _ATTENTION + "in_proj." if delta else _LINEAR["q"]
        elif self._folds_latent:
            folded |= {"q_norm": _LINEAR["q_up"], "kv_norm": _LINEAR["kv_up"]}
        # The local spec takes a dense layer's keys from Transformer Engine's, even for experts.
        if not (self._routed[layer] if self._engine else latent):
            folded["mlp_norm"] = _LINEAR["gate"]
        return folded

    def _gaps(self) -> Iterator[str]:
        draft, family, sizes = self._draft, self._draft.family, self._draft.sizes
        if len(family.norms) > 2:
            yield "it has more than two norms in a layer"
        if "k_norm" in draft.roles and family.roles["q_norm"].shape(sizes) != (sizes.head_dim,):
            yield "its query and key norms span all heads"
        if len({"index_q" in roles for roles in draft.attention}) > 1:
            yield "some of its layers reuse another layer's indexer"
        steered = any(self._routed) and "router_bias" in family.beside_experts(sizes)
        if steered and draft.config.get("scoring_func") != "sigmoid":
            yield "its router adds a bias to softmax scores"
        add_biases(draft)
        yield from (gap.text for gap in draft.gaps)


def mtp_layers_in(architecture: Architecture, names: Container[str]) -> int:
    """By the tensors, since some configs count layers that are absent, and some count none."""
    count = 0
    while True:
        name = architecture.name("attention_norm", Place(layer=count, stack="mtp"))
        place = architecture.place_of(name)
        if name not in names or not place or place.stack != "mtp":
            return count
        count += 1


def stock_row_order(family: Family, indexer_rope: str | None) -> RowOrder:
    if "index_q" in family.roles and indexer_rope is None:
        raise Error(
            "Releases of megatron-core order an indexer's rows differently. Give indexer_rope: "
            "'last' up to 0.18; after that 'first', or 'first-interleaved' if the model sets "
            "dsa_indexer_rope_interleaved."
        )
    if "index_q" not in family.roles and indexer_rope is not None:
        raise Error(f"A {family.name} model has no indexer: leave indexer_rope out.")
    return RowOrder(False, False, INDEXER_ORDERS.get(indexer_rope or ""))
