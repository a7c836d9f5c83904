"""This package has each format's own library write and decode tiny quantized checkpoints.

`python -m harness.references OUT [CASE ...]` leaves, for each case:

- `OUT/<case>/checkpoint/`, a Hugging Face folder as the library writes it;
- `OUT/<case>/expected.safetensors`, every tensor of the unquantized model in float32.

Every decoder runs in float32, on the stored tensors. The exception is ModelOpt's INT4, which it
cannot unpack: its values are those that ModelOpt simulates, right to a relative 1e-6.

The libraries run in a process of their own, because they patch torch and transformers.
`DCP_HF_REFERENCE_PYTHON` names its interpreter, if this one's packages are too old for them.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# By the module that writes them. ModelOpt is last, so that its patches reach no other library.
LIBRARIES = {
    "compressed": (
        "ct-fp8-tensor",
        "ct-fp8-channel",
        "ct-fp8-block",
        "ct-fp8-block-partial",
        "ct-fp8-block-64",
        "ct-int8-channel",
        "ct-int8-channel-asymmetric",
        "ct-int8-packed",
        "ct-int8-packed-asymmetric",
        "ct-int4-group",
        "ct-int4-group-asymmetric",
        "ct-int4-channel",
        "ct-int4-channel-ragged",
        "ct-nvfp4",
        "ct-mxfp4",
        "ct-mxfp8",
        "ct-mixed",
        "ct-mixed-overlapping",
    ),
    "hugging_face": (
        "fp8-block",
        "fp8-ue8m0",
        "fp8-ue8m0-uint8",
        "fp8-ue8m0-float32",
        "fp8-tensor",
        "fp8-tensor-static",
        "mxfp4",
    ),
    "autoawq": ("awq",),
    "autogptq": (
        "gptq-symmetric",
        "gptq-asymmetric",
        "gptq-desc-act",
        "gptq-8bit",
        "gptq-channel",
        "gptq-zero-wraps",
    ),
    "model_optimizer": (
        "modelopt-fp8",
        "modelopt-fp8-side-file",
        "modelopt-fp8-channel",
        "modelopt-fp8-block",
        "modelopt-int8",
        "modelopt-int8-smoothquant",
        "modelopt-nvfp4",
        "modelopt-mxfp8",
        "modelopt-w4a16-awq",
        "modelopt-w4a8-awq",
        "modelopt-mixed",
    ),
}
CASES = tuple(case for cases in LIBRARIES.values() for case in cases)


def generate(out):
    """Writes every case under `out`, and returns that folder."""
    out = Path(out).resolve()
    python = os.environ.get("DCP_HF_REFERENCE_PYTHON", sys.executable)
    command = [python, "-m", __name__, out]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    if run.returncode:
        raise RuntimeError(f"the reference checkpoints could not be written:\n{run.stderr}")
    return out
