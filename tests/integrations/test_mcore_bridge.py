"""`Bridge` on megatron-core's models, against transformers' logits and safetensors' files."""

import gc
import tempfile
import weakref
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import dcp_hf
from dcp_hf.integrations.mcore_bridge import Bridge
from harness import worlds
from tests.support import fp8, megatron_lora, zoo
from tests.support.loading import assert_same, rewrite, stored
from tests.support.megatron_models import build, error_from_logits
from tests.support.saving import files_of, pretrained

TOLERANCE = 2e-4


def to_foreign(name, tensor):
    """Renames every tensor, and changes some: in place, in their shape, or in their dtype."""
    if "norm" in name:
        tensor.data.neg_()
    elif "down_proj" in name:
        tensor = tensor.T
    elif "o_proj" in name:
        tensor = tensor.double()
    return f"foreign.{name}", tensor


def from_foreign(name, tensor):
    """Undoes `to_foreign`, using the value as a tensor and as mcore-bridge's lazy one."""
    if name == "junk":
        return None
    if "norm" in name:
        tensor.neg_()
    elif "down_proj" in name:
        tensor = SimpleNamespace(load=tensor.load().t)
    elif tensor.dtype == torch.float64:
        tensor = tensor.float()
    return name.removeprefix("foreign."), tensor


def foreign_tensors(folder):
    return dict(to_foreign(*pair) for pair in stored(folder).items())


def _without_a_converter(checkpoint, other, out, parallel):
    bridge, chunks = Bridge(), build(checkpoint, parallel)
    with pytest.raises(dcp_hf.Error, match=r"Bridge\(source\)"):
        bridge.save_weights(chunks, out)
    reader = dcp_hf.HFReader(checkpoint.path)
    bridge.load_weights(chunks, reader)
    assert reader.report.bytes_moved < 0.7 * sum(t.nbytes for t in checkpoint.state.values())
    assert error_from_logits(chunks, checkpoint) < TOLERANCE
    # A reference model's source must not become the first model's.
    bridge.load_weights(build(checkpoint, parallel), other)
    for _ in range(2):
        bridge.save_weights(chunks, out, max_shard_size="100KB")

    expected = stored(checkpoint.path)
    assert_same(bridge.export_weights(chunks, target_device="cpu"), expected)
    on_first = {} if dist.get_rank() else foreign_tensors(checkpoint.path)
    assert_same(bridge.export_weights(chunks, None, True, converter=to_foreign), on_first)
    chosen = bridge.export_weights(chunks, include_module_names=["linear_fc2", "router"])
    assert_same(chosen, {k: v for k, v in expected.items() if "down_" in k or "gate." in k})
    with pytest.raises(dcp_hf.Error, match="Megatron's names"):
        list(bridge.export_weights(chunks, include_module_names=["q_proj"]))


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"pp": 2, "vpp": 2}], ids=["tp", "vpp"])
def test_each_rank_loads_its_shards_and_saves_with_that_source(saved, parallel, tmp_path):
    checkpoint = saved("qwen3_moe")
    other = rewrite(checkpoint.path, tmp_path / "other", marker=1)
    worlds.run(2, _without_a_converter, checkpoint, other, tmp_path / "out", parallel)
    assert torch.equal(zoo.logits_of(pretrained(tmp_path / "out")), checkpoint.logits)
    assert "marker" not in (tmp_path / "out" / "config.json").read_text()


def _with_converters(checkpoint, foreign, quantized, root):
    tempfile.tempdir = str(root / "temporary")
    bridge, chunks, results = Bridge(), build(checkpoint, {"tp": 2}), {}

    def watched(name, tensor):
        assert name not in results
        gc.collect(0)
        assert sum(bool(each and each() is not None) for each in results.values()) <= 2
        results[name] = weakref.ref(tensor.load()) if "down_proj" in name else None
        return from_foreign(name, tensor)

    bridge.load_weights(chunks, foreign, converter=watched)
    assert error_from_logits(chunks, checkpoint) < TOLERANCE
    assert len(results) == (0 if dist.get_rank() else len(stored(foreign)))
    bridge.save_weights(chunks, root / "plain")
    bridge.save_weights(chunks, root / "again", converter=to_foreign)
    bridge.save_weights(
        chunks, root / "headless", converter=lambda *pair: None if "head" in pair[0] else pair
    )

    before = files_of(root / "again") if dist.get_rank() == 0 else None
    for converter, message in [
        (lambda name, tensor: ("one", tensor), "calls both"),
        (lambda name, tensor: tensor, "must return a name"),
        (lambda name, tensor: {}[name], "lm_head|model"),
    ]:
        with pytest.raises((dcp_hf.Error, KeyError), match=message):
            bridge.save_weights(chunks, root / "again", converter=converter)
    assert before is None or files_of(root / "again") == before
    with pytest.raises(dcp_hf.Error, match="checkpoint lacks"):
        bridge.load_weights(chunks, foreign, converter=lambda *pair: pair)

    # The converter sees the stored data and scales, which are then decoded together.
    def doubled(name, tensor):
        return name, tensor * 2 if name.endswith("scale_inv") else tensor

    bridge.load_weights(chunks, quantized, converter=doubled)
    bridge.save_weights(chunks, root / "doubled")
    # A rank ends without running exit handlers, and the tracebacks above still refer to readers.
    del bridge, chunks
    gc.collect()


def test_converters_rename_drop_and_change_tensors(saved, tmp_path):
    checkpoint = saved("qwen3_moe")
    expected = foreign_tensors(checkpoint.path)

    def replace_all(tensors):
        tensors.clear()
        tensors.update({k: v.contiguous() for k, v in expected.items()}, junk=torch.ones(3))

    foreign = rewrite(checkpoint.path, tmp_path / "foreign", replace_all)
    quantized, decoded = fp8.quantized_and_plain(checkpoint.path, tmp_path / "sources")
    (tmp_path / "temporary").mkdir()
    worlds.run(2, _with_converters, checkpoint, foreign, quantized, tmp_path)

    assert torch.equal(zoo.logits_of(pretrained(tmp_path / "plain")), checkpoint.logits)
    assert_same(stored(tmp_path / "again"), expected)
    assert expected.keys() - {f"foreign.{k}" for k in stored(tmp_path / "headless")} == {
        "foreign.lm_head.weight"
    }
    scaled = {k: v * (2 if k.endswith(fp8.LINEAR) else 1) for k, v in stored(decoded).items()}
    assert_same(stored(tmp_path / "doubled"), scaled)
    assert not list(tmp_path.glob("*/.unconverted")) + list(tmp_path.glob("temporary/dcp-hf-*"))


def _with_an_adapter(checkpoint, root):
    from harness import cpu_lora

    def wrapped():
        bridge.load_weights(chunks := build(checkpoint, {"tp": 2}), checkpoint.path)
        lora = megatron_lora.PLAIN | {"modules_to_save": ["output_layer"]}
        return cpu_lora.wrap_with_peft(chunks, default=lora)

    bridge = Bridge()
    cpu_lora.randomize(chunks := wrapped())
    logits = megatron_lora.logits_of(chunks)
    bridge.save_weights(chunks, root / "adapter", peft_format=True)
    for _ in range(2):
        bridge.save_weights(chunks, root / "foreign", peft_format=True, converter=to_foreign)
    adapter = load_file(root / "adapter" / "adapter_model.safetensors")
    assert_same(bridge.export_weights(chunks, peft_format=True), adapter)
    head = {"lm_head.weight": adapter["base_model.model.lm_head.weight"]}
    assert_same(bridge.export_weights(chunks), stored(checkpoint.path) | head)

    for folder, converter in (("adapter", None), ("foreign", from_foreign)):
        bridge.load_weights(fresh := wrapped(), root / folder, True, converter=converter)
        assert torch.equal(megatron_lora.logits_of(fresh), logits)
    return logits


def test_an_adapter_gives_the_same_logits_in_peft(saved, tmp_path):
    checkpoint = saved("llama", num_hidden_layers=2)
    logits = worlds.run(2, _with_an_adapter, checkpoint, tmp_path)[0]
    model = peft.PeftModel.from_pretrained(pretrained(checkpoint.path), tmp_path / "adapter")
    assert (logits - checkpoint.logits).abs().max() > 100 * TOLERANCE
    assert (zoo.logits_of(model) - logits).abs().max() < TOLERANCE
    assert_same(stored(tmp_path / "foreign"), foreign_tensors(tmp_path / "adapter"))
