"""The megatron layout against Megatron-LM and Megatron-Bridge, on two CPU ranks.

Each trainer builds the model in its own way, and loads our folder with its own function. The model
must then be at iteration 0 and give transformers' logits. Each then saves a model with its own
function, and our conversion of that must give the same logits in transformers, also where the run
had other settings than the source. Arguments choose trainers and families.
"""

import json
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from harness import cpu_trainers

# isort: split
import torch
import transformers
from safetensors.torch import load_file

import dcp_hf
from harness import cpu_megatron, worlds
from harness.cpu_trainers import WITHOUT_KERNELS
from tests.support import models, zoo
from tests.support.models import TOKENS

TOLERANCE = 2e-4
# Two layouts of ranks: tensor, pipeline and expert-parallel sizes.
DENSE, MOE = [(2, 1, 1), (1, 2, 1)], [(2, 1, 1), (1, 1, 2)]
SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")
# Settings of a run that shape no weight, by megatron-core's names.
CHANGED = {"rotary_base": 500, "layernorm_epsilon": 1e-7}


def logits_of(chunks):
    from megatron.core.utils import unwrap_model

    chunks = [chunk.eval() for chunk in unwrap_model(chunks)]
    return cpu_megatron.logits(chunks, TOKENS, runtime_gather_output=True)


def megatron_lm(source, start, out, sizes, changes, flag):
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, checkpointing, global_vars, initialize, training
    from megatron.training.arguments import parse_and_validate_args

    config = transformers.AutoConfig.from_pretrained(source)
    flags = {
        "num-layers": config.num_hidden_layers,
        "hidden-size": config.hidden_size,
        "ffn-hidden-size": config.intermediate_size,
        "num-attention-heads": config.num_attention_heads,
        "num-query-groups": config.num_key_value_heads,
        "kv-channels": config.head_dim,
        "norm-epsilon": changes.get("layernorm_epsilon", config.rms_norm_eps),
        "rotary-base": changes.get("rotary_base", int(config.rope_parameters["rope_theta"])),
        **dict.fromkeys(("max-position-embeddings", "seq-length"), config.max_position_embeddings),
        "vocab-size": config.vocab_size,
        "tokenizer-type": "NullTokenizer",
        "position-embedding-type": "rope",
        "normalization": "RMSNorm",
        "micro-batch-size": 1,
        "train-iters": 2,
        "lr": 0.1,
        "distributed-backend": "gloo",
        **{name.replace("_", "-"): size for name, size in zip(SIZES, sizes, strict=True)},
        flag: start,
        "save": out,
        "save-interval": 1,
    }
    switches = [
        "swiglu",
        "group-query-attention",
        "disable-bias-linear",
        "untie-embeddings-and-output-weights",
        "use-cpu-initialization",
        "no-rope-fusion",
        "no-bias-swiglu-fusion",
        "no-bias-dropout-fusion",
        "no-gradient-accumulation-fusion",
        "no-masked-softmax-fusion",
        "no-save-rng",
        "no-save-optim",
        "use-checkpoint-args",
    ]
    switches += ["qk-layernorm"] * config.model_type.startswith("qwen3")
    if config.model_type == "qwen3_moe":
        flags |= {
            "num-experts": config.num_experts,
            "moe-ffn-hidden-size": config.moe_intermediate_size,
            "moe-router-topk": config.num_experts_per_tok,
            "moe-token-dispatcher-type": "allgather",
        }
    sys.argv = [
        "pretrain",
        *(f"--{s}" for s in switches),
        *map("--{0[0]}={0[1]}".format, flags.items()),
    ]
    args = parse_and_validate_args()
    run = argument_utils.pretrain_cfg_container_from_args(
        args, argument_utils.gpt_config_from_args(args)
    )
    global_vars.set_run_config(run)
    with mock.patch("torch.cuda.device_count", lambda: 1):
        groups = initialize.initialize_megatron(
            training=True, allow_no_cuda=True, skip_dependency_compilation=True
        )
    argument_utils.resolve_tokenizer_vocab_size(run)
    chunks, optimizer, scheduler = training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder, cfg_container=run, pg_collection=groups
    )
    state = global_vars.get_train_state()
    progress = state.iteration + state.consumed_train_samples + scheduler.num_steps
    checkpointing.save_checkpoint(1, chunks, optimizer, scheduler, 0)
    return progress, logits_of(chunks)


def bridge(source, start, out, sizes, changes, flag):
    from megatron.bridge import AutoBridge
    from megatron.bridge.training import checkpointing, config, model_load_save
    from megatron.bridge.training.state import GlobalState
    from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
    from megatron.core.optimizer import get_megatron_optimizer
    from megatron.core.process_groups_config import ProcessGroupCollection

    cpu_megatron.start(cpu_megatron.Parallel(tp=sizes[0], pp=sizes[1], ep=sizes[2]))
    init_num_microbatches_calculator(
        rank=0, global_batch_size=2, micro_batch_size=1, data_parallel_size=1
    )
    provider = AutoBridge.from_hf_pretrained(source).to_megatron_provider(load_weights=False)
    fields = WITHOUT_KERNELS | dict(zip(SIZES, sizes, strict=True)) | changes
    fields |= {"should_pad_vocab": True, "bf16": False, "params_dtype": torch.float32}
    for name, value in fields.items():
        setattr(provider, name, value)
    provider.finalize()
    chunks = provider.provide_distributed_model(
        ddp_config=config.DistributedDataParallelConfig(),
        use_cpu_initialization=True,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    settings = config.OptimizerConfig(lr=0.1, use_distributed_optimizer=False)
    optimizer = get_megatron_optimizer(settings, chunks, use_gloo_process_groups=False)
    state = GlobalState()
    state.cfg = config.ConfigContainer(
        **dict.fromkeys(("train", "scheduler", "dataset", "tokenizer", "dist")),
        model=provider,
        optimizer=settings,
        ddp=config.DistributedDataParallelConfig(),
        logger=config.LoggerConfig(),
        checkpoint=config.CheckpointConfig(**{flag: str(start)}),
    )
    step, _ = checkpointing.load_checkpoint(state, chunks, optimizer, None)
    model_load_save.save_megatron_model(chunks, out)
    return step + state.train_state.consumed_train_samples, logits_of(chunks)


# With the changes that make each tiny model like the published ones.
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {},
    "deepseek_v3": {
        "num_nextn_predict_layers": 0,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
    "glm4_moe": {"n_shared_experts": 1, "num_nextn_predict_layers": 0},
    "gpt_oss": {},
}
# Each trainer, its ways to name a checkpoint, and the families that it is run with.
TRAINERS = {
    "megatron-lm": (megatron_lm, ("load", "pretrained-checkpoint"), ("llama", "qwen3_moe")),
    "bridge": (bridge, ("load", "pretrained_checkpoint"), FAMILIES),
}


def launched(trainer, *arguments):
    """Runs a trainer with the variables that torchrun would set."""
    rank, world = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    return trainer(*arguments)


def weights_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def check(trainer, saved, start, root, sizes, changes, flag):
    run, back = root / "run", root / "back"
    results = worlds.run(2, launched, trainer, saved.path, start, run, sizes, changes, flag)
    assert [progress for progress, _ in results] == [0, 0], "it is not at iteration 0"
    logits = results[-1][1][..., : saved.logits.shape[-1]]
    gap = (logits - saved.logits).abs().max()
    assert gap > 10 * TOLERANCE if changes else gap < TOLERANCE, f"the logits differ by {gap}"

    dcp_hf.convert(run, back, layout="megatron", source=saved.path)
    torch.testing.assert_close(weights_of(back), weights_of(saved.path), rtol=0, atol=0)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (back, saved.path)]
    assert changes or configs[0] == configs[1], "config.json has changed"
    again = zoo.logits_of(transformers.AutoModelForCausalLM.from_pretrained(back))
    assert (gap := (again - logits).abs().max()) < TOLERANCE, f"converted back, by {gap}"


def main(trainers, preloaded):
    """Returns whether any check failed. All ranks share one import of the module `preloaded`."""
    worlds.preload([cpu_trainers.__name__, preloaded])
    with tempfile.TemporaryDirectory() as scratch:
        return bool(count_failures(trainers, Path(scratch), sys.argv[1:]))


def count_failures(trainers, root, chosen):
    transformers.logging.disable_progress_bar()
    failures = 0
    for family in [name for name in FAMILIES if name in chosen] or FAMILIES:
        maker = models if family in models.SETTINGS else zoo
        saved = maker.save(root / family, family, **FAMILIES[family])
        dcp_hf.convert(saved.path, root / "written", to="megatron")
        start = Path(shutil.move(root / "written", root / f"{family}-moved"))
        first, second = MOE if any("experts" in name for name in saved.state) else DENSE
        if family in ("deepseek_v3", "gpt_oss"):
            # With TP, latent attention needs sequence parallelism, and experts' biases need EP.
            first = DENSE[1]
        for name in [name for name in trainers if name in chosen] or trainers:
            trainer, flags, families = trainers[name]
            runs = [(first, {}, flags[0]), (second, {}, flags[1]), (first, CHANGED, flags[1])]
            if (name, family) == ("ms-swift", "gpt_oss"):
                # Whether ms-swift gives a scaled RoPE another base is not recorded.
                runs[-1] = (first, {"layernorm_epsilon": 0.01}, flags[1])
            for number, run in enumerate(runs if family in families else ()):
                try:
                    check(trainer, saved, start, root / f"{family}-{name}-{number}", *run)
                    print("ok    ", name, family, *run, flush=True)
                except Exception:
                    print("FAILED", name, family, *run, traceback.format_exc(), flush=True)
                    failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main(TRAINERS, "megatron.bridge.training.model_load_save"))
