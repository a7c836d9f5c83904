"""This module works out the `config.json` of a save into a folder that already has one.

The config of a checkpoint that is being overwritten is replaced with it. But what the caller has
written into that config since, or into a folder without weights, is kept, or else the save is
refused. To tell the two apart, each save records the config that it would have written by itself.
"""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from dcp_hf import model_config
from dcp_hf.catalog import Listed, TensorInfo, commonest_float
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.layouts.transformers.classes import configs_of
from dcp_hf.planners.quantized.save_format import with_current_settings
from dcp_hf.planners.save.config import DERIVED_FIELDS, is_nested_config, review_config
from dcp_hf.planners.save.options import SaveOptions, StateDictSummary
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.schemes import unquantized

Config = Mapping[str, Any]
# A field is named by the keys of the nested configs that hold it, followed by its own.
Field = tuple[str, ...]

# These fields have no effect on the logits.
_HARMLESS = {
    *("use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"),
    *("attention_dropout", "output_router_logits", "router_aux_loss_coef", "label2id"),
}
_ABSENT = object()


class FolderConfig:
    """A `FolderConfig` reconciles a save's config with the one that its folder already holds.

    Args:
        label: The name by which messages call the folder.
        planned: The config that the save has by itself, which may be empty.
        tensors: The tensors that are stored.
        settings_known: A function that tells whether `planned` has the live model's settings.

    Attributes:
        tied: Two stored tensors that must be equal, because a config that is kept ties them.
    """

    def __init__(
        self,
        label: str,
        planned: Config,
        tensors: Mapping[str, TensorInfo],
        options: SaveOptions,
        settings_known: Callable[[], bool],
    ) -> None:
        self._path, self._planned, self._tensors = f"{label}/config.json", planned, tensors
        self._options, self._settings_known = options, settings_known
        self.tied: tuple[str, str] | None = None

    def resolve(
        self, present: Config, unedited: Config | None, *, overwrite: bool
    ) -> tuple[Config, Config]:
        """Returns the config to write, and the one to record for the next save.

        Args:
            present: The folder's config, which is not empty.
            unedited: What that was before the caller touched it. It is empty if the whole config is
                the caller's, and None if the folder has no weights either.
        """
        if not unquantized(self._planned):
            return self._kept(present), unedited or {}
        return self._merged(present, unedited, overwrite=overwrite), self._planned

    def _kept(self, present: Config) -> Config:
        """Returns the folder's own config, for a save that has neither a source nor a config."""
        config = dict(with_current_settings(present, self._planned, self._tensors))
        config.pop("transformers_weights", None)
        if config == unquantized(config) and (dtype := commonest_float(self._tensors.values())):
            config = model_config.with_dtype(config, dtype, top=False)
        self._check_fit(config, "give HFWriter the model's config=, with overwrite=True")
        warnings.warn(
            f"{self._path} is kept. Beyond their names and shapes, it is not checked against the "
            "weights. Give HFWriter a source or a config.",
            stacklevel=1,
        )
        return config

    def _merged(self, present: Config, unedited: Config | None, *, overwrite: bool) -> Config:
        """Returns the planned config with the caller's edits, as in a three-way merge."""
        planned = self._planned
        versions = [present, unedited or planned, planned]
        if not (edits := set(_differing(*versions[:2]))):
            return planned
        if not all(map(_is_harmless, edits)):
            versions = _as_transformers_reads(versions)
        theirs, base, ours = versions
        edits = set(_differing(theirs, base)) & set(_differing(theirs, ours))
        if overwrite and edits:
            # What the save itself changes in the source's config is the caller's latest word.
            source, asked = _as_transformers_reads([self._options.source_config, planned])
            edits -= set(_differing(source, asked)) & (
                set(_differing(base, ours)) if unedited else edits
            )
        added = {field for field in edits if _get(base, field) is _get(ours, field) is _ABSENT}
        settings = sorted(field for field in edits - added if not _is_harmless(field))
        changed = [field for field in _differing(base, ours) if not _is_harmless(field)]
        lines = [f"{'.'.join(f)} is {_show(theirs, f)}, not {_show(ours, f)}" for f in settings]
        if settings and (not unedited or changed or self._settings_known()):
            heading = (
                f"{self._path} was not written by dcp-hf, or has been edited, and disagrees with "
                "the model being saved. To keep its values, pass them as config=; else remove it:"
            )
            raise Error(listing(heading, lines))

        if settings:
            # The caller's spelling is kept whole, since old and new spellings do not mix.
            config, updated = present, [f for f in _differing(base, ours) if f not in edits]
            derived = {f for f in (*_fields(present), *_fields(planned)) if f[-1] in DERIVED_FIELDS}
            for field in (*updated, *sorted(derived)):
                config = _with(config, field, _get(planned, field))
        else:
            config = planned
            for field in sorted(edits):
                config = _with(config, field, _get(present, field))
        if settings or added:
            self._check_fit(config, "undo the edit, or remove the file")
        if settings:
            heading = (
                f"{self._path} has been edited, and keeps these settings. Remove it to undo that:"
            )
            warnings.warn(listing(heading, lines), stacklevel=1)
        return config

    def _check_fit(self, config: Config, remedy: str) -> None:
        """Raises unless a loader would find just these tensors by this config."""
        plain, stated = self._options.layout == "plain", unquantized(config)
        try:
            decoded = DequantizedCatalog(Listed(self._tensors, config))
            saved = Listed({name: decoded.info(name) for name in decoded.names}, stated)
            summary = StateDictSummary(megatron=False, tied=None, keys=list(saved.names))
            output = SaveOptions(layout="plain" if plain else None).output(summary)
            reviewed = review_config(output, saved, set())
        except Error as error:
            first, *offenders = str(error).split("\n")
            names = [line.strip() for line in offenders if line.startswith(" ")] or [first]
            heading = f"{self._path} does not fit these tensors: {remedy}."
            raise Error(listing(heading, names)) from None
        if (named := config.get("architectures")) and named != reviewed["architectures"]:
            raise Error(
                f"{self._path} has the architectures {named}, but the tensors are those of "
                f"{reviewed['architectures']}: {remedy}."
            )
        if not plain and (architecture := architecture_of(saved)) and architecture.tied:
            pair = architecture.name("embedding"), architecture.name("head")
            self.tied = pair if all(name in self._tensors for name in pair) else None


def _as_transformers_reads(configs: list[Config]) -> list[Config]:
    """Returns the configs with defaults filled in and old spellings renewed, where possible."""
    # transformers may be absent, or lack the model type, and its configs raise what they like.
    with suppress(Exception):
        return [config and _with_defaults(config) for config in configs]
    return configs


def _with_defaults(config: Config) -> Config:
    read = configs_of(config["model_type"], config)[0]
    return {"auto_map": config.get("auto_map"), **json.loads(read.to_json_string(use_diff=False))}


def _differing(first: Config, second: Config) -> list[Field]:
    """Returns the fields in which two configs differ, apart from those that a save derives."""
    fields = dict.fromkeys((*_fields(first), *_fields(second)))
    return [f for f in fields if f[-1] not in DERIVED_FIELDS and _get(first, f) != _get(second, f)]


def _fields(config: Config) -> Iterator[Field]:
    for key, value in config.items():
        if is_nested_config(key, value):
            yield from ((key, *field) for field in _fields(value))
        else:
            yield (key,)


def _is_harmless(field: Field) -> bool:
    return field[-1] in _HARMLESS


def _get(config: Any, field: Field) -> Any:
    for key in field:
        config = config.get(key, _ABSENT) if isinstance(config, Mapping) else _ABSENT
    return config


def _with(config: Config, field: Field, value: object) -> Config:
    """Returns the config with a field set, or removed if `value` is `_ABSENT`."""
    key, *rest = field
    if rest:
        inner = config.get(key)
        value = _with(inner if isinstance(inner, dict) else {}, tuple(rest), value) or _ABSENT
    return {k: v for k, v in {**config, key: value}.items() if v is not _ABSENT}


def _show(config: Config, field: Field) -> str:
    return "absent" if (value := _get(config, field)) is _ABSENT else repr(value)
