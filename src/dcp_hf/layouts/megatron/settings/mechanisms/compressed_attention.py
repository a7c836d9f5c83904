"""This module has the settings of compressed attention.

Its layers have two RoPEs between them: a plain one where they only have a window, and one that YaRN
may scale where they also compress. Neither scales queries or keys.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.settings.mechanisms.mechanism import Fields, Mechanism, Values, common
from dcp_hf.layouts.megatron.settings.rope import Rope
from dcp_hf.model_config import Config

if TYPE_CHECKING:
    from dcp_hf.layouts.megatron.settings.translation import Translation

_ORIGINAL = "original_max_position_embeddings"
# These are the config's fields for the RoPE of compressors, with that module's names for them.
_OF_COMPRESSORS = {
    "csa_compress_rotary_base": "rotary_base",
    "rotary_scaling_factor": "scaling_factor",
    **{name: name for name in (_ORIGINAL, "beta_fast", "beta_slow")},
}
_PLAIN = ("csa_window_size", "attention_latent_norm_epsilon")
# mcore-bridge rotates queries and the window's keys with RoPEs of its own, which it keeps
# in these modules of the model.
_TABLES = {"main": "rotary_pos_emb", "compress": "compress_rotary_pos_emb"}


def _ratios(model: "Translation") -> list[int]:
    """Returns how many tokens each layer pools into one key, and 0 where it pools none."""
    family, sizes = model.family, model.sizes
    assert family.layer_sizes, "the rate differs by layer"
    return [family.layer_sizes(sizes, layer)["compress_rate"] for layer in range(sizes.layers)]


def _ropes(config: Config) -> tuple[Config, Config]:
    """Returns the settings of the plain RoPE, and those of the layers that compress."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(stated, dict):
        raise Error(f"config.json's RoPE settings are {stated!r}, no object: correct the file.")
    if all(isinstance(stated.get(kind), dict) for kind in _TABLES):
        return stated["main"], stated["compress"]
    return {}, {"attention_factor": 1, **stated, "rope_theta": config["compress_rope_theta"]}


def _kind(rope: Config) -> Any:
    return rope.get("rope_type") or rope.get("type") or "default"


def _translate(model: "Translation") -> None:
    sizes, (main, compress) = model.sizes, _ropes(model.config)
    scaled = _kind(compress) == "yarn"
    longest = model.arguments["max_sequence_length"]
    original = model.number(_ORIGINAL, compress) or longest
    factor = (model.number("factor", compress) or longest / original) if scaled else 1.0
    model.arguments |= {
        "position_embedding_type": "rope",
        "rotary_base": model.number("rope_theta", main),
    }
    model.fields |= {
        "experimental_attention_variant": "dsv4_hybrid",
        "csa_compress_ratios": _ratios(model),
        "csa_window_size": model.number("sliding_window"),
        "output_projection_groups": sizes.o_groups,
        "output_projection_lora_rank": sizes.o_rank,
        "dsa_indexer_n_heads": sizes.index_heads,
        "dsa_indexer_head_dim": sizes.index_dim,
        "dsa_indexer_topk": model.number("index_topk"),
        "dsa_indexer_loss_coeff": 0.0,
        # megatron-core's default needs cuDNN's kernels and FlashMLA, even to make the config.
        "dsa_kernel_backend": "none",
        "rope_type": "rope",
        "rotary_base": model.arguments["rotary_base"],
        "csa_compress_rotary_base": model.number("rope_theta", compress),
        "rotary_scaling_factor": factor,
        _ORIGINAL: original,
        "beta_fast": model.number("beta_fast", compress) or 32.0,
        "beta_slow": model.number("beta_slow", compress) or 1.0,
    }
    model.implied["attention_latent_norm_epsilon"] = model.fields["layernorm_epsilon"]


def _lacking(model: "Translation") -> Iterator[str]:
    main, compress = _ropes(model.config)
    scaled = model.fields["rotary_scaling_factor"] != 1
    if _kind(main) != "default" or _kind(compress) not in ("default", "yarn"):
        yield f"its RoPE scalings are {_kind(main)} and {_kind(compress)}"
    elif scaled and (compress.get("attention_factor") != 1 or not compress.get("truncate", True)):
        yield "its YaRN has another attention_factor than 1, or does not truncate"
    if (share := model.number("partial_rotary_factor", compress)) and (
        int(share * model.sizes.head_dim) != model.sizes.rope_dim
    ):
        yield "its two RoPEs differ in their partial_rotary_factor"
    for ratio, roles in zip(_ratios(model), model.attention, strict=True):
        if ratio not in (0, usual := 4 if "compress_index_q" in roles else 128):
            yield f"it compresses {ratio} tokens into a key where Megatron would {usual}"
            return


def _read(layers: Sequence[Any], model: Any) -> Fields:
    found = {
        "csa_window_size": common(each.core_attention.window_size for each in layers),
        **{
            name: common(getattr(each.config, name) for each in layers)
            for name in ("dsa_indexer_topk", "attention_latent_norm_epsilon")
        },
    }
    compressors = (each.core_attention.compressor for each in layers)
    ropes = [each.rotary_pos_emb for each in compressors if each is not None]
    for name, attribute in _OF_COMPRESSORS.items() if ropes else ():
        found[name] = getattr(ropes[0], attribute)
    if hasattr(model, _TABLES["compress"]):
        tables = {kind: getattr(model, name).inv_freq for kind, name in _TABLES.items()}
        exact = {kind: t for kind, t in tables.items() if not t.is_meta and t.element_size() >= 4}
        return found | {f"{kind} inv_freq": table.tolist() for kind, table in exact.items()}
    names = ("rotary_base", "rotary_percent", *_OF_COMPRESSORS)
    return {name: getattr(layers[0].config, name) for name in names} | found


def _canonical(values: Values) -> Fields:
    if "csa_compress_ratios" not in values:
        return {}
    width = int(values["qk_pos_emb_head_dim"] * min(values.get("rotary_percent") or 1, 1))
    main = Rope(values["rotary_base"], width, {}, table=values.get("main inv_freq"))
    yarn = {name: values[name] for name in (*_OF_COMPRESSORS, "qk_pos_emb_head_dim")}
    compress = Rope.of(
        {**yarn, "rope_type": "yarn", "rotary_base": values["csa_compress_rotary_base"]}
    )._replace(amplitude=1.0)
    return {
        **{name: values[name] for name in (*_PLAIN, "dsa_indexer_topk")},
        "main RoPE": main,
        "compressed RoPE": compress,
        "RoPE beside compressors": compress._replace(table=values.get("compress inv_freq")),
    }


def _proposals(form: Values, model: "Translation") -> Iterator[Fields]:
    stated = _canonical(model.values)
    keys = {"sliding_window": "csa_window_size", "index_topk": "dsa_indexer_topk"}
    fields = {key: form[name] for key, name in keys.items() if form[name] != stated[name]}
    if not all(type(value) is int for value in fields.values()):
        return
    yield fields
    main, compress = form["main RoPE"], form["compressed RoPE"]
    bases = {"rope_theta": float(main.base), "compress_rope_theta": float(compress.base)}
    yield fields | bases | {"rope_scaling": dict(compress.scaling) or None}


MECHANISM = Mechanism(
    "compress_kv",
    ("self_attention",),
    "linear_o_group_proj",
    ("csa_window_size", "csa_compress_rotary_base"),
    _translate,
    _read,
    _canonical,
    _proposals,
    _lacking,
)
