"""This module has the checkpoints that are timed. Their layers are Llama-3-8B's or Qwen3-30B-A3B's.

A tensor's values are drawn on the device from a seed that its name gives. So any process can check
a result bit for bit, with no second copy of the model and with no read that would warm the cache.
"""

import json
import math
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

_BLOCK, _FILES = 128, 4
_DENSE = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
_DENSE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_MOE = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
_MOE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128}
# These replace the published sizes for a checkpoint of less than a gigabyte.
_SMALL = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 128}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4, "vocab_size": 256}


class Model:
    """A `Model` is a "dense", "MoE" or "FP8" checkpoint, with as many layers as its size needs."""

    def __init__(self, kind: str, gigabytes: float, folder: Path, device: torch.device) -> None:
        self.kind, self.folder, self.device = kind, folder / kind, device
        config = (_MOE if kind == "MoE" else _DENSE) | {"head_dim": 128, "vocab_size": 32000}
        if gigabytes < 1:
            config = {name: _SMALL.get(name, value) for name, value in config.items()}
        hidden, vocab, layers = config["hidden_size"], config["vocab_size"], 0
        self.shapes = {"model.embed_tokens.weight": (vocab, hidden)}
        self.shapes |= {"model.norm.weight": (hidden,), "lm_head.weight": (vocab, hidden)}
        while not layers or self.nbytes < 1e9 * gigabytes:
            self.shapes |= {
                f"model.layers.{layers}.{n}.weight": s for n, s in _layer(config).items()
            }
            layers += 1
        self.config = config | {"num_hidden_layers": layers, "tie_word_embeddings": False}
        if kind == "FP8":
            scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [_BLOCK, _BLOCK]}
            self.config["quantization_config"] = scheme

    @property
    def nbytes(self) -> int:
        """The size of the stored weights, without scales."""
        return sum(math.prod(s) * (1 if self._quantized(n) else 2) for n, s in self.shapes.items())

    @property
    def files(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*.safetensors")))

    def _quantized(self, name: str) -> bool:
        return self.kind == "FP8" and "_proj" in name

    def stored(self, name: str) -> dict[str, torch.Tensor]:
        """Returns what the files hold for a weight, on the device."""
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        drawn = {"generator": generator, "device": self.device}
        values = torch.randn(self.shapes[name], **drawn)
        if not self._quantized(name):
            return {name: (0.02 * values).bfloat16()}
        scales = 1e-4 + 1e-3 * torch.rand([size // _BLOCK for size in values.shape], **drawn)
        qdata = (100 * values).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {name: qdata, f"{name}_scale_inv": scales}

    def value(self, name: str) -> torch.Tensor:
        data, *scales = self.stored(name).values()
        if not scales:
            return data
        blocks = data.float().view(-1, _BLOCK, data.shape[1] // _BLOCK, _BLOCK)
        return (blocks * scales[0][:, None, :, None]).view(data.shape).bfloat16()

    def write(self) -> None:
        """Has safetensors write the files."""
        self.folder.mkdir()
        names, weight_map = list(self.shapes), {}

        def write_file(number: int) -> None:
            file = f"model-{number + 1:05}-of-{_FILES:05}.safetensors"
            own = names[number * len(names) // _FILES : (number + 1) * len(names) // _FILES]
            tensors = {n: tensor.cpu() for name in own for n, tensor in self.stored(name).items()}
            save_file(tensors, self.folder / file, {"format": "pt"})
            weight_map.update(dict.fromkeys(tensors, file))
            with (self.folder / file).open("rb") as written:
                os.fsync(written.fileno())

        with ThreadPoolExecutor(_FILES) as pool:
            list(pool.map(write_file, range(_FILES)))
        index = json.dumps({"weight_map": weight_map})
        (self.folder / "model.safetensors.index.json").write_text(index)
        (self.folder / "config.json").write_text(json.dumps(self.config))

    def allocate(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """Returns a bf16 state dict as transformers has it, with stacked experts, and views of the
        same memory under the stored names.
        """
        state, views = {}, {}
        for name, (*rows, columns) in self.shapes.items():
            prefix, _, rest = name.partition(".experts.")
            if not rest:
                state[name] = views[name] = self._empty(*rows, columns)
                continue
            number, projection, _ = rest.split(".")
            fused = projection != "down_proj"
            key = f"{prefix}.experts.{'gate_up_proj' if fused else projection}"
            if key not in state:
                state[key] = self._empty(self.config["num_experts"], rows[0] * (1 + fused), columns)
            views[name] = state[key][int(number)].chunk(1 + fused)[projection == "up_proj"]
        return state, views

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device)

    def check(self, name: str, tensor: torch.Tensor) -> None:
        assert torch.equal(tensor.to(self.device), self.value(name)), f"{name} has wrong values"

    def check_folder(self, folder: Path) -> None:
        """Checks that safetensors finds this model's weights in a saved folder."""
        names = []
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "pt") as saved:
                for name in saved.offset_keys():
                    self.check(name, saved.get_tensor(name))
                    names.append(name)
        assert sorted(names) == sorted(self.shapes), "the folder has other tensors than the model"


def _layer(config: dict) -> dict[str, tuple[int, ...]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    shapes |= {"self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)}
    mlps, width = ["mlp"], config.get("intermediate_size")
    if experts := config.get("num_experts"):
        shapes |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
        shapes |= {"mlp.gate": (experts, hidden)}
        mlps, width = [f"mlp.experts.{n}" for n in range(experts)], config["moe_intermediate_size"]
    for mlp in mlps:
        shapes |= {f"{mlp}.gate_proj": (width, hidden), f"{mlp}.up_proj": (width, hidden)}
        shapes |= {f"{mlp}.down_proj": (hidden, width)}
    return shapes
