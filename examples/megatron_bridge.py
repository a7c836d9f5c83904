"""Continues the pretraining of Qwen3-0.6B with a recipe of Megatron-Bridge's.

    torchrun --nproc-per-node 8 examples/megatron_bridge.py data/text_document run

Each checkpoint is a Hugging Face folder, and the same command resumes the run.
"""

import sys

from megatron.bridge.recipes.qwen import qwen3_600m_pretrain_config
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

from dcp_hf.integrations.megatron_bridge import MANAGER

if __name__ == "__main__":
    config = qwen3_600m_pretrain_config()
    config.dataset.data_path, config.checkpoint.save = sys.argv[1:]
    config.checkpoint.load = "Qwen/Qwen3-0.6B"
    config.checkpoint.custom_manager_class = MANAGER
    pretrain(config, forward_step)
