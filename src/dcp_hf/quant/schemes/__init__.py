"""The formats, and where a checkpoint says which one it has."""

from collections.abc import Collection, Mapping
from typing import Any

from dcp_hf.catalog import Catalog
from dcp_hf.quant.schemes.compressed import CompressedTensors
from dcp_hf.quant.schemes.fp8 import Fp8, Undeclared
from dcp_hf.quant.schemes.gptq import Awq, Gptq
from dcp_hf.quant.schemes.modelopt import ModelOpt
from dcp_hf.quant.schemes.mxfp4 import Mxfp4
from dcp_hf.quant.schemes.scheme import Refused, Scheme, Unsupported

SCHEMES: dict[str, type[Scheme]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "gptq": Gptq,
    "awq": Awq,
}
KEY = "quantization_config"
_KEYS = (KEY, "compression_config")
# Older exports have their settings in a file of their own: its method, and a name that shows it.
SIDE_FILES = {
    "hf_quant_config.json": ("modelopt", ".weight_scale"),
    "quantize_config.json": ("gptq", ".qweight"),
    "quant_config.json": ("awq", ".qweight"),
}


def scheme_of(catalog: Catalog) -> Scheme:
    settings = settings_in(catalog.config) or _side_settings(catalog)
    if not settings:
        stacks = (n.removesuffix("_blocks") for n in catalog.names if n.endswith("_proj_blocks"))
        mxfp4 = any(f"{stack}_scales" in catalog.names for stack in stacks)
        return Mxfp4({"quant_method": "mxfp4"}) if mxfp4 else Undeclared({})
    settings = settings if isinstance(settings, dict) else {"quant_method": settings}
    modelopt = "quant_algo" in settings or "quantization" in settings
    method = settings.get("quant_method", "modelopt" if modelopt else None)
    try:
        if (scheme := SCHEMES.get(str(method).lower())) is None:
            raise Refused(f"the method {method!r}")
        found = scheme({**settings, "quant_method": method})
        found.check(catalog.names)
        return found
    except Refused as cause:
        return Unsupported(settings, f"config.json describes a checkpoint quantized with {cause}")


def settings_in(config: Mapping[str, Any]) -> object:
    """A multimodal model may have them in its text model's config."""
    text = config.get("text_config")
    places = [config, *([text] if isinstance(text, dict) else [])]
    return next((place[key] for place in places for key in _KEYS if place.get(key)), None)


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: unquantized(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def with_settings_of(config: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with the settings of `other`, each where `other` has it if that place is left."""
    merged = {**config, **{key: other[key] for key in _KEYS if other.get(key)}}
    if isinstance(theirs := other.get("text_config"), dict):
        if not isinstance(text := config.get("text_config"), dict):
            return with_settings_of(merged, theirs)
        merged["text_config"] = with_settings_of(text, theirs)
    return merged


def weight_of(name: str) -> str:
    """The weight that a tensor of this name would be part of, in any format; else the name."""
    splits = (scheme.split(name) for scheme in SCHEMES.values())
    return next(filter(None, splits), (name,))[0] if name.endswith(_SUFFIXES) else name


def weights_among(names: Collection[str]) -> list[str]:
    """A model's names as they would be if it were not quantized, which is what its class knows."""
    known = {*names, *(weight_of(name) for name in names if name.endswith(_PACKED))}
    return list(dict.fromkeys(w if (w := weight_of(name)) in known else name for name in names))


def _side_settings(catalog: Catalog) -> dict[str, Any] | None:
    for file, (method, suffix) in SIDE_FILES.items():
        shown = any(name.endswith(suffix) for name in catalog.names)
        if shown and (settings := catalog.side_config(file)):
            return {"quant_method": method, **settings}
    return None


_SUFFIXES = tuple(suffix for scheme in SCHEMES.values() for suffix in scheme.suffixes)
_PACKED = tuple(suffix for scheme in SCHEMES.values() for suffix in scheme.packed)
