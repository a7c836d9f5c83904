"""This package has a `Scheme` for each quantized format, and finds the one that a checkpoint has.

`scheme_of` picks a class from `SCHEMES` by the config's `quant_method`, and has it check the
settings. For each weight, the scheme then checks the shapes and dtypes of its stored tensors, and
describes them as a `QuantizedWeight`, which `../decoding.py` decodes. `scheme.py` is the interface,
`editing.py` edits settings, and every other file is one format or a few related ones.

No tensor data is read or held here. The functions in this module look only at configs and at tensor
names, so they read no header either.
"""

from collections.abc import Collection, Mapping
from typing import Any

from dcp_hf.catalog import Catalog
from dcp_hf.model_config import inner_key, levels
from dcp_hf.quant.schemes import inkling
from dcp_hf.quant.schemes.compressed import CompressedTensors
from dcp_hf.quant.schemes.fp8 import Fp8, Undeclared
from dcp_hf.quant.schemes.gptq import Awq, Gptq
from dcp_hf.quant.schemes.modelopt import ModelOpt
from dcp_hf.quant.schemes.mxfp4 import Mxfp4
from dcp_hf.quant.schemes.scheme import Scheme, Unsupported, UnsupportedSettings

SCHEMES: dict[str, type[Scheme]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "gptq": Gptq,
    "awq": Awq,
}
_ALL: tuple[type[Scheme], ...] = (*SCHEMES.values(), inkling.InklingExperts)
CONFIG_KEY = "quantization_config"
_KEYS = (CONFIG_KEY, "compression_config")
# DeepSeek-V4 states this setting beside `quantization_config`, and its successors within it.
EXPERT_DTYPE = "expert_dtype"
# Older exports keep their settings in a file of their own. Each such file is listed with its
# method, and with a suffix that only the tensors of such a checkpoint have.
SIDE_FILES = {
    "hf_quant_config.json": ("modelopt", ".weight_scale"),
    "quantize_config.json": ("gptq", ".qweight"),
    "quant_config.json": ("awq", ".qweight"),
}


def may_be_quantized(catalog: Catalog) -> bool:
    """Returns False if neither the config nor any name belongs to a quantized format."""
    return bool(settings_in(catalog.config)) or any(n.endswith(_SUFFIXES) for n in catalog.names)


def scheme_of(catalog: Catalog) -> Scheme:
    """Returns a checkpoint's scheme, which is `Unsupported` if its settings cannot be followed."""
    settings = settings_in(catalog.config) or _side_settings(catalog)
    if inkling.has_quantized_stacks(catalog.names):
        return inkling.InklingExperts(settings if isinstance(settings, dict) else {})
    if not settings:
        stacks = (n.removesuffix("_blocks") for n in catalog.names if n.endswith("_proj_blocks"))
        mxfp4 = any(f"{stack}_scales" in catalog.names for stack in stacks)
        return Mxfp4({"quant_method": "mxfp4"}) if mxfp4 else Undeclared({})
    settings = settings if isinstance(settings, dict) else {"quant_method": settings}
    if EXPERT_DTYPE in catalog.config:
        settings = {EXPERT_DTYPE: catalog.config[EXPERT_DTYPE], **settings}
    modelopt = "quant_algo" in settings or "quantization" in settings
    method = settings.get("quant_method", "modelopt" if modelopt else None)
    try:
        if (scheme_class := SCHEMES.get(str(method).lower())) is None:
            raise UnsupportedSettings(f"the method {method!r}")
        scheme = scheme_class({**settings, "quant_method": method})
        scheme.check(catalog.names)
        return scheme
    except UnsupportedSettings as cause:
        return Unsupported(settings, f"config.json describes a checkpoint quantized with {cause}")


def settings_in(config: Mapping[str, Any]) -> object:
    """Returns the quantization settings of a config's outermost level that has any."""
    return next((level[key] for level in levels(config) for key in _KEYS if level.get(key)), None)


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a config without its quantization settings."""
    gone = (*_KEYS, EXPERT_DTYPE) if settings_in(config) else _KEYS
    inner = inner_key(config)
    return {
        key: unquantized(value) if key == inner else value
        for key, value in config.items()
        if key not in gone
    }


def with_settings_of(config: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` with the quantization settings of `other`.

    They go where `other` has them, or to the top level if `config` lacks that level.
    """
    merged = {**config, **{key: other[key] for key in _KEYS if other.get(key)}}
    if EXPERT_DTYPE in other and settings_in(other):
        merged[EXPERT_DTYPE] = other[EXPERT_DTYPE]
    if inner := inner_key(other):
        if inner != inner_key(config):
            return with_settings_of(merged, other[inner])
        merged[inner] = with_settings_of(config[inner], other[inner])
    return merged


def weight_of(name: str) -> str:
    """Returns the weight that a tensor of this name is part of in some format, or else the name."""
    splits = (scheme.split(name) for scheme in _ALL)
    return next(filter(None, splits), (name,))[0] if name.endswith(_SUFFIXES) else name


def weights_among(names: Collection[str]) -> list[str]:
    """Returns a model's names as they would be without quantization, as its class knows them."""
    known = {*names, *(weight_of(name) for name in names if name.endswith(_PACKED))}
    return list(dict.fromkeys(w if (w := weight_of(name)) in known else name for name in names))


def _side_settings(catalog: Catalog) -> dict[str, Any] | None:
    """Returns the settings in one of `SIDE_FILES`, which is read only if the names suggest it."""
    for file, (method, suffix) in SIDE_FILES.items():
        present = any(name.endswith(suffix) for name in catalog.names)
        if present and (settings := catalog.side_config(file)):
            return {"quant_method": method, **settings}
    return None


_SUFFIXES = tuple(suffix for scheme in _ALL for suffix in scheme.suffixes)
_PACKED = tuple(suffix for scheme in _ALL for suffix in scheme.packed)
