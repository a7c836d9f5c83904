"""This module trains tiny transformers models, whole or sharded, for the tests of resuming."""

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dcp_hf
from tests.support.models import VOCAB

# A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly zero.
ADAM = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}


def batch(step):
    """Returns the tokens of a step, which are the same on every rank and at every layout."""
    return torch.randint(VOCAB, (2, 9), generator=torch.Generator().manual_seed(step))


def build(source, parallel="", dtype=torch.float32, **settings):
    """Returns a model of NaNs. `parallel` is "", "ddp", "fsdp", "tp" or "fsdp+tp"."""
    config = transformers.AutoConfig.from_pretrained(source, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    return shard(model, parallel)


def shard(model, parallel):
    if parallel == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if not parallel:
        return model
    tp = 2 if "tp" in parallel else 1
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    layers = next(each for name, each in model.named_modules() if name.endswith(".layers"))
    for layer in layers if tp > 1 else ():
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
        parallelize_module(layer.mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
    for module in [*layers, model] if "fsdp" in parallel else ():
        fully_shard(module, mesh=mesh["dp"])
    return model


def state_for(model, optimizer=torch.optim.AdamW, **settings):
    """Returns a run's state, with a learning rate that changes at every step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer(trained, foreach=False, **(settings or ADAM))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, start, stop, checkpoints=None, saves=()):
    """Takes the steps after `start` up to `stop`, and returns their losses."""
    losses = []
    for step in range(start + 1, stop + 1):
        tokens = batch(step)
        loss = state["model"](tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if "scheduler" in state:
            state["scheduler"].step()
        losses.append(loss.item())
        if step in saves:
            checkpoints.save(step, state)
    return losses


def run(folder, source, state, stop, saves=(), **options):
    """Resumes the run or starts it, and returns the losses up to `stop` and the load's report."""
    with dcp_hf.Checkpointer(folder, source=source, **options) as checkpoints:
        losses = train(state, checkpoints.load(state), stop, checkpoints, saves)
        return losses, checkpoints.report


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def moments(state, name):
    """Returns one of the optimizer's moments for each parameter, by the model's names."""
    held = state["optimizer"].state
    parameters = state["model"].named_parameters()
    return {key: whole(held[each][name]).clone() for key, each in parameters if each in held}
