import functools
import gc
import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Workers and ranks share the cores, where OpenMP's spinning threads would only hold them up.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import transformers
from filelock import FileLock
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from hypothesis import settings
from safetensors.torch import load_file

from harness import azurite, references, stores, worlds
from tests.support import long_cases, markers, models, zoo
from tests.support.servers import require

transformers.logging.disable_progress_bar()
worlds.preload(
    [
        "harness.cpu_megatron",
        "harness.cpu_engine",
        "harness.cpu_lora",
        "tests.support.loading",
        "harness.towers",
        "tests.support.zoo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "torch.testing._internal.distributed.fake_pg",
        "torch.utils.serialization",
        "hypothesis.strategies",
        *(f"transformers.models.{family}.modeling_{family}" for family in models.SETTINGS),
        *(zoo.model_class(family).__module__ for family, each in zoo.ZOO.items() if not each.like),
        "tests.support.settled",
    ]
)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the long tests")
    parser.addoption("--megatron", choices=["0.21"], help="use the release that scripts/test adds")


def pytest_configure(config):
    examples = 200 if config.getoption("all") else 80
    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, max_examples=examples
    )
    settings.load_profile("seeded")
    if release := config.getoption("megatron"):
        folder = str(Path(sys.prefix, f"megatron-{release}"))
        sys.path.insert(0, folder)
        os.environ["PYTHONPATH"] = os.pathsep.join([folder, os.environ.get("PYTHONPATH", ".")])


@pytest.hookimpl(tryfirst=True)  # So that `-m` sees the derived markers.
def pytest_collection_modifyitems(config, items):
    for item in items:
        markers.derive(item)
        is_long = item.get_closest_marker("long") or long_cases.is_long(item.name)
        if is_long and not config.getoption("all"):
            item.add_marker(pytest.mark.skip(reason="scripts/test --all runs it"))
        if item.get_closest_marker("newer_megatron") and models.pinned_megatron():
            item.add_marker(pytest.mark.skip(reason="pytest --megatron=0.21 runs it"))
    # A renamed case would otherwise drop out of the quick tests unnoticed.
    whole_files = not any("::" in each for each in config.args)
    if config.option.markexpr == "quick" and whole_files and (ids := markers.unknown_cases(items)):
        raise pytest.UsageError(f"A `representative` marker names cases that do not exist: {ids}")


def pytest_collection_finish():
    gc.freeze()  # A full collection takes about a second with these libraries imported.
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(family, **settings)`: a checkpoint that tests share, and so must not change."""

    @functools.cache
    def checkpoint(family, **settings):
        return models.save(tmp_path_factory.mktemp(family), family, **settings)

    return checkpoint


@pytest.fixture(scope="session")
def specimen(tmp_path_factory):
    """`specimen(family, **settings)`: as `saved`, for the families of `zoo`."""

    @functools.cache
    def checkpoint(family, **settings):
        return zoo.save(tmp_path_factory.mktemp(family), family, **settings)

    return checkpoint


@pytest.fixture(scope="session")
def published():
    """`published(repo)`: the folder of a real checkpoint, downloaded into the Hub cache."""

    def download(repo):
        try:
            return snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"])
        except (HfHubHTTPError, LocalEntryNotFoundError) as cause:
            pytest.skip(f"{repo} cannot be downloaded: {cause}")

    return download


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """`reference(case)`: a checkpoint that its format's library wrote, and what it decodes to."""
    base = tmp_path_factory.getbasetemp()
    # pytest-xdist's workers share the folder above their own, and the first to come fills it.
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "references"
    # scripts/gpu runs without those libraries, and brings some cases ready-made.
    if packed := os.environ.get("DCP_HF_REFERENCES"):
        root = Path(packed)
    else:
        with FileLock(root.with_suffix(".lock")):
            if not root.exists():
                references.generate(tmp_path_factory.mktemp("generated")).rename(root)

    @functools.cache
    def case(name):
        if packed and not (root / name).exists():
            pytest.skip("`scripts/gpu --pack` has not written this format's checkpoint")
        return root / name / "checkpoint", load_file(root / name / "expected.safetensors")

    return case


@pytest.fixture(scope="session")
def moto():
    with stores.moto() as root:
        yield root


@pytest.fixture(scope="session")
def minio():
    require("minio")
    with stores.minio() as root:
        yield root


@pytest.fixture(scope="session")
def seaweed():
    require("weed")
    with stores.seaweed() as root:
        yield root


@pytest.fixture(scope="session")
def gcs():
    with stores.gcs() as root:
        yield root


@pytest.fixture(scope="session")
def azure():
    require("azurite-blob")
    with azurite.serve() as root:
        yield root


@pytest.fixture(params=["moto", "minio", "gcs"])
def place(request):
    """An empty prefix in each store. To choose among them, parametrize it with `indirect`."""
    fresh = request.getfixturevalue(request.param).fresh()
    yield fresh
    fresh.clear()
