"""The vllm layout against vLLM's own model classes, on four CPU ranks. No forward pass is run.

The reference on each rank is a model that vLLM's `load_weights` has filled. Our files, read by
vLLM's loader, and our load in place must give the same bits. Our save of that model, and our
conversion of the files that vLLM saves from it, must give the checkpoint again.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import MagicMock

SCRATCH = tempfile.TemporaryDirectory()
os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CACHE_ROOT": SCRATCH.name,
    "OMP_NUM_THREADS": "1",
}

# ruff: noqa: E402
import torch

# torchvision's wheel has its operators for CUDA builds only, and cannot be imported without these.
for operator in () if torch.version.cuda else ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from vllm import config as settings
from vllm.distributed import parallel_state
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

import dcp_hf

# No kernel is run, so none has to suit this processor. None of these touches a weight.
type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
type(current_platform).get_device_communicator_cls = classmethod(
    lambda cls: (
        "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    )
)
fp8.init_fp8_linear_kernel = fp8.expose_input_quant_key = MagicMock()
fp8.select_fp8_moe_backend = lambda **_: (MagicMock(), MagicMock())
registry._run_in_subprocess = lambda function: function()

WORLD = 4
DENSE = {
    "vocab_size": 101,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = DENSE | {"moe_intermediate_size": 256, "num_experts_per_tok": 2}
MOE = EXPERTS | {"num_experts": 6, "head_dim": 128}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "v_head_dim": 128,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 4,
    "n_group": 2,
    "n_shared_experts": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
V3 = LATENT | {"topk_method": "noaux_tc"}
TIED = DENSE | {"tie_word_embeddings": True}
ROPE = {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e4}
TOWER = {"depth": 2, "hidden_size": 128, "intermediate_size": 48, "num_heads": 4}
SEEING = {
    "text_config": DENSE | {"rope_parameters": ROPE},
    "vision_config": TOWER | {"out_hidden_size": 256, "fullatt_block_indexes": [0]},
}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TENSORS = {"quant_method": "fp8", "activation_scheme": "static"}
SQUARE, WIDE = {"tp": 2, "pp": 2}, {"tp": 4}
CASES = [
    ("llama", DENSE | {"attention_bias": True, "mlp_bias": True}, None, SQUARE),
    ("llama", TIED, None, WIDE),
    ("qwen2", TIED, None, SQUARE),
    ("qwen3", TIED, None, SQUARE),
    ("qwen3", DENSE, BLOCKS, WIDE),
    ("qwen3_moe", MOE, None, SQUARE | {"ep": 2}),
    ("qwen3_moe", MOE, None, WIDE | {"ep": 4}),
    ("qwen3_moe", MOE, TENSORS, SQUARE),
    ("qwen3_moe", MOE, BLOCKS, SQUARE),
    ("deepseek_v2", LATENT | {"q_lora_rank": None}, None, SQUARE | {"ep": 2}),
    ("deepseek_v3", V3, None, SQUARE | {"ep": 2}),
    ("deepseek_v3", V3, BLOCKS, SQUARE | {"ep": 2}),
    ("deepseek_v3", V3, TENSORS, SQUARE | {"ep": 2}),
    ("deepseek_v3", V3, None, {"tp": 2, "dp": 2}),
    ("deepseek_v3", V3, None, {"tp": 2, "dp": 2, "ep": 4}),
    ("qwen2_5_vl", SEEING, None, SQUARE),
    ("qwen2_5_vl", SEEING, None, WIDE | {"whole_tower": True}),
]


def write_checkpoint(folder, family, sizes, scheme):
    """Writes a checkpoint whose every value is random, quantized data and scales too."""
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(sizes)))
    seeing = "vision_config" in sizes
    auto = transformers.AutoModelForImageTextToText if seeing else transformers.AutoModelForCausalLM
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors, plain = {}, ["lm_head"]
    for name, tensor in stored(folder).items():
        dtype = torch.float32 if "e_score" in name else torch.bfloat16
        tensors[name], module = torch.randn(tensor.shape).to(dtype), name.removesuffix(".weight")
        if module.endswith("mlp.gate"):
            plain.append(module)
        if not (scheme and module.endswith(("_proj", "_with_mqa"))):
            continue
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        if scheme is BLOCKS:
            tensors[name + "_scale_inv"] = torch.rand([-(-n // 128) for n in tensor.shape])
        else:
            tensors[name + "_scale"] = torch.rand(())
            tensors[module + ".input_scale"] = torch.rand(())
        if module.endswith(("k_proj", "v_proj")):
            tensors[f"{module}.{module[-6]}_scale"] = torch.rand(()).bfloat16()
    # Gate and up see one input, so calibration gives them one scale.
    for name in [name for name in tensors if name.endswith("up_proj.input_scale")]:
        tensors[name] = tensors[name.replace("up_proj", "gate_proj")].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stated = json.loads((folder / "config.json").read_text())
    stated |= {"quantization_config": scheme | {"ignored_layers": plain}} if scheme else {}
    (folder / "config.json").write_text(json.dumps(stated))


def stored(folder, pattern="*"):
    files = sorted(folder.glob(f"{pattern}.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same(what, found, wanted):
    assert found.keys() == wanted.keys(), (what, sorted(found.keys() ^ wanted.keys()))
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), (what, name)
        both = (each.detach().reshape(-1).view(torch.uint8) for each in (found[name], tensor))
        assert torch.equal(*both), (what, name)


def config_for(folder, sizes):
    model = settings.ModelConfig(
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enforce_eager=True,
        mm_encoder_tp_mode="data" if sizes.get("whole_tower") else None,
    )
    parallel = settings.ParallelConfig(
        tensor_parallel_size=sizes["tp"],
        pipeline_parallel_size=sizes.get("pp", 1),
        data_parallel_size=sizes.get("dp", 1),
        enable_expert_parallel="ep" in sizes,
        distributed_executor_backend="mp" if "pp" in sizes else "external_launcher",
    )
    device = settings.DeviceConfig("cpu")
    return settings.VllmConfig(model_config=model, parallel_config=parallel, device_config=device)


def blank(config):
    config.compilation_config.static_forward_context.clear()
    with set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(config)
    for parameter in model.parameters():
        if parameter.dim():
            parameter.data.fill_(torch.nan)
    return model


def check(root, config, sizes, static):
    source, reference = root / "source", blank(config)
    reference.load_weights(stored(source).items())
    wanted = reference.state_dict()

    for state_of in (lambda m: dict(m.named_parameters()), lambda m: m.state_dict()):
        model, planner = blank(config), dcp_hf.HFLoadPlanner(layout="vllm")
        dcp.load(state_of(model), storage_reader=dcp_hf.HFReader(source), planner=planner)
        assert_same("load in place", model.state_dict(), wanted)
    writer = dcp_hf.HFWriter(root / "saved", source=source)
    dcp.save(wanted, storage_writer=writer, planner=dcp_hf.HFSavePlanner(layout="vllm"))
    assert_same("save", stored(root / "saved"), stored(source))
    if "dp" in sizes:
        return type(reference)

    dcp_hf.convert(source, root / "ours", to="vllm", max_shard_size="1MB", **sizes)
    model, config.model_config.model_weights = blank(config), str(root / "ours")
    loader = ShardedStateLoader(settings.LoadConfig(load_format="sharded_state"))
    loader.load_weights(model, config.model_config)
    assert_same("our files", model.state_dict(), wanted)

    (root / "theirs").mkdir(exist_ok=True)
    loader.save_model(reference, str(root / "theirs"), max_size=700_000)
    own = loader._render_default_pattern(part="*").removesuffix(".safetensors")
    # vLLM rounds the KV cache's scales to the model's dtype as it loads them. Our files do not.
    ours = stored(root / "ours", own)
    ours |= {n: t.bfloat16() for n, t in ours.items() if n.endswith((".k_scale", ".v_scale"))}
    assert_same("vLLM's files", ours, stored(root / "theirs", own))
    dist.barrier()
    # With static scales, vLLM's files lack those of the experts' up projections.
    if static:
        dcp_hf.convert(root / "ours", root / "back")
    else:
        dcp_hf.convert(root / "theirs", root / "back", layout="vllm", source=source, **sizes)
    assert_same("the way back", stored(root / "back"), stored(source))
    return type(reference)


def run_rank(rank, cases):
    os.environ["RANK"] = str(rank)
    store = f"file://{SCRATCH.name}/store"
    try:
        parallel_state.init_distributed_environment(WORLD, rank, store, rank, "gloo")
        for root, (family, _, scheme, sizes) in cases:
            config = config_for(root / "source", sizes)
            with settings.set_current_vllm_config(config):
                parallel_state.initialize_model_parallel(sizes["tp"], sizes.get("pp", 1))
                kind = check(root, config, sizes, scheme is TENSORS)
                dist.barrier()
                parallel_state.destroy_model_parallel()
            form = "bf16" if not scheme else "FP8 blocks" if scheme is BLOCKS else "FP8 tensors"
            if rank == 0:
                print(f"same: {family} as {kind.__name__}, {form}, {sizes}", flush=True)
    except BaseException:
        print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def main(numbers):
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    cases = [(Path(SCRATCH.name, str(at)), CASES[at]) for at in numbers or range(len(CASES))]
    for root, (family, sizes, scheme, _) in cases:
        write_checkpoint(root / "source", family, sizes, scheme)
        # Imports the model's class once, for all ranks.
        settings.ModelConfig(model=str(root / "source"), skip_tokenizer_init=True)
    context = multiprocessing.get_context("fork")
    running = [context.Process(target=run_rank, args=(rank, cases)) for rank in range(WORLD)]
    for process in running:
        process.start()
    while running and not any(process.exitcode for process in running):
        wait([process.sentinel for process in running])
        running = [process for process in running if process.exitcode != 0]
    for process in running:
        process.kill()
    return 1 if running else 0


if __name__ == "__main__":
    sys.exit(main([int(each) for each in sys.argv[1:]]))
