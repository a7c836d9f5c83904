"""This module runs mbridge, a Megatron bridge that reads on one rank and scatters, as a
contender.
"""

from mbridge.models.llama import LLaMABridge

from benchmarks import checkpoints

# mbridge knows the norms only by Transformer Engine's names.
_ENGINE_NAMES = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
}


def loader(model, folder, layers):
    class LocalSpecBridge(LLaMABridge):
        def _build_config(self):
            return model.config

        def _weight_name_mapping_mcore_to_hf(self, name):
            for local, engine in _ENGINE_NAMES.items():
                name = name.replace(local, engine)
            return super()._weight_name_mapping_mcore_to_hf(name)

    bridge = LocalSpecBridge(checkpoints.config(layers))
    return lambda: bridge.load_weights([model], str(folder))
