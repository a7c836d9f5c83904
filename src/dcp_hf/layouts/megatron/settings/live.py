"""This module reads those settings of a Megatron model that change its logits but no shape.

A setting is read only where *stock* code applies it, which means megatron-core's or Transformer
Engine's. Nothing shows what a caller's own module computes, so its settings are not compared.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dcp_hf.layouts.megatron.rules import EXTENDING
from dcp_hf.layouts.megatron.settings import activations, added_fields, mamba, rope
from dcp_hf.layouts.megatron.settings.live_layers import LayerSettings, read_layers
from dcp_hf.layouts.megatron.settings.mechanisms import MECHANISMS
from dcp_hf.layouts.megatron.settings.rope import LLAMA3

STOCK_PACKAGES = ("megatron.core.", "transformer_engine.")
# These fields of `TransformerConfig` decide what each component of a model computes.
FIELDS = {
    "norm": ("layernorm_epsilon",),
    "mlp": (
        *("activation_func", "glu_linear_offset", "activation_func_clamp_value"),
        *("activation_func_tanh_clamp_scale", "bias_activation_fusion"),
    ),
    "router": (
        *("moe_router_topk", "moe_router_score_function", "moe_router_pre_softmax"),
        *("moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_group_topk"),
        *("moe_apply_probs_on_input", "moe_router_load_balancing_type", "moe_shortcut_connection"),
    ),
    "window": ("window_size", "window_attn_skip_freq"),
    "softmax": ("softmax_scale", "softmax_type", "attn_logit_softcapping", "dsa_indexer_topk"),
    "rotated": ("no_rope_freq",),
    "mamba": mamba.FIELDS,
    **{name: mechanism.fields for name, mechanism in MECHANISMS.items()},
    "scales": ("use_mup", "mup_embedding_mult", "mup_output_mult"),
}
_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow")
_ROPE_METHODS = ("forward", "get_emb", "get_freqs_non_repeated")


@dataclass(frozen=True)
class ComputeSettings:
    """A `ComputeSettings` is what is known of how a model computes.

    A setting that is left out follows config.json.
    """

    # The settings, under megatron-core's names.
    values: tuple[tuple[str, Any], ...]
    # The components that run only stock code, and so lack whatever that cannot express.
    stock: tuple[str, ...] = ()
    # The components for which this pipeline stage has no module, though another stage may.
    absent: tuple[str, ...] = ()
    # The settings of each layer that has its own.
    layers: tuple[LayerSettings, ...] = ()

    @classmethod
    def of(
        cls,
        values: Mapping[str, Any],
        stock: Iterable[str] = (),
        absent: Iterable[str] = (),
        *,
        hybrid: bool = False,
    ) -> "ComputeSettings":
        """Keeps the values that are plain data, in a form that can be hashed and pickled."""
        flat = {k: tuple(v) if isinstance(v, list | tuple) else v for k, v in values.items()}
        if hybrid and flat:
            # These count the layers as a `HybridModel` does.
            flat["hybrid"] = tuple(name for name in ("window_size", "no_rope_freq") if name in flat)
        plain = sorted((name, value) for name, value in flat.items() if _is_plain(value))
        return cls(tuple(plain), tuple(sorted(stock)), tuple(sorted(absent)))


def read_settings(config: Any, models: Sequence[Any], *, hybrid: bool) -> ComputeSettings:
    """Reads the settings of the language model's chunks, or of the config if there are none."""
    reader = _SettingsReader(config)
    reader.values |= added_fields.read(config)
    if models:
        reader.read(models)
    else:
        for component in FIELDS:
            reader.take(component)
    if callable(function := reader.values.pop("activation_func", None)):
        name = activations.name_of(function)
        reader.values |= {"activation_func": name} if name else {}
    layers = () if hybrid else tuple(read_layers(models, _is_stock))
    if not (layers or hybrid) and "rotated" in reader.stock - reader.absent:
        reader.stock.add("layers")
    settings = ComputeSettings.of(reader.values, reader.stock, reader.absent, hybrid=hybrid)
    return replace(settings, layers=layers)


class _SettingsReader:
    """A `_SettingsReader` collects `ComputeSettings` as it walks through a model's modules."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.values: dict[str, Any] = {}
        self.stock: set[str] = set()
        self.absent: set[str] = set()

    def take(self, component: str) -> None:
        """Takes a component's fields from the config."""
        names = FIELDS.get(component, ())
        self.values |= {n: getattr(self.config, n) for n in names if hasattr(self.config, n)}

    def read(self, models: Sequence[Any]) -> None:
        decoders = _children(models, "decoder")
        layers = [layer for each in _children(decoders, "layers") for layer in each]
        layers += _children(layers, "inner_layer")
        mixers, mlps = _children(layers, "self_attention"), _children(layers, "mlp")
        # A bridge may hold megatron-core's MoE layer within a module of its own.
        mlps += _children(mlps, "native", "text_moe_layer")
        attentions = [each for each in mixers if _children([each], "core_attention")]
        if type(length := getattr(models[0], "max_sequence_length", None)) is int:
            self.values["max_sequence_length"] = length
        self.take("scales")
        self._read_norms(
            *_children(decoders, "final_layernorm", "final_norm"),
            *_children(layers, "input_layernorm", "pre_mlp_layernorm", "norm"),
            *_children(attentions, "linear_qkv"),
            # A model with gated residual streams has no other norm that shows its epsilon.
            *_children(mixers, "out_norm"),
            *_children(_children(attentions, "indexer"), "q_layernorm"),
            *_children(mlps, "linear_fc1"),
        )
        self._read_mamba(_children(layers, "mixer", "mamba_mixer"))
        dense = _children(mlps, "experts") + [m for m in mlps if _children([m], "linear_fc1")]
        self._take_if_stock("mlp", dense, "forward")
        moes = [each for each in mlps if _runs_stock(each, "forward")]
        methods = ("forward", "routing", "gating")
        if routers := self._take_if_stock("router", _children(moes, "router"), *methods):
            self.values["moe_router_score_function"] = routers[0].score_function
        # A subclass that chooses experts in its own way still chooses this many.
        for router in list(filter(_derives_from_stock, _children(moes, "router")))[:1]:
            self.values |= {"moe_router_topk": router.topk} if hasattr(router, "topk") else {}
        if running := self._take_if_stock("rotated", attentions, "forward"):
            self._read_l2_norms(running)
            # Only an indexer needs the normalized query outside of `linear_q_up_proj`.
            projections = _children(running, "linear_q_up_proj")
            if any(hasattr(each, "layer_norm_weight") for each in projections):
                self.stock.add("indexer")
        self._read_attention(attentions)
        self._read_rope(models[0], attentions, [*models, *decoders, *layers, *attentions])
        for name, mechanism in MECHANISMS.items():
            found = filter(_derives_from_stock, mechanism.modules(layers))
            if modules := list(found):
                self.values |= mechanism.read(modules, models[0])
                self.stock |= {name} if all(_is_stock(m, "forward") for m in modules) else set()
            else:
                self.absent.add(name)

    def _take_if_stock(self, component: str, modules: Sequence[Any], *methods: str) -> list[Any]:
        """Takes a component's fields, unless all of its modules are the caller's own.

        Returns the modules whose `methods` are stock.
        """
        running = [each for each in modules if _runs_stock(each, *methods)]
        if running or not modules:
            self.take(component)
        if not modules:
            self.absent.add(component)
        if len(running) == len(modules) and not any(map(_is_hooked, modules)):
            self.stock.add(component)
        return running

    def _read_norms(self, *modules: Any) -> None:
        epsilons = {eps for each in modules if type(eps := vars(each).get("eps")) is float}
        if epsilons:
            self.values["layernorm_epsilon"] = _single(sorted(epsilons))
        elif not modules:
            self._take_if_stock("norm", modules)

    def _read_mamba(self, mixers: Sequence[Any]) -> None:
        norms = _children(self._take_if_stock("mamba", mixers, "forward"), "norm")
        if epsilons := {eps for each in norms if type(eps := vars(each).get("eps")) is float}:
            self.values[mamba.EPSILON] = _single(sorted(epsilons))

    def _read_l2_norms(self, attentions: Sequence[Any]) -> None:
        """Reads whether queries have an L2 norm. The layer spec decides that, not the config."""
        skipped, seen = getattr(self.config, "no_rope_freq", None) or (), set()
        for attention in attentions:
            norms = _children([attention], "q_layernorm")
            if _is_hooked(attention) or not all(_runs_stock(n, "forward") for n in norms):
                return
            normed = any(type(norm).__name__ == "L2Norm" for norm in norms)
            if not any(skipped[attention.layer_number - 1 : attention.layer_number]):
                seen.add(normed)
            elif normed:
                self.values["qk_l2_norm without RoPE"] = True
        if seen:
            self.values["qk_l2_norm"] = _single(sorted(seen))

    def _read_attention(self, attentions: Sequence[Any]) -> None:
        """Reads the sliding window and the softmax's settings."""
        all_cores = _children(attentions, "core_attention")
        cores = [each for each in all_cores if _derives_from_stock(each)]
        if all_cores and not cores:
            return
        self.take("window")
        self.take("softmax")
        if not all_cores:
            self.absent |= {"window", "softmax"}
        elif scales := {_softmax_scale(each) for each in cores} - {None}:
            # mcore-bridge's Muse Glimmer applies a part of the scale to its queries.
            factor = getattr(attentions[0], "qk_scale_factor", 1)
            self.values["softmax_scale"] = _single(sorted(factor * s for s in scales if s))
        elif self.config.multi_latent_attention:
            self.values["softmax_scale"] = getattr(attentions[0], "softmax_scale", None)

        # Attention that gives each layer a config of its own has chosen the windows itself.
        configs = [getattr(each, "config", self.config) for each in cores]
        overridden = any(
            getattr(each, "window_size", None) != self.config.window_size for each in configs
        )
        if all(_runs_stock(each, "forward") and not _is_hooked(each) for each in all_cores):
            self.stock.add("window")
        else:
            # The caller's code may supply what the config leaves unset.
            overridden |= not self.config.window_size
            if self.config.softmax_scale is None:
                self.values.pop("softmax_scale", None)
        for name in FIELDS["window"] if overridden else ():
            self.values.pop(name, None)
            self.stock.discard("window")

    def _read_rope(self, model: Any, attentions: Sequence[Any], callers: Sequence[Any]) -> None:
        """Reads RoPE's settings. `callers` are the modules that could change how it applies."""
        config, latent = self.config, bool(self.config.multi_latent_attention)
        modules = _children(attentions if latent else [model], "rotary_pos_emb")
        if not latent and _children(attentions, "rotary_pos_emb"):
            return  # Each layer has its own, which `read_layers` reads.
        if not attentions:
            self.absent.add("rope")
        untouched = all(
            _runs_stock(each, "forward", "_preprocess") and not _is_hooked(each) for each in callers
        )
        if not modules:
            if untouched and not latent and hasattr(model, "position_embedding_type"):
                self.values["position_embedding_type"] = model.position_embedding_type
                self.stock.add("rope")
            return
        module = modules[0]
        if not _runs_stock(module, *_ROPE_METHODS) or _is_hooked(module):
            return
        prefix, kind = ("", "rope_type") if latent else ("yarn_", "position_embedding_type")
        head = config.qk_pos_emb_head_dim if latent else config.kv_channels
        if hasattr(module, "inv_freq_extra"):
            self.values |= {prefix + name: getattr(module, name) for name in _YARN}
            rounds = bool(module.correction_range_round_to_int)
            self.values |= {
                kind: "yarn",
                "rotary_base": module.rotary_base,
                "rotary_dim": 2 * len(module.inv_freq_extra),
                f"{prefix}rotary_scaling_factor": module.scaling_factor,
                f"{prefix}correction_range_round_to_int": rounds,
            }
        elif self._read_table(module, config if latent else model, head):
            self.values[kind] = "rope"
            factor = getattr(config, f"{prefix}rotary_scaling_factor", None)
            self.values[f"{prefix}rotary_scaling_factor"] = factor
        else:
            # Whoever replaced the table may also supply YaRN's factor on queries and keys.
            self.values |= {kind: "rope"} if "inv_freq" in self.values else {}
            return
        for name in ("mscale", "mscale_all_dim"):
            self.values[prefix + name] = getattr(module if latent else config, prefix + name, None)
        if getattr(model, "position_embedding_type", None) == "mrope":
            self.values["mrope_section"] = getattr(model, "mrope_section", None)
        methods = (getattr(module, name) for name in _ROPE_METHODS if hasattr(module, name))
        if untouched and all(_is_from(method, STOCK_PACKAGES) for method in methods):
            self.stock.add("rope")

    def _read_table(self, module: Any, holder: Any, head: int) -> bool:
        """Reads RoPE's frequencies, and returns whether megatron-core can have made them."""
        table, base = getattr(module, "inv_freq", None), getattr(holder, "rotary_base", None)
        width = int(head * min(getattr(holder, "rotary_percent", 1.0), 1.0))
        stretch = getattr(module, "seq_len_interpolation_factor", None) or 1
        if not isinstance(table, torch.Tensor) or table.ndim != 1:
            return False
        if table.is_meta or table.element_size() < 4:
            self.values |= {"rotary_base": base, "rotary_dim": width} if base else {}
            return False
        found = rope.arguments_of(frequencies := table.tolist(), base, width)
        self.values["seq_len_interpolation_factor"] = stretch * (
            found.pop("stretch") if found else 1
        )
        self.values |= found | LLAMA3 if found else {"inv_freq": frequencies}
        return found is not None


def _softmax_scale(core: Any) -> float | None:
    """Returns the factor on the attention scores, or None if the module does not show it."""
    scale = getattr(core, "softmax_scale", None)
    # With `apply_query_key_layer_scaling`, the softmax undoes a division by the layer's number.
    undone = getattr(getattr(core, "scale_mask_softmax", None), "scale", None) or 1
    return float(f"{scale * undone:.12g}") if isinstance(scale, float) else None


def _children(modules: Iterable[Any], *names: str) -> list[Any]:
    """Returns the submodules with these names, of all of `modules`."""
    # Wrappers such as PEFT's forward attributes to the module that they wrap.
    found = (getattr(each, name, None) for each in modules for name in names)
    return [each for each in found if isinstance(each, torch.nn.Module)]


def _single(values: Sequence[Any]) -> Any:
    """Returns the value that all layers share, or else a tuple, which no config can match."""
    return values[0] if len(values) == 1 else tuple(values)


def _runs_stock(module: Any, *methods: str) -> bool:
    """Tells whether neither a subclass nor the instance replaces any of these methods."""
    for name in methods:
        owner = next((kind for kind in type(module).__mro__ if name in vars(kind)), None)
        if name in vars(module) or not (owner is None or _follows_settings(owner)):
            return False
    return True


def _is_stock(module: Any, method: str) -> bool:
    return _runs_stock(module, method) and not _is_hooked(module)


def _derives_from_stock(module: Any) -> bool:
    kinds = type(module).__mro__
    return any(_follows_settings(kind) and "forward" in vars(kind) for kind in kinds)


def _follows_settings(kind: type) -> bool:
    """Tells whether a class is stock, or is a bridge's that only adds to stock code."""
    package = kind.__module__.partition(".")[0]
    return _is_from(kind, STOCK_PACKAGES) or f"{package}.{kind.__name__}" in EXTENDING


def _is_hooked(module: Any) -> bool:
    """Tells whether the module has a forward hook of the caller's own."""
    # Megatron's DDP and torch's FSDP put hooks on every module, which change no result.
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(
        _is_from(hook, ("megatron.", "torch.", "dcp_hf.", *STOCK_PACKAGES)) for hook in hooks
    )


def _is_from(code: Any, packages: tuple[str, ...]) -> bool:
    return str(getattr(code, "__module__", "")).startswith(packages)


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(each is None or type(each) in (bool, int, float, str) for each in items)
