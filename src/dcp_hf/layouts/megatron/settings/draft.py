"""The settings while they are collected."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.families import Architecture, registry
from dcp_hf.families.family import LayerTest

# Settings that only some families' classes read. In another family's file they have no effect.
_OPTIONAL = (
    *("partial_rotary_factor", "rotary_dim", "query_pre_attn_scalar", "hidden_activation"),
    *("scoring_func", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
    *("topk_method", "use_qk_norm", "attention_chunk_size", "attn_temperature_tuning"),
    *("glu_offset", "swiglu_alpha", "weigh_expert_inputs"),
)


class Gap(NamedTuple):
    """Something that stock megatron-core computes differently from the checkpoint's model."""

    text: str
    # The part of the model whose stock modules are then wrong, where no weight would show it.
    part: str | None = None
    # The longest sequence that is not affected, if only long ones are.
    length: int | None = None


class Draft:
    def __init__(self, architecture: Architecture) -> None:
        self.family, self.sizes = architecture.family, architecture.sizes
        declared = {*self.family.defaults, *self.family.constants}
        self.ignored = set(_OPTIONAL) - declared if registry.is_built_in(self.family) else set()
        self.config = {k: v for k, v in self.sizes.config.items() if k not in self.ignored}
        if not self.sizes.layers:
            raise Error("config.json gives no layers: correct the file.")
        if not self.sizes.head_dim:
            raise Error("config.json gives more heads than its hidden_size: correct the file.")
        layers = range(self.sizes.layers)
        self.attention = [self.family.attention(self.sizes, layer) for layer in layers]
        self.roles = {role for roles in self.attention for role in roles}
        self.latent = "kv_down" in self.roles
        # For `TransformerConfig`; what megatron-core reads from one though it is no field of it;
        # and for `GPTModel`.
        self.fields: dict[str, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.arguments: dict[str, Any] = {}
        # Settings that megatron-core has no field for, but that a live model can be seen to have.
        self.implied: dict[str, Any] = {}
        # What stock megatron-core would compute differently: for any input, and only for some.
        self.gaps: list[Gap] = []
        self.limits: list[Gap] = []

    @property
    def values(self) -> dict[str, Any]:
        """All the settings, by megatron-core's names."""
        return self.fields | self.attributes | self.arguments | self.implied

    def by_layer(self, test: LayerTest) -> list[int]:
        return [int(test(self.sizes, layer)) for layer in range(self.sizes.layers)]

    def number(self, key: str, *within: Mapping[str, Any]) -> Any:
        """From the first of `within` that sets it, else from the config; None if none does."""
        for settings in (*within, self.config):
            if (value := settings.get(key)) is None:
                continue
            if type(value) not in (int, float) or not 0 <= value < 2**63:
                raise Error(
                    f"config.json sets {key} to {value!r}, but it must be a number from 0 to "
                    "2**63: correct the file."
                )
            return value
        return None
