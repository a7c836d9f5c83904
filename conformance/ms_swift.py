"""The checks of `megatron_trainers.py`, for ms-swift, which needs an older megatron-core.

Those of `ms_swift_bridge.py` follow, in a process of their own since they patch more.
"""

import subprocess
import sys
from pathlib import Path

from megatron_trainers import FAMILIES, SIZES, WITHOUT_KERNELS, logits_of, main

# isort: split
import torch
import transformers


def swift(source, start, out, sizes, changes, flag):
    from swift.megatron import MegatronArguments, get_mcore_model
    from swift.megatron.utils import load_mcore_checkpoint, save_mcore_checkpoint

    config = transformers.AutoConfig.from_pretrained(source)
    args = MegatronArguments(
        model=str(source),
        model_type=config.model_type,
        **{flag: str(start / "ms-swift")},
        **dict(zip(SIZES, sizes, strict=True)),
        output_dir=str(out),
        torch_dtype=torch.float32,
        ddp_backend="gloo",
        attention_backend="unfused",
        padding_free=False,
        recompute_granularity="none",
        megatron_extra_kwargs=WITHOUT_KERNELS | {"variable_seq_lengths": False} | changes,
        no_save_rng=True,
        fp16=False,
        bf16=False,
    )
    chunks = get_mcore_model(args, config)
    step = load_mcore_checkpoint(args, chunks)
    save_mcore_checkpoint(args, chunks)
    return step, logits_of(chunks)


if __name__ == "__main__":
    trainers = {"ms-swift": (swift, ("mcore_model", "mcore_model"), FAMILIES)}
    failed = main(trainers, "swift.megatron.arguments")
    bridge = [sys.executable, Path(__file__).with_name("ms_swift_bridge.py"), *sys.argv[1:]]
    sys.exit(subprocess.call(bridge) or failed)
