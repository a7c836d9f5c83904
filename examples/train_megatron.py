"""Trains a dense Hugging Face model in megatron-core, and resumes at any TP, PP and DP size.

torchrun --nproc-per-node 2 examples/train_megatron.py HuggingFaceTB/SmolLM2-135M-Instruct run
"""

import os

import runs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.module import Float16Module

import dcp_hf


def gpt(path, tp, pp):
    config, arguments = dcp_hf.megatron.config(
        path,
        tp=tp,
        pp=pp,
        bf16=True,
        transformer_impl="local",
        perform_initialization=False,
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    if config.num_moe_experts or config.experimental_attention_variant:
        raise SystemExit("This example builds dense models with plain attention.")
    # As for one rank, without padding: its rows would be trained, and a save does not keep them.
    arguments["vocab_size"] = dcp_hf.megatron.config(path)[1]["vocab_size"]
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        **arguments,
    ).cuda()


def build(options):
    parallel_state.initialize_model_parallel(options.tp, options.pp)
    model_parallel_cuda_manual_seed(0)
    module = gpt(options.model, options.tp, options.pp)
    config = module.config
    sharding = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    buckets = DistributedDataParallelConfig(
        overlap_grad_reduce=True, grad_reduce_in_fp32=True, bucket_size=options.bucket, **sharding
    )
    model = DistributedDataParallel(config, buckets, Float16Module(config, module))
    config.no_sync_func = model.no_sync
    count_bucket_padding(model)
    settings = OptimizerConfig(lr=options.lr, bf16=True, params_dtype=torch.bfloat16, **sharding)
    return model, get_megatron_optimizer(settings, [model])


def count_bucket_padding(model):
    """Keeps megatron-core 0.16 from corrupting a `fully_reshardable` optimizer checkpoint.

    It strips the padding from the end of each bucket, and then slices at offsets that include it.
    """
    for buffer in model.buffers + model.expert_parallel_buffers:
        buffer.numel_unpadded = buffer.numel
        for bucket in buffer.buckets:
            bucket.numel_unpadded = bucket.grad_data.numel()


def optimizer_state(model, optimizer, is_loading=False):
    """Adam's moments and the fp32 master weights, in the format that reshards along every axis."""
    metadata = {
        "distrib_optim_sharding_type": "fully_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    weights = model.module.sharded_state_dict(metadata=metadata)
    return optimizer.sharded_state_dict(weights, is_loading, metadata=metadata)


def save(model, optimizer, folder, source):
    # After a step, each data-parallel rank has updated only its own slice of the weights.
    model.start_param_sync(force_sync=True)
    # A killed run may have left weights here.
    writer = dcp_hf.HFWriter(folder / "hf", source=source, overwrite=True)
    dcp.save(dcp_hf.megatron.state_dict(model), storage_writer=writer)
    (folder / "optimizer").mkdir(exist_ok=True)
    dist_checkpointing.save(optimizer_state(model, optimizer), folder / "optimizer")


def load(model, path):
    """The optimizer's master weights follow."""
    dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=dcp_hf.HFReader(path))


def resume(model, optimizer, folder):
    load(model, folder / "hf")
    # No reload_model_params() after this: it would round the master weights to bf16.
    wanted = optimizer_state(model, optimizer, is_loading=True)
    optimizer.load_state_dict(dist_checkpointing.load(wanted, folder / "optimizer"))


def forward(batches, model):
    tokens = next(batches).cuda()
    positions = torch.arange(runs.LENGTH).unsqueeze(0).cuda()
    losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
    count = torch.tensor(runs.LENGTH, dtype=torch.int).cuda()
    return losses, lambda losses: (losses.sum(), count, {"loss": losses.detach().mean()})


def train_step(model, optimizer, step):
    replicas = parallel_state.get_data_parallel_group()
    batches = runs.microbatches(step, replicas.rank(), replicas.size())
    model.zero_grad_buffer()
    optimizer.zero_grad()
    outputs = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=runs.LENGTH,
        micro_batch_size=1,
    )
    optimizer.step()
    # Only the last pipeline stage has outputs.
    total = sum((output["loss"] for output in outputs), torch.zeros(()).cuda())
    dist.all_reduce(total)
    return total.item() / (runs.BATCH * model.config.tensor_model_parallel_size)


def parse(arguments):
    parser = runs.parser(__doc__)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--bucket", type=int, help="parameters in each of DDP's buckets")
    return parser.parse_args(arguments)


def train(arguments=None):
    options = parse(arguments)
    model, optimizer = build(options)
    done = runs.latest_step(options.run, "metadata.json")
    if done:
        resume(model, optimizer, runs.folder(options.run, done))
    else:
        load(model, options.model)

    for step in range(done + 1, options.steps + 1):
        loss = train_step(model, optimizer, step)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.6f}", flush=True)
        if step % options.save_every == 0 or step == options.steps:
            save(model, optimizer, runs.folder(options.run, step), options.model)


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    runs.start_process_group()
    train()
    dist.destroy_process_group()
