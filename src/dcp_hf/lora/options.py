"""This module adds the arguments that concern adapters to the options of a save."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from dcp_hf import model_config
from dcp_hf.errors import Error
from dcp_hf.lora.model_adapters import ModelAdapters
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.storage.files import LocalPath
from dcp_hf.storage.folder import CONFIG, read_config


@dataclass(frozen=True)
class LoraSaveOptions(SaveOptions):
    """`LoraSaveOptions` are those of a save that writes an adapter by itself, or merges one."""

    # A merge may leave this None, if the model has only one adapter.
    adapter: str | None = None
    merge: bool = False
    adapters: ModelAdapters = field(default_factory=ModelAdapters)
    # The fields of the adapter's config that the writer was given as `config=`.
    given_config: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, options: SaveOptions, adapter: str | None, adapters: ModelAdapters, *, merge: bool
    ) -> "LoraSaveOptions":
        """Returns `options` with a planner's `adapter` and `merge_adapter` added."""
        values = {f.name: getattr(options, f.name) for f in fields(options) if f.init}
        if not merge:
            refuse_with_adapter(quantize=options.quantize)
            values["writes_config"] = False
            if options.overrides and options.overrides.of_adapter:
                values |= {"given_config": options.stated, "overrides": None}
        return cls(**values, adapter=adapter, merge=merge, adapters=adapters)

    @property
    def shared(self) -> list[object]:
        """The LoRA options that all ranks must agree on, as JSON values."""
        return [self.adapter, self.merge, self.given_config]

    @property
    def own_config(self) -> Mapping[str, Any]:
        """The fields of the config that the model has for the adapter, if it has one."""
        return self.adapters.configs.get(self.adapter or "", {})

    def base_vocab_size(self) -> int | None:
        """Returns the `vocab_size` of the base checkpoint, if it is known.

        Without a source, it is looked up in the checkpoint that the adapter's config names.
        """
        size = model_config.text_of(self.source_config).get("vocab_size")
        if self.checkpoint is None:
            base = _config_of_base({**self.own_config, **self.stated, **self.given_config})
            size = base.get("vocab_size")
        return size if isinstance(size, int) and size else None


def refuse_with_adapter(**options: object) -> None:
    """Refuses options that have no meaning in a load or a save of an adapter by itself."""
    if given := [name for name, value in options.items() if value]:
        raise Error(f"An adapter by itself is in PEFT's format: leave out {' and '.join(given)}.")


def _config_of_base(adapter_config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the base's text config if it is in a local folder or the Hub's cache, or else {}."""
    if not isinstance(name := adapter_config.get("base_model_name_or_path"), str) or not name:
        return {}
    with suppress(Error, ImportError, OSError, ValueError):
        if not (folder := LocalPath(name)).is_dir():
            from huggingface_hub import try_to_load_from_cache

            cached = try_to_load_from_cache(name, CONFIG, revision=adapter_config.get("revision"))
            if not isinstance(cached, str):
                return {}
            folder = LocalPath(cached).parent
        return model_config.text_of(read_config(folder))
    return {}
