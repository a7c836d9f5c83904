"""The manual agrees with the code.

Its examples run as they are written, with tiny checkpoints in place of the published ones.
"""

import ast
import inspect
import os
import re
import shlex
import sys
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf import cli
from dcp_hf.families import registry
from harness import worlds
from tests.support import adapters, models, training
from tests.support.loading import assert_same, stored
from tests.support.models import TOKENS, VOCAB
from tests.support.saving import assert_stores, pretrained

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, *sorted(ROOT.glob("docs/*/*.md"))]
HUB_ID = r"(?:Qwen|deepseek-ai|HuggingFaceTB)/[\w.-]+"


def section(page, heading=None):
    """The page's text from that heading to the next, or all of it."""
    text = (ROOT / page).read_text()
    if heading is None:
        return text
    (found,) = re.findall(rf"^##+ {re.escape(heading)}\n(.*?)(?=^##|\Z)", text, re.M | re.S)
    return found


def blocks(page, language, heading=None):
    return re.findall(rf"```{language}\n(.*?)```", section(page, heading), re.DOTALL)


def commands(page):
    """The arguments of each `dcp-hf` command that the page shows."""
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    found = re.findall(r"(?:^dcp-hf|-m dcp_hf) (.*)", text, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in found]


def follow(page, heading, path, number=0, **names):
    """Runs an example with the imports that the manual assumes, and returns the names it leaves."""
    scope = {"path": path, "base": path} | names
    exec(blocks("docs/loading.md", "python")[0], scope)
    exec(re.sub(HUB_ID, str(path), blocks(page, "python", heading)[number]), scope)
    return scope


def run_script(code, arguments):
    """Runs a script on a rank whose process group is already up, and is needed afterwards."""
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.object(dist, "init_process_group"),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        exec(code, {"__name__": "__main__"})


def test_the_quickstart_trains_and_resumes_as_transformers_alone_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "docs/quickstart.md"
    create, *script, reopen = blocks(page, "python")
    torch.manual_seed(0)
    exec(create, {})
    launches = re.findall(r"^torchrun --nproc-per-node (\d) (.*)", section(page), re.MULTILINE)
    assert [world for world, _ in launches] == ["2", "3"]
    for world, arguments in launches:
        worlds.run(int(world), run_script, "".join(script), arguments.split())
    assert [cli.main(command) for command in commands(page)] == [0]
    exec(reopen, scope := {})

    expected = pretrained(tmp_path / "tiny")
    untrained = expected(TOKENS).logits
    optimizer = torch.optim.AdamW(expected.parameters(), lr=1e-2)
    tokens = torch.arange(32).view(2, 16)
    for _ in range(6):
        expected(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    logits = scope["model"](TOKENS).logits
    assert (logits - expected(TOKENS).logits).abs().max() < 1e-4
    assert (logits - untrained).abs().max() > 0.1


def test_the_example_of_a_run_resumes_where_it_has_stopped(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, losses = saved("qwen3").path, []
    for steps in (2, 4):
        state = training.state_for(training.build(source))

        def train_step(step, state=state):
            losses.extend(training.train(state, step - 1, step))

        follow("docs/training.md", None, source, steps=steps, train_step=train_step, **state)

    assert losses == training.train(training.state_for(pretrained(source).train()), 0, 4)


def follow_the_readme(checkpoint):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(models.blank(checkpoint.config))
    code = "".join(blocks("README.md", "python"))
    scope = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    exec(re.sub(HUB_ID, str(checkpoint.path), code), scope)
    return model(TOKENS).logits.detach()


def test_the_readme_loads_and_saves_a_sharded_model(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = saved("qwen3")
    for logits in worlds.run(2, follow_the_readme, checkpoint):
        assert (logits - checkpoint.logits).abs().max() < 1e-4
    assert_stores(tmp_path / "out", stored(checkpoint.path))
    for folder in ("out", "run/step-1"):
        assert torch.equal(pretrained(tmp_path / folder)(TOKENS).logits, checkpoint.logits)


def test_the_readme_plans_a_job(saved):
    checkpoint = saved("llama", hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    (command,) = commands("README.md")
    assert cli.main([re.sub(HUB_ID, str(checkpoint.path), each) for each in command]) == 0


def follow_the_guides(checkpoint, folder):
    from harness import cpu_megatron

    os.chdir(folder)
    path, logits, seen = checkpoint.path, [], {}
    model = follow("docs/loading.md", "transformers and FSDP2", path)["model"]
    logits.append(model.eval()(TOKENS).logits.detach())
    model.reshard()
    names = {"state": model.state_dict(), "out": "async", "train_on": dist.is_available}
    follow("docs/saving.md", "Async saves", path, **names)
    for number in (0, 1):
        (model,) = cpu_megatron.build(path, cpu_megatron.Parallel(tp=2))
        follow("docs/loading.md", "megatron-core", path, number, model=model)
        logits.append(cpu_megatron.logits([model], TOKENS)[..., :VOCAB])
    engine = SimpleNamespace(load_weights=lambda b: seen.update((n, t.clone()) for n, t in b))
    follow("docs/sync.md", "Sending whole tensors", path, model=model, engine=engine)
    return logits, seen


def test_the_examples_for_sharded_models(saved, tmp_path):
    checkpoint = saved("qwen3")
    for logits, seen in worlds.run(2, follow_the_guides, checkpoint, tmp_path):
        assert all((each - checkpoint.logits).abs().max() < 1e-4 for each in logits)
        assert_same(seen, stored(checkpoint.path))
    assert_stores(tmp_path / "async", stored(checkpoint.path))


def test_the_examples_of_quantizing_and_converting(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = saved("qwen3")
    state = models.blank(checkpoint.config).state_dict()
    follow("docs/quantization.md", None, checkpoint.path, state=state, out="fp8")
    assert stored(tmp_path / "fp8")["model.layers.0.mlp.up_proj.weight"].dtype.itemsize == 1

    follow("docs/conversion.md", None, checkpoint.path)
    assert cli.main(["convert", "out", "back"]) == 0
    assert_stores(tmp_path / "back", stored(checkpoint.path))


def test_the_example_of_a_merged_adapter(saved, tmp_path):
    checkpoint = saved("qwen3")
    model = adapters.wrap(pretrained(checkpoint.path), default={"target_modules": ["q_proj"]})
    adapters.randomize(model)
    model.save_pretrained(tmp_path / "folder")
    folders = {name: tmp_path / name for name in ("folder", "out", "merged")}
    with torch.no_grad():
        expected = model.eval()(TOKENS).logits
        follow("docs/lora.md", None, checkpoint.path, model=model, **folders)
        assert (expected - checkpoint.logits).abs().max() > 0.01
        assert (pretrained(tmp_path / "merged")(TOKENS).logits - expected).abs().max() < 1e-4


def test_every_command_has_flags_that_exist():
    shown = [command for page in PAGES for command in commands(page)]
    assert len(shown) > 10
    for command in shown:
        cli.arguments.parser().parse_args(command)


@pytest.mark.parametrize(
    "name",
    [
        *sorted(set(dcp_hf.__all__) - {"Error", "Report", "extend", "megatron"}),
        "megatron.config",
        "megatron.state_dict",
    ],
)
def test_the_reference_has_the_signature_and_describes_each_argument(name):
    signature = inspect.signature(attrgetter(name)(dcp_hf))
    (shown,) = blocks("docs/reference.md", "text", name)
    exec(f"def function{shown.removeprefix(name).strip()}: pass", scope := {})
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    assert list(inspect.signature(scope["function"]).parameters.values()) == parameters

    items = re.findall(r"^- (`.*?`):", section("docs/reference.md", name), re.MULTILINE)
    described = re.findall(r"`(\w+)`", "".join(items))
    for each in parameters:
        assert each.kind is each.VAR_KEYWORD or described.count(each.name) == 1, each.name


def test_the_reference_describes_every_layout_option_and_report_field():
    options = section("docs/reference.md", "Layout options")
    assert [name for name in cli.arguments.layout_options() if f"`{name}`" not in options] == []
    shown = re.findall(r"^\| `(\w+)`", section("docs/reference.md", "Report"), re.MULTILINE)
    assert sorted(shown) == sorted(field.name for field in fields(dcp_hf.Report))


def string_literals(package):
    """The strings in a package's source, apart from its docstrings."""
    for file in Path(package.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                yield str(node.value)


def test_every_message_that_troubleshooting_quotes_is_in_the_source():
    page = "docs/troubleshooting.md"
    from_torch = section(page, "Errors from torch")
    for package, text in ((dcp, from_torch), (dcp_hf, section(page).replace(from_torch, ""))):
        quoted = re.findall(r'\*\*"(.*?)"\*\*', " ".join(text.split()))
        source = "\n".join(string_literals(package))
        assert quoted
        assert [fragment for fragment in quoted if fragment not in source] == []


def test_the_manual_lists_the_built_in_families_and_the_readme_counts_them():
    built_in = sorted(registry._built_in_families())
    rows = re.findall(r"^\| (.*?) \|", section("docs/families.md", "Built-in families"), re.M)
    assert sorted(re.findall(r"`(\w+)`", "".join(rows[1:]))) == built_in
    rows = re.findall(r"^\| (.*?) \|", section("docs/support.md", "Model families"), re.M)
    assert sorted(re.findall(r"`(\w+)`", "".join(rows[1:]))) == built_in
    assert re.findall(r"(\d+)\s+model\s+types", section("README.md")) == [str(len(built_in))]


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/(.*?)\)", section("README.md", "Documentation"))
    assert sorted(listed) == [page.name for page in MANUAL]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        text = target.read_text() if anchor else ""
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
