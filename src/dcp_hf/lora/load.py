"""This module plans the two loads that a model with adapters can have.

`plan_adapter_load` fills one adapter from a folder in PEFT's format. `base_weight_groups` lets an
ordinary load fill the base weights, by reading their names as they were before the model was
wrapped. Neither undoes the other, so they may come in any order.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.lora.base_checks import check_adapter_load, check_base_load, check_factors
from dcp_hf.lora.binding import AdapterLayout, bind_megatron, bind_peft
from dcp_hf.lora.config import AdapterConfig, base_changing_init
from dcp_hf.lora.magnitudes import derive_magnitudes
from dcp_hf.lora.model_adapters import ModelAdapters
from dcp_hf.lora.peft_file import PER_TOKEN, FileToLoad
from dcp_hf.lora.selection import check_glu_is_split, has_megatron, named_shards, select_adapter
from dcp_hf.lora.wrappers import PEFT_PREFIX, parse_if_wrapped, parse_name
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.planners.load.plan import LocalLoad, LocalLoadPlan, Tie
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.state_dict.detect import Detector, Group
from dcp_hf.state_dict.values import Path
from dcp_hf.tensors.local import LocalTensor, addressable

_WRONG_RANK = (
    "The model's LoRA rank is not the adapter's. Wrap the model with the r and rank_pattern of "
    f"{ADAPTER_CONFIG}:"
)
_WRONG_SCALING = (
    "The model would scale these layers' factors otherwise than the adapter was trained to. Wrap "
    f"it with the lora_alpha, alpha_pattern and use_rslora of {ADAPTER_CONFIG}:"
)
_WRONG_METHOD = (
    "Either the model or the adapter has DoRA on these layers, and the other has plain LoRA. Wrap "
    f"the model with the use_dora of {ADAPTER_CONFIG}:"
)
_NO_ALPHA = f"{ADAPTER_CONFIG} has no lora_alpha for these layers. Restore the adapter's own:"
_NO_MODEL = (
    f"A state dict does not hold lora_alpha, so these layers' scaling cannot be checked against "
    f"{ADAPTER_CONFIG}. Pass HFLoadPlanner(model=model, ...), with the model that has them:"
)
_UNEQUAL = (
    "The model holds these factors as one, since a fused layer has a single A (and Megatron-Bridge "
    "a single adapter for a rank's grouped experts), but in the adapter they differ. Merge the "
    "adapter into its base and load that, or use a model with separate layers:"
)

# These are the weights that an adapter's file has filled besides the factors: its copies in
# `modules_to_save`, its trained biases, its embeddings and DoRA's magnitudes. A later load of base
# weights leaves them alone. Megatron keeps many parameters in one storage, so each storage has a
# set of offsets.
_FILLED_BY_ADAPTER = WeakKeyDictionary[torch.UntypedStorage, set[int]]()


def plan_adapter_load(
    catalog: DequantizedCatalog,
    items: Sequence[tuple[Path, object]],
    adapter: str,
    adapters: ModelAdapters,
    *,
    model: object,
    rename: Callable[[str], str] | None,
    allow_missing: Sequence[str],
) -> tuple[LocalLoad, Group]:
    """Returns one rank's load of an adapter, and the group of tensors that the load fills.

    `adapters` describes those of the planner's model, and `model` is set only for Megatron.
    """
    adapters |= ModelAdapters.among(value for _, value in items)
    config = _read_config(catalog.stored)
    base = _ResizedBase(catalog.stored) if has_megatron(items) else catalog
    selection = select_adapter(base, items, adapter, adapters, model=model, rename=rename)
    exists = selection.layers or selection.saved_modules or adapter in adapters.configs
    if selection.other_adapters and not exists:
        raise Error(
            f"The model has no adapter {adapter!r}: name one of {sorted(selection.other_adapters)}."
        )
    check_adapter_load(adapters, adapter, base_changing_init(config.fields))
    if selection.megatron:
        layout = bind_megatron(selection, base, config.saves, catalog)
    else:
        file = FileToLoad(catalog, {named.name.base for named in selection.base})
        layout = bind_peft(selection, lambda name: name.stored in catalog.names, file, config.saves)
    _check_scaling(catalog, config, layout)

    group = Group(layout, layout.local_tensors)
    load = plan_load(catalog, [group], allow_missing)
    weights = [
        local
        for local in load.tensors
        if not any(parse_name(str(shard.name)).kind in ("A", "B") for shard in local.shards)
    ]
    load.tensors.after_load.append(partial(_record_filled, weights))
    _require_equal_bindings(catalog, layout, load.plan)
    return load, group


def base_weight_groups(
    detector: Detector, items: Sequence[tuple[Path, object]], model: object = None
) -> list[Group]:
    """Returns the groups for a load of base weights into a model that may have adapters.

    The factors are left as they are, and so is whatever else a load of the adapter has filled.
    Until such a load, a copy in `modules_to_save` gets the values of its original, and an
    untrained magnitude the norms of its base weight.
    """
    names, adapters = _BaseNames(detector.catalog), ModelAdapters.of(model)
    base_items = [(path, value) for path, value in items if names.find(".".join(path))]
    has_factors = len(base_items) < len(items)
    if adapters.settings and names.checkpoint_is_adapter:
        raise Error(
            "The checkpoint is a LoRA adapter: pass HFLoadPlanner(model=model, adapter="
            f"{next(iter(adapters.configs), 'default')!r})."
        )
    if (has_factors or adapters.settings) and not names.checkpoint_is_wrapped:
        adapters |= ModelAdapters.among(value for _, value in items)
        check_base_load(adapters, base_items)
        check_factors(items, has_model=bool(adapters.settings))
    groups = detector.followed_by(lambda name: names.find(name) or name).groups(base_items)
    if has_factors:
        for group in groups:
            group.kept.update(filter(_was_filled, group.local_tensors))
    if has_factors and any(parse_name(".".join(path)).kind == "M" for path, _ in items):
        plain = Detector(detector.catalog, rename=detector.rename, layout="plain")
        shards = named_shards((detector if has_megatron(items) else plain).groups(items))
        derive_magnitudes(groups, shards, adapters, detector.rename, _was_filled)
    if has_megatron(base_items):
        check_glu_is_split(local for group in groups for local in group.local_tensors)
    return groups


def base_weight_names(catalog: Catalog, names: Iterable[str]) -> list[str]:
    """Returns the names that a wrapped model's base weights go by in a load from `catalog`."""
    return list(filter(None, map(_BaseNames(catalog).find, names)))


class _BaseNames:
    """`_BaseNames` takes the wrappers off a model's names, for a load from one checkpoint."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def find(self, name: str) -> str | None:
        """Returns the name under which a tensor is loaded, or None for one that is left alone."""
        if (parsed := parse_if_wrapped(name)) is None:
            return name
        if parsed.added and self.checkpoint_is_adapter and not name.endswith(parsed.stored):
            raise Error(
                f"The checkpoint is a LoRA adapter, and the model has {name}: pass "
                f"planner=HFLoadPlanner(model=model, adapter={parsed.adapter or 'default'!r})."
            )
        if self.checkpoint_is_wrapped:
            return name
        return None if parsed.added else parsed.base

    @cached_property
    def checkpoint_is_wrapped(self) -> bool:
        """Whether the checkpoint itself has wrappers' names, which are then taken as they are."""
        return any(map(parse_if_wrapped, self._catalog.names))

    @cached_property
    def checkpoint_is_adapter(self) -> bool:
        prefixed = all(name.startswith(PEFT_PREFIX) for name in self._catalog.names)
        return prefixed and bool(self._catalog.side_config(ADAPTER_CONFIG))


class _ResizedBase(DequantizedCatalog):
    """A `_ResizedBase` is an adapter's base checkpoint, with the adapter's vocabulary if larger."""

    def __init__(self, adapter: Catalog) -> None:
        super().__init__(adapter.adapted())
        shapes = (adapter.info(name).shape for name in adapter.names if PER_TOKEN.search(name))
        self._rows = max((shape[0] for shape in shapes if shape), default=0)

    @cached_property
    def config(self) -> Mapping[str, Any]:
        config = self.stored.config
        stated = model_config.text_of(config).get("vocab_size")
        grown = isinstance(stated, int) and stated < self._rows
        return model_config.with_text(config, {"vocab_size": self._rows}) if grown else config


def _read_config(catalog: Catalog) -> AdapterConfig:
    if not (fields := catalog.side_config(ADAPTER_CONFIG)):
        raise Error(
            f"The checkpoint has no {ADAPTER_CONFIG}, so it is not an adapter, or its save did not "
            "finish. Give HFReader an adapter's folder; for base weights, leave out adapter=."
        )
    return AdapterConfig(fields)


def _check_scaling(catalog: Catalog, config: AdapterConfig, layout: AdapterLayout) -> None:
    """Raises unless the model has each layer at the rank and the scale that the adapter has."""
    problems = Problems()
    for (target, _, rank, settings, dora), (a, rows) in layout.targets.items():
        if a not in catalog.names:
            continue
        if (found := catalog.info(a).shape[:1]) != (rows,):
            problems.add(_WRONG_RANK, f"{a} has {found[0] if found else 0} rows, not {rows}")
        elif dora != config.dora:
            problems.add(_WRONG_METHOD, target)
        elif settings is None or rank is None:
            problems.add(_NO_MODEL, target)
        elif (stated := config.scaling(target, rank)) is None:
            problems.add(_NO_ALPHA, target)
        elif not stated.agrees_with(settings.scaling):
            both = f"{settings.scaling} in the model, {stated} in the adapter"
            problems.add(_WRONG_SCALING, f"{target}: {both}")
    problems.raise_any()


def _require_equal_bindings(catalog: Catalog, layout: AdapterLayout, plan: LocalLoadPlan) -> None:
    """Has the load check that the stored factors which the model holds as one are equal."""
    for name, (first, *others) in layout.bindings.items():
        for other in others:
            stored = {source.name for each in (first, other) for source in each.expr.sources()}
            absent = sorted(stored - catalog.names.keys())
            if not absent:
                plan.parts[-1].used.update(stored)
                plan.ties.append(Tie(first.expr, other.expr, range(first.expr.shape[0]), _UNEQUAL))
            elif len(absent) < len(stored):
                raise Error(listing(_UNEQUAL, (f"{n} is absent (for {name})" for n in absent)))


def _record_filled(local_tensors: Iterable[LocalTensor]) -> None:
    for tensor in (local.tensor for local in local_tensors if addressable(local.tensor)):
        offsets = _FILLED_BY_ADAPTER.setdefault(tensor.untyped_storage(), set())
        offsets.add(int(tensor.storage_offset()))


def _was_filled(local: LocalTensor) -> bool:
    tensor = local.tensor
    offsets = _FILLED_BY_ADAPTER.get(tensor.untyped_storage(), ()) if addressable(tensor) else ()
    return tensor.storage_offset() in offsets
