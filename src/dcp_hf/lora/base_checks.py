"""This module checks that a model's base weights are the ones that its adapter goes with.

PiSSA, OLoRA and similar methods move part of each base weight into the factors as they wrap a
model. Merging an adapter changes the base weights too. In each case, a load or a save of only one
half would give a wrong model.
"""

from collections.abc import Iterable, Sequence

import torch

from dcp_hf.errors import Error, listing
from dcp_hf.lora.config import base_changing_init, is_repeatable
from dcp_hf.lora.model_adapters import ModelAdapters
from dcp_hf.lora.wrappers import parse_if_wrapped, parse_name
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.state_dict.values import Path

_LOAD_FIRST = "Load the base weights before wrapping the model"
_CONVERT = "convert the adapter with PEFT's path_initial_model_for_weight_conversion"
_MERGED = (
    "These layers have an adapter merged into their base weights, which the load would put out of "
    "step with the factors. Call model.unmerge_adapter() first:"
)
# Rounding to bfloat16 leaves orthogonal columns with a cosine below this.
_ORTHOGONAL_COSINE = 2e-3


def check_base_load(adapters: ModelAdapters, items: Iterable[tuple[Path, object]]) -> None:
    """Refuses to replace the base weights that an adapter of the model was derived from."""
    if not _has_adapted_weight(adapters, items):
        return
    _check_unmerged(adapters)
    for adapter, method in _base_changing_inits(adapters).items():
        raise Error(
            f"The model's adapter {adapter!r} sets init_lora_weights to {method!r}, which has "
            "moved part of the base weights into its factors, so that part would count twice. "
            f"{_LOAD_FIRST}; if the checkpoint is the residual, wrap with init_lora_weights=True."
        )


def check_factors(items: Iterable[tuple[Path, object]], *, has_model: bool) -> None:
    """Refuses a load of base weights if the state dict's factors were derived from other ones.

    Without a model to state the initialization, that is judged by the factors' values.
    """
    layers: dict[tuple[str, str | None], dict[str, torch.Tensor]] = {}
    for path, value in items:
        if not (name := parse_if_wrapped(".".join(path))):
            continue
        if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, torch.nn.Parameter):
            layers.setdefault((name.owner, name.adapter), {})[name.kind] = value
    if has_model:
        return
    for adapter in {adapter for _, adapter in layers}:
        pairs = [p for (_, name), p in layers.items() if name == adapter and {"A", "B"} <= p.keys()]
        if pairs and all(_is_decomposition(pair["A"], pair["B"]) for pair in pairs):
            raise Error(
                "The model's LoRA factors look like a part of its base weights, as after PiSSA or "
                f"OLoRA, and that part would count twice. {_LOAD_FIRST}; if they are ordinary "
                "factors, pass HFLoadPlanner(model=model)."
            )


def check_adapter_load(adapters: ModelAdapters, adapter: str, stored: str | None) -> None:
    """Refuses to load an adapter onto base weights other than those that it was trained on.

    `stored` is the initialization of the adapter in the file, if that changes the base weights.
    """
    _check_unmerged(adapters)
    remedy = "Load the adapter into a model that is wrapped without that one."
    _check_other_adapters(adapters, adapter, remedy)
    in_model = _base_changing_inits(adapters).get(adapter)
    if stored and not is_repeatable(stored):
        raise Error(
            f"{ADAPTER_CONFIG} sets init_lora_weights to {stored!r}, which changes the base "
            f"weights at random, so they cannot be made again: {_CONVERT}. If the model holds "
            "that very residual, set init_lora_weights to true in the file and in the model."
        )
    if stored and stored != in_model:
        raise Error(
            f"{ADAPTER_CONFIG} sets init_lora_weights to {stored!r}, which changes the base "
            f"weights. Pass a model= that PEFT has initialized likewise, or {_CONVERT}."
        )
    if in_model and not stored:
        raise Error(
            f"The model was wrapped with init_lora_weights={in_model!r}, which has changed its "
            f"base weights, but {ADAPTER_CONFIG} is for unchanged ones. Wrap a fresh model with "
            "init_lora_weights=True."
        )


def check_adapter_save(
    adapters: ModelAdapters, adapter: str, given: object, *, megatron: bool
) -> None:
    """Refuses to save an adapter alone, unless PEFT can make its base weights again on loading it.

    `given` is the `init_lora_weights` of the config that the writer was given, if any.
    """
    remedy = "Save the whole model, with merge_adapter=True."
    _check_other_adapters(adapters, adapter, remedy)
    in_model = _base_changing_inits(adapters).get(adapter)
    stated = base_changing_init({"init_lora_weights": given})
    if given is not None and adapter in adapters.configs and stated != in_model:
        raise Error(
            f"The config given to HFWriter sets init_lora_weights to {given!r}, but the model's "
            f"adapter has {adapters.configs[adapter].get('init_lora_weights')!r}, so PEFT would "
            "apply it to other base weights. Leave the config out."
        )
    if (method := in_model or stated) and (megatron or not is_repeatable(method)):
        raise Error(
            f"The adapter sets init_lora_weights to {method!r}, which has changed the base weights "
            f"in a way that PEFT cannot repeat when it loads the adapter. {remedy}"
        )


def check_base_save(adapters: ModelAdapters, items: Sequence[tuple[Path, object]]) -> None:
    """Refuses to save base weights that lack the part which an adapter has taken from them."""
    has_factors = any(parse_name(path[-1]).added for path, _ in items)
    if has_factors or not _has_adapted_weight(adapters, items):
        return
    for adapter, method in _base_changing_inits(adapters).items():
        raise Error(
            f"The model's adapter {adapter!r} sets init_lora_weights to {method!r}, so its base "
            "weights are only a residual. Save with merge_adapter=True; for the residual itself, "
            "leave out model=."
        )


def _base_changing_inits(adapters: ModelAdapters) -> dict[str, str]:
    """Returns the initialization of each adapter that has changed the base weights."""
    methods = {name: base_changing_init(fields) for name, fields in adapters.configs.items()}
    return {name: method for name, method in methods.items() if method}


def _has_adapted_weight(adapters: ModelAdapters, items: Iterable[tuple[Path, object]]) -> bool:
    """Returns whether the state dict has a tensor of any layer that the model has factors for."""
    adapted = tuple({parse_name(name).base for name in adapters.settings})
    names = (parse_name(path[-1]) for path, _ in items) if adapted else ()
    return any(name.base.rpartition(".")[0].endswith(adapted) for name in names)


def _check_unmerged(adapters: ModelAdapters) -> None:
    if merged := [name for name, settings in adapters.settings.items() if settings.merged]:
        raise Error(listing(_MERGED, (name.rpartition(".lora_")[0] for name in merged)))


def _check_other_adapters(adapters: ModelAdapters, adapter: str, remedy: str) -> None:
    for other, method in _base_changing_inits(adapters).items():
        if other != adapter:
            raise Error(
                f"The model's adapter {other!r} sets init_lora_weights to {method!r}, which has "
                f"changed the base weights under {adapter!r} too. {remedy}"
            )


def _is_decomposition(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Returns whether B's columns are orthogonal, as after an SVD or QR but not after training."""
    if b.is_meta or b.dim() != 2 or b.shape[1] < 2 or not (b.any() and a.any()):
        return False
    columns = b.detach().float()
    columns = columns / columns.norm(dim=0)
    return bool((columns.T @ columns).fill_diagonal_(0).abs().max() < _ORTHOGONAL_COSINE)
