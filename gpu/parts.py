"""This module lists the parts of a run."""

import os
import sys
from pathlib import Path

from gpu import packages, transformer_engine
from gpu.runner import Part

PEERS = ("InstantTensor", "fastsafetensors", "runai-model-streamer", "safetensors", "torch")
MODELS = ("dense", "MoE")
# A case is a function of `checks/`, followed by its arguments.
FSDP2 = (
    *("fsdp load_and_save dense", "fsdp load_and_save moe", "fsdp load_and_save moe bfloat16"),
    *("fsdp load_fp8", "fsdp async_save THREAD", "fsdp async_save PROCESS"),
    *("fsdp export_weights", "fsdp reshard"),
)
MEGATRON = (
    *("megatron load_and_save local dense", "megatron load_and_save local moe"),
    *("megatron load_saved moe alone", "megatron load_saved moe sharing"),
    *("megatron async_save local moe", "megatron train local dense"),
)
_LAYERS = "transformer_engine"
BF16 = (
    *(f"megatron load_and_save {_LAYERS} {model}" for model in ("dense", "biased", "moe", "mla")),
    *(f"megatron async_save {_LAYERS} moe", f"megatron train {_LAYERS} dense"),
    f"megatron train {_LAYERS} moe",
)
FP8 = (
    *(f"megatron load_fp8 {model} blockwise" for model in ("dense", "moe")),
    *(f"megatron load_fp8 dense {recipe}" for recipe in ("tensorwise", "delayed")),
)
FP8_TRAINING = (
    *(f"megatron train {_LAYERS} dense {each}" for each in ("blockwise", "tensorwise", "delayed")),
    f"megatron train {_LAYERS} dense blockwise before",
    f"megatron train {_LAYERS} moe blockwise",
)


def _environment(*first: Path, **more: str) -> dict[str, str]:
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    folders = [*first, packages.ROOT / "src", packages.ROOT, *inherited, packages.SITE]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "DCP_HF_REFERENCES": str(packages.REFERENCES),
        "HF_HUB_OFFLINE": "1",
        # All ranks are on this machine.
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # megatron-core would spend the run compiling its small kernels.
        "TORCH_COMPILE_DISABLE": "1",
        **more,
    }


def installation() -> Part:
    return Part("install packages", ["-m", "gpu.packages"], 90)


def build(device: str) -> Part | None:
    """Returns the build of Transformer Engine, unless there is no need or no way to build it."""
    present = packages.has("transformer-engine", sys.path) or transformer_engine.EXTENSION.exists()
    if device == "cpu" or present or not transformer_engine.ARCHIVE.exists():
        return None
    return Part("build Transformer Engine", ["-m", "gpu.transformer_engine"], 200)


def _job(name: str, device: str, cases: tuple[str, ...], ranks: int, **options) -> Part:
    return Part(name, ["-m", "gpu.checks", device, *cases], 120, cases, ranks, **options)


def checks(device: str) -> list[Part]:
    environment = _environment(OMP_NUM_THREADS="2")
    return [
        Part("GPU tests", ["-m", "gpu.suite"], 150, environment=environment),
        *(
            _job(f"{name}, {label}", device, cases, ranks, environment=environment)
            for name, cases in (("FSDP2", FSDP2), ("megatron-core", MEGATRON))
            for label, ranks in (("one rank", 1), ("two ranks", 2))
        ),
    ]


def transformer_engine_checks(device: str) -> list[Part]:
    """Returns the checks that follow `build`."""
    building, installed = build(device), packages.has("transformer-engine", sys.path)
    environment = _environment(OMP_NUM_THREADS="2")
    if not installed:
        loader = transformer_engine.loader_environment()
        environment |= _environment(transformer_engine.SITE, **loader)
    impossible = None
    if device == "cpu":
        impossible = "it needs a GPU"
    elif not (installed or building or transformer_engine.EXTENSION.exists()):
        impossible = "Transformer Engine is neither installed nor packed"
    after = building and building.name
    options = {"environment": environment, "after": after, "impossible": impossible}
    name = "Transformer Engine"
    return [
        Part(f"{name}, GPU tests", ["-m", "gpu.suite", _LAYERS], 120, **options),
        _job(f"{name}, bf16", device, BF16, 1, **options),
        _job(f"{name}, bf16, two ranks", device, BF16[:4], 2, **options),
        _job(f"{name}, FP8", device, FP8, 1, **options),
        _job(f"{name}, FP8 training", device, FP8_TRAINING, 1, **options),
    ]


def timings(device: str, gigabytes: float, folder: Path) -> tuple[Part, list[Part]]:
    """Returns the writing of the checkpoints, and the timings on them.

    Warm loads come first, while the files are cached. The other loaders' cold loads come last,
    because they take longest on a slow disk, and no ratio to a floor needs them.
    """

    def part(name: str, who: str, cases: list[str], seconds: float, **options) -> Part:
        arguments = ["-m", "gpu.timings", device, str(gigabytes), str(folder), who, *cases]
        own = [packages.SAFETENSORS_SITE] if who == "safetensors" else []
        return Part(name, arguments, seconds, tuple(cases), 1, _environment(*own), **options)

    written = [f"write {model}" for model in (*MODELS, "FP8")]
    writing = part("write checkpoints", "dcp-hf", written, 200)
    warm, cold = ([f"{cache} {model}" for model in MODELS] for cache in ("warm", "cold"))
    listed = [
        ("warm loads", "dcp-hf", [*warm, "warm FP8"], 90),
        *(("warm loads", peer, warm, 45) for peer in PEERS),
        ("saves", "dcp-hf", ["save dense", "async dense"], 130),
        ("cold loads", "dcp-hf", cold, 110),
        *(("cold loads", peer, cold, 60) for peer in PEERS),
    ]
    return writing, [
        part(f"{what}, {who}", who, cases, seconds, after=writing.name)
        for what, who, cases, seconds in listed
    ]
