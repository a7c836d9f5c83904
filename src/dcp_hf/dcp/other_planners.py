"""This module serves the read items of a caller's own planner.

Such a planner keeps DCP's contract, with `resolve_tensor` and `commit_tensor`, and gets tensors
under their stored names. It should consult the metadata in `set_up_planner`, since every name has
an entry after that.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from traceback import walk_stack

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem
from torch.distributed.tensor import DTensor

from dcp_hf.catalog import FLOATS, Catalog
from dcp_hf.collectives.ranks import Ranks
from dcp_hf.dcp.default_planner import described
from dcp_hf.engine.read import TensorReader
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.layouts.layout import PlainLayout
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.planners.load.plan import LocalLoad, LocalLoadPlan
from dcp_hf.planners.quantized.as_stored import SCALED_TWICE
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.state_dict.detect import Group
from dcp_hf.state_dict.megatron import MegatronWeight
from dcp_hf.tensors.local import check_allocated
from dcp_hf.tensors.pytorch import from_box, from_torch


def check_calling_planner() -> None:
    """Refuses the planner of the `dcp.load` that is under way, if it could leave ranks waiting.

    A reader must know this before DCP's first collective, which then tells all ranks. No hook gives
    it the planner that early, so this looks in the frames of its callers.
    """
    for frame, _ in walk_stack(sys._getframe()):
        is_dcp = frame.f_globals.get("__name__") == state_dict_loader.__name__
        if is_dcp and isinstance(planner := frame.f_locals.get("planner"), LoadPlanner):
            _check_finish_plan(planner)
            return


@contextmanager
def planned_together(
    group: "dist.ProcessGroup", planner: LoadPlanner, plan: Callable[[], LocalLoad | None]
) -> Iterator[tuple[Ranks, LocalLoad]]:
    """Yields a shared load's ranks and this one's `plan()`, or raises on all of them.

    A caller's own planner is refused, since its items are served one at a time. Until the block
    ends, Ctrl-C counts as a failure of this rank.
    """
    # `check_calling_planner` finds no planner if something other than `dcp.load` calls the hooks.
    _check_finish_plan(planner)

    def plan_or_refuse() -> LocalLoad:
        if (load := plan()) is None:
            raise _cannot_share(planner)
        return load

    ranks = Ranks(group, "share")
    with ranks.deferring_interrupt():
        yield ranks, ranks.run_step(plan_or_refuse)


def _check_finish_plan(planner: LoadPlanner) -> None:
    """Refuses a caller's own `finish_plan`. If it failed, that rank would never join the others."""
    if not getattr(planner.finish_plan, "__module__", "").startswith(("torch.", "dcp_hf.")):
        raise _cannot_share(planner)


def _cannot_share(planner: LoadPlanner) -> Error:
    return Error(
        f"{type(planner).__name__} cannot be used with share=, since it overrides DCP's planning "
        "hooks. Use HFLoadPlanner, with rename= or layout= for other names; or leave out share=."
    )


def serve(
    catalog: DequantizedCatalog,
    reader: TensorReader,
    items: Iterable[ReadItem],
    planner: LoadPlanner,
) -> LocalLoadPlan:
    """Fills the items, and returns a plan that has only what is to be reported.

    It takes one item at a time, since a planner may hand out temporaries.
    """
    items = [each for item in items for each in _with_shapes(catalog, item, planner)]
    served = LocalLoadPlan(missing=_check(catalog, items, planner))
    asked = {item.storage_index.fqn for item in items}
    for item in items:
        if item.type is LoadItemType.BYTE_IO:
            continue
        name, tensor = item.storage_index.fqn, planner.resolve_tensor(item)
        if tensor.shape != item.lengths:
            raise Error(
                f"{type(planner).__name__} asks for {tuple(item.lengths)} of {name}, but resolves "
                f"it to a tensor of shape {tuple(tensor.shape)}: correct the planner."
            )
        if item.lengths.numel():
            scales = set(catalog.quantized_weights.get(name, {}).values()) - {name}
            if tensor.dtype in FLOATS and scales & asked:
                raise Error(listing(SCALED_TWICE, [name]))
            shape = _catalog_for(catalog, name, tensor).info(name).shape
            local = from_box(name, tensor, shape, tuple(item.storage_offsets))
            plan, tensors = plan_load(catalog, [Group(PlainLayout(catalog), [local])])
            check_allocated([local])
            reader.fill(plan.copies, tensors)
            served.inexact |= plan.inexact
        planner.commit_tensor(item, tensor)
    return served


def _with_shapes(
    catalog: DequantizedCatalog, item: ReadItem, planner: LoadPlanner
) -> list[ReadItem]:
    """Returns an item as it is, unless it has to be made again as tensor reads.

    The metadata has no shape for a quantized weight, so the planner asks for that as bytes.
    """
    name, value = item.storage_index.fqn, _values(planner).get(item.dest_index.fqn)
    if item.type is not LoadItemType.BYTE_IO or not isinstance(value, torch.Tensor):
        return [item]
    source = _catalog_for(catalog, name, value)
    quantized = (
        catalog.unsupported_reason or name in catalog.quantized_weights or name not in catalog.names
    )
    if not quantized or name not in source.names or name != item.dest_index.fqn:
        return [item]
    metadata = Metadata({name: described(source.info(name))})
    return create_default_local_load_plan({name: value}, metadata).items


def _catalog_for(catalog: DequantizedCatalog, name: str, value: object) -> Catalog:
    """Returns the stored catalog for a value that is not floating-point, or else the dequantized.

    The name alone cannot decide, because quantized data may be stored under its weight's name.
    """
    qdata = isinstance(value, torch.Tensor) and value.dtype not in FLOATS
    return catalog.stored if qdata or name not in catalog.names else catalog


def _values(planner: LoadPlanner) -> dict[str, object]:
    values = getattr(planner, "state_dict", None)
    return values if isinstance(values, dict) else {}


def _check(
    catalog: DequantizedCatalog, items: Iterable[ReadItem], planner: LoadPlanner
) -> set[str]:
    """Raises before anything is read. Returns the names that a partial load passes over."""
    problems, missing = Problems(), set()
    who = type(planner).__name__
    for item in items:
        name, value = item.storage_index.fqn, _values(planner).get(item.dest_index.fqn, item)
        source = _catalog_for(catalog, name, value)
        shape = source.info(name).shape if name in source.names else None
        if item.type is LoadItemType.BYTE_IO or shape is None:
            mappable = shape is not None or value is None or isinstance(value, MegatronWeight)
            if mappable or not getattr(planner, "allow_partial_load", False):
                problems.add(
                    f"{who} is served tensors exactly as they are stored, and these are not. Use "
                    "HFLoadPlanner, or no planner, to have them mapped:",
                    name,
                )
            missing.add(name)
        elif not len(shape) == len(item.lengths) == len(item.storage_offsets) or any(
            not 0 <= start <= start + length <= size
            for start, length, size in zip(item.storage_offsets, item.lengths, shape, strict=True)
        ):
            problems.add(f"{who} asks for boxes outside these tensors. Correct it:", name)
        elif isinstance(value, DTensor) and any(
            len(shard.windows) > 1 for t in from_torch(name, value) for shard in t.shards
        ):
            problems.add(
                f"{who} assumes that a rank's shard is one contiguous block, but these DTensors "
                "have strided shards. Use HFLoadPlanner, or no planner:",
                name,
            )
    problems.raise_any()
    return missing
