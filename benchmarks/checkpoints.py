"""This module writes checkpoints of Llama-8B-shaped layers, and warms or evicts their
page cache.
"""

import json
import os
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import dcp_hf

HIDDEN, FFN, HEADS, KV_HEADS, VOCAB = 4096, 14336, 32, 8, 1024
KV = KV_HEADS * HIDDEN // HEADS

# Each tensor's shape, and the dimension that tensor parallelism cuts.
LAYER = {
    "self_attn.q_proj": ((HIDDEN, HIDDEN), 0),
    "self_attn.k_proj": ((KV, HIDDEN), 0),
    "self_attn.v_proj": ((KV, HIDDEN), 0),
    "self_attn.o_proj": ((HIDDEN, HIDDEN), 1),
    "mlp.gate_proj": ((FFN, HIDDEN), 0),
    "mlp.up_proj": ((FFN, HIDDEN), 0),
    "mlp.down_proj": ((HIDDEN, FFN), 1),
    "input_layernorm": ((HIDDEN,), None),
    "post_attention_layernorm": ((HIDDEN,), None),
}
REST = {"model.embed_tokens": ((VOCAB, HIDDEN), 0), "model.norm": ((HIDDEN,), None)}


def tensors(layers):
    named = {
        f"model.layers.{i}.{name}": each for i in range(layers) for name, each in LAYER.items()
    }
    return {f"{name}.weight": each for name, each in (named | REST).items()}


def config(layers):
    return transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        tie_word_embeddings=True,
    )


def write(folder, layers):
    """Writes random bf16 weights, with a file for each two layers."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(HIDDEN * FFN + 2**16, generator=generator).bfloat16()
    shapes = list(tensors(layers).items())
    groups = [shapes[at : at + 2 * len(LAYER)] for at in range(0, len(shapes), 2 * len(LAYER))]
    config(layers).save_pretrained(folder)
    weight_map = {}
    for number, group in enumerate(groups, 1):
        file, values = f"model-{number:05}-of-{len(groups):05}.safetensors", {}
        for name, (shape, _) in group:
            start = int(torch.randint(2**16, (), generator=generator))
            values[name] = pool[start : start + torch.Size(shape).numel()].view(shape).clone()
            weight_map[name] = file
        save_file(values, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    os.sync()
    return folder


def with_checksums(source, folder):
    """Saves the same weights with dcp-hf. `write` records no checksums, so none is verified."""
    dcp_hf.convert(source, folder, progress=False)
    return folder


def extents(folder):
    """Returns each tensor's file, and its first byte there."""
    found = {}
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb") as handle:
            length = int.from_bytes(handle.read(8), "little")
            header = json.loads(handle.read(length))
        header.pop("__metadata__")
        found |= {name: (file, 8 + length + e["data_offsets"][0]) for name, e in header.items()}
    return found


def evict(folder):
    for file in filter(Path.is_file, folder.iterdir()):
        with file.open("rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder, read_ahead=True):
    """Reads the files. What is read without read-ahead is cached in small pages, not huge ones."""
    buffer = bytearray(16 << 20)
    for file in filter(Path.is_file, folder.iterdir()):
        with file.open("rb", buffering=0) as handle:
            if not read_ahead:
                os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            while handle.readinto(buffer):
                pass
