"""This module translates the gates, weightless norms and fixed scales of Qwen4, Muse and Beam."""

from typing import TYPE_CHECKING

from dcp_hf.errors import Error

if TYPE_CHECKING:
    from dcp_hf.layouts.megatron.settings.translation import Translation

# Stock megatron-core has no module for these roles.
_BY_ROLE = {
    "attention_write": "it has several residual streams, which its layers read through gates",
    "sparse_index_qk": "its attention chooses blocks of keys with an indexer",
    "ngram_table": "it adds hashed n-gram embeddings before some layers",
    "q_gate_offset": "its attention's gate has a bias for each head",
    "attention_residual": "it normalizes each attention head's output, and gates its residuals",
    "expert_output_norm": "it scales its router's logits, and normalizes around its experts",
}
# Nor has it a field for these settings, if a family declares them and they are set.
_BY_SETTING = {
    "normalize_embedding": "it normalizes its embeddings",
    "output_multiplier": "it multiplies its logits by output_multiplier",
    "depth_scaled_residual": "it scales each residual addition by its depth",
}


def add_gates_and_scales(model: "Translation") -> list[str]:
    """Adds the settings that megatron-core has for them, and describes what it lacks."""
    family, sizes, config = model.family, model.sizes, model.config
    declared = {*family.defaults, *family.constants}
    if "qk_scale_factor" in declared:
        if not (factor := model.number("qk_scale_factor")):
            raise Error(
                "config.json must set qk_scale_factor to a number over 0: correct the file."
            )
        model.fields["softmax_scale"] = factor * sizes.head_dim**-0.5
    if family.constants.get("weightless_qk_norm"):
        model.fields["qk_l2_norm"] = True
        model.implied["qk_l2_norm without RoPE"] = not all(model.by_layer(family.rotated))

    roles = model.roles.union(family.norms, *model.mlps)
    lacking = [text for role, text in _BY_ROLE.items() if role in roles]
    lacking += (text for key, text in _BY_SETTING.items() if key in declared and config[key])
    if "output_gate_type" in declared and config["output_gate_type"] not in (None, "silu"):
        lacking.append("its Gated DeltaNet gates by output_gate_type, and not by SiLU")
    if getattr(sizes, "scalable_softmax", 0):
        lacking.append("it scales queries by their position in the layers without RoPE")
    return lacking
