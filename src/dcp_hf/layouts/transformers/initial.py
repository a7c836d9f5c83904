"""This module computes what `from_pretrained` gives the tensors that no checkpoint holds.

transformers sets them in each class's `_init_weights`. That runs here on a copy of the module tree
in which only the wanted tensors have memory. So it cannot touch a loaded weight, and it needs no
collective for a sharded one.
"""

import logging
import sys
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

logger = logging.getLogger(__name__)


class Attribute(NamedTuple):
    """An `Attribute` names a parameter or buffer by its module, so that it survives replacement."""

    module: torch.nn.Module
    name: str

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.module, self.name)
        return tensor


def is_pretrained(module: object) -> bool:
    """Returns whether the module is a transformers model, without importing transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


@contextmanager
def seeded(name: str) -> Iterator[None]:
    """Makes random values depend on `name` alone, so that all ranks draw the same ones."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(zlib.crc32(name.encode()))
        yield


def initial_values(
    model: torch.nn.Module, wanted: Collection[Attribute]
) -> dict[Attribute, torch.Tensor]:
    """Returns a whole CPU tensor for each of `wanted` that the model's class initializes."""
    copies: dict[torch.nn.Module, Any] = {}
    blanks: dict[Attribute, torch.Tensor] = {}

    def visit(module: torch.nn.Module, owner: Any, path: str) -> bool:
        """Copies the module, and initializes it if a wanted tensor lies within."""
        copy = copies[module] = object.__new__(type(module))
        state, needed = vars(copy), False
        state.update(vars(module))
        owner = copy if is_pretrained(module) else owner
        for kind in ("_parameters", "_buffers"):
            state[kind] = dict(state[kind])
            for name, tensor in state[kind].items():
                if (attribute := Attribute(module, name)) in wanted:
                    state[kind][name] = blanks[attribute] = _blank(name, tensor)
                    needed = True
                elif tensor is not None:
                    state[kind][name] = _skipped(tensor)
        state["_modules"] = dict(module._modules)
        for name, child in module._modules.items():
            if child is not None:
                needed |= child not in copies and visit(child, owner, f"{path}.{name}")
                state["_modules"][name] = copies[child]
        if needed and owner is not None:
            try:
                with seeded(path):
                    owner._init_weights(copy)
            # A pipeline stage may lack what its parent's code asks for. `_is_set` finds what stays
            # unset.
            except Exception:
                logger.debug("_init_weights failed for %s", path, exc_info=True)
        return needed

    if wanted:
        with torch.inference_mode(False):
            visit(model, None, "")
    values = {
        attribute: getattr(copies[attribute.module], attribute.name).detach()
        for attribute in blanks
    }
    copies.clear()  # `visit` refers to itself, and would keep the model alive until a collection.
    return {
        attribute: value
        for attribute, value in values.items()
        if _is_set(value, blanks.pop(attribute))
    }


def _blank(name: str, like: torch.Tensor) -> torch.Tensor:
    """Returns a tensor filled with a value that no initialization gives, if its dtype has one."""
    # `from_pretrained` keeps RoPE frequencies in fp32, whatever the model's dtype.
    dtype = torch.promote_types(like.dtype, torch.float32) if "inv_freq" in name else like.dtype
    mark: float = torch.nan
    if not (dtype.is_floating_point or dtype.is_complex):
        mark = 0 if dtype.itemsize == 1 else torch.iinfo(dtype).min
    return torch.full(like.shape, mark, dtype=dtype, device="cpu")


def _skipped(like: torch.Tensor) -> torch.Tensor:
    """Returns a meta tensor that is flagged so that `_init_weights` leaves it alone."""
    tensor = torch.empty(like.shape, dtype=like.dtype, device="meta")
    vars(tensor)["_is_hf_initialized"] = True
    return tensor


def _is_set(value: torch.Tensor, blank: torch.Tensor) -> bool:
    """Returns whether `_init_weights` has given a value to every element of a blank tensor."""
    if value.is_meta or value.shape != blank.shape:
        return False
    if value.is_floating_point() or value.is_complex():
        return not value.isnan().any()
    if value.dtype.itemsize == 1:
        return blank._version > 0 or value.data_ptr() != blank.data_ptr()
    return bool((value != torch.iinfo(value.dtype).min).all())
