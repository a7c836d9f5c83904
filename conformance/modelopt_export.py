"""The `trtllm` layout against ModelOpt's own TensorRT-LLM export.

Each model is calibrated once. ModelOpt exports it for TensorRT-LLM, and also as a Hugging Face
checkpoint, which dcp-hf converts. The two sets of rank files must hold the same bytes.

ModelOpt's two exports start from float weights, and differ in when they give fused weights one
scale. So that is done beforehand, except in the "fp8-apart" cases. There dcp-hf has to round the
data a second time, and each value may be the neighbor of ModelOpt's.

Under AWQ only the Hugging Face export has an expert's w1 and w3 share their groups' scales. The two
are then compared by value, and may differ by half a step of each.

ModelOpt has no Hugging Face export of an INT8 KV cache, so those calibrated ranges are added to the
export by hand, as multiples of 127. Its rank files have multiples of 448, which is FP8's range.
"""

import copy
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
warnings.simplefilter("ignore")

import modelopt.torch.quantization as mtq  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from modelopt.torch.export import export_hf_checkpoint  # noqa: E402
from modelopt.torch.export.quant_utils import preprocess_linear_fusion  # noqa: E402
from modelopt.torch.export.trtllm import (  # noqa: E402
    export_tensorrt_llm_checkpoint,
    model_config_export,
)
from modelopt.torch.quantization.nn import TensorQuantizer  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.models.llama.modeling_llama import LlamaAttention  # noqa: E402

import dcp_hf  # noqa: E402

DENSE = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
# Every token goes to every expert: the two exports make up different scales for an unused one.
MOE = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
GEMMA = DENSE | {"tie_word_embeddings": True, "num_hidden_layers": 4, "sliding_window": 16}
MODELS = {
    "llama": DENSE,
    "qwen2": DENSE,
    "qwen3": DENSE,
    "mixtral": DENSE | {"num_local_experts": 4, "num_experts_per_tok": 4},
    "qwen2_moe": DENSE | MOE | {"num_attention_heads": 4, "shared_expert_intermediate_size": 768},
    "qwen3_moe": DENSE | MOE,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2},
}


def extended(recipe, *entries):
    return recipe | {"quant_cfg": [*recipe["quant_cfg"], *entries]}


MIXED = extended(
    mtq.FP8_DEFAULT_CFG,
    *(
        entry | {"quantizer_name": "*layers.0.mlp" + entry["quantizer_name"]}
        for entry in mtq.NVFP4_DEFAULT_CFG["quant_cfg"]
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer")
    ),
    {"quantizer_name": "*layers.1.self_attn*", "enable": False},
)
RECIPES = {
    "float": None,
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8-apart": mtq.FP8_DEFAULT_CFG,
    "fp8-kv": extended(mtq.FP8_DEFAULT_CFG, *mtq.FP8_KV_CFG["quant_cfg"]),
    "rowwise": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "awq": mtq.INT4_AWQ_CFG,
    "w4a8": mtq.W4A8_AWQ_BETA_CFG,
    "smoothquant": mtq.INT8_SMOOTHQUANT_CFG,
    "int8-kv": extended(
        mtq.INT8_SMOOTHQUANT_CFG,
        {"quantizer_name": "*[kv]_bmm_quantizer", "cfg": {"num_bits": 8, "axis": None}},
    ),
    "mixed": MIXED,
}
# Family, recipe, tp and pp.
CASES = [
    # Under PP, ModelOpt leaves Gemma's last stage without a head.
    *((family, "float", 2, 1 if "gemma" in family else 2) for family in MODELS),
    ("llama", "float", 1, 1),
    ("llama", "float", 4, 1),
    *(("llama", recipe, 2, 2) for recipe in ("fp8", "fp8-kv", "rowwise", "nvfp4", "awq")),
    *(("llama", recipe, 2, 2) for recipe in ("w4a8", "smoothquant", "int8-kv")),
    *(("qwen2", recipe, 1, 1) for recipe in ("w4a8", "smoothquant")),
    *(("gemma2", recipe, 2, 1) for recipe in ("fp8", "smoothquant")),
    *(("gemma3_text", recipe, 1, 1) for recipe in ("float", "fp8")),
    ("llama", "mixed", 2, 1),
    ("qwen2", "fp8", 2, 1),
    ("qwen2", "fp8-apart", 2, 1),
    *(("mixtral", recipe, 2, 1) for recipe in ("fp8", "nvfp4", "awq")),
    ("qwen2_moe", "fp8", 2, 1),
]
SIZES = (
    *("architecture", "dtype", "vocab_size", "hidden_size", "num_hidden_layers", "head_size"),
    *("num_attention_heads", "num_key_value_heads", "norm_epsilon", "position_embedding_type"),
    *("max_position_embeddings", "use_parallel_embedding", "embedding_sharding_dim"),
)
# The loader merges these into kv_cache_scaling_factor, which both sides have.
REDUNDANT = (".k_cache_scaling_factor", ".v_cache_scaling_factor")
TO_CONFIG = model_config_export.convert_to_tensorrt_llm_config


class CachingAttention(LlamaAttention):
    """ModelOpt gives attention the KV cache's quantizers by itself only with transformers 5."""

    def _setup(self):
        self.k_bmm_quantizer, self.v_bmm_quantizer = TensorQuantizer(), TensorQuantizer()
        self.k_proj.register_forward_hook(lambda _, __, keys: self.k_bmm_quantizer(keys))
        self.v_proj.register_forward_hook(lambda _, __, values: self.v_bmm_quantizer(values))


mtq.register(LlamaAttention, CachingAttention)


def build(family, recipe):
    torch.manual_seed(0)
    # An odd vocabulary is padded. ModelOpt would change it in the config too under AWQ.
    vocab = {} if recipe in ("awq", "w4a8") else {"vocab_size": 101}
    config = transformers.AutoConfig.for_model(family, **MODELS[family] | vocab)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.architectures = [type(model).__name__]
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        tensor.copy_(1 + 0.3 * noise if "norm" in name else 0.03 * noise * (0.5 + torch.rand(())))
        # Large enough for the KV cache's scale to exceed 1, up to which ModelOpt rounds it.
        tensor.mul_(2000 if recipe == "fp8-kv" and "v_proj" in name else 1)
    if RECIPES[recipe]:
        tokens = torch.randint(config.vocab_size, (1, 32))
        mtq.quantize(model, copy.deepcopy(RECIPES[recipe]), lambda model: model(tokens))
    if RECIPES[recipe] and recipe != "fp8-apart":
        unify(model)
    return model


def unify(model):
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            for parts in (("w1", "w3", "gate_proj", "up_proj"), ("w2", "down_proj")):
                linears = [getattr(e, part) for e in module for part in parts if hasattr(e, part)]
                preprocess_linear_fusion(linears, resmooth_only=True)
        for parts in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")):
            if hasattr(module, parts[0]):
                preprocess_linear_fusion([getattr(module, part) for part in parts])


def fold(tensors):
    """As the Hugging Face export does: a norm takes over the AWQ scale of the layers after it."""
    for name in [
        name for name in tensors if name.endswith("attention.qkv.prequant_scaling_factor")
    ]:
        layer = name.partition("attention")[0]
        norms = {"input_layernorm": ["attention.qkv"]}
        norms |= (
            {}
            if f"{layer}mlp.router.weight" in tensors
            else {"post_layernorm": ["mlp.fc", "mlp.gate"]}
        )
        for norm, modules in norms.items():
            scales = [tensors[f"{layer}{module}.prequant_scaling_factor"] for module in modules]
            assert torch.equal(scales[0], scales[-1])
            tensors[f"{layer}{norm}.weight"] *= scales[0]
            for scale in scales:
                scale.fill_(1)


def neighbors(first, second):
    """Returns whether FP8 values are at most a step apart. Those of one sign order as
    their bytes.
    """
    steps = (raw(first).int() - raw(second).int()).abs()
    return first.dtype == torch.float8_e4m3fn and steps.max() <= 1


def int4_values(tensors, name):
    """Even rows are in the low halves of the bytes. Each value comes with its step."""
    packed, scales = tensors.pop(name), tensors.pop(name + "s_scaling_factor")
    qdata = torch.stack([packed << 4 >> 4, packed >> 4], -2).flatten(-3, -2)
    steps = scales.repeat_interleave(qdata.shape[-1] // scales.shape[-1], -1)
    return qdata * steps, steps


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def compare(ours, theirs, *, exact):
    """Yields the differences."""
    files = [sorted(file.name for file in each.glob("rank*")) for each in (ours, theirs)]
    if files[0] != files[1] or not files[0]:
        yield f"the files are {files[0]}, and ModelOpt's {files[1]}"
        return
    stated = json.loads((theirs / "config.json").read_text())["quantization"]
    algorithm, cache = stated["quant_algo"] or "", stated["kv_cache_quant_algo"]
    for file in files[0]:
        found, expected = load_file(ours / file), load_file(theirs / file)
        expected = {name: each for name, each in expected.items() if not name.endswith(REDUNDANT)}
        if algorithm.endswith("AWQ"):
            fold(expected)
        for name in (name for name in expected if name.endswith("kv_cache_scaling_factor")):
            if cache == "INT8" and torch.allclose(found[name] * 127, expected[name] * 448):
                expected[name] = found[name]
        for name in [n for n, t in found.items() if n.endswith("fc.weight") and t.dim() == 3]:
            if found[name].dtype == torch.int8:
                (first, step), (second, other) = (int4_values(e, name) for e in (found, expected))
                if ((first - second).abs() > 0.51 * (step + other)).any():
                    yield f"{file}: the values of {name} differ by more than their rounding"
        yield from (f"{file}: only ours has {name}" for name in found.keys() - expected.keys())
        yield from (f"{file}: ours lacks {name}" for name in expected.keys() - found.keys())
        for name in sorted(found.keys() & expected.keys()):
            kinds = [(each[name].dtype, tuple(each[name].shape)) for each in (found, expected)]
            if kinds[0] != kinds[1]:
                yield f"{file}: {name} is {kinds[0]}, and ModelOpt's {kinds[1]}"
            elif not exact and neighbors(found[name], expected[name]):
                continue
            elif differing := (raw(found[name]) != raw(expected[name])).float().mean():
                yield f"{file}: {differing:.2%} of the bytes of {name} differ"
    found, expected = (json.loads((each / "config.json").read_text()) for each in (ours, theirs))
    for part, keys in (
        (None, SIZES),
        ("mapping", expected["mapping"]),
        ("quantization", expected["quantization"].keys() - {"exclude_modules", "quantized_layers"}),
    ):
        for key in keys:
            values = [(each[part] if part else each).get(key) for each in (found, expected)]
            if values[0] != values[1]:
                yield f"config.json: {key} is {values[0]!r}, and ModelOpt's {values[1]!r}"
    if expected["quantization"]["quant_algo"] == "MIXED_PRECISION":
        found, expected = (json.loads((e / "quant_cfg.json").read_text()) for e in (ours, theirs))
        if found["quantized_layers"] != expected["quantized_layers"]:
            yield f"quant_cfg.json is {found}, and ModelOpt's {expected}"


def export_with_int8_cache(model, hf):
    scales = {}
    for name, module in model.named_modules():
        if name.endswith(("k_bmm_quantizer", "v_bmm_quantizer")):
            kind = name.removesuffix("_bmm_quantizer")
            scales[f"{kind}_proj.{kind[-1]}_scale"] = module.amax.float() / module.maxbound
            module.reset_amax()
            module.disable()
    export_hf_checkpoint(model, export_dir=hf)
    save_file(load_file(hf / "model.safetensors") | scales, hf / "model.safetensors")
    config = json.loads((hf / "config.json").read_text())
    config["quantization_config"]["kv_cache_scheme"] = "INT8"
    (hf / "config.json").write_text(json.dumps(config))


def config_as_of_gemma_1(model_config, *args, **kwargs):
    """ModelOpt writes the config of a later Gemma only through TensorRT-LLM."""
    for layer in model_config.layers:
        layer.decoder_type = layer.decoder_type.rstrip("23")
    return TO_CONFIG(model_config, *args, **kwargs)


@mock.patch.object(model_config_export, "convert_to_tensorrt_llm_config", config_as_of_gemma_1)
def export_ranks(model, family, folder, tp, pp):
    kind = next((kind for kind in ("qwen", "gemma2", "gemma3") if family.startswith(kind)), "llama")
    sizes = {"inference_tensor_parallel": tp, "inference_pipeline_parallel": pp}
    export_tensorrt_llm_checkpoint(model, kind, torch.bfloat16, folder, **sizes)


def check(folder, family, recipe, tp, pp):
    model, hf = build(family, recipe), folder / "hf"
    if RECIPES[recipe]:
        if recipe == "int8-kv":
            export_with_int8_cache(model, hf)
        else:
            export_hf_checkpoint(model, export_dir=hf)
        model = build(family, recipe)
    else:
        model.save_pretrained(hf)
    export_ranks(model, family, folder / "theirs", tp, pp)
    options = {"tp": tp, "pp": pp, "split_embedding": "vocab"}
    options["share_embedding"] = model.config.tie_word_embeddings
    dcp_hf.convert(hf, folder / "ours", to="trtllm", **options)
    yield from compare(folder / "ours", folder / "theirs", exact=recipe != "fp8-apart")
    if recipe.endswith("-kv") and "kv_cache" not in str(
        load_file(folder / "ours/rank0.safetensors")
    ):
        yield "neither side has scales for the KV cache"
    if not RECIPES[recipe]:
        dcp_hf.convert(folder / "theirs", folder / "back", layout="trtllm", source=hf, **options)
        back = {n: t for f in folder.glob("back/*.safetensors") for n, t in load_file(f).items()}
        for name, tensor in load_file(hf / "model.safetensors").items():
            if family.startswith("gemma") and "norm" in name:
                tensor = (tensor + 1) - 1
            if not torch.equal(back[name].float(), tensor.float()):
                yield f"{name} does not come back from ModelOpt's files"


def main(wanted):
    failed = False
    for case in CASES:
        if wanted and not wanted & {*case}:
            continue
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            differences = list(check(Path(folder), *case))
        failed |= bool(differences)
        title = "{} {} at tp={} pp={}".format(*case)
        print(f"{'DIFFERENT' if differences else 'equal'}: {title}", *differences[:20], sep="\n  ")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1:])))
