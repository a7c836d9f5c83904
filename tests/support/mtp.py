"""Adds a multi-token prediction layer to a checkpoint, under the names that its family uses."""

from typing import NamedTuple

import pytest
import torch
from transformers import modeling_layers

from tests.support import zoo
from tests.support.loading import rewrite
from tests.support.models import TOKENS, randomize
from tests.support.saving import read_json


class Naming(NamedTuple):
    block: str
    # From transformers' module to the disk.
    own: dict
    copies: dict
    count: dict
    # Parts of names in transformers' layer, and what the disk has in their place.
    names: dict | None = None


def trailing(base):
    block = base + "layers.4."
    own = {name: block + name for name in ("enorm", "hnorm", "eh_proj")}
    copies = {
        block + "embed_tokens.weight": base + "embed_tokens.weight",
        block + "shared_head.head.weight": "lm_head.weight",
    }
    count = {"num_nextn_predict_layers": 1}
    return Naming(block, own | {"post_norm": block + "shared_head.norm"}, copies, count)


APART = Naming(
    "mtp.layers.0.",
    {
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "eh_proj": "mtp.fc",
        "post_norm": "mtp.norm",
    },
    {},
    {},
)
NAMINGS = {
    "glm4_moe": trailing("model."),
    "deepseek_v32": trailing("model."),
    "glm4v_moe": trailing("model.language_model."),
    "hy_v3": trailing("model.")._replace(
        own=trailing("model.").own | {"post_norm": "model.layers.4.final_layernorm"},
        copies={},
        names={"mlp.gate.": "mlp.router.gate.", "e_score_correction": "expert", "_experts": "_mlp"},
    ),
    "qwen3_next": APART,
    "qwen3_5_moe": APART,
}


def with_mtp(family, checkpoint, folder):
    """Returns a copy with an MTP layer, and that layer's logits for all but the last token."""
    if (kind := getattr(modeling_layers, "MtpLayer", None)) is None:
        pytest.skip("this transformers has no MtpLayer")
    naming, model = NAMINGS[family], pretrained_as(checkpoint, checkpoint.path)
    body = model.get_decoder()
    last = body.layers[-1]
    layer = randomize(kind(body.config, type(last), type(body.norm), len(body.layers) - 1), 7)
    seen = {}
    last.register_forward_pre_hook(lambda _, __, options: seen.update(options), with_kwargs=True)
    with torch.no_grad():
        hidden = body(TOKENS, use_cache=False).last_hidden_state
        options = {
            key: seen.get(key) for key in ("position_embeddings", "attention_mask", "position_ids")
        }
        output = layer(body.embed_tokens(TOKENS.roll(-1, 1)), hidden, cache=None, **options)
        logits = model.lm_head(output)[:, :-1]

    tensors = {}
    for name, tensor in layer.state_dict().items():
        for in_memory, on_disk in (naming.names or {}).items():
            name = name.replace(in_memory, on_disk)
        module, _, rest = name.partition(".")
        if rest.endswith("gate_up_proj"):
            for index, (gate, up) in enumerate(expert.chunk(2) for expert in tensor):
                tensors[f"{naming.block}mlp.experts.{index}.gate_proj.weight"] = gate.clone()
                tensors[f"{naming.block}mlp.experts.{index}.up_proj.weight"] = up.clone()
        elif rest.endswith("experts.down_proj"):
            for index, down in enumerate(tensor):
                tensors[f"{naming.block}mlp.experts.{index}.down_proj.weight"] = down.clone()
        else:
            tensors[(naming.own[module] + "." if module in naming.own else naming.block) + rest] = (
                tensor
            )

    def add(held):
        held.update(tensors, **{name: held[first].clone() for name, first in naming.copies.items()})

    config = read_json(checkpoint.path / "config.json")
    nested = (
        {"text_config": config["text_config"] | naming.count} if "text_config" in config else {}
    )
    return rewrite(checkpoint.path, folder, add, **nested or naming.count), logits


def pretrained_as(checkpoint, path):
    kind = zoo.model_class(checkpoint.config)
    return kind.from_pretrained(path, attn_implementation="eager").eval()
