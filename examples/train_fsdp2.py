"""Trains a Hugging Face model under FSDP2, and resumes on any number of ranks or from Megatron.

torchrun --nproc-per-node 2 examples/train_fsdp2.py HuggingFaceTB/SmolLM2-135M-Instruct run
"""

import os

import runs
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import dcp_hf

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(options):
    config = AutoConfig.from_pretrained(options.model)
    # The sharded parameters are the fp32 master weights. FSDP2 gathers bf16 copies to compute with.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    dtype = torch.float32 if options.fp32 else torch.bfloat16
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mp_policy=policy)
    model.to_empty(device=DEVICE)
    return model, torch.optim.AdamW(model.parameters(), lr=options.lr)


def train_step(model, optimizer, step):
    batches = runs.microbatches(step, dist.get_rank(), dist.get_world_size())
    total = torch.zeros((), device=DEVICE)
    for tokens in batches:
        tokens = tokens.to(DEVICE)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        # A sum, not a mean: dividing by a count that depends on the layout would round differently.
        loss.backward()
        total += loss.detach()
    for parameter in model.parameters():
        parameter.grad /= len(batches)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total)
    return total.item() / runs.BATCH


def train(arguments=None):
    options = runs.parser(__doc__).parse_args(arguments)
    model, optimizer = build(options)
    state = {"model": model, "optimizer": optimizer}
    with dcp_hf.Checkpointer(options.run, source=options.model) as checkpoints:
        for step in range(checkpoints.load(state) + 1, options.steps + 1):
            loss = train_step(model, optimizer, step)
            if dist.get_rank() == 0:
                print(f"step {step} loss {loss:.6f}", flush=True)
            if step % options.save_every == 0 or step == options.steps:
                checkpoints.save(step, state)


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    runs.start_process_group()
    train()
    dist.destroy_process_group()
