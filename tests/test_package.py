"""The package as it is installed, and the rules that keep it small."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path
from pkgutil import resolve_name

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "dcp_hf"
# Each may import only those before it. The first imports nothing of ours.
LAYERS = [
    *("pieces", "errors", "names", "requirements", "cache", "catalog", "model_config", "quant"),
    *("storage", "families", "config_overrides", "tensors", "layouts", "state_dict", "planners"),
    *("engine", "collectives", "sharing", "lora", "saving", "dcp", "training", "sync"),
    *("megatron", "conversion", "cli", "integrations"),
]

USE = """
import importlib.util, sys, torch, torch.distributed.checkpoint as dcp, dcp_hf
assert dcp_hf.__file__.startswith(sys.argv[2]), dcp_hf.__file__
for extra in ("transformers", "megatron", "huggingface_hub", "safetensors"):
    assert importlib.util.find_spec(extra) is None, extra
state = {"lm_head.weight": torch.empty(101, 32)}
dcp.load(state, storage_reader=dcp_hf.HFReader(sys.argv[1]))
print(state["lm_head.weight"].tolist())
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_folder_imports_only_from_those_above_it():
    imports = [
        (layer, file.name, name)
        for layer in LAYERS
        for file in [*SOURCE.glob(f"{layer}.py"), *SOURCE.glob(f"{layer}/**/*.py")]
        for name in re.findall(
            r"^ *(?:from|import) dcp_hf(?:\.| import )([a-z]\w*)", file.read_text(), re.M
        )
    ]
    assert len(imports) > 50
    assert {path.stem for path in SOURCE.glob("[a-z]*")} - {*LAYERS} == {"extend", "py"}
    assert [each for each in imports if LAYERS.index(each[2]) > LAYERS.index(each[0])] == []


def test_the_contributors_map_lists_the_folders_in_order_and_names_what_exists():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    rows = "".join(re.findall(r"^\| (`\w+/`.*?)\|", text, re.M))
    assert re.findall(r"\w+", rows) == [layer for layer in LAYERS if (SOURCE / layer).is_dir()]
    places = re.findall(r"`([\w/]+)\.py`: `([\w.]+)`", text)
    assert len(places) > 15
    for file, name in places:
        assert callable(resolve_name(f"dcp_hf.{file.replace('/', '.')}:{name}"))


@pytest.mark.representative
def test_importing_the_package_imports_no_extra():
    code = "import sys, dcp_hf; dcp_hf.HFReader; print(*sys.modules)"
    loaded = run(sys.executable, "-c", code).split()
    assert "dcp_hf.megatron" in loaded
    assert not {"transformers", "megatron", "huggingface_hub"} & set(loaded)


def link_requirements(requirements, site):
    """Puts installed packages, and those that they require, into `site`, to spare a download."""
    pending, seen = list(requirements), set()
    while pending:
        needed = Requirement(pending.pop())
        if needed.name in seen or (needed.marker and not needed.marker.evaluate({"extra": ""})):
            continue
        seen.add(needed.name)
        package = metadata.distribution(needed.name)
        pending += package.requires or []
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_elsewhere_with_no_extras_it_loads_plain_tensors(saved, tmp_path, kind):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT / "src", clone / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    if kind == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", clone)
        (package,) = clone.glob("dist/*.whl")
        assert "dcp_hf/py.typed" in zipfile.ZipFile(package).namelist()
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
            run("git", *author, *step, cwd=clone)
        package = f"git+{clone.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    link_requirements(project["dependencies"], site)

    checkpoint = saved("llama", tie_word_embeddings=True)
    # -S leaves out this environment's own packages.
    bare = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    head = run(sys.executable, "-S", "-c", USE, checkpoint.path, site, **bare)
    shown = run(sys.executable, "-S", site / "bin" / "dcp-hf", "inspect", checkpoint.path, **bare)

    assert ast.literal_eval(head) == checkpoint.state["model.embed_tokens.weight"].tolist()
    assert "No problems found." in shown
