"""This module builds a real `HybridModel` of local layers on a CPU. Before that class existed,
`MambaModel` had its keys.
"""

import copy
from importlib.util import find_spec

from harness import cpu_megatron, layers

# isort: split
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

if HAS_HYBRID := bool(find_spec("megatron.core.models.hybrid")):
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
else:
    from megatron.core.models.mamba import MambaModel
    from megatron.core.ssm import mamba_block

    mamba_block.TENorm = WrappedTorchNorm

_SPECS = {
    "M": "mamba",
    "*": "attention",
    "G": "gdn",
    "+": "mla",
    "D": "dsa",
    "-": "mlp",
    "E": "moe",
}


def half(layer, symbol):
    """Returns the spec of the attention or the MLP of a `GPTModel`'s layer, as a layer."""
    modules = ("pre_mlp_layernorm", "mlp", "mlp_bda")
    if symbol not in "-E":
        modules = ("input_layernorm", "self_attention", "self_attn_bda")
    kept = {name: getattr(layer.submodules, name) for name in modules}
    return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**kept))


def symbols_of(pattern):
    return pattern.partition("/")[0].replace("|", "")


def build(hf, parallel, pattern):
    """Works like `cpu_megatron.build`, with a symbol in `pattern` for each half of each layer."""
    cpu_megatron.start(parallel)
    config, arguments = cpu_megatron.settings(hf, parallel)
    unstaged = copy.copy(config)
    unstaged.pipeline_model_parallel_size = 1
    block = cpu_megatron.block_spec(unstaged, None, layers.Additions(hf), pp_rank=0)
    symbols, specs = symbols_of(pattern), {}
    for layer, *pair in zip(block.layer_specs, symbols[::2], symbols[1::2], strict=True):
        specs |= {symbol: half(layer, symbol) for symbol in pair}
    mtp = mtp_spec(unstaged, block) if config.mtp_num_layers else None
    config.num_layers = len(symbols)
    taken = {name: value for name, value in arguments.items() if "rope_scaling" not in name}
    taken |= (
        {"hybrid_layer_pattern": pattern} if HAS_HYBRID else {"hybrid_override_pattern": symbols}
    )
    return [model(config, specs, mtp, None, taken | {"vocab_size": 128})]


def model(config, specs, mtp, stage, arguments):
    """Returns one chunk of the model that has a spec in `specs` for each symbol."""
    named = {f"{_SPECS[symbol]}_layer": spec for symbol, spec in specs.items()}
    position = {"ignore_virtual": False, "vp_stage": stage}
    arguments = arguments | {
        "pre_process": parallel_state.is_pipeline_first_stage(**position),
        "post_process": parallel_state.is_pipeline_last_stage(**position),
        "parallel_output": False,
    }
    if HAS_HYBRID:
        parts = HybridStackSubmodules(**named, mtp_block_spec=mtp, final_norm=WrappedTorchNorm)
        spec = ModuleSpec(HybridStack, submodules=parts)
        return cpu_megatron.blanked(HybridModel(config, spec, vp_stage=stage, **arguments))
    spec = ModuleSpec(mamba_block.MambaStack, submodules=mamba_block.MambaStackSubmodules(**named))
    return cpu_megatron.blanked(MambaModel(config, spec, **arguments))


def mtp_spec(config, block):
    from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock

    parts = get_gpt_mtp_block_spec(config, block, False, pp_rank=0)
    parts.layer_specs = parts.layer_specs[:1]
    parts.layer_specs[0].submodules.mtp_model_layer = None
    return ModuleSpec(MultiTokenPredictionBlock, submodules=parts)
