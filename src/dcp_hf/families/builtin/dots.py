"""This module declares dots.llm1, which has Qwen3's attention with DeepSeek-V3's experts."""

from dcp_hf.families.building_blocks import NULLABLE_HEAD_DIM
from dcp_hf.families.builtin.deepseek import with_deepseek_experts
from dcp_hf.families.builtin.qwen import QWEN3
from dcp_hf.families.family import sliding
from dcp_hf.model_config import setting

_shared_experts = setting("n_shared_experts", default=0, least=0)

DOTS1 = with_deepseek_experts(QWEN3, dense_layers=0).derive(
    "dots1",
    "Dots1",
    sizes={
        **NULLABLE_HEAD_DIM,
        "shared_ffn": lambda s: _shared_experts(s) * s.expert_ffn,
        "window_edge": setting("max_window_layers", default=62, least=0, nullable=False),
    },
    defaults={"n_shared_experts": None, "norm_topk_prob": False},
    windowed=sliding(lambda s, layer: layer >= s.window_edge),
)
