"""Checks that a model's base weights are the ones that its adapter goes with.

PiSSA, OLoRA and their like move part of each base weight into the factors as they wrap a model, and
DoRA takes its magnitudes from the base weights. Merging an adapter changes the base weights too.
"""

from collections.abc import Iterable, Sequence

import torch

from dcp_hf.errors import Error, listing
from dcp_hf.lora.config import is_repeatable, rebasing_of
from dcp_hf.lora.live import Live
from dcp_hf.lora.names import marked, parse
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.state_dict.values import Path

_LOAD_FIRST = "Load the base weights before wrapping the model"
_CONVERT = "convert the adapter with PEFT's path_initial_model_for_weight_conversion"
_MERGED = (
    "These layers have an adapter merged into their base weights, which the load would put out of "
    "step with the factors. Call model.unmerge_adapter() first:"
)
# Rounding to bfloat16 leaves orthogonal columns with a cosine below this.
_ORTHOGONAL = 2e-3


def check_base_load(live: Live, items: Iterable[tuple[Path, object]]) -> None:
    """Refuses to replace the base weights that an adapter of the model was derived from."""
    if not _has_adapted_weight(live, items):
        return
    check_unmerged(live)
    for adapter, method in _rebased(live).items():
        raise Error(
            f"The model's adapter {adapter!r} sets init_lora_weights to {method!r}, which has "
            "moved part of the base weights into its factors, so that part would count twice. "
            f"{_LOAD_FIRST}; if the checkpoint is the residual, wrap with init_lora_weights=True."
        )


def check_factors(items: Iterable[tuple[Path, object]], *, has_model: bool) -> None:
    """Refuses a load of base weights if the state dict's own adapter shows that it needs others."""
    pairs: dict[tuple[str, str | None], dict[str, torch.Tensor]] = {}
    for path, value in items:
        if not (name := marked(key := ".".join(path))):
            continue
        if name.kind == "variant" and name.owner == "DoRA":
            raise Error(
                f"{key} is a DoRA magnitude, taken from the present base weights. {_LOAD_FIRST}; "
                "if you load the adapter next, leave its tensors out of the state dict."
            )
        if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, torch.nn.Parameter):
            pairs.setdefault((name.owner, name.adapter), {})[name.kind] = value
    if has_model:
        return
    for adapter in {adapter for _, adapter in pairs}:
        own = [p for (_, name), p in pairs.items() if name == adapter and {"A", "B"} <= p.keys()]
        if own and all(_is_decomposition(pair["A"], pair["B"]) for pair in own):
            raise Error(
                "The model's LoRA factors look like a part of its base weights, as after PiSSA or "
                f"OLoRA, and that part would count twice. {_LOAD_FIRST}; if they are ordinary "
                "factors, pass HFLoadPlanner(model=model)."
            )


def check_unmerged(live: Live) -> None:
    if merged := [name for name, settings in live.settings.items() if settings.merged]:
        raise Error(listing(_MERGED, (name.rpartition(".lora_")[0] for name in merged)))


def check_adapter_load(live: Live, adapter: str, stored: str | None) -> None:
    """`stored` is the initialization of the adapter to be loaded, if it changes base weights."""
    check_unmerged(live)
    _check_others(live, adapter, "Load the adapter into a model that is wrapped without that one.")
    own = _rebased(live).get(adapter)
    if stored and not is_repeatable(stored):
        raise Error(
            f"{ADAPTER_CONFIG} sets init_lora_weights to {stored!r}, which changes the base "
            f"weights at random, so they cannot be made again: {_CONVERT}. If the model holds "
            "that very residual, set init_lora_weights to true in the file and in the model."
        )
    if stored and stored != own:
        raise Error(
            f"{ADAPTER_CONFIG} sets init_lora_weights to {stored!r}, which changes the base "
            f"weights. Pass a model= that PEFT has initialized likewise, or {_CONVERT}."
        )
    if own and not stored:
        raise Error(
            f"The model was wrapped with init_lora_weights={own!r}, which has changed its base "
            f"weights, but {ADAPTER_CONFIG} is for unchanged ones. Wrap a fresh model with "
            "init_lora_weights=True."
        )


def check_adapter_save(live: Live, adapter: str, given: object, *, megatron: bool) -> None:
    """Refuses an adapter by itself unless PEFT can make its base weights again when it loads it.

    `given` is the `init_lora_weights` of the config that the writer was given, if any.
    """
    remedy = "Save the whole model, with merge_adapter=True."
    _check_others(live, adapter, remedy)
    own, stated = _rebased(live).get(adapter), rebasing_of({"init_lora_weights": given})
    if given is not None and adapter in live.configs and stated != own:
        raise Error(
            f"The config given to HFWriter sets init_lora_weights to {given!r}, but the model's "
            f"adapter has {live.configs[adapter].get('init_lora_weights')!r}, so PEFT would apply "
            "it to other base weights. Leave the config out."
        )
    if (method := own or stated) and (megatron or not is_repeatable(method)):
        raise Error(
            f"The adapter sets init_lora_weights to {method!r}, which has changed the base weights "
            f"in a way that PEFT cannot repeat when it loads the adapter. {remedy}"
        )


def check_base_save(live: Live, items: Sequence[tuple[Path, object]]) -> None:
    """Refuses to save base weights that lack the part which an adapter has taken from them."""
    has_factors = any(parse(path[-1]).added for path, _ in items)
    if has_factors or not _has_adapted_weight(live, items):
        return
    for adapter, method in _rebased(live).items():
        raise Error(
            f"The model's adapter {adapter!r} sets init_lora_weights to {method!r}, so its base "
            "weights are only a residual. Save with merge_adapter=True; for the residual itself, "
            "leave out model=."
        )


def _rebased(live: Live) -> dict[str, str]:
    """Gives the initialization of each adapter that has changed the base weights."""
    return {name: method for name, each in live.configs.items() if (method := rebasing_of(each))}


def _has_adapted_weight(live: Live, items: Iterable[tuple[Path, object]]) -> bool:
    adapted = tuple({parse(name).base for name in live.settings})
    names = (parse(path[-1]) for path, _ in items) if adapted else ()
    return any(name.base.rpartition(".")[0].endswith(adapted) for name in names)


def _check_others(live: Live, adapter: str, remedy: str) -> None:
    for other, method in _rebased(live).items():
        if other != adapter:
            raise Error(
                f"The model's adapter {other!r} sets init_lora_weights to {method!r}, which has "
                f"changed the base weights under {adapter!r} too. {remedy}"
            )


def _is_decomposition(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tells whether B's columns are orthogonal, as after an SVD or QR and never after training."""
    if b.is_meta or b.dim() != 2 or b.shape[1] < 2 or not (b.any() and a.any()):
        return False
    columns = b.detach().float()
    columns = columns / columns.norm(dim=0)
    return bool((columns.T @ columns).fill_diagonal_(0).abs().max() < _ORTHOGONAL)
