"""`dcp-hf diff`. Expected values come from Python's own arithmetic."""

import json
import math
import random
from fractions import Fraction
from itertools import product

import pytest
import torch

from dcp_hf.cli import comparison, distance
from tests.support.commands import as_json, run
from tests.support.loading import rewrite

DTYPE_NAMES = {
    torch.bool: "BOOL",
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
}
NAN, INF = math.nan, math.inf


def raw(tensor):
    flat = tensor.clone(memory_format=torch.contiguous_format).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def write(path, tensors, starts=None):
    """A safetensors file of any dtypes. With `starts`, one rank's file as torch writes it."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        span = [len(data), len(data) + tensor.nbytes]
        header[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": span,
        }
        data += raw(tensor)
    if starts:
        placed = {name: {"saved_offsets": start} for name, start in starts.items()}
        header["__metadata__"] = {"DCP_SHARDING_INFO": json.dumps(placed)}
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def files(folder, a, b):
    return write(folder / "a.safetensors", a), write(folder / "b.safetensors", b)


def noise(rng, dtype, shape):
    """Any bit pattern, so NaNs, infinities and subnormals too."""
    size = math.prod(shape) * dtype.itemsize
    data = [rng.randrange(2 if dtype == torch.bool else 256) for _ in range(size)]
    return torch.tensor(data, dtype=torch.uint8).view(dtype).view(shape)


def gap(x, y):
    if isinstance(x, complex) or isinstance(y, complex):
        parts = gap(x.real, y.real), gap(x.imag, y.imag)
        return NAN if any(map(math.isnan, parts)) else math.hypot(*parts)
    if x == y or (math.isnan(x) and math.isnan(y)):
        return 0
    if isinstance(x, int) and isinstance(y, int):
        return abs(x - y)
    mixed = isinstance(x, int) or isinstance(y, int)
    return float(abs(Fraction(x) - Fraction(y))) if mixed and math.isfinite(x - y) else abs(x - y)


def expected(a, b):
    """The number of differing elements, and the largest difference as JSON spells it."""
    a, b = a.reshape(-1), b.reshape(-1)
    gaps = [gap(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    unequal = [raw(x) != raw(y) for x, y in zip(a, b, strict=True)] if a.dtype == b.dtype else gaps
    largest = "NaN" if any(map(math.isnan, gaps)) else max(gaps, default=0)
    if isinstance(largest, float):
        largest = "Infinity" if largest == INF else pytest.approx(largest, rel=1e-15, abs=0)
    return sum(map(bool, unequal)), largest


def measured(found):
    different = found["different"].items()
    return {name: (each["differing_elements"], each["max_abs_diff"]) for name, each in different}


def test_a_sharded_model_equals_its_single_file_copy(saved, tmp_path):
    sharded = saved("llama").path
    assert len(list(sharded.glob("*.safetensors"))) > 1

    status, found, text = run("diff", sharded, rewrite(sharded, tmp_path))

    assert (status, found["equal"]) == (0, len(saved("llama").state))
    assert "No differences found." in text


def test_each_kind_of_difference_is_reported(tmp_path):
    ones = torch.ones(2, 3)
    a = dict.fromkeys(["same", "old", "shape", "dtype", "values"], ones)
    b = {"same": ones, "new": ones, "shape": ones.view(3, 2), "dtype": ones.bfloat16()}
    b["values"] = torch.tensor([[1, 1.5, 1], [1, 1, -1.25]])
    paths = files(tmp_path, a, b)

    status, found, text = run("diff", *paths)

    def entry(shape, dtype, count, largest):
        sides = {"shapes": [[2, 3], shape], "dtypes": ["float32", dtype]}
        return sides | {"differing_elements": count, "max_abs_diff": largest}

    assert status == 1
    assert found == {
        "a": str(paths[0]),
        "b": str(paths[1]),
        "equal": 1,
        "only_in_a": ["old"],
        "only_in_b": ["new"],
        "different": {
            "dtype": entry([2, 3], "bfloat16", 0, 0),
            "shape": entry([3, 2], "float32", None, None),
            "values": entry([2, 3], "float32", 2, 2.25),
        },
        "problems": [],
    }
    assert "Only in A (1)\n  old\n\nOnly in B (1)\n  new\n" in text
    assert "dtype: dtype float32 in A, bfloat16 in B; the values are equal\n" in text
    assert "shape: shape (2, 3) in A, (3, 2) in B\n" in text
    assert "values: 2 of 6 elements differ, largest difference 2.25\n" in text


@pytest.mark.parametrize(
    ("a", "a_dtype", "b", "b_dtype", "outcome"),
    [
        ([NAN, INF], "float32", [NAN, INF], "float32", None),
        ([NAN, INF, 1], "float32", [NAN, INF, 3], "float32", (1, 2)),
        ([NAN, -INF, 0.0], "float32", [-NAN, -INF, -0.0], "bfloat16", (0, 0)),
        ([0.0], "float32", [-0.0], "float32", (1, 0)),
        ([NAN, INF], "float16", [1, 1], "float16", (2, "NaN")),
        ([INF, 1], "float16", [-INF, 2], "float16", (2, "Infinity")),
        ([1e308], "float64", [-1e308], "float64", (1, "Infinity")),
        ([1 + 2**-20], "float32", [1], "bfloat16", (1, 2**-20)),
        (2.0, "float32", 5.0, "float32", (1, 3)),
        ([[]], "float32", [[]], "float32", None),
        ([], "float32", [], "int8", (0, 0)),
        ([True, False], "bool", [True, True], "bool", (1, 1)),
        ([0], "uint8", [255], "uint8", (1, 255)),
        ([2**62 + 1], "int64", [2**62], "int64", (1, 1)),
        ([2**62, 2**62], "int64", [0, -1], "int64", (2, 2**62 + 1)),
        ([2**64 - 1], "uint64", [-(2**63)], "int64", (1, 2**64 + 2**63 - 1)),
        ([2**53 + 1, 2**53, 0], "int64", [2**53, 2**53, NAN], "float64", (2, "NaN")),
        ([-1], "int64", [-1 - 2**-52], "float64", (1, 2**-52)),
        ([1 + 1j, complex(INF, 0)], "complex64", [4 + 5j, complex(INF, 1)], "complex64", (2, 5)),
        ([448, NAN], "float8_e4m3fn", [448, NAN], "float8_e5m2", (0, 0)),
    ],
)
def test_edge_values(tmp_path, a, a_dtype, b, b_dtype, outcome):
    a = torch.tensor(a, dtype=getattr(torch, a_dtype))
    b = torch.tensor(b, dtype=getattr(torch, b_dtype))

    status, found, _ = run("diff", *files(tmp_path, {"w": a}, {"w": b}))

    assert (status, measured(found)) == ((1, {"w": outcome}) if outcome else (0, {}))


def test_every_pair_of_dtypes_agrees_with_exact_arithmetic(tmp_path):
    rng, a, b = random.Random(0), {}, {}
    for first, second, turn in product(DTYPE_NAMES, DTYPE_NAMES, range(2)):
        name = f"{first} {second} {turn}"
        a[name], b[name] = noise(rng, first, [6]), noise(rng, second, [6])
        # Near misses are what rounding would hide.
        if turn and not first.is_complex:
            b[name] = a[name].to(second)

    _, found = as_json("diff", *files(tmp_path, a, b))

    unequal = [n for n in a if (a[n].dtype, raw(a[n])) != (b[n].dtype, raw(b[n]))]
    assert measured(found) == {name: expected(a[name], b[name]) for name in unequal}


@pytest.mark.parametrize("seed", range(8))
def test_neither_tiles_nor_per_rank_files_change_the_result(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(comparison, "SCAN_TILE_BYTES", rng.choice([64, 200, 1024]))
    monkeypatch.setattr(distance, "_STEP", rng.randint(3, 30))
    a, b = {}, {}
    for dtype, name in DTYPE_NAMES.items():
        a[name] = noise(rng, dtype, [rng.randint(1, 6) for _ in range(rng.randint(1, 3))])
        b[name] = a[name].clone()
        for _ in range(rng.randrange(3)):
            b[name].view(-1).view(torch.uint8)[rng.randrange(b[name].nbytes)] ^= 1
    for side, tensors, ranks in (("a", a, 2), ("b", b, 3)):
        dims = {name: rng.randrange(tensor.dim()) for name, tensor in tensors.items()}
        for rank in range(ranks):
            shards, starts = {}, {}
            for name, tensor in tensors.items():
                low, high = (tensor.shape[dims[name]] * at // ranks for at in (rank, rank + 1))
                shards[name] = tensor.narrow(dims[name], low, high - low)
                starts[name] = [low * (dim == dims[name]) for dim in range(tensor.dim())]
            write(tmp_path / side / f"shard-{rank}.safetensors", shards, starts)
    whole = write(tmp_path / "whole.safetensors", a)

    _, found = as_json("diff", tmp_path / "a", tmp_path / "b")

    assert measured(found) == {n: expected(a[n], b[n]) for n in a if raw(a[n]) != raw(b[n])}
    assert as_json("diff", tmp_path / "a", whole)[0] == 0


def test_a_damaged_file_is_a_finding_and_the_others_are_still_compared(tmp_path):
    tensors = {"x": torch.ones(4), "y": torch.ones(4), "z": torch.ones(4)}
    whole = write(tmp_path / "whole.safetensors", tensors)
    weight_map = {name: f"{name}.safetensors" for name in tensors}
    for name, file in weight_map.items():
        write(tmp_path / "split" / file, {name: tensors[name]})
    index = tmp_path / "split" / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "split" / "x.safetensors").write_bytes(b"")

    status, found, text = run("diff", whole, tmp_path / "split")
    assert (status, found["equal"], len(found["problems"])) == (1, 2, 1)
    assert "x.safetensors is 0 B" in text

    index.write_text("{")
    status, found, text = run("diff", whole, tmp_path / "split")
    assert (status, found["equal"], found["only_in_a"]) == (1, 0, [])
    assert "is not valid JSON" in text


def test_text_is_capped_and_escaped_and_json_is_complete(tmp_path):
    shared, own = ([f"\x1b[2J\n{kind}{number:03}" for number in range(200)] for kind in "sz")
    a, b = dict.fromkeys(shared + own, torch.ones(1)), dict.fromkeys(shared, torch.zeros(1))

    _, found, text = run("diff", *files(tmp_path, a, b))

    assert (list(found["different"]), found["only_in_a"]) == (shared, own)
    assert len(text.split("\n")) < 120
    assert text.count("--json lists the rest") == 2
