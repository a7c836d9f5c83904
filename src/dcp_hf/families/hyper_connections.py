"""This module declares the roles of hyper-connections, which keep several residual streams.

Before each sublayer, a *mix* projects all streams to the weights with which the sublayer reads
them, writes to them and carries them over. A final mix may merge the streams after the last layer.
"""

from dcp_hf.families.family import RoleKind, Weight, fused
from dcp_hf.model_config import Sizes, setting

STREAM_SIZES = {
    "streams": setting("hc_mult", nullable=False),
    "sinkhorn_iterations": setting("hc_sinkhorn_iters", nullable=False),
}
STREAM_DEFAULTS = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}


def _mix_rows(sizes: Sizes) -> int:
    return (2 + sizes.streams) * sizes.streams


def _sublayer_mix(mix: str, prefix: str) -> dict[str, Weight]:
    scales = (f"{mix}_read", f"{mix}_write", f"{mix}_carry")
    return {
        mix: Weight(prefix + "fn", lambda s: (_mix_rows(s), s.streams * s.hidden)),
        f"{mix}_bias": Weight(prefix + "base", lambda s: (_mix_rows(s),)),
        **fused(prefix + "scale", scales, lambda s: (1, 1, 1), columns=lambda s: ()),
    }


def final_mix(mix: str, prefix: str) -> dict[str, Weight]:
    """Returns the roles of a mix that merges the streams, whose names start with `prefix`."""
    return {
        mix: Weight(prefix + "fn", lambda s: (s.streams, s.streams * s.hidden)),
        f"{mix}_bias": Weight(prefix + "base", lambda s: (s.streams,)),
        f"{mix}_scale": Weight(prefix + "scale", lambda s: (1,)),
    }


LAYER_MIXES = {
    **_sublayer_mix("attention_mix", "{block}hc_attn_"),
    **_sublayer_mix("mlp_mix", "{block}hc_ffn_"),
}
MIX_KINDS: dict[str, RoleKind] = dict.fromkeys(
    (*LAYER_MIXES, *final_mix("final_mix", ""), *final_mix("mtp_final_mix", "")), "other"
)
