"""The manual's examples, run as they are written, with tiny checkpoints for the published ones."""

import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf import cli
from harness import worlds
from tests import adapters, models
from tests.loading import assert_same, stored
from tests.models import TOKENS, VOCAB
from tests.saving import assert_stores, pretrained

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def follow(page, number, path, **names):
    """The names that the page's example leaves."""
    code = re.sub(r'"(Qwen|deepseek-ai)/[^"]*"', repr(str(path)), blocks(page, "python")[number])
    public = {name: getattr(dcp_hf, name) for name in dcp_hf.__all__}
    scope = public | {"dcp": dcp, "dcp_hf": dcp_hf, "path": path, "base": path} | names
    exec(code, scope)
    return scope


def sharded(checkpoint, folder):
    from harness import cpu_megatron

    os.chdir(folder)
    path, logits, seen = checkpoint.path, [], {}
    model = follow("docs/transformers.md", 0, path)["model"]
    logits.append(model.eval()(TOKENS).logits.detach())
    model.reshard()
    follow("README.md", 0, path, model=model)
    follow(
        "docs/saving.md", 1, path, state=model.state_dict(), out="async", train_on=dist.is_available
    )
    for number in (0, 1):
        (model,) = cpu_megatron.build(path, cpu_megatron.Parallel(tp=2))
        follow("docs/megatron.md", number, path, model=model)
        logits.append(cpu_megatron.logits([model], TOKENS)[..., :VOCAB])
    engine = SimpleNamespace(load_weights=lambda b: seen.update((n, t.clone()) for n, t in b))
    follow("docs/sync.md", 0, path, model=model, engine=engine)
    return logits, seen


def test_the_examples_for_sharded_models(saved, tmp_path):
    checkpoint = saved("qwen3")
    for logits, seen in worlds.run(2, sharded, checkpoint, tmp_path):
        assert all((each - checkpoint.logits).abs().max() < 1e-4 for each in logits)
        assert_same(seen, stored(checkpoint.path))
    for name in ("out", "async"):
        assert_stores(tmp_path / name, stored(checkpoint.path))


def test_the_examples_of_quantising_and_converting(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = saved("qwen3")
    state = models.blank(checkpoint.config).state_dict()
    follow("docs/quantised.md", 0, checkpoint.path, state=state, out="fp8")
    assert stored(tmp_path / "fp8")["model.layers.0.mlp.up_proj.weight"].dtype.itemsize == 1

    follow("docs/conversion.md", 0, checkpoint.path)
    assert cli.main(["convert", "out", "back"]) == 0
    assert_stores(tmp_path / "back", stored(checkpoint.path))


def test_the_example_of_a_merged_adapter(saved, tmp_path):
    checkpoint = saved("qwen3")
    model = adapters.wrap(pretrained(checkpoint.path), default={"target_modules": ["q_proj"]})
    adapters.randomize(model)
    model.save_pretrained(tmp_path / "trained")
    outs = iter([tmp_path / "adapter", tmp_path / "merged"])
    writer = lambda _, **options: dcp_hf.HFWriter(next(outs), **options)  # noqa: E731
    names = {"model": model, "folder": tmp_path / "trained", "out": None, "HFWriter": writer}
    with torch.no_grad():
        expected = model.eval()(TOKENS).logits
        follow("docs/lora.md", 0, checkpoint.path, **names)
        assert (expected - checkpoint.logits).abs().max() > 0.01
        assert (pretrained(tmp_path / "merged")(TOKENS).logits - expected).abs().max() < 1e-4


def test_every_command_has_flags_that_exist():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"(?:^dcp-hf|-m dcp_hf) (.*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        cli.arguments.parser().parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        text = target.read_text() if anchor else ""
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
