"""Writes a folder's checksums with zlib, and corrupts chosen bytes of its files."""

import json
import zlib

INDEX, SUMS = "model.safetensors.index.json", "sums.json"


def spans(file):
    """Returns where the header ends, and the byte range of each tensor."""
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    return start, {n: range(*(start + at for at in e["data_offsets"])) for n, e in entries.items()}


def seal(folder):
    """Gives a folder's files an index and checksums."""
    sums, weight_map = {}, {}
    for file in sorted(folder.glob("*.safetensors")):
        data, (start, tensors) = file.read_bytes(), spans(file)
        each = {name: zlib.crc32(data[at.start : at.stop]) for name, at in tensors.items()}
        sums[file.name] = {"header": zlib.crc32(data[:start]), "tensors": each}
        weight_map |= dict.fromkeys(tensors, file.name)
    (folder / SUMS).write_text(json.dumps({"version": 1, "crc32": sums}))
    index = {"metadata": {"dcp_hf_checksums": SUMS}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index))
    return folder


def flip(file, position, mask=1):
    with file.open("r+b") as stream:
        stream.seek(position)
        (byte,) = stream.read(1)
        stream.seek(position)
        stream.write(bytes([byte ^ mask]))
