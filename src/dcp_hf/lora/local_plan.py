"""Goes through a rank's state dict for a save, if the model has adapters."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dcp_hf import model_config
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.live import RankLayout
from dcp_hf.layouts.transformers.layout import VOCABULARY
from dcp_hf.lora.bases import check_adapter_save
from dcp_hf.lora.config import AdapterConfig
from dcp_hf.lora.factors import Selection, has_megatron, select, traits_in
from dcp_hf.lora.for_megatron import TIED, bind_megatron, is_tied
from dcp_hf.lora.for_peft import bind_peft
from dcp_hf.lora.layout import AdapterLayout
from dcp_hf.lora.merging import Merging
from dcp_hf.lora.names import Name
from dcp_hf.lora.summary import LoraLocalPlan, LoraOptions, Summary
from dcp_hf.planners.save.local_plan import plan_local_save
from dcp_hf.planners.save.options import OutputMetadata, SaveOptions, StateDictSummary
from dcp_hf.planners.save.regions import LocalSavePlan, RegionCollector
from dcp_hf.state_dict.values import Path, Resolved
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, LocalTensors

_Items = Sequence[tuple[Path, object]]

_VOCABULARY = ("embed_tokens", "lm_head")
_LAYER = re.compile(r"\bdecoder\.layers\.([0-9]+)\.")
_NUMBERED = re.compile(r"\.[0-9]+\.")


class _Stock:
    def __init__(self, options: SaveOptions, lora: LoraOptions, items: _Items) -> None:
        self._options, self._lora = options, lora
        self._model_settings = traits_in(items, options.model)
        tied = self._model_settings.tied if self._model_settings else None
        known = (self._model_settings,) if self._model_settings else ()
        self._output = OutputMetadata(
            options, StateDictSummary(True, tied, [], model_settings=known)
        )

    def _select(self, items: _Items) -> Selection:
        options, lora = self._options, self._lora
        return select(
            self._output,
            items,
            lora.adapter,
            lora.live,
            model=options.model if has_megatron(items) else None,
            rename=options.rename,
            rank_layout=isinstance(options.layout, RankLayout),
        )


class AdapterStock(_Stock):
    """Offers the tensors of PEFT's file."""

    def take(self, items: _Items) -> tuple[LocalSavePlan, list[Copy], LocalTensors]:
        selection, lora, collector = (
            self._select(items),
            self._lora,
            RegionCollector(self._output),
        )
        own = lora.live.configs.get(lora.adapter or "", {})
        config = AdapterConfig({**own, **lora.given}, "The adapter's config")
        given = lora.given.get("init_lora_weights")
        check_adapter_save(lora.live, lora.adapter or "", given, megatron=selection.megatron)
        if selection.megatron:
            if config.fields.get("bias", "none") != "none":
                raise Error(
                    "The adapter trains biases, which are not exported from Megatron: save with "
                    "merge_adapter=True, or name their layers in modules_to_save."
                )
            layout = bind_megatron(selection, self._output, _saves(lora.given))
        else:
            layout = self._bind_peft(selection, config)
        for local in layout.local_tensors:
            for shard in local.shards:
                for binding in layout.bindings[str(shard.name)]:
                    collector.add_shard(local, shard, binding, local.tensor.dtype)
        collector.problems.raise_any()
        layers = {int(m[1]) for each in selection.base if (m := _LAYER.search(each.name.base))}
        summary = Summary(
            selection.megatron,
            [entry for entry, (a, _) in layout.entries.items() if a in collector.plan.tensors],
            sorted(layout.copies),
            sorted(selection.others),
            sorted(layers),
        )
        return (
            LoraLocalPlan(**vars(collector.plan), lora=summary),
            collector.copies,
            collector.tensors,
        )

    def _bind_peft(self, selection: Selection, config: AdapterConfig) -> AdapterLayout:
        adapted, copied = (
            {x.module for x in selection.layers},
            {c.name.base for c in selection.copies},
        )
        bias, resized = config.fields.get("bias"), self._resized(selection)

        def included(name: Name) -> bool:
            """What PEFT itself saves beside the factors."""
            module, _, own = name.base.rpartition(".")
            if name.base in copied:
                return False
            if own == "bias" and (bias == "all" or (bias == "lora_only" and module in adapted)):
                return True
            grown = name.base in resized or (_is_vocabulary(name.base) and module in adapted)
            return grown or config.saves(name.base)

        layout = bind_peft(selection, included)
        # PEFT's own get_peft_model_state_dict has taken the wrappers off their names.
        saved = (name.base for _, _, name in selection.base if config.saves(name.base))
        layout.copies.update(name.rpartition(".")[0] for name in saved if name not in copied)
        return layout

    def _resized(self, selection: Selection) -> set[str]:
        """Names the tensors with a row for each token, if the base checkpoint has other rows."""
        options, source = self._options, self._options.source
        stored = filter(VOCABULARY.search, source.names) if source else ()
        known = {source.info(name).shape[:1] for name in stored} if source else set()
        stated = (
            model_config.text_of(options.source_config).get("vocab_size") or self._lora.base_rows
        )
        if not known and isinstance(stated, int):
            known = {(stated,)}
        rows = {name.base: shard.shape[:1] for _, shard, name in selection.base}
        new = {size for name, size in rows.items() if known and VOCABULARY.search(name)} - known
        return {name for name, size in rows.items() if size in new and not _NUMBERED.search(name)}


class MergedStock(_Stock):
    """Offers the model's own tensors, with the adapter added to them if there is one."""

    merging: Merging

    def take(self, items: _Items) -> tuple[LocalSavePlan, list[Copy], LocalTensors]:
        selection = self._select(items)
        if selection.rules and is_tied(self._output):
            bound = ((c, selection.rules.bind(c.name.base)) for c in selection.copies)
            if tied := [copy.name.base for copy, binding in bound if binding and binding.padded]:
                raise Error(listing(TIED, tied))
        if (fields := self._lora.live.configs.get(selection.adapter or "")) is not None:
            AdapterConfig(fields, "The adapter's config")
        self.merging = Merging(selection)
        by_name: defaultdict[str, list[LocalTensor]] = defaultdict(list)
        for local in self.merging.local_tensors:
            by_name[str(local.shards[0].name)].append(local)
        bare: list[tuple[Path, object]] = [
            ((name,), Resolved(local_tensors, selection.megatron, self._model_settings))
            for name, local_tensors in by_name.items()
        ]
        bare += (((name,), object()) for group in selection.groups for name in group.others)
        # The names have been renamed already.
        options = replace(self._options, rename=None) if self._options.rename else self._options
        local_plan, planned, tensors = plan_local_save(options, bare)
        copies = sorted({each.name.owner for each in selection.copies})
        others, needs = sorted(selection.others), self.merging.needs
        summary = Summary(selection.megatron, [], copies, others, [], needs)
        return LoraLocalPlan(**vars(local_plan), lora=summary), planned, tensors


def _saves(given: Mapping[str, Any]) -> Callable[[str], bool]:
    """A Megatron model's own config names Megatron's modules, which have their copies."""
    return AdapterConfig(given, "The adapter's config").saves


def _is_vocabulary(tensor: str) -> bool:
    return tensor.rpartition(".")[0].rpartition(".")[2] in _VOCABULARY
