"""This module has a case's surroundings, and the random checkpoints that it loads."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import dcp_hf
from tests.support import fp8
from tests.support.loading import stored
from tests.support.saving import raw

# Every side is a multiple of 128, also at TP=2, so FP8 blocks line up with the shards.
_DENSE = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
# Every token goes to every expert, since rounding could change which ones are chosen.
_MOE = {"moe_intermediate_size": 256, "num_experts_per_tok": 4, "norm_topk_prob": True}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_CONFIGS = {
    "dense": ("qwen3", _DENSE | {"tie_word_embeddings": True}),
    "biased": ("qwen2", _DENSE),
    "moe": ("qwen3_moe", _DENSE | _MOE | {"num_experts": 4}),
    "mla": ("deepseek_v3", {k: v for k, v in _DENSE.items() if k != "head_dim"} | _MOE | _LATENT),
}
TOKENS = torch.randint(1024, (2, 128), generator=torch.Generator().manual_seed(0))
# The most that logits may differ from those of transformers in fp32, relative to their norm. A
# tensor in the wrong place gives about 1.
TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 0.05, torch.float8_e4m3fn: 0.25}


@dataclass(frozen=True)
class Job:
    """A `Job` is one case on one rank. All ranks see its `folder`."""

    device: torch.device
    folder: Path

    def checkpoint(self, model: str, dtype: torch.dtype = torch.float32) -> Path:
        """Has transformers write a checkpoint in which every weight is random."""
        if dist.get_rank() == 0:
            torch.manual_seed(0)
            family, settings = _CONFIGS[model]
            config = transformers.AutoConfig.for_model(family, **settings)
            made = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
            for name, weight in made.named_parameters():
                weight.data.normal_(*((1, 0.3) if "norm" in name else (0, 0.05)))
            made.save_pretrained(self.folder / "source")
        dist.barrier()
        return self.folder / "source"

    def quantized(self, model: str) -> tuple[Path, Path]:
        """Returns a checkpoint in FP8 blocks, and its values in fp32. Each rank writes its own."""
        source, own = self.checkpoint(model, torch.bfloat16), self.folder / f"{dist.get_rank()}"
        own.mkdir()
        # Transformer Engine's default recipe has powers of two as scales, and Blackwell needs them.
        folders = [fp8.quantized_and_plain(source, own, exponents=True)]
        dist.broadcast_object_list(folders)
        return folders[0]

    def save(self, state: dict, source: Path, **options: object) -> Path:
        out = self.folder / "saved"
        dcp.save(state, storage_writer=dcp_hf.HFWriter(out, source=source, **options))
        return out

    def check_async_saves(self, state: dict, weights: list, source: Path, kind: str) -> None:
        """Saves twice, since the second reuses the first's memory, while the weights change."""
        group, expected = dist.new_group(backend="gloo"), stored(source)
        for turn in range(2):
            load(state, source)
            # The save must see this work, which is still queued when it is called.
            self.delay()
            for weight in weights:
                weight.mul_(2**turn)
            future = dcp.async_save(
                state,
                storage_writer=dcp_hf.HFWriter(self.folder / f"{turn}", source=source),
                process_group=group,
                async_checkpointer_type=AsyncCheckpointerType[kind],
            )
            for weight in weights:
                weight.fill_(torch.nan)
            future.result()
            doubled = {name: 2**turn * tensor for name, tensor in expected.items()}
            assert_same_bits(stored(self.folder / f"{turn}"), doubled)

    def delay(self) -> None:
        """Keeps the current stream busy for about a quarter of a second."""
        if self.device.type == "cuda":
            torch.cuda._sleep(5 * 10**8)


def load(state: dict, source: Path, **options: object) -> dcp_hf.Report:
    dcp.load(state, storage_reader=(reader := dcp_hf.HFReader(source, **options)))
    return reader.report


def pretrained(folder: Path, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def assert_same_bits(actual: dict, expected: dict) -> None:
    assert actual.keys() == expected.keys(), f"names differ: {actual.keys() ^ expected.keys()}"
    for name, tensor in expected.items():
        found = actual[name].cpu()
        assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape), f"{name} differs in kind"
        assert raw(found) == raw(tensor), f"{name} differs"


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float().cpu() - expected.float()).norm() / expected.float().norm())


@torch.no_grad()
def check_logits(logits: torch.Tensor, folder: Path, dtype: torch.dtype) -> str:
    """Compares logits that were computed in `dtype` with transformers', in fp32 on the CPU."""
    off = distance(logits, pretrained(folder)(TOKENS).logits)
    assert off < TOLERANCE[dtype], f"the logits are off by {off:.1e}"
    return f"the logits are off by {off:.1e}"
