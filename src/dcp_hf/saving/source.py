"""What a save takes from its source: the config, the tensors' names, and the side files."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.config_overrides import generation
from dcp_hf.dcp.planner_options import check_alone
from dcp_hf.dcp.reader import HFReader
from dcp_hf.engine.buffers import SCAN_TILE_BYTES
from dcp_hf.engine.carried import SourceReads
from dcp_hf.engine.read import verify_across_ranks
from dcp_hf.errors import Error
from dcp_hf.families import registry
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.lora.base_lookup import base_vocab_size
from dcp_hf.lora.summary import LoraOptions
from dcp_hf.planners.save.output import SaveOptions
from dcp_hf.planners.save.selection import modules_of
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.schemes import modelopt
from dcp_hf.saving.folder_config import without_derived
from dcp_hf.saving.model_config import check_sync, following
from dcp_hf.saving.settings import Overrides
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import parse_object
from dcp_hf.storage.folder import NoWeights, encode_json
from dcp_hf.storage.side_files.search import SideFile
from dcp_hf.storage.versions import Version, check_same_version


class SaveSource:
    def __init__(
        self,
        source: HFReader | None,
        overrides: Overrides,
        dtype: torch.dtype | None,
        quantize: str | None,
        options: Mapping[str, Any],
    ) -> None:
        """`options` are the planner's."""
        self.options = options
        self.lora: LoraOptions = options.get("lora", LoraOptions())
        self._overrides, self._dtype, self._quantize = overrides, dtype, quantize
        self._checkpoint = source._open_as_source() if source else None

    @cached_property
    def fingerprint(self) -> bytes | None:
        """Of all that the recipe depends on, without opening the source. None if it cannot be."""
        source, options = self._checkpoint, dict(self.options)
        if self.lora.adapter or self.lora.merge or (source and source.stamp is None):
            return None
        options["model"] = (
            None if options.get("model") is None else MegatronSettings.of(options["model"])
        )
        settings = {
            name: callable(each) or each for name, each in options.items() if name != "lora"
        }
        own = (self._overrides, self._dtype, self._quantize, sorted(registry.REGISTRATIONS.items()))
        return hashlib.sha256(
            ascii((source and (source.stamp, source.config), own, settings)).encode()
        ).digest()

    @property
    def fully_stamped(self) -> bool:
        """Whether any change to what the recipe has read would change the fingerprint."""
        source = self.recipe.source and self._checkpoint
        return bool(self.fingerprint) and (not source or source.flat)

    @cached_property
    def recipe(self) -> SaveOptions:
        weights, config = self._checkpoint, self._checkpoint.config if self._checkpoint else {}
        try:
            _ = weights and weights.names
        except NoWeights:
            # Without a config either, it is not the folder that the caller meant.
            if not config:
                raise
            weights = None
        source, options = Decoded(weights) if weights else None, dict(self.options)
        model = options.pop("model_config", None)
        if not options.get("writes_config", True):
            check_sync(model, config, self._overrides)
        described = following(model, config, self._overrides)
        saved = self._overrides.apply(described)
        recipe = SaveOptions(source, config, saved, self._dtype, self._quantize, **options)
        stated, states_vocabulary = self._overrides.fields, self._overrides.states("vocab_size")
        recipe = replace(recipe, stated=stated, states_vocabulary=states_vocabulary)
        if recipe.lora.alone:
            check_alone(quantize=self._quantize)
            base = self._checkpoint.pretrained_name if self._checkpoint else None
            rows = None if self._checkpoint else base_vocab_size(recipe.lora, stated)
            recipe = replace(recipe, lora=recipe.lora._replace(base=base, base_rows=rows))
        if not self._overrides.of_adapter:
            return recipe
        if not recipe.lora.alone:
            raise Error(
                "config is a LoRA adapter's, but a model is being saved: leave it out, or pass "
                "HFSavePlanner(adapter=NAME) without merge_adapter."
            )
        return replace(
            recipe, config=config, lora=recipe.lora._replace(given=self._overrides.fields)
        )

    def weights(self) -> Checkpoint | None:
        """Returns the checkpoint that carried tensors are read from."""
        return self._checkpoint and self._checkpoint.carrier()

    def check_carried(self, names: Sequence[str]) -> None:
        """Raises if these tensors can no longer be copied from the source."""
        if self._checkpoint and names:
            self._checkpoint.carrier(names)

    def check_reads(self, reads: Sequence[SourceReads | None]) -> None:
        """Raises unless the ranks have all read one version of the source, and that undamaged."""
        ranks = {rank: each for rank, each in enumerate(reads) if each}
        if not ranks or (source := self.weights()) is None:
            return
        if len(reads) > 1:
            versions = {rank: each.version for rank, each in ranks.items()}
            check_same_version(Version.sampled(source), versions)
        verify_across_ranks(source, (each.sums for each in ranks.values()), SCAN_TILE_BYTES)

    @property
    def digest(self) -> bytes:
        """Of what all ranks must share: the options, and the source as far as that can be told."""
        recipe, lora, source = self.recipe, self.recipe.lora, self._checkpoint
        version = source and recipe.source and (source.version, len(recipe.source.names))
        config = without_derived(recipe.config)
        shared = [config, str(recipe.dtype), recipe.quantize, recipe.drop, version]
        text = json.dumps([*shared, lora.adapter, lora.merge, lora.given], sort_keys=True)
        return hashlib.sha256(text.encode()).digest()

    def config_read_from(self, label: str) -> Mapping[str, Any] | None:
        """Returns the source's stored config if `label` names the source's own folder."""
        source = self._checkpoint
        same = source and os.path.realpath(str(source.folder)) == os.path.realpath(label)
        return source.stored_config if source and same else None

    def side_bytes(self, name: str) -> bytes | None:
        """Reads one of the source's side files. Returns None if it has no such file."""
        return self._checkpoint.side_bytes(name) if self._checkpoint else None

    def generation_config(self, content: bytes) -> bytes:
        """Returns a generation_config.json with what `config=` changes, such as the end token."""
        stored = self._checkpoint.stored_config if self._checkpoint else {}
        given = (*(self._checkpoint.overrides if self._checkpoint else ()), self._overrides)
        stated = {k: v for each in given if not each.whole for k, v in each.fields.items()}
        if not stated and self.recipe.config == stored:
            return content
        return generation.amended(content, stored, self.recipe.config, stated)

    def side_files(self, saved: Mapping[str, TensorInfo] | None = None) -> list[SideFile]:
        """Lists the files to put beside the tensors in `saved`."""
        files = self._checkpoint.side_files() if self._checkpoint else []
        return [self._excluding_new_layers(file, saved or {}) for file in files]

    def _excluding_new_layers(self, file: SideFile, saved: Mapping[str, TensorInfo]) -> SideFile:
        """Lists added layers in ModelOpt's file, or engines would take them for quantized."""
        if file.name != modelopt.SIDE_FILE or (source := self.recipe.source) is None:
            return file
        if not (added := modules_of(saved, saved.keys() - source.names.keys())):
            return file
        settings = modelopt.excluding(parse_object(file.read(), file.name), added)
        return SideFile.of(file.name, encode_json(settings))
