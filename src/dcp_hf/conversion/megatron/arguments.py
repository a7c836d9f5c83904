"""This module finds the settings of a Megatron checkpoint's model that its keys do not show."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from dcp_hf.conversion.megatron.recorded_settings import (
    SWIFT_BASE,
    as_arguments,
    megatron_settings,
    yarn_arguments,
)
from dcp_hf.conversion.megatron.run_config import recorded_model
from dcp_hf.errors import Error
from dcp_hf.families import Family
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.torch_dist.keys import stock_row_order
from dcp_hf.layouts.megatron.torch_dist.options import (
    CENTRED,
    INDEXER_ORDERS,
    PLAIN,
    RECORD,
    DistOptions,
)
from dcp_hf.storage.distcp import metadata
from dcp_hf.storage.distcp.archives import read_object
from dcp_hf.storage.distcp.metadata import ByteRange
from dcp_hf.storage.distcp.pickles import Record, Refused
from dcp_hf.storage.files import StorePath

# A run's pickled arguments are expected to mention only these names, and those in `_PACKAGES`.
_NAMES = {
    *("argparse.Namespace", "types.SimpleNamespace", "signal.Signals", "_io.BytesIO"),
    *("_codecs.encode", "collections.defaultdict", "collections.deque"),
    *(
        f"{module}.{name}"
        for module in ("builtins", "__builtin__")
        for name in ("set", "frozenset", "list", "dict", "int", "long", "bytes", "bytearray")
    ),
}
# These packages' enums and configs change with each release. Like all names in a pickle, they are
# only read as text.
_PACKAGES = ("megatron.", "torch.", "numpy.")
_ZERO_CENTERED = ("layernorm_zero_centered_gamma", "apply_layernorm_1p")
_INDEXER_INTERLEAVED = ("dsa_indexer_rope_interleaved", "dsa_indexer_rotary_interleaved")
# Megatron-Bridge interleaves these rows only in memory, and saves them in the usual order.
_IN_MEMORY = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


def saved_model_settings(
    common: ByteRange | None,
    family: Family,
    options: DistOptions,
    where: StorePath,
    *,
    hybrid: bool,
) -> MegatronSettings:
    """Returns the settings of the model that saved the iteration in `where`.

    `common` is its pickled state that is not tensors. The caller's `options` supply what is not
    recorded, and must not contradict what is.
    """
    state = _common_state(common, options) if common else {}
    of_run = _run_arguments(fields_of(state.get("args")), recorded_model(where), family)
    arguments, row_options = scalar_fields(of_run), scalar_fields(state.get(RECORD))
    if centering := [arguments[name] for name in _ZERO_CENTERED if name in arguments]:
        row_options["norms"] = CENTRED if any(centering) else PLAIN
    if pairing := [arguments[name] for name in _INDEXER_INTERLEAVED if name in arguments]:
        orders = (name for name, order in INDEXER_ORDERS.items() if order == (True, any(pairing)))
        row_options["indexer_rope"] = next(orders) if "index_q" in family.roles else None
    for name in ("norms", "indexer_rope"):
        given, recorded = getattr(options, name), row_options.get(name)
        if given and recorded and given != recorded:
            raise Error(f"{name} is {given!r}, but {where} records {recorded!r}: leave it out.")
        row_options[name] = given or recorded
    options = replace(options, norms=row_options["norms"], indexer_rope=row_options["indexer_rope"])
    if options.norms is None:
        raise Error(
            f"{where} does not record whether its norms are zero-centred. Give norms: {CENTRED!r} "
            f"if the model set layernorm_zero_centered_gamma, and otherwise {PLAIN!r}."
        )

    if _is_padded_by_slice(arguments):
        raise Error(
            f"{where} has weights sharded beyond tensor parallelism, which may pad each slice and "
            "does not record it. Load it into its model, and save that with HFWriter."
        )

    arguments["is_hybrid_model"] = hybrid
    # Megatron-LM has a default for the groups, which counts only with this switch.
    if arguments.get("group_query_attention") is False:
        arguments["num_query_groups"] = arguments.get("num_attention_heads")
    defaults = {"num_layers": 0, "multi_latent_attention": False, "rotary_interleaved": False}
    config = SimpleNamespace(**defaults | arguments | {_ZERO_CENTERED[0]: options.norms == CENTRED})
    model_settings = replace(
        MegatronSettings.of(config),
        row_order=stock_row_order(family, options.indexer_rope),
        compute=megatron_settings(of_run, hybrid=hybrid),
    )
    return (
        model_settings
        if "rotary_interleaved" in arguments
        else replace(model_settings, rotary_interleaved=None)
    )


def _run_arguments(given: dict[str, Any], model: dict[str, Any], family: Family) -> dict[str, Any]:
    """Returns the run's settings, from its recorded `args` and its `run_config.yaml`'s model."""
    if model:
        # Where there are both, the model was built from the config.
        arguments = yarn_arguments(given) | as_arguments(model)
        arguments["use_grouped_gemm_for_dense_mlp"] = any(
            model.get(name) for name in ("use_grouped_gemm_for_dense_mlp", "dense_grouped_gemm")
        )
        return {name: v for name, v in arguments.items() if given or name not in _IN_MEMORY}
    if "mcore_model" not in given:
        return given
    # ms-swift builds the model from config.json, and records only what its user changed.
    usual = {} if family.centred("attention_norm") else {_ZERO_CENTERED[0]: False}
    changed = as_arguments(fields_of(given.get("megatron_extra_kwargs")))
    return usual | given | changed | {SWIFT_BASE: changed.get("rotary_base")}


def _is_padded_by_slice(arguments: dict[str, Any]) -> bool:
    """Returns whether the run sharded its weights further than tensor parallelism does."""
    names = (
        "tensor_model_parallel_size",
        "gtp_weight_remat_size",
        "tensor_parallel_num_weight_shards",
    )
    tp, further, shards = (n if type(n := arguments.get(name)) is int else 1 for name in names)
    return tp > 1 and (further > 1 or shards > tp)


def _common_state(byte_range: ByteRange, options: DistOptions) -> dict[Any, Any]:
    """Parses the checkpoint's pickled state as plain data, and runs none of it."""
    try:
        state = read_object(byte_range, _is_expected)
    except Refused as refusal:
        if options.norms is None:
            raise Error(f"{refusal} To read it as data all the same, give norms.") from None
        # The model's settings are needed, and a name in a pickle is only ever text here.
        state = read_object(byte_range, lambda name: True)
    # As an object among the tensors, it is in a list of one.
    state = state[0] if type(state) is list and state else state
    state = state.items if type(state) is Record else state
    return state if type(state) is dict else {}


def _is_expected(name: str) -> bool:
    return name in _NAMES or name.startswith(_PACKAGES) or metadata.is_expected(name)


def fields_of(holder: Any) -> dict[str, Any]:
    """Returns the fields of a pickled namespace or dict, as they were parsed."""
    fields = holder.state if type(holder) is Record else holder
    items = fields.items() if type(fields) is dict else ()
    return {name: value for name, value in items if type(name) is str}


def scalar_fields(holder: Any) -> dict[str, Any]:
    """Returns those fields of a pickled namespace or dict that are bools, ints or strings."""
    return {name: v for name, v in fields_of(holder).items() if type(v) in (bool, int, str)}
