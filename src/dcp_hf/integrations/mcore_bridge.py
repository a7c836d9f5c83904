"""This module has `Bridge`, for ms-swift and other code that was written for mcore-bridge.

`Bridge` has the three methods of mcore-bridge's `GPTBridge`, and serves any megatron-core model.
Only `install`, which gives one to every model that mcore-bridge builds, imports that package.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

from dcp_hf import megatron
from dcp_hf.collectives.ranks import Ranks
from dcp_hf.conversion.converted_save import save_converted
from dcp_hf.conversion.converter import ConvertedReader, Converter, converted
from dcp_hf.dcp.load_planner import HFLoadPlanner
from dcp_hf.dcp.reader import HFReader, as_reader
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.dcp.writer import HFWriter
from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.model import chunks_of
from dcp_hf.lora.wrappers import parse_name
from dcp_hf.names import globs
from dcp_hf.state_dict.megatron import finish_gathering
from dcp_hf.sync.export import export_weights
from dcp_hf.sync.sending import Sender
from dcp_hf.training.options import unwrapping_errors

__all__ = ["Bridge", "install"]

_Path = str | os.PathLike[str]
_Models = torch.nn.Module | Sequence[torch.nn.Module]

# ms-swift builds a classifier or an embedding model from the checkpoint of one that generates.
_NEW_FOR_TASK = {"seq_cls": ["score.weight"]}
_UNUSED_FOR_TASK = {"seq_cls": ["lm_head.weight"], "embedding": ["lm_head.weight"]}


class Bridge:
    """Loads, saves and exports a Megatron model's weights, with mcore-bridge 1.8's signatures.

        bridge = Bridge()
        bridge.load_weights(chunks, "Qwen/Qwen3-30B-A3B")
        bridge.save_weights(chunks, "out")

    All ranks must make each call. A `converter(name, tensor)` returns a new name and tensor, or
    None to drop the tensor.

    Args:
        source: The checkpoint that the model came from, for a model that this bridge does not load.
        allow_missing, allow_unused: As for `HFLoadPlanner`.
    """

    # Without this attribute, ms-swift does not save an adapter beside its merged model.
    _support_hf_grouped_lora = True

    def __init__(
        self,
        source: _Path | HFReader | None = None,
        *,
        allow_missing: Iterable[str] = (),
        allow_unused: Iterable[str] = (),
    ) -> None:
        self._source = None if source is None else as_reader(source)
        self._allow_missing, self._allow_unused = globs(allow_missing), globs(allow_unused)
        # One bridge may load a policy and its reference model from different checkpoints.
        self._loaded = WeakKeyDictionary[torch.nn.Module, HFReader]()

    def load_weights(
        self,
        mg_models: _Models,
        hf_model_dir: _Path | HFReader,
        peft_format: bool = False,
        adapter_name: str = "default",
        converter: Converter | None = None,
    ) -> None:
        """Fills the model from a folder, a URL, a Hub id or an `HFReader`, and remembers that.

        With `peft_format`, it fills the LoRA adapter `adapter_name`. The converter's tensors are
        read on first use, and also have mcore-bridge's `load` method.
        """
        if isinstance(hf_model_dir, HFReader):
            reader = hf_model_dir
        elif peft_format:
            reader = HFReader(hf_model_dir, source=self._source_of(mg_models))
        else:
            reader = HFReader(hf_model_dir, config=_setting(mg_models, "hf_config"))
        if converter:
            reader = ConvertedReader(reader, converter, lazy=True)
        task = _setting(mg_models, "task_type")
        planner = HFLoadPlanner(
            adapter=adapter_name if peft_format else None,
            allow_missing=[*self._allow_missing, *_NEW_FOR_TASK.get(task, ())],
            allow_unused=[*self._allow_unused, *_UNUSED_FOR_TASK.get(task, ())],
        )
        with unwrapping_errors():
            dcp_load(_state_of(mg_models), storage_reader=reader, planner=planner)
        if not peft_format:
            self._loaded[_first_chunk(mg_models)] = reader

    def save_weights(
        self,
        mg_models: _Models,
        output_dir: _Path,
        peft_format: bool = False,
        adapter_name: str = "default",
        converter: Converter | None = None,
        max_shard_size: int | str = "5GB",
        save_missing_weights: bool | str = False,
        *,
        args: Any = None,
        processor: Any = None,
    ) -> None:
        """Saves a whole Hugging Face folder, or with `peft_format` an adapter's. It overwrites.

        Args:
            save_missing_weights: Whether to copy from the source every tensor that the model lacks.
                A path also names the source. Whole parts, such as a tower, are copied in any case.
            args: ms-swift's arguments, whose `model_dir` is the source if none was loaded.
            processor: A tokenizer or processor, which is saved in place of the source's.
        """
        named = save_missing_weights if isinstance(save_missing_weights, str) else None
        source = self._source_of(mg_models, named or getattr(args, "model_dir", None))
        if named and source and os.fspath(source.path) != named:
            source = HFReader(named, config=_setting(mg_models, "hf_config"))
        state, planner = _to_save(mg_models, peft_format, adapter_name)
        if save_missing_weights and not peft_format:
            planner.carry = ("*",)
        writer = HFWriter(
            output_dir, source=_required(source), max_shard_size=max_shard_size, overwrite=True
        )
        if processor is not None and not peft_format:
            # The save keeps this tokenizer, and learns from it which rows belong to added tokens.
            ranks = Ranks(None)
            ranks.run_step(lambda: ranks.own or processor.save_pretrained(output_dir))
        with unwrapping_errors():
            if converter:
                save_converted(state, writer, planner, converter)
            else:
                dcp_save(state, storage_writer=writer, planner=planner)

    def export_weights(
        self,
        mg_models: _Models,
        target_device: torch.device | str | None = None,
        only_master_rank: bool = False,
        peft_format: bool = False,
        adapter_name: str = "default",
        converter: Converter | None = None,
        tqdm_desc: str = "Exporting: ",
        disable_tqdm: bool = True,
        _is_saving: bool = False,
        skip_unsupported_export: bool = False,
        include_module_names: Collection[str] | None = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each whole tensor with its Hugging Face name. Every rank must take them all.

        `include_module_names` keeps only the tensors of Megatron's modules with these names, such
        as "linear_qkv". The four arguments before it have no effect: no progress is shown, and a
        tensor that cannot be exported is an error.
        """
        source = _required(self._source_of(mg_models))
        state, planner = _to_save(mg_models, peft_format, adapter_name)
        wanted = None
        if include_module_names is not None:
            wanted = _names_in(include_module_names, state, planner, source)
        receiver = 0 if only_master_rank else None
        with closing(
            export_weights(state, source=source, planner=planner, rank=receiver)
        ) as export:
            for name, tensor in (pair for bucket in export for pair in bucket):
                if wanted is None or name in wanted:
                    pair = name, tensor.to(device=target_device)
                    if result := converted(converter, *pair) if converter else pair:
                        yield result

    def _source_of(self, models: _Models, fallback: str | None = None) -> HFReader | None:
        """Returns the checkpoint that the model was loaded from, or else is said to follow."""
        if known := self._loaded.get(_first_chunk(models), self._source):
            return known
        config = _setting(models, "hf_config")
        path = fallback or getattr(config, "name_or_path", None)
        return HFReader(path, config=config) if path else None


def install() -> None:
    """Makes `config.bridge` a `Bridge` for every model that mcore-bridge builds from now on."""
    from mcore_bridge import ModelConfig

    set_up = ModelConfig.__post_init__

    @wraps(set_up)
    def set_up_with_bridge(config: Any) -> None:
        set_up(config)
        config.bridge = Bridge()

    ModelConfig.__post_init__ = set_up_with_bridge


def _first_chunk(models: _Models) -> torch.nn.Module:
    """Returns a module that identifies the model, whatever has come to wrap it."""
    if not (chunks := chunks_of(models)):
        raise Error("mg_models must be a megatron-core model, or a list of its chunks.")
    megatrons = (each for each in chunks[0].modules() if "pre_process" in vars(each))
    chunk: torch.nn.Module = next(megatrons, chunks[0])
    return chunk


def _setting(models: _Models, name: str) -> Any:
    """Returns a field that mcore-bridge adds to a model's config, or None for another model."""
    return getattr(getattr(_first_chunk(models), "config", None), name, None)


def _required(source: HFReader | None) -> HFReader:
    if source is None:
        raise Error(
            "The bridge has not loaded this model, and so has no config.json or names for it. Call "
            "load_weights first, or make it with Bridge(source)."
        )
    return source


def _state_of(models: _Models) -> dict[str, torch.Tensor]:
    """Returns the rank's state dict. If one stage's is refused, every rank raises."""
    return Ranks(None).run_step(lambda: megatron.state_dict(models))


def _to_save(
    models: _Models, peft_format: bool, adapter: str
) -> tuple[dict[str, torch.Tensor], HFSavePlanner]:
    """Returns the state dict and the planner for an adapter, or for the model's own weights.

    As in mcore-bridge, those weights include an adapter only while it is merged into them, and the
    adapter's copies of whole modules take the place of their originals.
    """
    finish_gathering(models)
    state = _state_of(models)
    if peft_format:
        return state, HFSavePlanner(adapter=adapter)
    names = {key: parse_name(key) for key in state}
    keys = {name.base: key for key, name in names.items() if name.kind == "base"}
    weights = {key: state[key] for key in keys.values()}
    for key, name in names.items():
        if name.kind == "copy" and name.adapter == adapter:
            weights[keys.get(name.base, name.base)] = state[key]
    return weights, HFSavePlanner(drop=_UNUSED_FOR_TASK.get(_setting(models, "task_type"), ()))


def _names_in(
    modules: Collection[str],
    state: dict[str, torch.Tensor],
    planner: HFSavePlanner,
    source: HFReader,
) -> set[str]:
    """Returns the Hugging Face names of what any rank holds in modules with these names."""
    ranks = Ranks(None)

    def held() -> list[str]:
        sender = Sender(planner, source, None, ranks.count, is_coordinator=False)
        sender.make_plan(state)
        regions = sender.plan.local_plan.regions
        return [r.name for r in regions if not set(modules).isdisjoint(r.origin.split(".")[:-1])]

    names = ranks.plan_on_coordinator(
        0, ranks.run_step(held), lambda each: [set[str]().union(*each)] * len(each)
    )
    if not names:
        raise Error(
            f"The model has no weights in modules named {sorted(modules)}: give Megatron's names, "
            "such as linear_qkv, or None for all."
        )
    return names
