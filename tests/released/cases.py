"""The saves and conversions whose results are checked in. Releases and today's code run them."""

from pathlib import Path

import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import dcp_hf

DATA = Path(__file__).parent / "data"
INPUTS = DATA / "inputs"
RELEASES = sorted(path.parent for path in DATA.glob("*/names.json"))

# Each case's input, and the arguments of HFWriter.
SAVES = {
    "plain": ("llama", {"max_shard_size": "6KB"}),
    "tied": ("qwen3", {}),
    "experts": ("qwen3_moe", {}),
    "cast": ("llama", {"dtype": torch.float16}),
    "fp8": ("wide_llama", {"quantize": "fp8"}),
    "fp8-aligned": ("aligned_llama", {"quantize": "fp8"}),
    "fp8-channel": ("wide_llama", {"quantize": "fp8-channel"}),
    "mxfp4": ("wide_llama", {"quantize": "mxfp4"}),
    "mxfp4-experts": ("gpt_oss", {"quantize": "mxfp4"}),
}
# The arguments of HFSavePlanner, for the llama input under the lora input.
ADAPTER_SAVES = {"adapter": {"adapter": "default"}, "merged": {"merge_adapter": True}}
# Each case's source, which is an input or an earlier case, and the arguments of convert.
CONVERSIONS = {
    "hf-cast": ("deepseek_v3", {"dtype": "float16", "max_shard_size": "16KB"}),
    "hf-dequantized": ("fp8", {"dtype": "bfloat16"}),
    "hf-fp8": ("qwen3_moe", {"quantize": "fp8"}),
    "vllm": ("llama", {"to": "vllm", "tp": 2, "pp": 2}),
    "vllm-experts": ("qwen3_moe", {"to": "vllm", "tp": 2, "ep": 2}),
    "vllm-fp8": ("fp8-aligned", {"to": "vllm"}),
    "mindspeed": ("qwen3", {"to": "mindspeed", "tp": 2, "pp": 2}),
    "mindspeed-experts": (
        "deepseek_v3",
        {"to": "mindspeed", "ep": 2, "moe_grouped_gemm": True, "mla_mm_split": True, "mtp": True},
    ),
    "megatron": ("llama", {"to": "megatron"}),
    "megatron-experts": ("deepseek_v3", {"to": "megatron", "transformer_impl": "local"}),
    "trtllm": ("llama", {"to": "trtllm", "tp": 2, "pp": 2}),
    "trtllm-experts": ("qwen3_moe", {"to": "trtllm", "tp": 2, "ep": 2}),
    "trtllm-fp8": ("fp8-channel", {"to": "trtllm"}),
    "mindformers": ("deepseek_v3", {"to": "mindformers"}),
    "mindformers-ckpt": (
        "deepseek_v3",
        {"to": "mindformers", "variant": "inference", "ckpt": True},
    ),
}
CASES = [*SAVES, *ADAPTER_SAVES, *CONVERSIONS]


def write(case, out, release):
    """Runs a case into the folder `out`. A source that is an earlier case comes from `release`."""
    if case in SAVES:
        source, options = SAVES[case]
        save(source, out, **options)
    elif case in ADAPTER_SAVES:
        save_adapted("lora", out, ADAPTER_SAVES[case])
    else:
        source, options = CONVERSIONS[case]
        dcp_hf.convert((release if source in CASES else INPUTS) / source, out, **options)


def save(source, out, **options):
    writer = dcp_hf.HFWriter(out, source=INPUTS / source, **options)
    dcp.save(pretrained(INPUTS / source).state_dict(), storage_writer=writer)


def save_adapted(adapter, out, planner_options, **options):
    model = adapted(adapter)
    dcp.save(
        model.state_dict(),
        storage_writer=dcp_hf.HFWriter(out, source=INPUTS / "llama", **options),
        planner=dcp_hf.HFSavePlanner(model=model, **planner_options),
    )


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def adapted(adapter):
    """Returns the llama input under an adapter among the inputs, as PEFT loads it."""
    return peft.PeftModel.from_pretrained(pretrained(INPUTS / "llama"), INPUTS / adapter)


def stored(folder):
    """Returns the tensors of all files in a folder, as safetensors reads them."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def load(path, like):
    """Returns what dcp-hf loads from `path` into tensors named, shaped and typed as in `like`."""
    state = {name: torch.full_like(tensor, torch.nan) for name, tensor in like.items()}
    planner = dcp_hf.HFLoadPlanner(layout="plain")
    dcp.load(state, storage_reader=dcp_hf.HFReader(path), planner=planner)
    return state


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def without_machine_path(content):
    """An adapter's config names its base by an absolute path, of which only the end is kept."""
    return content.replace(f"{DATA}/".encode(), b"")


def files_in(folder):
    """Returns the bytes of every file under a folder, by relative path."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
