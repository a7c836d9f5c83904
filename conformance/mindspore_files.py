"""The `mindformers` layout's files, opened by MindSpore, and MindSpore's, converted back.

This proves the containers and the values. MindFormers itself, which alone could confirm the names,
is not run.
"""

import json
import sys
import tempfile
from pathlib import Path

import mindspore
import numpy
import torch
from safetensors.torch import load_file

import dcp_hf
from tests.support import mindformers

TYPES = {
    torch.bfloat16: mindspore.bfloat16,
    torch.float16: mindspore.float16,
    torch.float32: mindspore.float32,
}
# The embedding is then over 512 MiB in fp32, and takes two records of a .ckpt.
LARGE_VOCAB = 3_400_000


def differences(folder, expected, kind):
    index = json.loads((folder / "param_name_map.json").read_text())
    if index.keys() != expected.keys():
        yield f"param_name_map.json differs in {sorted(index.keys() ^ expected.keys())}"
        return
    for file in sorted(set(index.values())):
        opened = mindspore.load_checkpoint(str(folder / file), format=kind)
        if opened.keys() != {name for name, holder in index.items() if holder == file}:
            yield f"{file} has other names than param_name_map.json says"
            continue
        for name, found in opened.items():
            wanted = expected[name]
            if (found.dtype, found.shape) != (TYPES[wanted.dtype], wanted.shape):
                yield f"{name} is {found.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}"
            elif not numpy.array_equal(found.float().asnumpy(), wanted.float().numpy()):
                yield f"{name} has other values"


def check(source, weights, variant, kind, dtype=None):
    cast = {n: t.to(dtype) if dtype and "bias" not in n else t for n, t in weights.items()}
    files = mindformers.expected(cast, variant)
    expected = {name: tensor for file in files.values() for name, tensor in file.items()}
    with tempfile.TemporaryDirectory() as folder:
        options = {"variant": variant, "ckpt": kind == "ckpt", "dtype": dtype}
        dcp_hf.convert(source, folder, to="mindformers", **options)
        found = list(differences(Path(folder), expected, kind))
    title = f"{variant} as {kind} in {dtype or torch.bfloat16}, {len(expected)} tensors"
    print(f"{'DIFFERENT' if found else 'equal'}: {title}", *found[:20], sep="\n  ")
    return not found


def check_reading(source, weights, variant, dtype, crc):
    """MindSpore writes other values than the source's, beside the state of a training run."""
    weights = {name: (tensor * 2).to(dtype) for name, tensor in weights.items()}
    files = mindformers.expected(weights, variant).values()
    tensors = {name: tensor for file in files for name, tensor in file.items()}
    tensors["adam_v.model.norm_out.weight"] = tensors["model.norm_out.weight"] + 1
    parameters = [
        {"name": name, "data": mindspore.Tensor(tensor.float().numpy(), TYPES[tensor.dtype])}
        for name, tensor in sorted(tensors.items())
    ]
    counters = {"epoch_num": 3, "loss_scale": 0.5, "finished": False, "comment": "a string"}
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "deepseek_rank_0-3_1.ckpt"), Path(folder, "out")
        mindspore.save_checkpoint(parameters, str(file), append_dict=counters, crc_check=crc)
        del parameters, tensors, files
        options = {"layout": "mindformers", "source": source, "variant": variant}
        report = dcp_hf.convert(file, out, **options)
        back = {n: t for part in out.glob("*.safetensors") for n, t in load_file(part).items()}
        found = [f"only one side has {name}" for name in back.keys() ^ weights.keys()]
        found += [
            f"{name} has other values"
            for name in back.keys() & weights.keys()
            if not torch.equal(back[name].float(), weights[name].float())
        ]
        if set(report.unused) != {*counters, "adam_v.model.norm_out.weight"}:
            found.append(f"{report.unused} were left out")
    title = f"MindSpore's {variant} in {dtype}, {'with' if crc else 'without'} a CRC"
    print(f"{'DIFFERENT' if found else 'equal'}: {title}", *found[:20], sep="\n  ")
    return not found


def main():
    with tempfile.TemporaryDirectory() as folder:
        weights = mindformers.weights()
        source = mindformers.write(Path(folder, "small"), weights)
        results = [
            check(source, weights, variant, kind, dtype)
            for kind in ("safetensors", "ckpt")
            for variant, dtype in (
                *(("grouped", None), ("ungrouped", None), ("inference", None)),
                ("inference", torch.float16),
            )
        ]
        results += [
            check_reading(source, weights, variant, dtype, crc)
            for variant, dtype, crc in (
                ("grouped", torch.bfloat16, True),
                ("ungrouped", torch.float32, False),
                ("inference", torch.float16, True),
            )
        ]
        weights = mindformers.weights(LARGE_VOCAB, layers=3)
        source = mindformers.write(Path(folder, "large"), weights, vocab_size=LARGE_VOCAB)
        results.append(check(source, weights, "grouped", "ckpt", torch.float32))
        results.append(check_reading(source, weights, "grouped", torch.float32, True))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
