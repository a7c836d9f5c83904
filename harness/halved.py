"""This module builds a real `HybridModel` of local layers on a CPU. Before that class existed,
`MambaModel` had its keys.
"""

import copy
import functools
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

_SPECS = {"*": "attention", "G": "gdn", "+": "mla", "D": "dsa", "-": "mlp", "E": "moe"}


def _half(layer, *modules):
    kept = {name: getattr(layer.submodules, name) for name in modules}
    return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**kept))


def build(hf, parallel, pattern):
    """Works like `cpu_megatron.build`, with a symbol in `pattern` for each half of each layer."""
    cpu_megatron.start(parallel)
    config, arguments = cpu_megatron.settings(hf, parallel)
    unstaged = copy.copy(config)
    unstaged.pipeline_model_parallel_size = 1
    block = cpu_megatron.block_spec(unstaged, None, layers.Additions(hf), pp_rank=0)
    symbols, specs = pattern.partition("/")[0].replace("|", ""), {}
    for layer, first, second in zip(block.layer_specs, symbols[::2], symbols[1::2], strict=True):
        for symbol in (first, second):
            modules = ("pre_mlp_layernorm", "mlp", "mlp_bda")
            if symbol not in "-E":
                modules = ("input_layernorm", "self_attention", "self_attn_bda")
            specs[f"{_SPECS[symbol]}_layer"] = _half(layer, *modules)
    if config.mtp_num_layers:
        specs["mtp_block_spec"] = _mtp_spec(unstaged, block)
    config.num_layers = len(symbols)
    if HAS_HYBRID:
        parts = HybridStackSubmodules(**specs, final_norm=WrappedTorchNorm)
        spec = ModuleSpec(HybridStack, submodules=parts)
        make = functools.partial(HybridModel, hybrid_layer_pattern=pattern)
    else:
        parts = mamba_block.MambaStackSubmodules(**specs)
        spec = ModuleSpec(mamba_block.MambaStack, submodules=parts)
        make = functools.partial(MambaModel, hybrid_override_pattern=symbols)
    taken = {name: value for name, value in arguments.items() if "rope_scaling" not in name}
    model = make(
        config,
        spec,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        **taken | {"vocab_size": 128},
    )
    return [cpu_megatron.blanked(model)]


def _mtp_spec(config, block):
    from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock

    parts = get_gpt_mtp_block_spec(config, block, False, pp_rank=0)
    parts.layer_specs = parts.layer_specs[:1]
    parts.layer_specs[0].submodules.mtp_model_layer = None
    return ModuleSpec(MultiTokenPredictionBlock, submodules=parts)
