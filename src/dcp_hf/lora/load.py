"""One rank's load of an adapter in PEFT's format."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.lora.bases import check_adapter_load
from dcp_hf.lora.config import AdapterConfig
from dcp_hf.lora.factors import has_megatron, select
from dcp_hf.lora.for_megatron import bind_megatron
from dcp_hf.lora.for_peft import bind_peft
from dcp_hf.lora.layout import AdapterLayout
from dcp_hf.lora.live import Live
from dcp_hf.lora.loaded import record_filled
from dcp_hf.lora.names import parse
from dcp_hf.lora.peft_file import BY_TOKEN, OldFile
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.planners.load.plan import plan_load
from dcp_hf.planners.load.rank_plan import LocalLoad, Tie
from dcp_hf.quant.decoded import Decoded
from dcp_hf.state_dict.detect import Group
from dcp_hf.state_dict.values import Path

_RANK = (
    "The model's LoRA rank is not the adapter's. Wrap the model with the r and rank_pattern of "
    f"{ADAPTER_CONFIG}:"
)
_SCALING = (
    "The model would scale these layers' factors otherwise than the adapter was trained to. Wrap "
    f"it with the lora_alpha, alpha_pattern and use_rslora of {ADAPTER_CONFIG}:"
)
_UNSTATED = f"{ADAPTER_CONFIG} has no lora_alpha for these layers. Restore the adapter's own:"
_UNCHECKED = (
    f"A state dict does not hold lora_alpha, so these layers' scaling cannot be checked against "
    f"{ADAPTER_CONFIG}. Pass HFLoadPlanner(model=model, ...), with the model that has them:"
)
_UNEQUAL = (
    "The model holds these factors as one, since a fused layer has a single A (and Megatron-Bridge "
    "a single adapter for a rank's grouped experts), but in the adapter they differ. Merge the "
    "adapter into its base and load that, or use a model with separate layers:"
)


class _ResizedBase(Decoded):
    """An adapter's base checkpoint, with the vocabulary that the adapter has rows for."""

    def __init__(self, adapter: Catalog) -> None:
        super().__init__(adapter.adapted())
        shapes = (adapter.info(name).shape for name in adapter.names if BY_TOKEN.search(name))
        self._rows = max((shape[0] for shape in shapes if shape), default=0)

    @cached_property
    def config(self) -> Mapping[str, Any]:
        config = self.stored.config
        stated = model_config.text_of(config).get("vocab_size")
        grown = isinstance(stated, int) and stated < self._rows
        return model_config.with_text(config, {"vocab_size": self._rows}) if grown else config


def plan_adapter_load(
    catalog: Decoded,
    items: Sequence[tuple[Path, object]],
    adapter: str,
    live: Live,
    *,
    model: object,
    rename: Callable[[str], str] | None,
    allow_missing: Sequence[str],
) -> tuple[LocalLoad, Group]:
    """Gives the plan, and the tensors that it fills. `model` is set only for Megatron."""
    config = _config(catalog.stored)
    base = _ResizedBase(catalog.stored) if has_megatron(items) else catalog
    selection = select(base, items, adapter, live, model=model, rename=rename)
    if selection.others and not (selection.layers or selection.copies or adapter in live.configs):
        raise Error(
            f"The model has no adapter {adapter!r}: name one of {sorted(selection.others)}."
        )
    check_adapter_load(live, adapter, config.rebasing)
    if selection.megatron:
        layout = bind_megatron(selection, base, config.saves, catalog)
    else:
        file = OldFile(catalog, {each.name.base for each in selection.base})
        layout = bind_peft(selection, lambda name: name.stored in catalog.names, file, config.saves)
    _check_scaling(catalog, config, layout)

    group = Group(layout, layout.local_tensors)
    plan, filled = load = plan_load(catalog, [group], allow_missing)
    weights = [t for t in filled if not any(parse(str(shard.name)).added for shard in t.shards)]
    filled.after_load.append(partial(record_filled, weights))
    for name, (first, *others) in layout.bindings.items():
        for other in others:
            names = {source.name for each in (first, other) for source in each.expr.sources()}
            if absent := sorted(names - catalog.names.keys()):
                if absent == sorted(names):
                    continue
                raise Error(
                    listing(_UNEQUAL, (f"{each} is absent (for {name})" for each in absent))
                )
            plan.parts[-1].used.update(names)
            plan.ties.append(Tie(first.expr, other.expr, range(first.expr.shape[0]), _UNEQUAL))
    return load, group


def _config(catalog: Catalog) -> AdapterConfig:
    if not (fields := catalog.side_config(ADAPTER_CONFIG)):
        raise Error(
            f"The checkpoint has no {ADAPTER_CONFIG}, so it is not an adapter, or its save did not "
            "finish. Give HFReader an adapter's folder; for base weights, leave out adapter=."
        )
    return AdapterConfig(fields)


def _check_scaling(catalog: Catalog, config: AdapterConfig, layout: AdapterLayout) -> None:
    problems = Problems()
    for (target, _, rank, settings), (a, rows) in layout.entries.items():
        if a not in catalog.names:
            continue
        if (found := catalog.info(a).shape[:1]) != (rows,):
            problems.add(_RANK, f"{a} has {found[0] if found else 0} rows, not {rows}")
        elif settings is None or rank is None:
            problems.add(_UNCHECKED, target)
        elif (stated := config.scaling(target, rank)) is None:
            problems.add(_UNSTATED, target)
        elif not stated.agrees_with(own := settings.scaling):
            problems.add(_SCALING, f"{target}: {own} in the model, {stated} in the adapter")
    problems.raise_any()
