"""This module does what a Megatron job does with dcp-hf, without importing transformers."""

import json

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dcp_hf
from tests.support.loading import load


def megatron_job(source, out, tokens):
    """Leaves four copies of the model under `out`, and gives logits and the exported tensors."""
    from harness import cpu_megatron

    def build():
        return cpu_megatron.build(source, cpu_megatron.Parallel(tp=dist.get_world_size()))

    def save(name, state, **options):
        dcp.save(state, storage_writer=dcp_hf.HFWriter(out / name, **options))

    state = dcp_hf.megatron.state_dict(trainer := build())
    load(state, source)
    save("same", state, source=source, config={"trained_by": "us"})
    dcp_hf.convert(source, out / "torch_dist", to="megatron")
    dcp_hf.convert(out / "torch_dist", out / "converted", source=source, norms="plain")
    for _ in range(2):
        save(
            "fresh", state, config=json.loads((source / "config.json").read_text()), overwrite=True
        )
    writer = dcp_hf.HFWriter(out / "async", source=source)
    dcp.async_save(state, storage_writer=writer).result()

    buckets = dcp_hf.export_weights(state, source=source)
    exported = {name: tensor.clone() for bucket in buckets for name, tensor in bucket}
    received = dcp_hf.megatron.state_dict(engine := build())
    dcp_hf.Resharder(send=state, receive=received, source=source).sync(send=state, receive=received)
    return [cpu_megatron.logits(each, tokens) for each in (trainer, engine)], exported
