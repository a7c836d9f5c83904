"""This module supplies the packages that the environment lacks, and changes nothing in it.

They come from `PACK` if `pack` has filled that folder, and otherwise from the package index.
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parent.parent
HOME = ROOT / ".gpu"
PACK, REFERENCES = HOME / "pack", HOME / "references"
INSTALLED = HOME / sys.implementation.cache_tag
SITE = INSTALLED / "site"
# This release has `prefetch`, its fastest way to a GPU. Only its own timings use it.
SAFETENSORS, SAFETENSORS_SITE = "safetensors==0.9.0rc1", INSTALLED / "safetensors"
# There is one for each way of decoding. All of them would take 30 MB.
_REFERENCE_CASES = (
    *("fp8-block", "fp8-ue8m0", "fp8-tensor", "mxfp4", "awq", "gptq-desc-act"),
    *("ct-fp8-block-partial", "ct-int8-channel-asymmetric", "ct-int4-group", "ct-nvfp4"),
    "ct-mxfp8",
)
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(39, 4, -1)]
_PLATFORMS += ["manylinux2014_x86_64", "manylinux1_x86_64"]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet")


def requirements() -> list[str]:
    return re.findall(r"^\w\S+", (ROOT / "gpu" / "requirements.txt").read_text(), re.MULTILINE)


def has(requirement: str, folders: list[str]) -> bool:
    """Returns whether any version of a pinned package is installed in these folders."""
    return any(True for _ in metadata.distributions(name=requirement.split("==")[0], path=folders))


def download(pins: list[str], folder: Path, python: str) -> None:
    """Downloads wheels for x86-64 Linux and that version of Python."""
    target = ["--python-version", python, *(f"--platform={each}" for each in _PLATFORMS)]
    options = ["--no-deps", "--only-binary=:all:", "--dest", str(folder), *target]
    subprocess.run([*PIP, "download", *options, *pins], check=True)


def pack(python: str) -> None:
    """Fills `PACK` with the wheels, and with quantized checkpoints that the tests decode."""
    shutil.rmtree(PACK, ignore_errors=True)
    download([*requirements(), SAFETENSORS], PACK, python)
    # Only the development environment has the libraries that write them.
    if not (ROOT / ".venv" / "references").is_dir():
        print("The tests of quantized formats will not run: run scripts/env, and pack again.")
        return
    with tempfile.TemporaryDirectory() as folder:
        command = [ROOT / ".venv/bin/python", "-m", "harness.references", folder, *_REFERENCE_CASES]
        subprocess.run(command, cwd=ROOT, check=True)
        with tarfile.open(PACK / "references.tar.xz", "w:xz") as archive:
            archive.add(folder, REFERENCES.name)


def install_into(folder: Path, pins: list[str]) -> bool:
    """Installs the packages, and returns whether that worked."""
    source = ["--no-index", "--find-links", str(PACK)] if PACK.is_dir() else ["--retries", "1"]
    options = ["--no-deps", "--no-compile", "--upgrade", "--target", str(folder), *source]
    return not pins or subprocess.run([*PIP, "install", *options, *pins]).returncode == 0


def install() -> None:
    """Installs all that it can, and then raises if something is still missing."""
    if (archive := PACK / "references.tar.xz").exists():
        with tarfile.open(archive) as references:
            references.extractall(HOME, filter="data")
    missing = [pin for pin in requirements() if not has(pin, [*sys.path, str(SITE)])]
    # pip installs none if it cannot install one.
    failed = (
        [] if install_into(SITE, missing) else [p for p in missing if not install_into(SITE, [p])]
    )
    installed = has(SAFETENSORS, [str(SAFETENSORS_SITE)])
    if not installed and not install_into(SAFETENSORS_SITE, [SAFETENSORS]):
        failed.append(SAFETENSORS)
    if failed:
        raise SystemExit(
            f"Could not install {', '.join(failed)}. For a machine without network access, run "
            f"`scripts/gpu --pack {sys.version_info[0]}.{sys.version_info[1]}` elsewhere first."
        )


if __name__ == "__main__":
    install()
