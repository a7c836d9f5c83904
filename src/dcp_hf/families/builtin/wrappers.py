"""This module declares multimodal models that put towers around any family's language model."""

from dcp_hf.families.building_blocks import NESTED, SIDE_BY_SIDE, STRICT_HEAD_DIM, towers
from dcp_hf.families.builtin.llama import MISTRAL
from dcp_hf.families.builtin.qwen import QWEN2, QWEN3
from dcp_hf.families.builtin.qwen_hybrid import QWEN3_5_TEXT
from dcp_hf.families.family import Prefixes, Tower, always
from dcp_hf.families.wrapper import wrapper

_VISION = ("vision_tower", "multi_modal_projector")
# These models give an image's or a sound's tokens the positions of text, whatever `mrope_section`.
_ONE_AXIS = {"one_position_axis": True}

_MINISTRAL3 = MISTRAL.derive(
    "ministral3",
    "Ministral3",
    sizes=STRICT_HEAD_DIM,
    defaults={
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    windowed=always,
)

MISTRAL3 = wrapper(
    MISTRAL, "mistral3", "Mistral3", *_VISION, also=(_MINISTRAL3,), prefixes=SIDE_BY_SIDE
)

INTERNVL = wrapper(QWEN2, "internvl", "InternVL", *_VISION, prefixes=SIDE_BY_SIDE)

MINICPMV4_6 = wrapper(
    QWEN3_5_TEXT, "minicpmv4_6", "MiniCPMV4_6", "vision_tower", "merger", constants=_ONE_AXIS
)

_RICE_NAMES = (
    (r"^cls_embeddings\.", ""),
    (r"^merger\.norm", "merger.ln_q"),
    (r"^merger\.linear_fc1", "merger.mlp.0"),
    (r"^merger\.linear_fc2", "merger.mlp.2"),
)

LLAVA_ONEVISION1_5 = wrapper(
    QWEN3,
    "llava_onevision1_5",
    "LlavaOnevision15",
    towers={"visual": Tower(("{towers}visual.",), renames=_RICE_NAMES)},
    # transformers saves a model that it built from a config with the last of these.
    prefixes=(Prefixes("model."), *NESTED, Prefixes("model.model.")),
)

OVIS2_5 = wrapper(
    QWEN3,
    "ovis2_5",
    "Ovis2_5",
    prefixes=(Prefixes("llm.model.", top="llm."), *NESTED),
    # transformers divides these two modules otherwise, and can also save them so.
    towers={
        "visual_tokenizer": Tower(("{towers}vision_tower.", "visual_tokenizer.")),
        "vte": Tower(("{towers}multi_modal_projector.", "vte.")),
    },
)

# The published files leave out every size that is the default.
_QWEN2_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}

QWEN2_AUDIO = wrapper(
    QWEN2.derive("qwen2", "Qwen2", defaults=_QWEN2_SIZES),
    "qwen2_audio",
    "Qwen2Audio",
    "audio_tower",
    "multi_modal_projector",
    prefixes=(*SIDE_BY_SIDE, Prefixes("language_model.model.model.", top="language_model.")),
)

# The first release has a thinker, whose audio tower ends in the projector. transformers has none.
QWEN3_ASR = wrapper(
    QWEN3,
    "qwen3_asr",
    "Qwen3ASR",
    constants=_ONE_AXIS,
    prefixes=(*NESTED, Prefixes("thinker.model.", "thinker.", "thinker.", key="thinker_config")),
    towers={
        **towers("audio_tower"),
        "multi_modal_projector": Tower(
            ("thinker.audio_tower.proj", "{towers}multi_modal_projector.")
        ),
    },
)
