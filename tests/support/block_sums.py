"""Reads, computes and writes version 2 of the checksum file, from docs/storage.md alone.

It imports nothing from dcp_hf.
"""

import base64
import json
import struct
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np

MODULUS = 2**64


class Section(NamedTuple):
    header: int
    # Each tensor's kind and sums.
    tensors: dict


@cache
def weight(number):
    z = (number + 1) * 0x9E3779B97F4A7C15 % MODULUS
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % MODULUS
    z = (z ^ z >> 27) * 0x94D049BB133111EB % MODULUS
    return z ^ z >> 31 | 1


def count_of(kind):
    return kind["bands"] + (kind["groups"] * kind["strips"] if kind["strips"] > 1 else 0)


def block_sums(data, kind):
    """Returns the sums of a tensor's blocks."""
    width, segment, bands, groups, strips = (
        kind[key] for key in ("width", "segment", "bands", "groups", "strips")
    )
    rows, segments = max(1, -(-len(data) // width)), -(-width // segment)
    matrix = np.frombuffer(bytes(data).ljust(rows * width, b"\0"), np.uint8).reshape(rows, width)
    padded = np.pad(matrix, ((0, 0), (0, segments * segment - width)))
    totals = padded.view("<u8").reshape(rows, segments, -1).sum(2).tolist()
    sums = [0] * (bands + groups * strips)
    for r, row in enumerate(totals):
        for s, total in enumerate(row):
            product = total * weight(2 * r) * weight(2 * s + 1)
            sums[r * bands // rows] += product
            sums[bands + r * groups // rows * strips + s * strips // segments] += product
    return [each % MODULUS for each in sums[: count_of(kind)]]


def read_sections(path):
    """Returns each weight file's section, which it finds by its place, and checks the CRCs."""
    text = path.read_bytes()
    assert text.startswith(b'{"version":2,"files":')
    at = text.index(b',"sections":[') + len(b',"sections":[')
    front, whole, sections = json.loads(text[:at] + b"]}"), json.loads(text), {}
    table = text[len(b'{"version":2,"files":') : text.index(b',"files_crc32":')]
    assert zlib.crc32(table) == front["files_crc32"]
    for (file, length, crc), parsed in zip(front["files"], whole["sections"], strict=True):
        assert zlib.crc32(own := text[at : at + length]) == crc
        assert json.loads(own) == parsed
        at += length + 1
        sums = [value for (value,) in struct.iter_unpack("<Q", base64.b64decode(parsed["sums"]))]
        tensors, first = {}, 0
        for name, number in zip(parsed["names"], parsed["kind"], strict=True):
            kind = parsed["kinds"][number]
            tensors[name] = kind, sums[first : (first := first + count_of(kind))]
        assert first == len(sums)
        sections[file] = Section(parsed["header"], tensors)
    return sections


def fields_of(section):
    """Returns a section as the JSON object that is stored."""
    kinds = [kind for kind, _ in section.tensors.values()]
    values = [value for _, sums in section.tensors.values() for value in sums]
    return {
        "header": section.header,
        "kinds": kinds,
        "names": list(section.tensors),
        "kind": list(range(len(kinds))),
        "sums": base64.b64encode(struct.pack(f"<{len(values)}Q", *values)).decode(),
    }


def write_sections(path, sections):
    """Writes a checksum file, given each weight file's JSON object."""
    texts = {file: json.dumps(fields).encode() for file, fields in sections.items()}
    table = json.dumps([[file, len(text), zlib.crc32(text)] for file, text in texts.items()])
    front = f'{{"version":2,"files":{table},"files_crc32":{zlib.crc32(table.encode())}'
    path.write_bytes(front.encode() + b',"sections":[' + b",".join(texts.values()) + b"]}")
