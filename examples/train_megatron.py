"""Trains a dense Hugging Face model in megatron-core, and resumes at any layout or from FSDP2.

torchrun --nproc-per-node 2 examples/train_megatron.py HuggingFaceTB/SmolLM2-135M-Instruct run
"""

import os

import runs
import torch
import torch.distributed as dist
from megatron.core import parallel_state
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


def gpt(path, tp, pp, precision):
    # Do not pass perform_initialization=False: megatron-core 0.16 then does not mark weights as
    # sharded by TP, and clips gradients by the norm of one rank's shards.
    config, arguments = dcp_hf.megatron.config(
        path,
        tp=tp,
        pp=pp,
        transformer_impl="local",
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
        **precision,
    )
    if config.num_moe_experts or config.experimental_attention_variant:
        raise SystemExit("This example builds dense models with plain attention.")
    # No padding: its rows take part in the softmax, so the loss would depend on the layout.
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
    dtype = torch.float32 if options.fp32 else torch.bfloat16
    precision = {"bf16": not options.fp32, "params_dtype": dtype}
    module = gpt(options.model, options.tp, options.pp, precision)
    config = module.config
    if config.bf16:
        module = Float16Module(config, module)
    sharding = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    buckets = DistributedDataParallelConfig(
        overlap_grad_reduce=True, grad_reduce_in_fp32=True, bucket_size=options.bucket, **sharding
    )
    model = DistributedDataParallel(config, buckets, module)
    config.no_sync_func = model.no_sync
    settings = OptimizerConfig(lr=options.lr, **precision, **sharding)
    return model, get_megatron_optimizer(settings, [model])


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
    state = {"model": model, "optimizer": optimizer}
    with dcp_hf.Checkpointer(options.run, source=options.model) as checkpoints:
        for step in range(checkpoints.load(state) + 1, options.steps + 1):
            loss = train_step(model, optimizer, step)
            if dist.get_rank() == 0:
                print(f"step {step} loss {loss:.6f}", flush=True)
            if step % options.save_every == 0 or step == options.steps:
                checkpoints.save(step, state)


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    runs.start_process_group()
    train()
    dist.destroy_process_group()
