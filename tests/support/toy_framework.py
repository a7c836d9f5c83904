"""This module declares a small framework with each kind of tensor, to test conversion itself."""

from dataclasses import dataclass
from functools import partial

import torch

from dcp_hf.families import Place
from dcp_hf.layouts import registry
from dcp_hf.layouts.framework import (
    ComputedEntry,
    ComputeStep,
    Framework,
    FrameworkFile,
    json_document,
    shard,
)
from dcp_hf.layouts.options import Options, option, size
from dcp_hf.pieces import concat


@dataclass(frozen=True)
class ToyOptions(Options):
    tp: int = size("tp")
    doubled: bool = option(False, "store the final norm twice as large")


class Toy(Framework):
    name, options_class, commit_marker = "toy", ToyOptions, "toy.json"

    def files(self):
        ranks = range(self.options.tp)
        return [
            FrameworkFile(f"ranks/{rank}.safetensors", partial(self._tensors, rank))
            for rank in ranks
        ]

    def documents(self):
        return {self.commit_marker: json_document({"tp": self.options.tp})}

    def _tensors(self, rank):
        source, role = self.source, self.source.architecture.tensor
        cut = partial(shard, count=self.options.tp, index=rank)
        norm = source.entry(role("final_norm"), torch.float32)
        doubled = ComputedEntry(
            norm.shape, norm.dtype, [ComputeStep([norm], lambda values: 2 * values)]
        )
        tensors = {
            "version": ComputedEntry.constant(torch.tensor(3, dtype=torch.int8)),
            "embedding": source.entry(cut(role("embedding").padded(128), 0)),
            "head": source.entry(cut(role("head"), 1)),
            "norm": doubled if self.options.doubled else norm,
        }
        for layer in range(source.sizes.layers):
            q, k, v, o, gate, up, down, first, second = (
                role(each, Place(layer=layer))
                for each in (*"qkvo", "gate", "up", "down", "attention_norm", "mlp_norm")
            )
            alternating = concat([gate.unsqueeze(1), up.unsqueeze(1)], 1).flatten(0, 1)
            tensors |= {
                f"{layer}.qkv": source.entry(concat([cut(q, 0), k, v], 0)),
                f"{layer}.o": source.entry(cut(o, 1).transpose(0, 1)),
                f"{layer}.gate_up": source.entry(cut(alternating, 0)),
                f"{layer}.down": source.entry(cut(down, 1)),
                f"{layer}.norms": source.entry(concat([first, second], 0)),
            }
        return tensors


def register():
    registry.FRAMEWORKS[Toy.name] = Toy
