"""The files of a source that go with any weights: the tokenizer, the licence, custom code."""

import warnings
from collections.abc import Iterator

from dcp_hf.errors import human_size, listing
from dcp_hf.planners.globs import matches
from dcp_hf.quant.schemes import SIDE_FILES
from dcp_hf.storage.files import children, read_bytes
from dcp_hf.storage.folder import CONFIG, relative
from dcp_hf.storage.remote.path import AnyPath, RemotePath

# Several times the largest tokenizer.
MAX_BYTES = 200_000_000
_TEMPLATES = "additional_chat_templates"
# What is asked for by name where a folder cannot be listed.
_USUAL = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
    *("generation_config.json", "preprocessor_config.json", "processor_config.json", "LICENSE"),
)
# What describes a checkpoint's quantisation, and is wrong beside any other weights.
DESCRIBING = {*SIDE_FILES, "recipe.yaml", "quant_log.csv"}
# Weights in any format, what describes them, and what a trainer leaves beside them.
NOT_COPIED = (
    *(
        f"*.{suffix}"
        for suffix in (
            *("safetensors", "bin", "pt", "pth", "ckpt", "distcp", "gguf", "h5", "msgpack", "ot"),
            *("onnx", "onnx_data", "tflite", "mlmodel", "npz", "nemo", "engine"),
            *("index.json", "checksums.json", "chk", "md5", "sha256", "sha256sum", "sig"),
        )
    ),
    *("SHA256SUMS*", "MD5SUMS*", "md5sum*", "sha256sum*", "checksums*", ".*"),
    *("adapter_config.json", "params.json", "trainer_state.json", "events.out.tfevents.*"),
    # What describes the files of another layout.
    *(
        "dcp_hf_layout.json",
        "param_name_map.json",
        "quant_cfg.json",
        "metadata.json",
        "latest_*.txt",
    ),
)


def side_files(folder: AnyPath) -> Iterator[tuple[str, bytes]]:
    """Each one's name and content. Links are followed, as the Hub cache needs."""
    large = []
    for path in _candidates(folder):
        if path.name == CONFIG or matches(path.name, NOT_COPIED) or (size := _size(path)) is None:
            continue
        if size > MAX_BYTES:
            large.append(path.name)
        else:
            yield relative(path, folder), read_bytes(path, MAX_BYTES)
    if large:
        heading = f"These files of {folder} are over {human_size(MAX_BYTES)}, and are not copied:"
        warnings.warn(listing(heading, large), stacklevel=1)


def _candidates(folder: AnyPath) -> list[AnyPath]:
    if isinstance(folder, RemotePath) and folder.origin.listing(folder.key) is None:
        warnings.warn(
            f"{folder} cannot be listed, so only side files with the usual names are copied.",
            stacklevel=1,
        )
        folder.origin.optional.update(_USUAL)
        folder.origin.survey(_USUAL)
        return [folder / name for name in _USUAL]
    templates = children(folder / _TEMPLATES) if (folder / _TEMPLATES).is_dir() else []
    return sorted([*folder.iterdir(), *(path for path in templates if path.suffix == ".jinja")])


def _size(path: AnyPath) -> int | None:
    """None for what is not a file."""
    if isinstance(path, RemotePath):
        return path.size if path.exists() else None
    # A broken link is reported when it is read, or a tokenizer could go missing unnoticed.
    if not path.exists():
        return 0
    return path.stat().st_size if path.is_file() else None
