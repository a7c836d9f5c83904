"""The files of a source that go with any weights: the tokenizer, the licence, custom code."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from dcp_hf.errors import human_size, listing
from dcp_hf.planners.plan import matches
from dcp_hf.storage.files import read_bytes
from dcp_hf.storage.folder import CONFIG

# Several times the largest tokenizer.
MAX_BYTES = 200_000_000
_TEMPLATES = "additional_chat_templates"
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
)


def side_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Each one's name and content. Links are followed, as the Hub cache needs."""
    large = []
    for path in sorted([*folder.iterdir(), *(folder / _TEMPLATES).glob("*.jinja")]):
        if path.name == CONFIG or matches(path.name, NOT_COPIED):
            continue
        # A broken link is reported, since a tokenizer would otherwise go missing unnoticed.
        if path.exists() and not path.is_file():
            continue
        if path.exists() and path.stat().st_size > MAX_BYTES:
            large.append(path.name)
        else:
            yield path.relative_to(folder).as_posix(), read_bytes(path, MAX_BYTES)
    if large:
        heading = f"These files of {folder} are over {human_size(MAX_BYTES)}, and are not copied:"
        warnings.warn(listing(heading, large), stacklevel=1)
