r"""A torchtitan recipe that starts from Qwen3-14B on the Hub, and saves Hugging Face folders.

    hf download Qwen/Qwen3-14B --include "tokenizer*" --local-dir assets/hf/Qwen3-14B
    torchrun --nproc-per-node 8 -m torchtitan.train \
        --module examples.train_torchtitan --config qwen3

The same command resumes the run. Each `outputs/checkpoint/step-N` opens with `from_pretrained`.
"""

from torchtitan_recipes.models.qwen3 import qwen3_14b

from dcp_hf.integrations.torchtitan import HFCheckpointManager


def qwen3():
    config = qwen3_14b(seq_len=4096)
    config.checkpointer = HFCheckpointManager.Config(
        initial_load_path="Qwen/Qwen3-14B", interval=100, keep_latest_k=3, async_mode="async"
    )
    return config
