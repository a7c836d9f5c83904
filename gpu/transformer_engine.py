"""This module brings Transformer Engine to a machine with a Hopper GPU, CUDA 13 and no network.

Its core library is 570 MB, nearly all of it kernels for other GPUs. `pack` zeroes those, so that it
compresses to 11 MB. Its torch extension is published only as source, and must match the
machine's torch, so `build` compiles it there. An installed Transformer Engine needs neither step.
"""

import mmap
import os
import shutil
import struct
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu import packages

VERSION = "2.14.1"
SITE = packages.INSTALLED / "transformer_engine"
ARCHIVE = packages.PACK / "transformer_engine.tar.xz"
_LIBRARIES = Path("transformer_engine", "wheel_lib")
EXTENSION = SITE / _LIBRARIES / "transformer_engine_torch.so"
# The core links to a function that the cuBLAS of torch 2.11 lacks, and so cannot be loaded unless
# another library defines it. It serves a grouped product for Blackwell, so a call to it aborts.
_PLACEHOLDER = SITE / "cublas_placeholder.so"
_PLACEHOLDER_SOURCE = (
    b'extern "C" void cublasLtGroupedMatrixLayoutInit_internal() { __builtin_abort(); }'
)
_PACKAGE = f"transformer-engine=={VERSION}"
# pydantic needs this very release of its core, so these are installed all or none.
_PYDANTIC = [
    *("pydantic==2.14.4", "pydantic-core==2.50.5", "annotated-types==0.8.0"),
    *("typing-inspection==0.4.5", "typing-extensions==4.16.0"),
]
_FATBIN_MAGIC, _MACHINE_CODE, _HOPPER = struct.pack("<IHH", 0xBA55ED50, 1, 16), 2, 90


def pack(python: str) -> None:
    packages.download([_PACKAGE, *_PYDANTIC], packages.PACK, python)
    with tempfile.TemporaryDirectory() as name, tarfile.open(ARCHIVE, "w:xz") as archive:
        folder = Path(name)
        packages.download([f"transformer-engine-cu13=={VERSION}"], folder, python)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder)
        core = _LIBRARIES / "libtransformer_engine.so"
        with (folder / core).open("r+b") as file, mmap.mmap(file.fileno(), 0) as library:
            keep_hopper_kernels(library)
        archive.add(folder / core, core)
        archive.add(record := next(folder.glob("*.dist-info")), record.name)
        source = _download_source(folder)
        for each in ("csrc", "common_headers"):
            archive.add(source / each, f"source/{each}")


def _download_source(folder: Path) -> Path:
    """pip unpacks the source, and then fails on its setup.py unless torch is a CUDA build."""
    options = ["--no-deps", "--no-build-isolation", "--no-clean", "--dest", str(folder)]
    command = [*packages.PIP, "download", *options, f"transformer-engine-torch=={VERSION}"]
    run = subprocess.run(command, env=os.environ | {"TMPDIR": str(folder)}, capture_output=True)
    for found in folder.glob("pip-download-*/*/csrc"):
        return found.parent
    raise SystemExit(f"Transformer Engine's source could not be downloaded:\n{run.stderr.decode()}")


def keep_hopper_kernels(library: mmap.mmap) -> None:
    """Zeroes each payload of the library's fat binaries that is not machine code for Hopper."""
    position = 0
    while (position := library.find(_FATBIN_MAGIC, position)) >= 0:
        (length,) = struct.unpack_from("<Q", library, position + 8)
        entry, position = position + 16, position + 16 + length
        while entry < position:
            kind, _, header, size = struct.unpack_from("<HHIQ", library, entry)
            (architecture,) = struct.unpack_from("<I", library, entry + 28)
            entry += header + size
            if (kind, architecture) != (_MACHINE_CODE, _HOPPER):
                library[entry - size : entry] = bytes(size)


def _library_folders() -> list[Path]:
    """Returns the folders of the CUDA libraries that came with torch, which the core links to."""
    return sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib"))


def loader_environment() -> dict[str, str]:
    """Returns the environment variables with which the built library can be loaded."""
    own = {"LD_LIBRARY_PATH": _library_folders(), "LD_PRELOAD": [_PLACEHOLDER]}
    return {
        name: os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
        for name, paths in own.items()
    }


def _build_placeholder() -> None:
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", _PLACEHOLDER]
    subprocess.run(command, input=_PLACEHOLDER_SOURCE, check=True)


def build() -> None:
    import torch
    from torch.utils import cpp_extension

    if not (torch.version.cuda or "").startswith("13.") or (
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)
    ):
        raise SystemExit(
            "The packed Transformer Engine is for Hopper and CUDA 13: install your own instead."
        )
    shutil.rmtree(SITE, ignore_errors=True)
    pins = [_PACKAGE, *([] if packages.has(_PYDANTIC[0], sys.path) else _PYDANTIC)]
    if not packages.install_into(SITE, pins):
        raise SystemExit("Transformer Engine's wheels are missing: run `scripts/gpu --pack` again.")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(SITE, filter="data")
    _build_placeholder()

    source, toolkit = SITE / "source", Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    headers = source / "common_headers"
    includes = [
        *(source / "csrc", headers, headers / "common", headers / "common" / "include"),
        *cpp_extension.include_paths(),
        *(toolkit / "include", toolkit / "include" / "cccl", sysconfig.get_path("include")),
        *(folder.with_name("include") for folder in _library_folders()),
    ]
    # The extension only calls the core's kernels, so optimizing it would gain nothing here.
    compiler = ["g++", "-std=c++17", "-O0", "-w", "-fPIC", "-fvisibility=hidden"]
    compiler += [f"-DTORCH_EXTENSION_NAME={EXTENSION.stem}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    compiler += [f"-I{folder}" for folder in includes]
    # Every file includes torch's headers through this one, and they are most of the work.
    (common := source / "precompiled.h").write_text('#include "common.h"\n')
    subprocess.run([*compiler, "-x", "c++-header", common], check=True)

    def compiled(file: Path) -> Path:
        out = file.with_suffix(".o")
        subprocess.run([*compiler, "-include", common, "-c", file, "-o", out], check=True)
        return out

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compiled, sorted(source.glob("csrc/**/*.cpp"))))
    linked = ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python")
    libraries = [f"-L{Path(torch.__file__).with_name('lib')}", *(f"-l{each}" for each in linked)]
    subprocess.run(["g++", "-shared", "-s", *objects, *libraries, "-o", source / "so"], check=True)
    (source / "so").rename(EXTENSION)
    shutil.rmtree(source)


if __name__ == "__main__":
    build()
