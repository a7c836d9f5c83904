"""Remembers which of a model's weights an adapter's file has filled, besides the factors.

Those are its copies in `modules_to_save`, its trained biases and its embeddings. A later load of
base weights leaves them alone, as it does the factors, so that the loads may come in any order.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch

from dcp_hf.tensors.local import LocalTensor, addressable

# Megatron keeps many parameters in one storage, so each has the offsets that were filled.
_FILLED = WeakKeyDictionary[torch.UntypedStorage, set[int]]()


def record_filled(local_tensors: Iterable[LocalTensor]) -> None:
    for tensor in (target.tensor for target in local_tensors if addressable(target.tensor)):
        _FILLED.setdefault(tensor.untyped_storage(), set()).add(int(tensor.storage_offset()))


def was_filled(target: LocalTensor) -> bool:
    tensor = target.tensor
    offsets = _FILLED.get(tensor.untyped_storage(), ()) if addressable(tensor) else ()
    return tensor.storage_offset() in offsets
