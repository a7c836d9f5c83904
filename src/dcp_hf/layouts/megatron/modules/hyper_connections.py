"""This module has the rules for hyper-connections, and for the MTP layers that have them."""

from collections.abc import Sequence

from dcp_hf.layouts.megatron.arrangements import Arrangement, RoleTensors
from dcp_hf.layouts.megatron.modules.rule import Rule, linear
from dcp_hf.pieces import Expr


def _sublayer_mix(module: str, mix: str) -> tuple[Rule, ...]:
    return (
        Rule(module + "mapping_proj.weight", (mix,)),
        Rule(module + "bias", (f"{mix}_bias",)),
        Rule(module + "alpha_pre", (f"{mix}_read",)),
        Rule(module + "alpha_post", (f"{mix}_write",)),
        Rule(module + "alpha_res", (f"{mix}_carry",)),
    )


def _final_mix(module: str, mix: str) -> tuple[Rule, ...]:
    return (
        Rule(module + "hc_head_fn", (mix,)),
        Rule(module + "hc_head_base", (f"{mix}_bias",)),
        Rule(module + "hc_head_scale", (f"{mix}_scale",)),
    )


def _projection_of(index: int) -> Arrangement:
    """Returns the arrangement of MTP's projection of the embedding (0) or of the streams (1)."""

    def arrange(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
        if "mtp_embedding_projection" in tensors:
            return tensors[("mtp_embedding_projection", "mtp_projection")[index]]
        hidden = tensors.sizes.hidden
        return tensors["mtp_projection"].narrow(1, index * hidden, hidden)

    return arrange


MODEL = _final_mix("decoder.", "final_mix")
STOCK_LAYER = LAYER = (
    *_sublayer_mix("self_attention_hyper_connection.", "attention_mix"),
    *_sublayer_mix("mlp_hyper_connection.", "mlp_mix"),
)
# These take the place of `eh_proj`.
MTP_LAYER = (
    linear("e_proj", "mtp_projection", tp_dim=0, arrange=_projection_of(0)),
    linear("h_proj", "mtp_projection", tp_dim=0, arrange=_projection_of(1)),
    *_final_mix("", "mtp_final_mix"),
)
