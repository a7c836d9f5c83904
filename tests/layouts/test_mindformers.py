"""The `mindformers` layout, against tests/support/mindformers.py and the protobuf library."""

import random
import zlib

import pytest
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from safetensors.torch import load_file

import dcp_hf
from dcp_hf.cli import main
from dcp_hf.layouts.mindformers import ckpt
from tests.support import fp8
from tests.support.loading import assert_same, stored
from tests.support.mindformers import CONFIG, expected, weights, write
from tests.support.saving import assert_stores, raw, read_json

VARIANTS = ["grouped", "ungrouped", "inference"]


def convert(source, out, **options):
    return dcp_hf.convert(source, out, to="mindformers", **options)


def assert_holds(folder, files):
    assert {file.name for file in folder.glob("*.safetensors")} == files.keys()
    for file, tensors in files.items():
        assert_same(load_file(folder / file), tensors)
    index = {name: file for file, tensors in files.items() for name in tensors}
    assert read_json(folder / "param_name_map.json") == index


@pytest.mark.parametrize("variant", VARIANTS)
def test_there_and_back_with_mtp(tmp_path, variant):
    hf = weights()
    report = convert(write(tmp_path / "hf", hf), tmp_path / "ms", variant=variant)
    assert_holds(tmp_path / "ms", expected(hf, variant))
    copies = [n for n in hf if ".layers." in n and ("embed_tokens" in n or "head.head" in n)]
    assert (report.inexact, report.unused) == ([], sorted(copies) * (variant != "inference"))

    dcp_hf.convert(tmp_path / "ms", tmp_path / "back")
    assert_stores(tmp_path / "back", hf)
    assert read_json(tmp_path / "back/config.json") == CONFIG


def test_one_variant_converts_to_another_from_the_command_line(tmp_path):
    hf = weights()
    convert(write(tmp_path / "hf", hf), tmp_path / "train", variant="ungrouped")
    paths = [str(tmp_path / "train"), str(tmp_path / "serve")]
    assert main(["convert", *paths, "--to", "mindformers", "--variant", "inference"]) == 0
    assert_holds(tmp_path / "serve", expected(hf, "inference"))


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [("grouped", torch.float32), ("ungrouped", torch.float16), ("inference", None)],
)
def test_fp8_is_rounded_once_and_blocks_may_straddle_heads(tmp_path, variant, dtype):
    hf, block = weights(), (7, 16)
    quantized = dict(hf)
    for name, tensor in hf.items():
        if name.endswith(fp8.LINEAR):
            pair = fp8.quantize(fp8.uneven(*tensor.shape, seed=len(quantized)), block)
            quantized[name], quantized[f"{name}_scale_inv"] = pair
            hf[name] = fp8.dequantize(*pair, block).to(dtype or torch.bfloat16)
        elif dtype and not any(each in name for each in ("norm", ".gate.")):
            hf[name] = tensor.to(dtype)
    source = write(tmp_path / "hf", quantized, quantization_config=fp8.settings(block))
    convert(source, tmp_path / "ms", variant=variant, dtype=dtype)
    assert_holds(tmp_path / "ms", expected(hf, variant))

    dcp_hf.convert(tmp_path / "ms", tmp_path / "back")
    assert "quantization_config" not in read_json(tmp_path / "back/config.json")
    name = "model.layers.4.self_attn.q_b_proj.weight"
    assert fp8.same_bits(stored(tmp_path / "back")[name], hf[name])


def test_training_never_rounds_norms_or_the_router(tmp_path):
    hf = {name: tensor.float() * 1.001 for name, tensor in weights().items()}
    convert(write(tmp_path / "hf", hf, dtype="float32"), tmp_path / "ms", dtype="bfloat16")
    kept = {n: t if "norm" in n or ".gate." in n else t.bfloat16() for n, t in hf.items()}
    assert_holds(tmp_path / "ms", expected(kept, "grouped"))


def test_settings_that_published_checkpoints_do_not_have(tmp_path):
    """No MTP though the config counts it, no low-rank query, and rotary rows already apart."""
    hf = weights(layers=3, q_rank=None)
    source = write(tmp_path / "hf", hf, q_lora_rank=None, rope_interleave=False)
    convert(source, tmp_path / "ms", variant="inference")
    assert_holds(tmp_path / "ms", expected(hf, "inference", interleaved=False))


def test_inference_keeps_mtp_copies_that_differ_and_fills_in_absent_ones(tmp_path):
    hf = weights()
    hf["model.layers.3.embed_tokens.weight"] *= 2
    lacking = {n: t for n, t in hf.items() if n != "model.layers.4.shared_head.head.weight"}
    convert(write(tmp_path / "hf", lacking), tmp_path / "ms", variant="inference")
    assert_holds(tmp_path / "ms", expected(hf, "inference"))


def checkpoint_message():
    """Returns protobuf's class for MindSpore's schema."""
    field, schema = (
        descriptor_pb2.FieldDescriptorProto,
        descriptor_pb2.FileDescriptorProto(name="c"),
    )
    for message, members in {
        "Tensor": [
            ("dims", field.TYPE_INT64),
            ("type", field.TYPE_STRING),
            ("data", field.TYPE_BYTES),
        ],
        "Value": [("tag", field.TYPE_STRING), ("tensor", "Tensor")],
        "Checkpoint": [("values", "Value")],
    }.items():
        declared = schema.message_type.add(name=message)
        for number, (name, kind) in enumerate(members, 1):
            label = field.LABEL_REPEATED if name.endswith("s") else field.LABEL_REQUIRED
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            declared.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Checkpoint"))


TYPES = {torch.bfloat16: "BFloat16", torch.float32: "Float32", torch.int64: "Int64"}


def write_ckpt(path, tensors, *, crc=True, seed=0):
    """Has protobuf write the tensors in a random order, and split at random elements."""
    draw, message = random.Random(seed), checkpoint_message()()
    for name, tensor in draw.sample(sorted(tensors.items()), len(tensors)):
        cuts = sorted(draw.sample(range(1, tensor.numel()), min(tensor.numel() - 1, seed % 4)))
        for part in tensor.flatten().tensor_split(cuts):
            described = {"dims": tensor.shape, "type": TYPES[tensor.dtype], "data": raw(part)}
            message.values.add(tag=name, tensor=described)
    content = message.SerializeToString()
    path.write_bytes(content + (b"crc_num" + zlib.crc32(content).to_bytes(10, "big")) * crc)
    return path


def whole(hf, variant):
    return {name: t for file in expected(hf, variant).values() for name, t in file.items()}


@pytest.mark.parametrize(("variant", "seed"), [("grouped", 3), ("ungrouped", 0), ("inference", 2)])
def test_a_ckpt_of_another_writer_is_read_without_its_training_state(tmp_path, variant, seed):
    source, hf = write(tmp_path / "hf", {n: t * 0 for n, t in weights().items()}), weights()
    state = {"adam_m.lm_head.weight": hf["lm_head.weight"] + 1, "step_num": torch.tensor(7)}
    (tmp_path / "run").mkdir()
    file = write_ckpt(
        tmp_path / "run/v3-2.ckpt", whole(hf, variant) | state, crc=seed > 0, seed=seed
    )
    options = {"layout": "mindformers", "source": source, "variant": variant}
    report = dcp_hf.convert(file if seed else file.parent, tmp_path / "back", **options)
    assert set(report.unused) == state.keys()
    back = stored(tmp_path / "back")
    assert_same({n: t.float() for n, t in back.items()}, {n: t.float() for n, t in hf.items()})


def test_a_ckpt_that_is_damaged_or_not_the_whole_model_is_refused(tmp_path):
    source, out = write(tmp_path / "hf", weights()), tmp_path / "out"
    tensors, head = whole(weights(), "grouped"), "lm_head.weight"
    sound = write_ckpt(tmp_path / "a.ckpt", tensors, seed=1).read_bytes()
    at = sound.index(raw(tensors[head])[-8:])
    flipped = sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]
    for named, content in (
        ("does not have the CRC", flipped),
        ("it ends within", sound[:-18]),
        ("two tensors named", sound[:-17] * 2),
        ("a number is too large", b"\x0a" + b"\xff" * 20),
        ("damaged or encrypted", random.Random(0).randbytes(5000)),
        (f"{head} of shape .* is missing", {n: t for n, t in tensors.items() if n != head}),
        (rf"{head} of shape .* is \(3, ", tensors | {head: tensors[head][:3]}),
        ("in floating point", tensors | {head: tensors[head].long()}),
        ("would be lost(.|\n)*value_head.bias", tensors | {"value_head.bias": torch.ones(1)}),
    ):
        file = tmp_path / "b.ckpt"
        write_ckpt(file, content) if isinstance(content, dict) else file.write_bytes(content)
        with pytest.raises(dcp_hf.Error, match=named):
            dcp_hf.convert(file, out, layout="mindformers", source=source)
        assert not out.exists()
    with pytest.raises(dcp_hf.Error, match=r"several \.ckpt files"):
        dcp_hf.convert(tmp_path, out, layout="mindformers", source=source)
    with pytest.raises(dcp_hf.Error, match="--from mindformers"):
        dcp_hf.convert(file, out)
    file.write_bytes(flipped)
    dcp_hf.convert(dcp_hf.HFReader(file, verify=False), out, layout="mindformers", source=source)
    assert (stored(out)[head] != weights()[head]).sum() == 1


def test_a_ckpt_has_large_tensors_in_several_records_and_converts_back(tmp_path, monkeypatch):
    monkeypatch.setattr(ckpt, "RECORD_BYTES", 2000)
    hf, file = weights(), tmp_path / "ms/checkpoints.ckpt"
    convert(write(tmp_path / "hf", hf), tmp_path / "ms", ckpt=True, memory_budget="16KiB")
    found, previous = {}, None
    for record in checkpoint_message().FromString(file.read_bytes()).values:
        assert 0 < len(record.tensor.data) <= 2000
        assert record.tag == previous or record.tag not in found
        key, previous = (record.tensor.type, tuple(record.tensor.dims)), record.tag
        found.setdefault(record.tag, {}).setdefault(key, bytearray()).extend(record.tensor.data)
    assert found == {
        name: {(TYPES[tensor.dtype], tuple(tensor.shape)): raw(tensor)}
        for tensors in expected(hf, "grouped").values()
        for name, tensor in tensors.items()
    }
    assert read_json(tmp_path / "ms/param_name_map.json") == dict.fromkeys(found, file.name)

    dcp_hf.convert(tmp_path / "ms", tmp_path / "back")
    assert_stores(tmp_path / "back", hf)
    content = file.read_bytes()
    for damaged in (content[:-1], content + b"\0", content.replace(b"w1", b"w2")):
        file.write_bytes(damaged)
        with pytest.raises(dcp_hf.Error, match="is damaged"):
            dcp_hf.convert(tmp_path / "ms", tmp_path / "again")


def test_what_would_lose_or_misplace_a_weight_is_refused(saved, tmp_path):
    hf, out, norm = weights(), tmp_path / "out", "model.layers.4.enorm.weight"
    bias, projection = "model.layers.4.self_attn.o_proj.bias", "model.layers.0.mlp.up_proj.weight"
    cases = [
        ("variant must be", hf, {}, {"variant": "gmm"}),
        ("no q_lora_rank", weights(q_rank=None), {"q_lora_rank": None}, {}),
        (norm, {name: tensor for name, tensor in hf.items() if name != norm}, {}, {}),
        (bias, hf | {bias: torch.randn(40)}, {}, {}),
        ("no place for", hf, {"num_nextn_predict_layers": 1}, {}),
        ("shapes that config.json implies", hf, {"v_head_dim": 6}, {}),
        ("no scales", hf | {projection: hf[projection].to(fp8.E4M3)}, {}, {}),
    ]
    for index, (named, tensors, config, options) in enumerate(cases):
        with pytest.raises(dcp_hf.Error, match=named):
            convert(write(tmp_path / str(index), tensors, **config), out, **options)
    with pytest.raises(dcp_hf.Error, match="this model is llama"):
        convert(saved("llama").path, out)
    assert not out.exists()


def test_transposed_experts_come_back_through_buffers_of_any_size(tmp_path, monkeypatch):
    """Rows of 1,024 bytes are transposed in bands."""
    monkeypatch.setattr("tests.support.mindformers.HIDDEN", 512)
    monkeypatch.setattr("tests.support.mindformers.WIDTH", 264)
    hf = weights(layers=3)
    sizes = {"hidden_size": 512, "moe_intermediate_size": 264, "num_nextn_predict_layers": 0}
    source = write(tmp_path / "in", hf, **sizes)
    gates = [hf[f"model.layers.2.mlp.experts.{n}.gate_proj.weight"].T for n in range(4)]
    for budget in ("200KB", "256MiB"):
        out, back = tmp_path / budget, tmp_path / f"back {budget}"
        dcp_hf.convert(source, out, to="mindformers", memory_budget=budget)
        first = stored(out)["model.layers.2.feed_forward.routed_experts.ffn.w1"]
        assert torch.equal(first[..., :264], torch.stack(gates))
        dcp_hf.convert(out, back, memory_budget=budget)
        assert_stores(back, hf)
