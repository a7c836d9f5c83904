"""Each family in the bridges' own models, against the bridges' own loaders, on CPU ranks.

The model is filled once by the bridge and once by dcp-hf, and every tensor must be the same. Its
save must hold the checkpoint's tensors, a model with a wrong setting must be refused, and where the
forward pass runs on CPUs the logits must be transformers'. A specimen's `bridges` says what is run.
Arguments choose bridges and families.
"""

import copy
import importlib
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from harness import bridges

# isort: split
import torch
import transformers
from megatron_trainers import SIZES, launched, logits_of

import dcp_hf
from harness import cpu_megatron, worlds
from tests.support import zoo
from tests.support.loading import load, refusal, stored
from tests.support.models import VOCAB
from tests.support.saving import save

TOLERANCE = 1e-4


def build(bridge, case, path, sizes, **changes):
    for module in case.patches:
        importlib.import_module(f"harness.{module}")
    tp, pp, ep = sizes
    etp = case.fields.get("expert_tensor_parallel_size")
    cpu_megatron.start(cpu_megatron.Parallel(tp=tp, pp=pp, ep=ep, etp=etp))
    fields = dict(zip(SIZES, sizes, strict=True)) | case.fields | changes
    return bridges.BRIDGES[bridge][0](path, fields)


def blank(chunks):
    for tensor in cpu_megatron.weights(chunks).values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)


def save_alone(saved):
    """Has transformers save the language model as a type of its own, with a head if it can."""
    model = zoo.model_class(saved.config).from_pretrained(saved.path).model.language_model
    if type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        model = transformers.AutoModelForCausalLM.from_pretrained(saved.path)
    model.save_pretrained(alone(saved.path))
    assert model.config.model_type == f"{saved.config.model_type}_text"


def alone(path):
    return path.with_name(f"{path.name}-alone")


def language_model_of(chunk):
    if hasattr(chunk, "language_model"):
        return chunk.language_model
    text = copy.copy(chunk)
    text._modules = {
        n: m for n, m in chunk._modules.items() if not n.startswith(("vision", "audio"))
    }
    return text


def reload_alone(chunks, path, out):
    """Fills the language model again, and saves it. A head that is not stored stays as it is."""
    texts = list(map(language_model_of, chunks))
    headless = "lm_head.weight" not in stored(path)
    for name, tensor in cpu_megatron.weights(texts).items():
        if not (headless and name[1] == "output_layer.weight"):
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    head = ["lm_head.weight"] * headless
    load(dcp_hf.megatron.state_dict(texts), path, dcp_hf.HFLoadPlanner(allow_missing=head))
    save(dcp_hf.megatron.state_dict(texts), out, source=path)


def on_rank(bridge, case, path, out, sizes):
    chunks, load_as_the_bridge_does = build(bridge, case, path, sizes)
    blank(chunks)
    load_as_the_bridge_does()
    theirs = {name: tensor.clone() for name, tensor in cpu_megatron.weights(chunks).items()}
    blank(chunks)
    report = load(dcp_hf.megatron.state_dict(chunks), path)
    if case.alone:
        reload_alone(chunks, alone(path), alone(out))
    ours = cpu_megatron.weights(chunks)
    # A bridge may leave rows of padding as they were. Everything else is compared.
    padded = [name for name in ours if name[1].endswith(("word_embeddings.weight", "layer.weight"))]
    theirs |= {name: theirs[name].nan_to_num() for name in padded}
    for name in (name for name in ours if name[1].endswith(case.unused)):
        theirs[name] = theirs[name].masked_fill(ours[name] == 0, 0)
    differing = [name for name in ours if not torch.equal(ours[name], theirs[name])]
    assert not differing, f"these differ from the bridge's: {differing}"

    save(dcp_hf.megatron.state_dict(chunks), out, source=path)
    texts = [each.language_model if case.text_only else each for each in chunks]
    logits = logits_of(texts) if case.forward else None
    for field, value in case.wrong.items():
        misbuilt, _ = build(bridge, case, path, sizes, **{field: value})
        assert refusal(dcp_hf.megatron.state_dict(misbuilt), path)
    return len(ours), report.inexact, logits


def check(bridge, case, saved, out, sizes):
    """Returns what was found to agree, or raises."""
    world = sizes[0] * sizes[1] * sizes[2]
    results = worlds.run(
        world, launched, on_rank, bridge, case, saved.path, out, sizes, seconds=900
    )
    inexact = {name for _, names, _ in results for name in names}
    written, original = stored(out), stored(saved.path)
    assert written.keys() == original.keys(), sorted(written.keys() ^ original.keys())
    for name, tensor in original.items():
        limit = 1e-6 if name in inexact else 0
        torch.testing.assert_close(written[name], tensor, rtol=0, atol=limit, msg=name)
    found = f"{sum(count for count, *_ in results)} tensors"
    if case.alone:
        written, original = stored(alone(out)), stored(alone(saved.path))
        assert written.keys() - original.keys() <= {"lm_head.weight"}
        torch.testing.assert_close({n: written[n] for n in original}, original, rtol=0, atol=1e-6)
        found += ", the language model's from its own type"
    if case.forward:
        expected = saved.logits[..., :VOCAB]
        gap = (results[-1][2][..., : expected.shape[-1]] - expected).abs().max()
        assert gap < TOLERANCE, f"the logits differ by {gap}"
        found += f", logits within {gap:.1e}"
    return found


def count_failures(bridge, families, root):
    worlds.preload([bridges.__name__, bridges.BRIDGES[bridge][1], "tests.support.zoo"])
    transformers.logging.disable_progress_bar()
    failures = 0
    listed = ((family, zoo.ZOO[family].bridges[bridge]) for family in families)
    cases = ((f, case) for f, each in listed for case in (each if type(each) is tuple else [each]))
    for number, (family, case) in enumerate(cases):
        saved = zoo.save(root / str(number), family, **case.settings)
        if case.edit:
            case.edit(saved.path)
        if case.alone:
            save_alone(saved)
        for sizes in case.sizes:
            try:
                found = check(bridge, case, saved, root / f"{number}-{sizes}", sizes)
                print("ok    ", bridge, family, sizes, found, flush=True)
            except Exception:
                # A rank that fails makes the others fail in gloo.
                ours, *ranks = traceback.format_exc().split("\nrank ")
                ranks.sort(key=lambda text: "gloo/transport" in text)
                first_rank = "\nrank ".join([ours, *ranks[:1]])
                print("FAILED", bridge, family, sizes, first_rank, flush=True)
                failures += 1
    return failures


def main(chosen):
    """Returns whether any check failed. Each bridge gets a process of its own."""
    families = [family for family in zoo.ZOO if family in chosen] or list(zoo.ZOO)
    by_bridge = {
        bridge: own
        for bridge in [name for name in bridges.BRIDGES if name in chosen] or bridges.BRIDGES
        if (own := [family for family in families if bridge in zoo.ZOO[family].bridges])
    }
    if len(by_bridge) > 1:
        commands = [[sys.executable, __file__, bridge, *own] for bridge, own in by_bridge.items()]
        return sum(map(subprocess.call, commands)) > 0
    ((bridge, own),) = by_bridge.items()
    with tempfile.TemporaryDirectory() as scratch:
        return count_failures(bridge, own, Path(scratch)) > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
