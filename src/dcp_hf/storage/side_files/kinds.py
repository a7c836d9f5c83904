"""Tells the role of a file in a model's folder from its name."""

from dcp_hf.names import matches
from dcp_hf.quant.schemes import SIDE_FILES

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
MODULES = "modules.json"
TEMPLATE_FOLDER = "additional_chat_templates"

# A tokenizer has three parts: its vocabulary, its settings and its chat templates.
VOCABULARY = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer.model*", "*.tokenizer", "tekken.json"),
    *("vocab.*", "vocab-*.json", "*_vocab.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("*.tiktoken", "tiktoken.model", "spiece.model", "sentencepiece*.model", "spm*.model"),
    "*.spm",
)
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS, "added_tokens.json")
TEMPLATES = ("chat_template.*", f"{TEMPLATE_FOLDER}/*")
# These other files at the top of a folder change what the loaded model computes.
_READ_BY_LOADERS = (MODULES, "*config*.json", "*.py")

# These files describe a checkpoint's quantization, and are wrong beside any other weights.
QUANTIZATION_FILES = {*SIDE_FILES, "recipe.yaml", "quant_log.csv"}
# These formats hold tensors, which may or may not be the model's weights.
TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.npz")
# These are weights split by rank, which an inference engine serves whatever else the folder holds.
RANK_FILES = (
    *("model-rank-*-part-*.safetensors", "model-pp-*-tp-*-part-*.safetensors"),
    *("rank[0-9]*.safetensors", "ms-model-*.safetensors", "param_name_map.json"),
)
# These formats hold the model exported for another runtime.
EXPORTS = tuple(
    f"*.{suffix}"
    for suffix in (
        *("distcp", "gguf", "h5", "msgpack", "ot", "onnx", "onnx_data", "onnx.data", "tflite"),
        *("mlmodel", "nemo", "engine", "llamafile", "pdparams", "keras"),
    )
)
# Tools give these names to tensor files with a model's weights.
WEIGHT_STEMS = (
    *("model.*", "model-*", "model_layer_*", "ms-model*", "consolidated*", "shard-*"),
    *("*pytorch_model*", "adapter_model*", "openvino_model*", "ggml-*"),
    *("rank[0-9]*", "mp_rank_*", "dcp_hf_*", "weights.*", "checkpoint*", "ckpt*"),
    *("last.*", "latest.*", "best*", "final.*", "epoch*", "step*"),
)
# Tools give these names to tensor files with a trainer's state.
TRAINER_STEMS = (
    *("*optim*", "*scheduler*", "scaler*", "rng*", "random_states*", "training_args*", "common.*"),
    *("*_state.*", "*_states.*", "*state_dict*", "sampler*", "dataloader*"),
)
# These files describe the source's weights or its training run, and not the new weights.
BOOKKEEPING = (
    *("*.index.json", "*.checksums.json", "*.chk", "*.md5", "*.sha256", "*.sha256sum", "*.sig"),
    *("SHA256SUMS*", "MD5SUMS*", "md5sum*", "sha256sum*", "checksums*", ".*"),
    *("trainer_state.json", "events.out.tfevents.*", "dcp_hf_layout.json", "latest_*.txt"),
    *("*.safetensors.*", "*.bin.*", "*.incomplete"),
)
# So do these, but only at the top of the folder. In a subfolder they describe a part of the model.
TOP_BOOKKEEPING = (
    *("config.json", "adapter_config.json", "params.json", "metadata.json"),
    *("param_name_map.json", "quant_cfg.json"),
)
# These subfolders hold checkpoints, logs or exports, whatever their content.
OTHER_FOLDERS = (
    *(".*", "__pycache__", "original", "onnx", "openvino", "coreml", "metal", "gguf", "release"),
    *("checkpoint*", "ckpt*", "global_step*", "step[-_0-9]*", "epoch[-_0-9]*", "iter_*"),
    *("runs", "logs", "wandb", "tensorboard", "mlruns", "lightning_logs"),
)


def is_tokenizer(name: str) -> bool:
    """Whether the file belongs to the folder's tokenizer. That of a subfolder is another."""
    return matches(name, TEMPLATES) or (
        "/" not in name and matches(name, (*VOCABULARY, *TOKENIZER_SETTINGS))
    )


def is_read_by_loaders(name: str) -> bool:
    """Whether the model may behave differently without the file, unlike a license or a plot."""
    last = name.rpartition("/")[2]
    return is_tokenizer(name) or matches(last, (*_READ_BY_LOADERS, *VOCABULARY, *TENSOR_FILES))


def is_never_copied(name: str) -> bool:
    """Whether the name alone shows that the file describes or repeats the source's weights."""
    folder, _, last = name.rpartition("/")
    if matches(last, TENSOR_FILES):
        return matches(last, (".*", *TRAINER_STEMS, *(() if folder else WEIGHT_STEMS)))
    if folder:
        # A part of the model needs its own index, and may be in any format.
        return matches(last, BOOKKEEPING) and not last.endswith(".index.json")
    return matches(last, (*EXPORTS, *BOOKKEEPING, *TOP_BOOKKEEPING))
