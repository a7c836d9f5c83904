"""This module has the rules for Megatron-Bridge's layers with experts for text and for images."""

from collections.abc import Iterator

from dcp_hf.layouts.megatron.modules.rule import Rule, mlp


def _pool(module: str, role_prefix: str) -> Iterator[Rule]:
    yield Rule(module + "router.{}", (role_prefix + "router",))
    yield Rule(module + "router.expert_bias", (role_prefix + "router_bias",))
    yield from mlp(module + "experts.experts.", role_prefix + "expert_")


LAYER = tuple(
    rule._replace(only_with=("image_router",))
    for rule in (*_pool("mlp.text_moe_layer.", ""), *_pool("mlp.vision_moe_layer.", "image_"))
)
