"""This module finds the family that is nearest to a checkpoint whose `model_type` has none.

Each family is tried on the checkpoint. The nearest has the fewest tensors that are missing, left
over or of another shape, and then the fewest settings that differ. Only the first layers are
compared, and one expert of each, so the time does not depend on the model's size.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import registry
from dcp_hf.families.architecture import Architecture
from dcp_hf.families.building_blocks import SIDE_BY_SIDE
from dcp_hf.families.family import Family, Prefixes
from dcp_hf.families.wrapper import Wrapper, wrapper
from dcp_hf.model_config import Config

# This many layers show every kind of layer that the built-in families alternate between.
_LAYERS = 12
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_HEAD = "lm_head.weight"
# Every family reads these keys, or they do not change what a language model computes.
_COMMON_KEYS = re.compile(
    r"_.*|.*_token_(ids?|index)|.*_dropout|.*_version|.*dtype|.*_aux_loss_coef|output_.*|"
    r"architectures|auto_map|model_type|initializer_range|use_cache|pretraining_tp|id2label|"
    r"label2id|quantization_config|tie_word_embeddings|max_position_embeddings|rope_parameters|"
    r"rope_scaling|rope_theta|layer_types|return_dict|is_encoder_decoder|chunk_size_feed_forward"
)
# A family's functions may fail in any of these ways on a config that is not meant for them.
_MISREAD = (Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Towers(NamedTuple):
    """A `Towers` says where a multimodal checkpoint has its language model, and its towers."""

    prefixes: Prefixes
    modules: tuple[str, ...]


class Fit(NamedTuple):
    """A `Fit` describes how one family differs from a checkpoint."""

    family: Family
    # If the family describes only the language model, what is to be put around it.
    towers: Towers | None
    # One line for each kind of tensor that does not fit, or for a size that cannot be read.
    misfits: list[str]
    # The config's keys that the family does not read.
    unread: list[str]
    # The number of settings that the family assumes and the config does not state.
    assumed: int


class _Recorded(dict[str, Any]):
    """A `_Recorded` is a config that remembers which keys were asked for."""

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        self.read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def nearest(catalog: Catalog, outer: Wrapper | None = None) -> Fit:
    """Returns the best fit of any family, or of any language model within `outer`."""
    config, text = catalog.config, model_config.text_of(catalog.config)
    # One name of each kind stands for all layers and experts.
    kinds = {_kind(name): name for name in sorted(catalog.names, reverse=True)}
    catalog.prefetch_headers(kinds.values())
    class_names = str(text.get("architectures") or config.get("architectures"))
    model_type = str(text.get("model_type"))

    def distance(fit: Fit) -> tuple[int, ...]:
        family = fit.family
        return (
            len(fit.misfits),
            family.name != model_type,
            f"'{family.stem}For" not in class_names,
            len(fit.unread) + fit.assumed,
            -len(family.name) * model_type.startswith(family.name),
            # Of families that are equally near, the plainest is the likeliest.
            len(family.roles),
            len(family.defaults),
        )

    fits = (
        Fit(family, towers, *_compare(tried, catalog, kinds))
        for family, towers, tried in _candidates(catalog, outer)
    )
    return min(fits, key=distance)


def _kind(name: str) -> str:
    return _NUMBER.sub("*", name)


def _candidates(
    catalog: Catalog, outer: Wrapper | None
) -> Iterator[tuple[Family, Towers | None, Family]]:
    """Yields each family, the towers to put around it if any, and the whole that results."""
    towers = None if outer else _towers_of(catalog)
    for family in registry.FAMILIES.values():
        if family.towers:
            if towers and not isinstance(family, Wrapper):
                yield family, None, family
        elif outer:
            yield family, None, outer.around(family)
        elif towers:
            whole = wrapper(family, "", "", *towers.modules, prefixes=(towers.prefixes,))
            yield family, towers, whole
        else:
            yield family, None, family


def _towers_of(catalog: Catalog) -> Towers | None:
    """Finds a multimodal checkpoint's parts. Returns None for a language model alone."""
    levels = model_config.levels(catalog.config)
    if len(levels) == 1 and levels[0].keys().isdisjoint({"vision_config", "audio_config"}):
        return None
    names = list(catalog.names)
    bases = Counter(name.partition("layers.")[0] for name in names if "layers." in name)
    embedded = (
        base for base, _ in bases.most_common() if base + "embed_tokens.weight" in catalog.names
    )
    if (base := next(embedded, None)) is None:
        return Towers(SIDE_BY_SIDE[0], ())
    tops = [name.removesuffix(_HEAD) for name in names if name.endswith(_HEAD)]
    usual = base.removesuffix("model.") if base.endswith(".model.") else ""
    top = max(filter(base.startswith, tops), key=len, default=usual)
    others = [name for name in names if not name.startswith((base, top + _HEAD, "mtp."))]
    shared = "model." if others and all(name.startswith("model.") for name in others) else ""
    modules = {name.removeprefix(shared).partition(".")[0] for name in others}
    return Towers(Prefixes(base, top, shared), tuple(sorted(modules)))


def _compare(
    family: Family, catalog: Catalog, kinds: Mapping[str, str]
) -> tuple[list[str], list[str], int]:
    """Returns the `misfits`, `unread` and `assumed` of a `Fit`."""
    text = model_config.text_of(catalog.config)
    settings, assumed = _Recorded(family.settings(text)), 0
    try:
        architecture = Architecture(family, catalog.config, catalog)
        architecture.sizes = model_config.Sizes(family.sizes, settings, catalog.config)
        expected = _expected_kinds(family, catalog, settings)
        misfits = list(_misfits(architecture, catalog, kinds, expected)) if kinds else []
        architecture.count_experts()
        for size in family.sizes:
            with suppress(Error):
                getattr(architecture.sizes, size)
        # No config states these, and they change what the same tensors compute.
        assumed = architecture.sizes.rope_interleaved + family.centred("attention_norm")
    except _MISREAD as cause:
        misfits = [str(cause), *(f"{kind} cannot be compared" for kind in kinds)]
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    stated = {*text, *(rope if isinstance(rope, dict) else ())}
    declared = {*family.defaults, *family.constants}
    read = settings.read.union(declared, *family.spellings.values())
    unread = [key for key, value in text.items() if key not in read and value is not None]
    unread = [key for key in unread if not _COMMON_KEYS.fullmatch(key)]
    return misfits, sorted(unread), assumed + len(declared - stated)


def _expected_kinds(family: Family, catalog: Catalog, settings: Config) -> set[str]:
    """Returns the kinds of tensors that the family expects in the first layers and outside them."""
    # A class that generates text has a head, whatever the checkpoint's own class is called.
    config = {**catalog.config, "architectures": ["ForCausalLM"]}
    small = replace(family, sizes={**family.sizes, "experts": lambda s: 1})
    architecture, kinds = Architecture(small, config, catalog), set()
    architecture.sizes = model_config.Sizes(small.sizes, settings, config)
    for stored in architecture.expected_tensors():
        if (place := architecture.place_of(stored.name)) and place.layer == _LAYERS:
            break
        kinds.add(_kind(stored.name))
    return kinds


def _misfits(
    architecture: Architecture, catalog: Catalog, kinds: Mapping[str, str], expected: set[str]
) -> Iterator[str]:
    missing = (*sorted(expected - kinds.keys()), *architecture.missing_towers())
    yield from (f"{kind} is missing" for kind in missing)
    for kind, name in sorted(kinds.items()):
        if kind not in expected:
            yield from [f"{kind} has no role"] * (not architecture.optional(name))
        elif (shape := architecture.shape_of(name)) != (stored := catalog.info(name).shape):
            yield f"{name} is {stored}, and would be {shape}"
