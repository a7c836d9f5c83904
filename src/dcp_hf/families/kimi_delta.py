"""This module declares the roles of Kimi Delta Attention (KDA).

KDA is Gated DeltaNet with a decay for each channel, which "delta_forget" projects and
"delta_channel_step" offsets. Some families factor that projection and the output gate's, "delta_z",
into roles that end in "_down" and "_up".
"""

from dcp_hf.families.building_blocks import Roles, norm
from dcp_hf.families.family import RoleKind, Weight
from dcp_hf.model_config import Size

KDA_KINDS: dict[str, RoleKind] = {
    **dict.fromkeys(("delta_forget", "delta_forget_down", "delta_forget_up"), "unscaled"),
    **dict.fromkeys(("delta_z_down", "delta_z_up"), "unscaled"),
    "delta_channel_step": "other",
}
# A family must add the sizes "key_heads", "key_dim" and "kernel".
KDA_SIZES: dict[str, Size] = {
    "value_heads": lambda s: s.key_heads,
    "value_dim": lambda s: s.key_dim,
    "delta_keys": lambda s: s.key_heads * s.key_dim,
}


def kimi_delta_roles(module: str, *, low_rank: bool) -> Roles:
    """Returns the roles of a KDA layer whose tensors' names start with `module`."""

    def linear(name: str, rows: Size, columns: Size = lambda s: s.hidden) -> Weight:
        return Weight(f"{module}{name}_proj.{{param}}", lambda s: (rows(s), columns(s)))

    roles = {
        "delta_beta": linear("b", lambda s: s.key_heads),
        "delta_decay": Weight(module + "A_log", lambda s: (s.key_heads,)),
        "delta_channel_step": Weight(module + "dt_bias", lambda s: (s.delta_keys,)),
        "delta_norm": norm(module + "o_norm", lambda s: s.key_dim),
        "delta_out": linear("o", lambda s: s.hidden, lambda s: s.delta_keys),
    }
    for name in "qkv":
        roles[f"delta_{name}"] = linear(name, lambda s: s.delta_keys)
        roles[f"conv_{name}"] = Weight(
            f"{module}{name}_conv1d.{{param}}", lambda s: (s.delta_keys, 1, s.kernel)
        )
    for role, name in (("delta_forget", "f"), ("delta_z", "g")):
        if low_rank:
            roles[f"{role}_down"] = linear(f"{name}_a", lambda s: s.key_dim)
            roles[f"{role}_up"] = linear(f"{name}_b", lambda s: s.delta_keys, lambda s: s.key_dim)
        else:
            roles[role] = linear(name, lambda s: s.delta_keys)
    return roles
