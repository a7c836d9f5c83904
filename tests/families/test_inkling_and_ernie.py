"""What is particular to the files of Inkling 2 and of ERNIE 4.5 VL."""

import torch

from dcp_hf.catalog import Listed
from dcp_hf.families import require_architecture
from tests.support import training, zoo
from tests.support.loading import assert_same, load, rewrite, stored
from tests.support.saving import read_json, save

STACKS = ("w13_weight", "w2_weight")


def quantize_at_random(tensors):
    """Stores the even layers' experts in MXFP8, and the odd layers' in NVFP4."""
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)

    for name in [name for name in tensors if name.endswith(STACKS)]:
        experts, rows, columns = tensors[name].shape
        if int(name.split(".")[3]) % 2:
            scales = torch.rand(experts, rows, columns // 16, generator=generator) + 0.5
            tensors[name] = integers(0, 256, experts, rows, columns // 2)
            tensors[name + "_scale"] = scales.to(torch.float8_e4m3fn)
            tensors[name + "_amax"] = 100 + 100 * torch.rand(experts, generator=generator)
            tensors[name + "_outer_scale_denominator"] = torch.tensor(2688.0)
        else:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[name + "_scale"] = integers(124, 129, experts, rows, columns // 32)


def test_quantized_experts_load_as_in_transformers_and_are_saved_again(specimen, tmp_path):
    checkpoint = specimen("inkling2_loop")
    path = rewrite(checkpoint.path, tmp_path / "quantized", quantize_at_random)
    kind = zoo.model_class(checkpoint.config)
    expected = kind.from_pretrained(path).state_dict()
    model = kind._from_config(checkpoint.config)

    load(model.state_dict(), path)
    save(model.state_dict(), tmp_path / "plain", source=path)
    narrow = {n: t.bfloat16() if "experts" in n else t for n, t in model.state_dict().items()}
    save(narrow, tmp_path / "again", source=path, quantize="source")

    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-6, atol=0)
    assert_same(kind.from_pretrained(tmp_path / "plain").state_dict(), model.state_dict())
    again = kind.from_pretrained(tmp_path / "again", dtype=torch.float32).state_dict()
    stacks = [name for name in expected if ".experts." in name]
    assert stacks and all(torch.equal(again[name], expected[name]) for name in stacks)
    assert stored(tmp_path / "again").keys() == stored(path).keys()


def test_a_run_resumes_although_transformers_drops_the_heads_padding(specimen, tmp_path):
    checkpoint = specimen("inkling2")

    def run(stop, saves=()):
        model = zoo.model_class(checkpoint.config)._from_config(checkpoint.config)
        state = training.state_for(model)
        return training.run(tmp_path, checkpoint.path, state, stop, saves)[0]

    unbroken = run(3, saves=[1])

    assert run(3) == unbroken[1:]
    head = stored(tmp_path / "step-1")["model.llm.unembed.weight"]
    assert head.shape[0] == 128
    assert not head[101:].any()


def test_ernies_flat_config_gives_the_same_tensors_as_the_nested_one(specimen):
    checkpoint = specimen("ernie4_5_vl_moe")
    nested = read_json(checkpoint.path / "config.json")
    flat = nested["text_config"] | {key: nested[key] for key in ("model_type", "architectures")}
    flat |= {"moe_num_experts": [4, 4], "moe_layer_start_index": [1, 1], "mlp_layer_types": None}

    expected = require_architecture(Listed({}, flat)).expected_tensors()

    tensors = stored(checkpoint.path)
    text = {n: tuple(t.shape) for n, t in tensors.items() if "_model." not in n}
    assert {each.name: each.shape for each in expected} == text
