"""This module declares what several families share: norms, MLPs, experts, MTP layers and towers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dcp_hf.families.family import SHARED_MLP, Family, Prefixes, Tower, Weight, fused
from dcp_hf.model_config import Size, Sizes, setting

Roles = dict[str, Weight]

# Attention heads.

# With these, a null means as many KV heads as heads, or heads that divide the hidden size evenly.
# So does an omitted key, unless the family's `defaults` have it.
NULLABLE_KV_HEADS = {"kv_heads": setting("num_key_value_heads", default=lambda s: s.heads)}
NULLABLE_HEAD_DIM = {"head_dim": setting("head_dim", default=lambda s: s.hidden // s.heads)}
# With these, a null is an error, as it is in the config classes that declare a plain `int`.
STRICT_KV_HEADS = {"kv_heads": setting("num_key_value_heads", nullable=False)}
STRICT_HEAD_DIM = {"head_dim": setting("head_dim", nullable=False)}

# Norms and MLPs.

ATTENTION = "{block}self_attn."
FOUR_NORMS = ("attention_norm", "post_attention_norm", "mlp_norm", "post_mlp_norm")


def norm(module: str, width: Size = lambda s: s.hidden) -> Weight:
    """Returns the weight of the norm that is stored under the name `module`."""
    return Weight(module + ".{param}", lambda s: (width(s),))


def gated_mlp(
    role_prefix: str,
    module: str,
    width: Size,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    hidden: Size = lambda s: s.hidden,
) -> Roles:
    """Returns the roles "gate", "up" and "down", with `role_prefix` before each."""
    gate, up, down = (module + name + ".{param}" for name in names)
    return {
        f"{role_prefix}gate": Weight(gate, lambda s: (width(s), hidden(s))),
        f"{role_prefix}up": Weight(up, lambda s: (width(s), hidden(s))),
        f"{role_prefix}down": Weight(down, lambda s: (hidden(s), width(s))),
    }


# Query and key norms that apply to each head by itself.
HEAD_NORMS = {
    "q_norm": norm(ATTENTION + "q_norm", lambda s: s.head_dim),
    "k_norm": norm(ATTENTION + "k_norm", lambda s: s.head_dim),
}
FUSED_GATE_UP = fused("{block}mlp.gate_up_proj.{param}", ("gate", "up"), lambda s: (s.ffn, s.ffn))

# Mixture of experts.

EXPERT_SIZES = {
    "experts": setting("num_experts", "num_local_experts"),
    "expert_ffn": setting("moe_intermediate_size"),
}
# These are for families that have no dense MLP, or that give its width under another key.
PLAIN_EXPERT_SIZES = EXPERT_SIZES | {"expert_ffn": setting("intermediate_size")}


def stacked_experts(
    module: str = "{block}mlp.", gate_up_groups: Size = lambda s: 1, **options: Any
) -> Roles:
    """Returns the roles of experts that are stored in two tensors for each layer."""
    return {
        **fused(
            module + "experts.gate_up_proj{_bias}",
            ("expert_gate", "expert_up"),
            lambda s: (s.expert_ffn, s.expert_ffn),
            groups=gate_up_groups,
            stacked=True,
            **options,
        ),
        "expert_down": Weight(
            module + "experts.down_proj{_bias}",
            lambda s: (s.hidden, s.expert_ffn),
            stacked=True,
            **options,
        ),
    }


def separate_experts(module: str = "{block}mlp.", **options: Any) -> Roles:
    """Returns the roles of experts that each have three tensors of their own."""
    return gated_mlp("expert_", module + "experts.{expert}.", lambda s: s.expert_ffn, **options)


def one_of(first: Mapping[str, Weight], second: Mapping[str, Weight]) -> Roles:
    """Returns roles that checkpoints store in either of two ways. New ones use the first."""
    return {role: replace(weight, otherwise=second[role]) for role, weight in first.items()}


def router(module: str = "{block}mlp.gate") -> Roles:
    return {"router": Weight(module + ".{param}", lambda s: (s.experts, s.hidden))}


def router_bias(module: str = "{block}mlp.gate") -> Roles:
    """Returns the role of the bias that affects which experts are chosen, but not their weights."""
    return {"router_bias": Weight(module + ".e_score_correction_bias", lambda s: (s.experts,))}


def shared_expert(module: str) -> Roles:
    return gated_mlp("shared_", module + ".", lambda s: s.shared_ffn)


def router_bias_and_shared(sizes: Sizes) -> tuple[str, ...]:
    """Serves as `beside_experts` for a router with a bias and an optional shared expert."""
    return ("router_bias", *(SHARED_MLP if sizes.shared_ffn else ()))


# Published files have separate experts. transformers can also save the stacks it computes with.
ROUTED_EXPERTS = router() | one_of(separate_experts(), stacked_experts())

# Multi-token prediction.


def mtp_roles(embedding_norm: str, hidden_norm: str, projection: str, final_norm: str) -> Roles:
    """Returns the roles that an MTP layer adds to a decoder layer, given their modules' names."""
    return {
        "mtp_embedding_norm": norm(embedding_norm),
        "mtp_hidden_norm": norm(hidden_norm),
        "mtp_projection": Weight(projection + ".{param}", lambda s: (s.hidden, 2 * s.hidden)),
        "mtp_final_norm": norm(final_norm),
    }


# Multimodal models.

# These are the prefixes that transformers uses in memory, with a head and without one.
NESTED = (Prefixes("model.language_model.", towers="model."), Prefixes("language_model."))
# In the first of these, the whole language model with its head is one module beside the towers.
SIDE_BY_SIDE = (Prefixes("language_model.model.", top="language_model."), *NESTED)


def towers(*modules: str) -> dict[str, Tower]:
    """Returns towers that are stored under the names of their modules."""
    return {module: Tower(("{towers}" + module + ".",)) for module in modules}


def multimodal(text: Family, name: str, stem: str, *modules: str, **changes: Any) -> Family:
    """Derives a family that has the language model of `text`, and the towers `modules`."""
    usual = {
        "generator": stem + "ForConditionalGeneration",
        "prefixes": NESTED,
        "towers": towers(*modules),
        "irregular": True,
    }
    return text.derive(name, stem, **usual | changes)
