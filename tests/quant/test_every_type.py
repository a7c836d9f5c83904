"""A quantized save of any type of generator loads in transformers, or is refused.

transformers has two ways to load FP8. On a CPU it dequantizes. On a GPU it replaces the layers with
its own, which is done here too, with a plain product in place of the kernel.
"""

import random
import re
import shutil
import warnings
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import dcp_hf
from tests.support import fp8
from tests.support.every_type import CLASSES, UNBUILT, small_model
from tests.support.loading import rewrite, stored
from tests.support.models import TOKENS

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

# These are the reasons for which a whole model may be refused.
REFUSALS = (
    "finds no weight|in multiples of|stacks of experts|splits fused|for scales|take the place"
)
# A save in a 4-bit or MX format warns of the weights that transformers cannot read.
MISREAD = "Where it stacks a layer's experts|fails to load a packed"
# These are saved as their own FP8 releases are, which transformers reads only on a GPU.
STACKED_AS_RELEASED = {"qwen3_vl_moe", "step3p7"}
# Each of these needs a rule of its own.
DEFAULT = {"inkling2_text", "lara_mini", "mamba", "nemotron_h"}


def loaded(cls, folder, **options):
    model, info = cls.from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        experts_implementation="eager",
        **options,
    )
    return model.eval(), {kind: sorted(map(str, names)) for kind, names in info.items() if names}


def logits_of(model):
    # A diffusion model draws its canvas.
    torch.manual_seed(0)
    with torch.no_grad():
        return getattr(model, "thinker", model)(input_ids=TOKENS, use_cache=False).logits


def scaled(qdata, scales):
    rows, columns = qdata.shape[-2:]
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return qdata.float() * spread[..., :rows, :columns]


def dequantize(tensors):
    for name in [name for name, tensor in tensors.items() if tensor.dtype == fp8.E4M3]:
        if f"{name}_scale" in tensors:
            tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale")
        else:
            tensors[name] = scaled(tensors[name], tensors.pop(f"{name}_scale_inv"))
    return tensors


@contextmanager
def as_on_a_gpu():
    def linear(inputs, qdata, scales, block, bias=None, *_, **__):
        return torch.nn.functional.linear(inputs, scaled(qdata, scales), bias)

    def grouped(inputs, qdata, scales, *_):
        return (inputs.unflatten(0, (len(qdata), -1)) @ scaled(qdata, scales).mT).flatten(0, 1)

    with (
        mock.patch.object(finegrained_fp8, "fp8_grouped_matmul", grouped, create=True),
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        mock.patch.object(finegrained_fp8, "fp8_linear", linear),
    ):
        yield


def is_close(found, expected):
    """compressed-tensors dequantizes FP4 in bf16. A wrong scale would be off by far more."""
    return torch.allclose(found.float(), expected.float(), rtol=2**-7, atol=0)


def assert_same_weights(state, expected):
    assert not [n for n, t in expected.items() if n not in state or not is_close(state[n], t)]


def assert_loads(cls, folder, quantize):
    out = folder / quantize
    with warnings.catch_warnings(record=True, action="always") as warned:
        dcp_hf.convert(folder / "in", out, quantize=quantize)
    plain = folder / f"plain-{quantize}"
    if quantize.startswith("fp8"):
        rewrite(out, plain, dequantize, quantization_config=None)
    else:
        dcp_hf.convert(out, plain, dtype="float32")
    model, report = loaded(cls, plain)
    if "missing_keys" in report:
        pytest.skip("transformers cannot load what it has saved")
    expected, logits = model.state_dict(), None
    # Some models need images or sound, or other rotary sections than a small head has.
    with suppress(Exception):
        logits = logits_of(model)

    if quantize == "fp8":
        with as_on_a_gpu():
            model, found = loaded(cls, out)
            assert found == report
            assert_same_weights(dequantize(model.state_dict()), expected)
            if logits is not None:
                torch.testing.assert_close(logits_of(model), logits, atol=1e-3, rtol=1e-3)
    excuse = MISREAD + "|It reads them on a GPU" * (model.config.model_type in STACKED_AS_RELEASED)
    if not any(re.search(excuse, str(each.message)) for each in warned):
        config = transformers.CompressedTensorsConfig(dequantize=True)
        model, found = loaded(cls, out, quantization_config=None if quantize == "fp8" else config)
        assert found == report
        assert_same_weights(model.state_dict(), expected)
        if quantize == "int4-g32":
            # By default the weights stay packed until the first forward pass.
            model, found = loaded(cls, out)
            assert found == report
            if logits is not None:
                torch.testing.assert_close(logits_of(model), logits, atol=1e-3, rtol=1e-3)


def saved_model(folder, model_type, **changes):
    if model_type not in CLASSES or model_type in UNBUILT:
        pytest.skip(UNBUILT.get(model_type, "this transformers lacks the type"))
    model = small_model(model_type, **changes)
    model.save_pretrained(folder / "in")
    return type(model)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=() if each in DEFAULT else pytest.mark.long) for each in CLASSES],
)
def test_a_save_loads_in_transformers_or_is_refused(model_type, tmp_path):
    cls = saved_model(tmp_path, model_type)
    # These formats all leave the same layers, so each type gets one of them.
    other = random.Random(model_type).choice(["int4-g32", "nvfp4", "mxfp8", "mxfp4"])
    for quantize in ("fp8", *(() if model_type in DEFAULT else ("fp8-channel", other))):
        try:
            assert_loads(cls, tmp_path, quantize)
        except dcp_hf.Error as error:
            if model_type in DEFAULT or not re.search(REFUSALS, str(error)):
                raise
            assert not list(tmp_path.glob(f"{quantize}/*"))
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("ergo", {}, "for scales"),
        ("nemotron_h", {"moe_latent_size": 64}, "take the place of these"),
    ],
)
def test_what_only_the_fp8_method_misreads_is_refused_with_a_remedy(
    model_type, changes, cause, tmp_path
):
    cls = saved_model(tmp_path, model_type, **changes)
    with pytest.raises(dcp_hf.Error, match=f"{cause}.*fp8-channel"):
        assert_loads(cls, tmp_path, "fp8")
    assert_loads(cls, tmp_path, "fp8-channel")


def test_a_weight_with_a_partial_block_is_left_with_those_that_engines_fuse_it_with(tmp_path):
    cls = saved_model(
        tmp_path, "llama", num_key_value_heads=3, num_attention_heads=6, hidden_size=384
    )
    assert_loads(cls, tmp_path, "fp8")
    scaled = {name.split(".")[-2] for name in stored(tmp_path / "fp8") if "scale" in name}
    assert scaled == {"o_proj", "gate_proj", "up_proj", "down_proj"}
