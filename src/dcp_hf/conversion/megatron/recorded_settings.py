"""This module turns the arguments that a Megatron run recorded into its model's settings.

If an argument is not recorded, the value in the source's `config.json` stands.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from dcp_hf.config_overrides.fields import overridden
from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.settings import comparison
from dcp_hf.layouts.megatron.settings.activations import TANH_GELU
from dcp_hf.layouts.megatron.settings.live import FIELDS, ComputeSettings
from dcp_hf.layouts.megatron.settings.rope import LLAMA3, Rope
from dcp_hf.layouts.megatron.settings.translation import translate

Arguments = Mapping[str, Any]

_ACTIVATIONS = {"swiglu": "silu", "quick_geglu": "quick_gelu", "squared_relu": "relu2"}
# This maps arguments to the settings that they give. They are never None in a run that used them.
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "rotary_base": "rotary_base",
    "rotary_percent": "rotary_percent",
    # MindSpeed and ms-swift have this one too, and prefer it.
    "partial_rotary_factor": "rotary_percent",
    "moe_router_topk": "moe_router_topk",
}
# This setting is the JSON text of a RoPE scaling that is recorded in transformers' spelling.
_HF_SCALING = "rope_scaling in config.json"
_LOAD_REMEDY = "Load the checkpoint into its model, and save that with HFWriter."
# This is Gemma 3's base for its sliding-window layers, for which megatron-core has no setting.
_LOCAL_BASE = "rope_local_base_freq"
# This is a `rotary_base` among ms-swift's overrides. A scaled RoPE follows it only with
# transformers 4.
SWIFT_BASE = "rotary_base of ms-swift"
_MAX_LAYERS = 10_000
# A recorded value of the wrong type or size raises one of these where it is used.
_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError, AttributeError)
_YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim")
_YARN_DEFAULTS = {
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_correction_range_round_to_int": True,
}

# A recorded config may name these functions as its activation, by the last part of their path.
_FUNCTIONS = {
    **{name: name for name in ("silu", "gelu", "quick_gelu", "relu", "mish", "sigmoid", "tanh")},
    **dict.fromkeys(("fast_gelu", "openai_gelu"), TANH_GELU),
    "erf_gelu": "gelu",
    "squared_relu": "relu2",
}
# These model classes and layer specs build megatron-core's own modules and no others.
_STOCK_MODELS = (
    *("GPTModelProvider", "MLAModelProvider"),
    *("GPTModelConfig", "BridgeGPTModelConfig", "BridgeGPTMLAModelConfig"),
)
_STOCK_SPECS = (
    *("default_layer_spec", "transformer_engine_layer_spec", "local_layer_spec"),
    *("get_gpt_decoder_block_spec", "get_deepseek_decoder_block_spec"),
)


def as_arguments(fields: Arguments) -> dict[str, Any]:
    """Returns the fields of a model's config, spelled as Megatron-LM's arguments."""
    arguments = dict(fields)
    names = {"seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor"}
    if type(fields.get("rope_scaling")) is bool:
        names["rope_scaling"] = "use_rope_scaling"
    if not fields.get("multi_latent_attention"):
        names |= {f"yarn_{name}": name for name in _YARN}
        arguments = {name: value for name, value in arguments.items() if name not in _YARN}
    arguments |= {new: arguments[old] for old, new in names.items() if old in arguments}
    if "activation_func" in fields:
        arguments["activation_func"] = _FUNCTIONS.get(_stock_name(fields["activation_func"]))
    if "_target_" in fields:
        spec = fields.get("transformer_layer_spec")
        stock = _stock_name(fields) in _STOCK_MODELS and (
            spec is None or _stock_name(spec) in _STOCK_SPECS
        )
        arguments["spec"] = None if stock else "its own"
        if _stock_name(spec) == "ernie45_decoder_block_spec":
            # Its router transforms the logits so that Megatron's sigmoid gives ERNIE's softmax.
            arguments["moe_router_score_function"] = "softmax"
    return arguments | (_gemma3(fields) if "interleaved_attn_pattern" in fields else {})


def _gemma3(fields: Arguments) -> dict[str, Any]:
    """Returns the fields to which Megatron-Bridge's Gemma 3 gives a meaning of its own."""
    try:
        (local, base), pattern = fields["rotary_base"], fields["interleaved_attn_pattern"]
        if isinstance(pattern[0], str):
            windowed = [int(kind == "sliding_attention") for kind in pattern]
        else:
            layers = range(min(fields["num_layers"], _MAX_LAYERS))
            windowed = [int(layer % sum(pattern) < pattern[0]) for layer in layers]
        return {
            "rotary_base": base,
            _LOCAL_BASE: local,
            "rotary_seq_len_interpolation_factor": fields["rope_scaling_factor"],
            "window_size": (fields["window_size"] - 1, 0),
            "window_attn_skip_freq": windowed,
        }
    except _MALFORMED as cause:
        raise Error(
            f"run_config.yaml does not describe Gemma 3 as Megatron-Bridge does ({cause}). "
            f"{_LOAD_REMEDY}"
        ) from None


def yarn_arguments(arguments: Arguments) -> dict[str, Any]:
    """Returns the arguments for YaRN, which Megatron-LM leaves out of its `run_config.yaml`."""
    return _picked(arguments, *_YARN, *_YARN_DEFAULTS)


def _stock_name(recorded: Any) -> str:
    """Returns the name of a recorded class or function, if it is Megatron's or torch's."""
    target = recorded.get("_target_") if type(recorded) is dict else None
    known = type(target) is str and target.startswith(("megatron.", "torch."))
    return str(target).rpartition(".")[2] if known else ""


def megatron_settings(arguments: Arguments, *, hybrid: bool) -> ComputeSettings:
    """Returns the settings from Megatron-LM's arguments.

    Most arguments have the names of `TransformerConfig`'s fields.
    """
    names = [name for part in FIELDS.values() for name in part if name != "activation_func"]
    names += ["qk_l2_norm", "mrope_section", _LOCAL_BASE, SWIFT_BASE]
    values = _common_settings(arguments) | _picked(arguments, *names)
    if (activation := arguments.get("activation_func")) in list(_FUNCTIONS.values()):
        values["activation_func"] = activation
    if arguments.get("multi_latent_attention"):
        values.pop("softmax_scale", None)
    if type(scaling := arguments.get("rope_scaling")) is dict and scaling:
        # ms-swift takes the scaling as transformers spells it, and then ignores Megatron's own.
        values[_HF_SCALING] = _as_json(scaling)
    else:
        values |= _positions(arguments)
    # Only a run that names no layer spec of its own is known to have had megatron-core's modules.
    stock = arguments.get("spec", True) in (None, ["local"])
    if "spec" in arguments and not stock:
        # Its own layers may have supplied what the arguments leave unset.
        values = {
            name: value for name, value in values.items() if value not in (None, False, "none")
        }
    parts = ["router", "window", "mlp", "mamba"] + ["rope"] * (_HF_SCALING not in values)
    return ComputeSettings.of(values, parts * stock, hybrid=hybrid)


def _positions(arguments: Arguments) -> dict[str, Any]:
    """Returns the kind of position embedding and its scaling, from Megatron-LM's own arguments."""
    values: dict[str, Any] = {}
    kind = arguments.get("position_embedding_type")
    kind = "rope" if arguments.get("use_rotary_position_embeddings") else kind
    if arguments.get("multi_latent_attention"):
        values |= _picked(arguments, *_YARN, "beta_fast", "beta_slow")
        values |= _picked(arguments, "original_max_position_embeddings")
        values |= (
            {"rope_type": arguments["rope_type"] or "yarn"} if "rope_type" in arguments else {}
        )
    elif kind == "yarn":
        values |= {f"yarn_{name}": value for name, value in _picked(arguments, *_YARN).items()}
        for name, value in _picked(arguments, *_YARN_DEFAULTS).items():
            values[name] = _YARN_DEFAULTS[name] if value is None else value
        values["position_embedding_type"] = kind
    elif kind:
        values |= {"position_embedding_type": kind, "yarn_rotary_scaling_factor": None}
        # If a config still has these, Megatron applies YaRN's factor to any RoPE.
        values |= _picked(arguments, *(f"yarn_{name}" for name in _YARN))
    # Latent attention ignores Llama 3's scaling, and has an original length of its own.
    if "use_rope_scaling" in arguments and not arguments.get("multi_latent_attention"):
        values |= {"rope_scaling": arguments["use_rope_scaling"], **LLAMA3}
        values |= _picked(arguments, "rope_scaling_factor")
    if "rotary_seq_len_interpolation_factor" in arguments:
        values["seq_len_interpolation_factor"] = arguments["rotary_seq_len_interpolation_factor"]
    return values


def mindspeed_settings(arguments: Arguments) -> ComputeSettings:
    """Returns the settings from MindSpeed's arguments.

    Its own arguments for routing and windows are left out, since their meaning varies by release.
    """
    values = _common_settings(arguments)
    if factor := arguments.get("moe_router_topk_scaling_factor"):
        values["moe_router_topk_scaling_factor"] = factor
    kind = arguments.get("rope_scaling_type", "unrecorded")
    if kind == "llama3":
        values |= {"rope_scaling": True, **_picked(arguments, "rope_scaling_factor", *LLAMA3)}
    elif kind == "yarn":
        latent = arguments.get("multi_latent_attention") or arguments.get(
            "multi_head_latent_attention"
        )
        prefix = "" if latent else "yarn_"
        values["rope_type" if latent else "position_embedding_type"] = "yarn"
        for name in ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow"):
            if value := arguments.get(f"rope_scaling_{name}"):
                values[prefix + ("rotary_scaling_factor" if name == "factor" else name)] = value
    elif kind not in (None, "unrecorded") or arguments.get("dynamic_factor") not in (None, 0, 1):
        # Frequencies that are not known match only a source whose own RoPE type is unknown to us
        # too.
        values |= {"inv_freq": (), "position_embedding_type": "rope", "rope_type": "rope"}
    elif (
        kind is None
        and not arguments.get("use_rope_scaling")
        and arguments.get("rope_type") != "yarn"
    ):
        values |= {"rope_scaling": False, "position_embedding_type": "rope", "rope_type": "rope"}
        values |= {"yarn_rotary_scaling_factor": None, "rotary_scaling_factor": None}
    return ComputeSettings.of(values)


def recorded_config(
    config: Mapping[str, Any], settings: ComputeSettings, where: object
) -> dict[str, Any]:
    """Returns the source's config with the recorded settings, and raises if it cannot hold them."""
    if not settings.values:
        return dict(config)
    numbers = (n for _, v in settings.values for n in (v if isinstance(v, tuple) else (v,)))
    try:
        if not all(math.isfinite(n) for n in numbers if isinstance(n, float)):
            raise ValueError("a number is not finite")
        if scaling := dict(settings.values).get(_HF_SCALING):
            config = overridden(config, {"rope_scaling": json.loads(scaling)})
        if (local := dict(settings.values).get(_LOCAL_BASE)) and local != _local_base(config):
            config = overridden(config, {_LOCAL_BASE: float(local)})
        if base := dict(settings.values).get(SWIFT_BASE):
            _check_swift_base(config, base)
        return comparison.describe_model(config, [settings], {})
    except Error as error:
        raise Error(f"The arguments in {where} do not fit the source. {error}") from None
    except _MALFORMED as cause:
        raise Error(
            f"The arguments in {where} are not such as Megatron records ({cause}). {_LOAD_REMEDY}"
        ) from None


def _check_swift_base(config: Mapping[str, Any], base: float) -> None:
    """Raises if it is unclear whether an ms-swift run used its own RoPE base or the config's."""
    rope = Rope.of(translate(config).values)
    if rope.scaling and rope.base != base:
        raise Error(
            f"megatron_extra_kwargs has rotary_base {base}, which ms-swift ignores for a scaled "
            "RoPE with transformers 5 and follows with transformers 4. If the run followed it, "
            f"give source=HFReader(path, config={{'rope_theta': {base}}}). Otherwise export it "
            "with ms-swift."
        )


def _local_base(config: Mapping[str, Any]) -> Any:
    """Returns the config's RoPE base for sliding-window layers, if it has one."""
    text = translate(config).config
    sliding = (text.get("rope_parameters") or {}).get("sliding_attention") or {}
    return sliding.get("rope_theta") or text.get(_LOCAL_BASE)


def _common_settings(arguments: Arguments) -> dict[str, Any]:
    """Returns the settings whose arguments are the same in Megatron-LM and in MindSpeed."""
    values = {new: arguments[old] for old, new in _RENAMED.items() if arguments.get(old)}
    for flag, name in _ACTIVATIONS.items():
        values |= {"activation_func": name} if arguments.get(flag) else {}
    lengths = [arguments.get(name) for name in ("max_position_embeddings", "seq_length")]
    if longest := max((length for length in lengths if type(length) is int), default=0):
        values["max_sequence_length"] = longest
    return values


def _as_json(scaling: dict[Any, Any]) -> str:
    try:
        return json.dumps(scaling, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise Error(
            f"The checkpoint's recorded rope_scaling is not plain data. {_LOAD_REMEDY}"
        ) from None


def _picked(arguments: Arguments, *names: str) -> dict[str, Any]:
    """Returns those of the named arguments that are recorded."""
    return {name: arguments[name] for name in names if name in arguments}
