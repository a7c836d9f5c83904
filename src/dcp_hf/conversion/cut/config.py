"""This module makes the config of a cut model, and checks that its layers keep their kinds."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, pairwise
from operator import attrgetter
from typing import Any

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.conversion.cut.numbering import Numbering
from dcp_hf.errors import Error
from dcp_hf.families import Family, require_architecture
from dcp_hf.model_config import Config, Sizes
from dcp_hf.quant.schemes.editing import config_edited

# These lists have a length that may equal the number of layers only by chance.
_NOT_BY_LAYER = re.compile(
    "^mtp_|token_id|architectures|section|multipliers|label|_(limit|size|index)$"
)
# These sections of a config have settings for each layer too.
_SECTION = re.compile("(attn|attention)_config$")
_COUNTED_FROM_ONE = ("ple_layer_ids",)
_SUGGESTIONS = 8


class ConfigCut:
    """A `ConfigCut` makes configs for smaller versions of the model in `catalog`."""

    def __init__(self, catalog: Catalog) -> None:
        self._config, self.old = catalog.config, require_architecture(catalog)
        self._family, self._sizes = self.old.family, self.old.sizes
        trailing = self.old.mtp.trailing and any(map(self.old.mtp.holds, catalog.names))
        self._trailing_layers = self._sizes.mtp_layers if trailing else 0

    def config(self, layers: int, experts: int | None) -> Config:
        """Returns the config of the first `layers` layers, with `experts` experts if given."""
        config = self._with_layers(layers) if layers < self._sizes.layers else self._config
        if fault := self._changed_layer(config, layers):
            counts = range(1, self._sizes.layers + 1)
            usable = (n for n in counts if not self._changed_layer(self._with_layers(n), n))
            raise Error(
                f"This {self._family.name} model cannot be cut to {layers} layers, since {fault}. "
                f"Give layers a number such as {', '.join(map(str, islice(usable, _SUGGESTIONS)))}."
            )
        if experts is not None and experts < self._sizes.experts:
            config = self._with_experts(config, experts)
        return config_edited(config, Numbering(self.old, layers, experts).settings)

    def _with_layers(self, layers: int) -> Config:
        sizes, numbering = self._sizes, Numbering(self.old, layers, None)
        text = model_config.text_of(self._config)
        fields = self._by_layer(text, numbering)
        if text.get("num_hidden_layers") == sizes.layers:
            fields["num_hidden_layers"] = layers
        config: Config = model_config.with_text(self._config, fields)
        config = self._with(config, attrgetter("layers"), layers, "num_hidden_layers")
        if "dense_layers" in self._family.sizes:
            # MTP layers that follow must not come to count as dense.
            dense = min(sizes.dense_layers, layers)
            config = self._with(config, attrgetter("dense_layers"), dense, "first_k_dense_replace")
        if "sharing_layers" in self._family.sizes:
            sharing = max(0, sizes.sharing_layers - (sizes.layers - layers))
            config = self._with(
                config, attrgetter("sharing_layers"), sharing, "num_kv_shared_layers"
            )
        # Qwen3-Omni's talker reads the output of one of the language model's layers.
        talker, key = config.get("talker_config"), "accept_hidden_layer"
        if isinstance(talker, dict) and type(talker.get(key)) is int:
            config = {**config, "talker_config": talker | {key: min(talker[key], layers)}}
        return config

    def _by_layer(self, section: Config, numbering: Numbering) -> dict[str, Any]:
        """Returns the new values of the settings that list layers, or have an entry for each."""
        count, fields = self._sizes.layers, dict[str, Any]()
        lengths = (count, count + self._sizes.mtp_layers)
        for key, value in section.items():
            if _NOT_BY_LAYER.search(key):
                continue
            kinds: Any = (list, str) if key.endswith("pattern") else list
            if isinstance(value, dict) and _SECTION.search(key):
                fields[key] = value | self._by_layer(value, numbering)
            elif isinstance(value, dict) and key == "per_layer_config":
                numbers = {name: numbering.layer(int(name)) for name in value if name.isdecimal()}
                kept = {name: number for name, number in numbers.items() if number is not None}
                fields[key] = {str(n).zfill(len(name)): value[name] for name, n in kept.items()}
            elif "layer" in key and isinstance(value, str) and re.fullmatch(r"[0-9, ]+", value):
                listed = [int(number) for number in re.findall("[0-9]{1,9}", value)]
                fields[key] = ",".join(map(str, _renumbered(listed, numbering)))
            elif "layer" in key and _are_layer_numbers(value, lengths[1]):
                fields[key] = _renumbered(value, numbering, first=key in _COUNTED_FROM_ONE)
            elif isinstance(value, kinds) and len(value) in lengths:
                fields[key] = value[: numbering.layer(count)] + value[count:]
        return fields

    def _changed_layer(self, config: Config, layers: int) -> str | None:
        """Tells how a layer that is kept would be of another kind under `config`, if one would."""
        old, new = self._sizes, self._sizes_of(config)
        try:
            if new.layers != layers:
                return "it is not known which setting counts its layers"
            if "loop_end" in self._family.sizes and layers < old.loop_end:
                return f"it runs its layers {old.loop_start} to {old.loop_end - 1} several times"
            for layer in range(layers + self._trailing_layers):
                before = layer if layer < layers else layer - layers + old.layers
                kinds = _kind(self._family, old, before), _kind(self._family, new, layer)
                if changed := [name for name in kinds[0] if kinds[0][name] != kinds[1][name]]:
                    return f"its layer {before} would then differ in its {changed[0]}"
        except Error as error:
            return f"its config would then be wrong ({error})"
        return None

    def _with_experts(self, config: Config, experts: int) -> Config:
        """Sets the number of experts, and lets the router choose only among those."""
        sizes, settings = self._sizes, self._sizes.config
        config = self._with(config, attrgetter("experts"), experts, "num_experts")
        chosen = min(sizes.chosen, experts)
        config = self._with(config, attrgetter("chosen"), chosen, "num_experts_per_tok")
        if type(groups := settings.get("n_group")) is int and groups > 0:
            if experts < (least := settings.get("group_scores", 1)):
                raise Error(
                    f"This model's router ranks a group by its best {least} experts: give experts "
                    f"at least {least}."
                )
            whole, rest = divmod(experts * groups, sizes.experts)
            groups = 1 if rest else whole
            config = self._with(config, _setting("n_group"), groups, "n_group")
            if type(best := settings.get("topk_group")) is int and best > groups:
                config = self._with(config, _setting("topk_group"), groups, "topk_group")
        new = self._sizes_of(config)
        if (new.experts, new.chosen) != (experts, chosen):
            raise Error(
                f"It is not known which setting counts the experts of this {self._family.name} "
                "model: leave experts out."
            )
        return config

    def _with(
        self, config: Config, read: Callable[[Sizes], object], value: int, usual: str
    ) -> Config:
        """Sets every key from which the family would `read` a number, or else the `usual` one.

        Configs spell a size in many ways, and some in two at once. So each key that has its present
        value is tried by itself.
        """
        text, keys = model_config.text_of(config), []
        if (present := read(self._sizes_of(config))) == value:
            return config
        alike = [key for key, stated in text.items() if stated in (present, [present] * 2)]
        others = {key: stated for key, stated in text.items() if key not in alike}
        fields = {key: [value] * 2 if isinstance(text[key], list) else value for key in alike}
        for key in alike:
            with suppress(Error):
                trials = (self._sizes_of(others | {key: new}) for new in (text[key], fields[key]))
                keys += [key] * (list(map(read, trials)) == [present, value])
        return model_config.with_text(config, {key: fields[key] for key in keys} or {usual: value})

    def _sizes_of(self, config: Config) -> Sizes:
        settings = self._family.settings(model_config.text_of(config))
        return Sizes(self._family.sizes, settings, config)


def _setting(key: str) -> Callable[[Sizes], object]:
    return lambda sizes: sizes.config.get(key)


def _kind(family: Family, sizes: Sizes, layer: int) -> dict[str, object]:
    """Returns all that a family declares about one layer. Of an MTP layer it knows less."""
    own = family.layer_sizes(sizes, layer) if family.layer_sizes else None
    kind: dict[str, object] = {"tensors": family.layer_roles(sizes, layer), "sizes": own}
    if layer >= sizes.layers:
        return kind
    return {"window": family.windowed(sizes, layer), "RoPE": family.rotated(sizes, layer), **kind}


def _are_layer_numbers(value: object, most: int) -> bool:
    """Tells whether a setting is a list of layers' numbers, and not of a flag for each layer."""
    if not isinstance(value, list) or not all(type(n) is int and 0 <= n <= most for n in value):
        return False
    if len(value) == most == 2 and 2 not in value:
        return False
    return all(first < second for first, second in pairwise(sorted(value)))


def _renumbered(numbers: list[int], numbering: Numbering, first: int = 0) -> list[int]:
    """Returns the new numbers of the layers that are kept, where `first` is the first layer's."""
    new = (numbering.layer(number - first) for number in numbers)
    return [number + first for number in new if number is not None]
