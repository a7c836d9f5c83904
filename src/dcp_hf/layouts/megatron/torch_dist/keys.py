"""This module lists the keys of a stock model's sharded state dict, from a family's roles."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.families import Architecture, Family, Place
from dcp_hf.families.family import MLP
from dcp_hf.layouts.megatron import hybrid
from dcp_hf.layouts.megatron.arrangements import RowOrder
from dcp_hf.layouts.megatron.modules import hyper_connections, qwen4
from dcp_hf.layouts.megatron.modules.gpt import MTP_LAYER
from dcp_hf.layouts.megatron.modules.rule import EXPERTS, Rule
from dcp_hf.layouts.megatron.rules import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    MODEL_RULES,
    STOCK_RULES,
    layer_rules,
)
from dcp_hf.layouts.megatron.settings.by_layer import lacking_in_stock
from dcp_hf.layouts.megatron.settings.translation import SEPARATE_SCORES, Translation
from dcp_hf.layouts.megatron.torch_dist.options import (
    INDEXER_ORDERS,
    TRANSFORMER_ENGINE,
    DistOptions,
)
from dcp_hf.pieces import Shape

_EXTRA_STATE = "_extra_state"

# A layer may have several pools of experts, each in a module of its own.
_OF_EXPERTS = EXPERTS.removeprefix("mlp")


class ShardedKey(NamedTuple):
    """A `ShardedKey` says where a `torch_dist` checkpoint has the tensor with this global name.

    Megatron stacks layers and experts under one `key`. The stack's leading dimensions have the
    sizes `axes`, and the tensor is at the index `start` in them.
    """

    key: str
    name: str
    start: Shape = ()
    axes: Shape = ()

    @property
    def is_object(self) -> bool:
        """Whether this is a module's extra state, which holds no weight but must be present."""
        return self.key.endswith(_EXTRA_STATE)

    @property
    def unique(self) -> str:
        """The key under which an object is stored."""
        index, axes = (".".join(map(str, numbers)) for numbers in (self.start, self.axes))
        return f"{self.key}/shard_{index or 0}_{axes or 1}"


class ShardedKeys:
    """A `ShardedKeys` iterates over the keys that megatron-core's own layer specs give a model."""

    def __init__(self, architecture: Architecture, options: DistOptions, mtp_layers: int) -> None:
        self._model = model = Translation(architecture)
        self._tied, self._mtp_layers = architecture.tied, mtp_layers
        self._mtp_span = architecture.mtp_span
        self._rules = layer_rules(model.family.roles, latent=model.latent)
        self._uses_te = options.transformer_impl == TRANSFORMER_ENGINE
        # From 0.19 the indexer is given the normalized query, so that norm is a module again.
        self._folds_latent_norms = self._uses_te and options.indexer_rope in (None, "last")
        self._folds_latent_norms &= not model.hybrid
        self._routed = model.by_layer(model.family.routed)
        self._biased = model.family.biased(model.sizes)
        # For families that start with dense layers, Megatron-Bridge and ms-swift list the layers
        # in `moe_layer_freq`. Megatron then numbers them, even if they are all alike.
        listed = "dense_layers" in model.family.sizes
        differ = len(set(self._routed)) > 1 or "delta_q" in model.roles
        # Whether each layer has keys of its own, and is not part of a stack.
        self.numbered = options.non_homogeneous_layers or listed or differ or model.hybrid

    def check_stock(self) -> None:
        """Raises unless megatron-core can build the model. The keys would be guesses otherwise."""
        model = self._model
        if reasons := list(self._missing_modules()):
            heading = (
                f"Stock megatron-core has no modules for this {model.family.name} model, so its "
                "keys depend on your layer spec. Load it into your model with HFReader instead:"
            )
            raise Error(listing(heading, reasons))
        if not self._uses_te and (model.hybrid or model.roles & {"delta_q", "index_q"}):
            raise Error(
                f"megatron-core builds a {model.family.name} model's layers only with "
                "Transformer Engine: leave transformer_impl out."
            )

    def __iter__(self) -> Iterator[ShardedKey]:
        keys = self._gpt_keys()
        if not self._model.hybrid:
            return keys
        if not self._model.paired:
            return (k._replace(key=hybrid.unpaired_key(k.key, self._mtp_span)) for k in keys)
        wrapped = any("hyper_connection." in name for name in self._names_in_layer(0))
        return (k._replace(key=hybrid.paired_key(k.key, wrapped=wrapped)) for k in keys)

    def _gpt_keys(self) -> Iterator[ShardedKey]:
        """Yields the keys with the checkpoint's layer numbers, as a `GPTModel` spells them."""
        layers = self._model.sizes.layers
        yield ShardedKey(EMBEDDING, EMBEDDING)
        for layer in range(layers):
            prefix = f"decoder.layers.{layer}."
            stacked = ShardedKey("decoder.layers.", prefix, (layer,), (layers,))
            yield from self._layer(ShardedKey(prefix, prefix) if self.numbered else stacked, layer)
        # If Transformer Engine is installed, the final norm may be its class whatever the spec.
        names = [FINAL_NORM, FINAL_NORM.replace("weight", _EXTRA_STATE)]
        names += (rule.name for rule in self._usable(hyper_connections.MODEL))
        beside = self._model.family.beside_layers(self._model.sizes)
        others = (rule for rule in self._usable(MODEL_RULES) if rule.roles[0] in beside)
        names = list(dict.fromkeys((*names, *(rule.name.format("weight") for rule in others))))
        # Only a `GPTModel` drops this from its sharded state dict.
        names += [HEAD.replace("weight", _EXTRA_STATE)] * self._model.hybrid
        yield from (ShardedKey(name, name) for name in (*names, *(() if self._tied else [HEAD])))
        span = self._mtp_span
        for first in range(0, self._mtp_layers * span, span):
            for rule in self._around_mtp():
                prefix = f"mtp.layers.{first + (span - 1) * ('mtp_final_norm' in rule.roles)}."
                names = [prefix + name for name in self._names_in_module(rule, ["weight"])]
                yield from (ShardedKey(name, name) for name in names)
            inner = "mtp_model_layer" if self._model.hybrid else "transformer_layer"
            for layer in range(first, first + span):
                prefix = f"mtp.layers.{layer}.{inner}."
                like_last = self._model.family.mtp_like_last and not self._model.hybrid
                like = layers - 1 if like_last else layers + layer
                yield from self._layer(ShardedKey(prefix, prefix), like)

    def _usable(self, rules: Sequence[Rule]) -> list[Rule]:
        return [rule for rule in rules if self._model.family.roles.keys() >= set(rule.required)]

    def _around_mtp(self) -> Sequence[Rule]:
        """Returns the modules that an MTP layer has around its decoder layer."""
        if self._model.family.roles.keys().isdisjoint(("attention_mix", "attention_write")):
            return MTP_LAYER
        norms = (rule for rule in MTP_LAYER if rule.is_norm)
        mixes = self._usable((*hyper_connections.MTP_LAYER, *qwen4.MTP_LAYER))
        return [*norms, *(rule for rule in mixes if not rule.is_norm)]

    def _layer(self, prefix: ShardedKey, layer: int) -> Iterator[ShardedKey]:
        """Yields the keys under `prefix` of a layer that has the modules of the layer `layer`."""
        key, global_name, start, axes = prefix
        expert_names = []
        for name in self._names_in_layer(layer):
            if _OF_EXPERTS in name:
                expert_names.append(name)
            else:
                yield ShardedKey(key + name, global_name + name, start, axes)
        count = self._model.sizes.experts if expert_names else 0
        for expert in range(count):
            for name in expert_names:
                numbered = global_name + name.replace(_OF_EXPERTS, f"{_OF_EXPERTS}{expert}.")
                yield ShardedKey(key + name, numbered, (*start, expert), (*axes, count))

    def _names_in_layer(self, layer: int) -> Iterator[str]:
        folded = self._folded_norms(layer)
        for role in self._first_roles(layer):
            params = ["weight", "bias"] if role in self._biased else ["weight"]
            if role in folded:
                yield from map(folded[role].folded_norm_name.format, params)
            elif role in self._rules:
                yield from self._names_in_module(self._rules[role], params)

    def _first_roles(self, layer: int) -> list[str]:
        """Returns a layer's roles, with only the first of those that one module fuses."""
        roles = self._model.family.layer_roles(self._model.sizes, layer)
        rules = (self._rules[role] for role in roles if role in self._rules)
        # `linear_qkv` also holds the queries' gates, if there are any.
        fused = {"q_gate", *(role for rule in rules for role in rule.roles[1:])}
        return [role for role in roles if role not in fused]

    def _names_in_module(self, rule: Rule, params: Sequence[str]) -> Iterator[str]:
        if rule.sections:
            for name in map(rule.name.format, params):
                yield from (f"{name}.{section}" for section in rule.sections)
        else:
            yield from dict.fromkeys(map(rule.name.format, params))
        if rule.extra_state == "always" or (self._uses_te and rule.extra_state != "never"):
            yield f"{rule.name.rpartition('.')[0]}.{_EXTRA_STATE}"

    def _folded_norms(self, layer: int) -> dict[str, Rule]:
        """Returns the norms that are keyed as part of the next linear layer, with that layer."""
        family, sizes, latent = self._model.family, self._model.sizes, self._model.latent
        roles = [*family.attention(sizes, layer)] if self._folds_latent_norms or not latent else []
        # The local spec takes a dense layer's keys from Transformer Engine's, even for experts.
        if not (family.routed(sizes, layer) if self._uses_te else latent):
            roles += MLP
        rules = (self._rules[role] for role in roles if role in self._rules)
        return {rule.folded_norm: rule for rule in rules if rule.folded_norm}

    def _missing_modules(self) -> Iterator[str]:
        """Describes each feature of the model for which megatron-core has no module."""
        model, family, sizes = self._model, self._model.family, self._model.sizes
        if len([role for role in family.norms if role.endswith("norm")]) > 2:
            yield "it has more than two norms in a layer"
        elif "post_attention_norm" in family.norms:
            yield "its norms follow its attention and its MLP"
        if "k_norm" in model.roles and family.roles["q_norm"].shape(sizes) != (sizes.head_dim,):
            yield "its query and key norms span all heads"
        if model.shares_indexers:
            yield "some of its layers reuse another layer's indexer"
        has_router_bias = any(self._routed) and "router_bias" in family.beside_experts(sizes)
        if has_router_bias and model.config.get("scoring_func") not in SEPARATE_SCORES:
            yield "its router adds a bias to softmax scores"
        if any({"q", "mamba_x"} <= set(roles) for roles in model.attention):
            yield "its layers have attention and a Mamba mixer side by side"
        roles = {role for layer in range(sizes.layers) for role in self._first_roles(layer)}
        if lacking := sorted(role for role in roles if self._rules.get(role) not in STOCK_RULES):
            yield f"its layers have weights for {', '.join(lacking)}"
        yield from (text for text, _ in lacking_in_stock(model))
        model.add_biases()
        yield from (mismatch.text for mismatch in model.mismatches)


def mtp_layers_in(architecture: Architecture, names: Container[str]) -> int:
    """Counts the stored MTP layers. Some configs count layers that are absent, and some none.

    If the model has hyper-connections, so do megatron-core's MTP layers, and only such ones count.
    """
    family, count = architecture.family, 0
    role = "attention_mix" if "attention_mix" in family.roles else family.norms[0]
    while True:
        first = count * architecture.mtp_span
        name = architecture.name(role, Place(layer=first, stack="mtp"))
        place = architecture.place_of(name)
        if name not in names or not place or place.stack != "mtp":
            return count
        count += 1


def stock_row_order(family: Family, indexer_rope: str | None) -> RowOrder:
    """Returns the row order of megatron-core's own modules, given the option `indexer_rope`."""
    # A pooled indexer has no rotary rows.
    rotates = "index_q" in family.roles and "index_pool_gate" not in family.roles
    if rotates and indexer_rope is None:
        raise Error(
            "Releases of megatron-core order an indexer's rows differently. Give indexer_rope: "
            "'last' up to 0.18; after that 'first', or 'first-interleaved' if the model sets "
            "dsa_indexer_rope_interleaved."
        )
    if "index_q" not in family.roles and indexer_rope is not None:
        raise Error(f"A {family.name} model has no indexer: leave indexer_rope out.")
    return RowOrder(False, False, INDEXER_ORDERS.get(indexer_rope or ""))
