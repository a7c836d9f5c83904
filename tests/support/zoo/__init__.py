"""This package writes a tiny checkpoint of each family, with published names and random weights.

transformers writes the tensors and computes the logits. `ZOO` has the `SPECIMENS` of every module
here, and `specimen.py` explains their fields.
"""

import importlib
import json
import pkgutil
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v2 import modeling_deepseek_v2
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

from tests.support.models import TOKENS, Saved, randomize
from tests.support.zoo.specimen import LATENT

_MODULES = (importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
ZOO = {f: each for module in _MODULES for f, each in getattr(module, "SPECIMENS", {}).items()}
# The families that the installed transformers is too old to build. A test that names one skips.
TOO_NEW = {f for f, each in ZOO.items() if (each.like or f) not in transformers.CONFIG_MAPPING}
# Without this function, transformers pairs GLM-5's rotated channels otherwise than its makers do.
if not hasattr(modeling_glm_moe_dsa, "apply_rotary_pos_emb_interleave"):
    TOO_NEW.add("glm_moe_dsa")
ZOO = {family: each for family, each in ZOO.items() if family not in TOO_NEW}
# transformers 5.9 reads this attribute for routing by groups, and forgets to set it.
modeling_deepseek_v2.DeepseekV2Moe.num_experts = LATENT["n_routed_experts"]


def with_megatron_models():
    """Returns a test's cases for the families whose megatron-core model `harness` can build."""
    return [
        pytest.param(
            family, marks=[pytest.mark.newer_megatron] * each.newer + [pytest.mark.long] * each.long
        )
        for family, each in ZOO.items()
        if each.builder
    ]


def model_class(kind):
    auto = transformers.models.auto.modeling_auto
    kind = getattr(kind, "model_type", kind)
    names = (auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    return getattr(transformers, next(each[kind] for each in names if kind in each))


def logits_of(model, **inputs):
    with torch.no_grad():
        return getattr(model, "thinker", model)(input_ids=TOKENS, use_cache=False, **inputs).logits


def save(path, family, **changes):
    if family in TOO_NEW:
        pytest.skip(f"transformers {transformers.__version__} cannot compute {family}")
    specimen = ZOO[family]
    settings = json.loads(json.dumps(specimen.settings | changes))
    config = transformers.AutoConfig.for_model(specimen.like or family, **settings)
    model = randomize(model_class(config)._from_config(config, attn_implementation="eager"))
    model.save_pretrained(path, save_original_format=family != "qwen3_5_moe")

    tensors, generator = {}, torch.Generator().manual_seed(1)
    for name, tensor in load_file(path / "model.safetensors").items():
        for pattern, replacement in specimen.names.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.clone()
    tensors |= {n: torch.randn(shape, generator=generator) for n, shape in specimen.extra.items()}
    assert tensors.keys() >= set(specimen.published), sorted(tensors)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})

    if specimen.like:
        stated = json.loads((path / "config.json").read_text()) | {"model_type": family}
        if specimen.towers:
            outer = {"model_type": family, "architectures": ["KimiVLForConditionalGeneration"]}
            stated = outer | {"text_config": stated, "tie_word_embeddings": False}
        (path / "config.json").write_text(json.dumps(stated))
    if specimen.edit:
        specimen.edit(path)
    return Saved(path, config, model.state_dict(), logits_of(model))
