"""This module lets the bridges' multimodal models be built and run without a GPU."""

import torch

_to = torch.nn.Module.to


def _to_anything_but_a_gpu(module, *arguments, **options):
    return module if options.get("device") == "cuda" else _to(module, *arguments, **options)


torch.nn.Module.to = _to_anything_but_a_gpu
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
