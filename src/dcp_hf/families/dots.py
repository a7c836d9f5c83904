"""dots.llm1: Qwen3's attention with DeepSeek-V3's experts."""

from dcp_hf.families.deepseek import experts
from dcp_hf.families.llama import LLAMA
from dcp_hf.families.qwen import QWEN3
from dcp_hf.families.sizes import sliding
from dcp_hf.model_config import setting

DOTS1 = QWEN3.derive("dots1", "Dots1", **experts(dense_layers=0)).derive(
    "dots1",
    "Dots1",
    sizes={
        "head_dim": LLAMA.sizes["head_dim"],
        "window_edge": setting("max_window_layers", default=62, least=0),
    },
    defaults={"norm_topk_prob": False},
    windowed=sliding(lambda s, layer: layer >= s.window_edge),
)
