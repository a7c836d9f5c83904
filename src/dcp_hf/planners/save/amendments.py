"""What a save changes in `config.json` so that it describes the tensors: dtype, MTP and head."""

from collections.abc import Mapping, Set
from typing import Any

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, TensorInfo, dtype_name
from dcp_hf.errors import Error, listing
from dcp_hf.families import Place
from dcp_hf.layouts.megatron.rules import HEAD
from dcp_hf.planners.save.output import OutputMetadata, SaveOptions
from dcp_hf.planners.save.replicas import ReplicaMap

_NO_MTP = (
    "The model's config has MTP layers, but no rank holds these tensors of them. Pass every rank's "
    "whole state dict, and for a raw dict HFSavePlanner(model=model):"
)


def amended(
    output: OutputMetadata,
    stock: ReplicaMap,
    tensors: Mapping[str, TensorInfo],
    dropped: Set[str],
    dtype: torch.dtype | None,
) -> dict[str, Any]:
    dtype = _stated_dtype(output.recipe) or dtype
    config = model_config.with_dtype(output.config, dtype) if dtype else dict(output.config)
    _check_mtp(output, tensors.keys() | dropped)
    had_mtp = not output.recipe.source or any(map(output.mtp.holds, dropped))
    if had_mtp and not any(map(output.mtp.holds, tensors)):
        config = model_config.with_mtp_layers(config, 0)
    elif had_mtp and (architecture := output.architecture) and architecture.mtp.trailing:
        places = filter(None, map(architecture.place_of, tensors))
        if layers := [place.layer or 0 for place in places if place.stack == "mtp"]:
            config = model_config.with_mtp_layers(config, max(layers) + 1)
    return config | _as_classifier(output, stock, tensors)


def _stated_dtype(recipe: SaveOptions) -> torch.dtype | None:
    """The dtype that the caller wants loaders to use. A whole config only repeats the source's."""
    names = [recipe.stated.get(key) for key in ("dtype", "torch_dtype")]
    stated = next((each for each in FLOATS if dtype_name(each) in names), None)
    if stated is None or "model_type" in recipe.stated:
        return None
    if recipe.dtype not in (None, stated):
        raise Error(f"config gives the dtype {stated}, but dtype={recipe.dtype}: leave one out.")
    return stated


def _check_mtp(output: OutputMetadata, accounted: Set[str]) -> None:
    if architecture := output.architecture:
        layers = (Place(layer=layer, stack="mtp") for layer in range(output.summary.mtp_layers))
        needed = [architecture.name("mtp_projection", place) for place in layers]
        if lacking := [name for name in (*needed, *output.new_copies) if name not in accounted]:
            raise Error(listing(_NO_MTP, lacking))


def _as_classifier(
    output: OutputMetadata, stock: ReplicaMap, tensors: Mapping[str, TensorInfo]
) -> dict[str, Any]:
    """For a Megatron model whose output layer is one. transformers' says so by its class."""
    architecture = output.architecture
    if not architecture or (score := architecture.name("score")) not in stock.live:
        return {}
    if not stock.origin(score).endswith(HEAD):
        return {}
    fields: dict[str, Any] = {}
    if "Classification" not in str(output.config.get("architectures")):
        # Of transformers' two, only the one that labels each token has a bias.
        kind = "Token" if architecture.name("score", Place("bias")) in tensors else "Sequence"
        fields["architectures"] = [f"{architecture.family.stem}For{kind}Classification"]
    if (count := tensors[score].shape[0]) != architecture.sizes.labels:
        labels = {f"LABEL_{index}": index for index in range(count)}
        fields |= {"label2id": labels, "id2label": {str(i): name for name, i in labels.items()}}
        fields |= {"num_labels": count} if "num_labels" in output.config else {}
    return fields
