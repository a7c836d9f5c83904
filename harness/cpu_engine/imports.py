"""Imports Transformer Engine's tensor modules from the pure-Python wheel, and no more of it."""

import builtins
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

import torch

from harness.cpu_engine import extension

_NAME = "transformer_engine"
_ROOT = Path(sys.prefix) / "engine" / _NAME
# Their `__init__` files load shared libraries and every layer, and patch `torch.nn.Module`.
_BARE = ("", ".common", ".pytorch", ".pytorch.dynamo", ".pytorch.tensor", ".pytorch.tensor.storage")
_CLASSES = {
    "quantized_tensor": ("QuantizedTensor", "QuantizedTensorStorage", "Quantizer"),
    "tensor.float8_tensor": ("Float8Tensor", "Float8Quantizer", "Float8CurrentScalingQuantizer"),
    "tensor.float8_blockwise_tensor": ("Float8BlockwiseQTensor", "Float8BlockQuantizer"),
    "tensor.mxfp8_tensor": ("MXFP8Tensor", "MXFP8Quantizer"),
}


def real():
    """Imports an installed Transformer Engine, if there is one and a GPU for it."""
    if not torch.cuda.is_available() or importlib.util.find_spec(_NAME) is None:
        return False
    importlib.import_module(f"{_NAME}.pytorch")
    return True


def without_extension():
    if not _ROOT.is_dir():
        raise ModuleNotFoundError(f"{_ROOT} is missing: run scripts/env", name=_NAME)
    sys.modules[f"{_NAME}_torch"] = extension
    for suffix in _BARE:
        _bare_package(_NAME + suffix)
    sys.modules[f"{_NAME}.common"].decode_cudnn_version = None
    # Hopper's answer, under which a Float8Tensor keeps a transpose.
    _module("utils").is_non_tn_fp8_gemm_supported = lambda: False
    register = _module("dynamo.quantizer_opaque").register_value_opaque_quantizer
    _module("dynamo").register_value_opaque_quantizer = register
    for module, names in _CLASSES.items():
        for name in names:
            for package in (sys.modules[f"{_NAME}.pytorch"], _module("tensor")):
                setattr(package, name, getattr(_module(module), name))
    # The original moves a CPU tensor to the GPU first.
    dtypes = _module("constants").TE_DType
    _module("tensor.storage.mxfp8_tensor_storage")._FromMXFP8Func.forward = staticmethod(
        lambda _context, tensor, dtype: extension.dequantize(tensor, dtypes[dtype])
    )
    _hide_from_megatron()


def _module(name):
    return importlib.import_module(f"{_NAME}.pytorch.{name}")


def _bare_package(name):
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(_ROOT.parent.joinpath(*name.split(".")))]
    sys.modules[name] = importlib.util.module_from_spec(spec)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, sys.modules[name])


def _hide_from_megatron():
    """megatron-core turns to GPU layers wherever this import succeeds, inside functions too.

    The modules must stay in `sys.modules` for pickle, and no finder is asked about those.
    """
    plain = builtins.__import__

    def guarded(name, globals=None, locals=None, fromlist=(), level=0):
        importer = (globals or {}).get("__name__") or ""
        if not level and name.startswith(_NAME) and importer.startswith("megatron."):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return plain(name, globals, locals, fromlist, level)

    builtins.__import__ = guarded
