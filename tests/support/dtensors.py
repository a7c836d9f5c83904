"""Shards a transformers model with FSDP2, HSDP and tensor parallelism."""

from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

TP_PLAN = {
    **{f"self_attn.{name}_proj": ColwiseParallel for name in "qkv"},
    "self_attn.o_proj": RowwiseParallel,
    "mlp.gate_proj": ColwiseParallel,
    "mlp.up_proj": ColwiseParallel,
    "mlp.down_proj": RowwiseParallel,
}


def shard_model(model, sizes):
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    data = tuple(name for name in sizes if name != "tp")
    for layer in model.model.layers if "tp" in sizes else ():
        parallelize_module(layer, mesh["tp"], {name: style() for name, style in TP_PLAN.items()})
    for module in [*model.model.layers, model] if data else ():
        fully_shard(module, mesh=mesh[data])
    return model


class AppState:
    """An `AppState` wraps a model for DCP, as PyTorch's tutorial does."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"model": get_model_state_dict(self.model)}

    def load_state_dict(self, state):
        set_model_state_dict(self.model, state["model"])
