"""This module sets Megatron-LM's flags for the model and its tokenizer from a checkpoint."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dcp_hf.dcp.reader import HFReader
from dcp_hf.errors import Error, listing
from dcp_hf.integrations.megatron_run.run import MegatronRun
from dcp_hf.integrations.megatron_run.start import Kind
from dcp_hf.layouts.megatron.settings import activations
from dcp_hf.layouts.megatron.settings.build import checked_translation
from dcp_hf.layouts.megatron.settings.layer_pattern import add_layer_pattern
from dcp_hf.layouts.megatron.settings.translation import Translation, translate
from dcp_hf.storage.credentials import scrub
from dcp_hf.storage.locations import is_url

# These are the flags' names for those of megatron-core's settings that they call otherwise.
_RENAMED = {
    "num_moe_experts": "num_experts",
    "max_sequence_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    **{f"yarn_{name}": name for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")},
}
# The user may choose these, since they concern training and not what the model is.
_CHOICES = {
    *("attention_dropout", "hidden_dropout", "moe_router_dtype", "max_position_embeddings"),
    *("dsa_indexer_loss_coeff", "dsa_kernel_backend", "expert_tensor_parallel_size"),
}
# Several values of these can mean the same model. The load compares the model that they give.
_AMBIGUOUS = {
    *("moe_layer_freq", "linear_attention_freq", "window_attn_skip_freq", "no_rope_freq"),
    *("moe_router_pre_softmax", "moe_router_topk_scaling_factor", "mscale", "rope_type"),
    *("layernorm_zero_centered_gamma", "experimental_attention_variant"),
    *("hybrid_layer_pattern", "csa_compress_ratios", "mhc_norm_eps_inside_sqrt", "kda_safe_gate"),
}


def set_model_flags(args: Any, stated: Mapping[str, str], run: MegatronRun) -> None:
    """Sets the flags that the user has left out, and raises for any that contradict the config."""
    if (reader := run.reader()) is None:
        return
    label, config = scrub(str(reader.path)), reader._open().config
    if "model_type" not in config:
        raise Error(
            f"{label} has no config.json with a model_type, no step and no checkpoint that "
            "Megatron finds. Give a Hugging Face model, or the folder that a run was saved to."
        )
    origin, source = run.choice.origin, run.settings.hf_source
    # Such a command has built this model before, and must not get other defaults now.
    is_complete = "num_layers" in stated or args.use_checkpoint_args
    if is_complete and origin.kind is not Kind.WEIGHTS and not source:
        translation = translate(config)
    else:
        translation = checked_translation(config, strict=args.spec is None)
        if translation.hybrid:
            add_layer_pattern(translation, vars(args))
        _set(args, stated, _flags(translation), label)
        args.vocab_size = args.vocab_size or translation.sizes.vocab
        if args.tokenizer_type is None:
            paths = (origin.path if origin.kind is Kind.WEIGHTS else source, str(reader.path))
            if found := next(filter(_has_tokenizer, paths), None):
                args.tokenizer_type = "HuggingFaceTokenizer"
                args.tokenizer_model = args.tokenizer_model or found

    # Padding rows take part in the softmax, so there are as few as the ranks allow.
    multiple = args.make_vocab_size_divisible_by if "make_vocab_size_divisible_by" in stated else 1
    multiple *= args.tensor_model_parallel_size
    if args.padded_vocab_size is None:
        rows = max(translation.sizes.vocab, args.vocab_size or 0)
        args.padded_vocab_size = -(-rows // multiple) * multiple


def check_tokenizer(args: Any, tokens: int) -> None:
    """Raises if the tokenizer has tokens for which the model has no rows."""
    if args.padded_vocab_size and tokens > args.padded_vocab_size:
        raise Error(
            f"The tokenizer has {tokens} tokens, but the model has {args.padded_vocab_size} rows. "
            f"Use the model's own tokenizer, or add rows with --vocab-size {tokens}."
        )


def _flags(translation: Translation) -> dict[str, Any]:
    """Returns the values of the parsed flags. Megatron also passes on fields that have no flag."""
    values = translation.fields | translation.attributes | translation.arguments
    flags = {_RENAMED.get(name, name): value for name, value in values.items()}
    activation = activations.canonical_name(name := flags.pop("activation_func"))
    flags |= {
        "untie_embeddings_and_output_weights": not flags.pop("share_embeddings_and_output_weights"),
        "multi_latent_attention": translation.latent,
        "swiglu": activation == "silu",
        "quick_geglu": activation == "quick_gelu",
        "squared_relu": activation == "relu2",
    }
    if not (flags["swiglu"] or flags["quick_geglu"] or flags["squared_relu"]):
        flags |= {"activation_func": activations.function_named(name), "bias_gelu_fusion": False}
    if not translation.latent:
        flags["group_query_attention"] = True
    if all(translation.by_layer(translation.family.routed)):
        # No layer has a dense MLP, so its width means nothing.
        del flags["ffn_hidden_size"]
    return flags


def _set(args: Any, stated: Mapping[str, str], flags: Mapping[str, Any], label: str) -> None:
    contradictions = []
    for name, value in flags.items():
        if name not in stated:
            setattr(args, name, value)
        elif name not in _CHOICES | _AMBIGUOUS and not _same(given := getattr(args, name), value):
            flag = stated[name] if isinstance(given, bool) else f"{stated[name]} {given}"
            contradictions.append(f"{flag}, where config.json gives {name}={value}")
    if contradictions:
        heading = (
            f"These flags contradict {label}. Leave them out, or if a new run is meant to differ, "
            """say so with a flag such as --hf-config '{"rope_theta": 1e6}':"""
        )
        raise Error(listing(heading, contradictions))


def _same(given: Any, expected: Any) -> bool:
    if type(given) in (int, float) and type(expected) in (int, float):
        return math.isclose(given, expected, rel_tol=1e-6)
    return bool(given == expected)


def _has_tokenizer(path: str | None) -> bool:
    """Tells whether transformers can open a tokenizer at the path."""
    with suppress(Error):
        if path and not is_url(path):
            return HFReader(path)._open().side_bytes("tokenizer_config.json") is not None
    return False
