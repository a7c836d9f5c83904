"""Builds sharded megatron-core models for a checkpoint, and compares their logits with its own."""

import dcp_hf
from tests.support.loading import load
from tests.support.models import TOKENS, VOCAB


def build(checkpoint, parallel=None, *, hf=None, **options):
    """Builds this rank's chunks. `hf` overrides config fields, to make a model that does not match
    the checkpoint.
    """
    from harness import cpu_megatron

    settings = checkpoint.config.to_dict() | (hf or {})
    settings.pop("layer_types", None)
    config = type(checkpoint.config).from_dict(settings)
    return cpu_megatron.build(config, cpu_megatron.Parallel(**parallel or {}), vocab=128, **options)


def weights(chunks):
    from harness import cpu_megatron

    return cpu_megatron.weights(chunks)


def error_from_logits(chunks, checkpoint):
    from harness import cpu_megatron

    logits = cpu_megatron.logits(chunks, TOKENS)
    return 0.0 if logits is None else float((logits[..., :VOCAB] - checkpoint.logits).abs().max())


def loaded(checkpoint, parallel=None, **options):
    chunks = build(checkpoint, parallel, **options)
    load(dcp_hf.megatron.state_dict(chunks), checkpoint.path)
    return chunks


def as_bridge(delta_net, hf, layer):
    from harness import hybrids

    spec = layer.self_attention
    if spec.module.__name__ != "GatedDeltaNet":
        spec.module = hybrids.GatedSelfAttention
    elif isinstance(delta_net, str):
        spec.module = getattr(hybrids, delta_net)
    else:
        layer.self_attention = hybrids.transformers_delta_net(delta_net, hf)
