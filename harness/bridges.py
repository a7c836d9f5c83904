"""Builds the models of Megatron-Bridge and mcore-bridge on CPU ranks, with their own code.

Each function takes a checkpoint and the fields to set on the model's config. It returns this rank's
chunks, and a function that fills them with the bridge's own loader. A process may use only one of
the two, since mcore-bridge patches megatron-core.
"""

from harness import cpu_trainers

# isort: split
import torch
import transformers
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.utils import unwrap_model
from torch.nn.attention import flex_attention

# It then runs without `torch.compile`, which the harness turns off.
flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = True
# It converts only the tensors that are on a GPU.
token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
    tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
)

_IN_FP32 = cpu_trainers.WITHOUT_KERNELS | {
    **dict.fromkeys(("params_dtype", "pipeline_dtype"), torch.float32),
    **dict.fromkeys(("bf16", "fp16"), False),
    "moe_grouped_gemm": True,
}


def megatron_bridge(path, fields):
    from megatron.bridge import AutoBridge

    bridge = AutoBridge.from_hf_pretrained(path)
    has_builder = bridge._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION
    config = bridge.get_model_config() if has_builder else bridge.to_megatron_provider(False)
    for name, value in (_IN_FP32 | {"should_pad_vocab": True} | fields).items():
        setattr(config, name, value)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    options = {"wrap_with_ddp": False, "pg_collection": groups}
    if has_builder:
        chunks = bridge.get_model(config, load_weights=False, **options)
    else:
        config.finalize()
        chunks = config.provide_distributed_model(use_cpu_initialization=True, **options)
    return unwrap_model(chunks), lambda: bridge.load_hf_weights(chunks)


def mcore_bridge(path, fields):
    from mcore_bridge import ModelConfig, get_mcore_model, hf_to_mcore_config

    settings = hf_to_mcore_config(transformers.AutoConfig.from_pretrained(path))
    config = ModelConfig(**settings | _IN_FP32 | {"variable_seq_lengths": False} | fields)
    chunks = get_mcore_model(config)
    return chunks, lambda: config.bridge.load_weights(chunks, str(path))


# Each bridge's function, and the module that is worth importing before the ranks are forked.
BRIDGES = {
    "megatron-bridge": (megatron_bridge, "megatron.bridge"),
    "mcore-bridge": (mcore_bridge, "mcore_bridge.model"),
}
