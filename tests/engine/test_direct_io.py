"""Cold files are read without the page cache, exactly, and only where nobody else would use it."""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import time

import pytest
import torch
from safetensors.torch import save_file

from dcp_hf import Error
from dcp_hf.engine import direct_io, extents, scatter
from dcp_hf.engine.read import TensorReader
from dcp_hf.pieces import Stored, Window
from dcp_hf.storage import mounts
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import LocalPath, in_page_cache
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors
from tests.support.algebra import read_box
from tests.support.loading import assert_same, blanks, load, refusal

ROWS, COLUMNS = 1000, 2001


class Disk:
    """A `Disk` has one cold file, and records the size of each direct read of it."""

    def __init__(self, path, monkeypatch):
        generator = torch.Generator().manual_seed(0)
        self.path, self.direct_reads, self.before_read = path, [], lambda: None
        self.tensors = {
            "bias": torch.randn(7, generator=generator),
            "w": torch.randn(ROWS, COLUMNS, generator=generator),
        }
        save_file(self.tensors, path)
        os.utime(path, (0, 0))
        self.evict()
        real = os.preadv

        def preadv(descriptor, buffers, *arguments):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
                self.direct_reads.append(len(buffers[0]))
                self.before_read()
            return real(descriptor, buffers, *arguments)

        monkeypatch.setattr(os, "preadv", preadv)

    def evict(self):
        with self.path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read(self, rows, columns=slice(0, COLUMNS), ranks=1, budget=2**28, dtype=torch.float32):
        """Reads a box and checks it, with all around it. Returns whether any read was direct."""
        self.direct_reads.clear()
        canvas = torch.full((ROWS, COLUMNS), 113, dtype=dtype)
        expected, local = canvas.clone(), canvas[rows, columns]
        expected[rows, columns] = self.tensors["w"][rows, columns]
        (window,) = Window.box((rows.start, columns.start), local.shape, local.stride())
        (piece,) = Stored("w", (ROWS, COLUMNS)).pieces(window)
        reader = TensorReader(Checkpoint(self.path), budget, ranks)
        reader.fill([Copy(*piece)], LocalTensors.wrapping(local))
        assert torch.equal(canvas, expected)
        return bool(self.direct_reads)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    if mounts.magic_number(tmp_path) not in (mounts.EXT4, mounts.XFS):
        pytest.skip("the temporary folder is not on ext4 or XFS")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(extents, "MIN_LOAD_BYTES", 1)
    monkeypatch.setattr(direct_io, "_MIN_RATE", 0)
    return Disk(tmp_path / "model.safetensors", monkeypatch)


def test_a_cold_load_reads_directly_up_to_the_files_unaligned_end(disk):
    state = blanks(disk.tensors)
    report = load(state, disk.path)

    assert_same(state, disk.tensors)
    assert disk.path.stat().st_size % 512
    assert sum(disk.direct_reads) >= disk.tensors["w"].nbytes
    assert report.bytes_moved == report.bytes_needed
    assert report.requests == len(disk.direct_reads) + 1


@pytest.mark.parametrize("seed", range(12))
def test_any_box_is_read_directly_as_torch_would_index_it(disk, monkeypatch, seed):
    monkeypatch.setattr(extents, "MIN_RUN", 1)
    monkeypatch.setattr(scatter, "MIN_RUN", 1)
    draw = random.Random(seed)
    rows = slice(*sorted(draw.sample(range(ROWS + 1), 2)))
    columns = slice(*sorted(draw.sample(range(COLUMNS + 1), 2))) if seed % 2 else slice(0, COLUMNS)
    # The header's page is cached before the file is probed.
    rows = slice(rows.start + 1, rows.stop + 1) if rows.start == 0 else rows
    assert disk.read(rows, columns, dtype=draw.choice([torch.float32, torch.float64]))


def test_the_second_load_of_a_file_fills_the_page_cache(disk):
    assert disk.read(slice(0, ROWS))
    with disk.path.open("rb") as file:
        # This waits for the page that the load has asked the kernel to cache.
        deadline = time.monotonic() + 10
        while not is_cached(file, 1 / 3) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not is_cached(file, 0.8)
        assert not disk.read(slice(0, ROWS))
        assert is_cached(file, 0.9)


def is_cached(file, fraction):
    """Asks mincore(2), which unlike a read starts none, about the pages around a place."""
    with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapping:
        pages = ctypes.create_string_buffer(len(mapping) // mmap.PAGESIZE + 1)
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapping)), pages) == 0
    at = int(fraction * len(pages))
    return any(page & 1 for page in pages.raw[at - 2 : at + 3])


@pytest.mark.parametrize(
    ("ranks", "on_host", "direct"),
    [(4, None, True), (8, None, False), (64, "4", True), (64, "8", False), (8, "many", False)],
)
def test_replicas_on_a_host_share_the_page_cache(disk, monkeypatch, ranks, on_host, direct):
    if on_host:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", on_host)
    assert disk.read(slice(250, 500), ranks=ranks) == direct


def test_column_shards_share_the_page_cache(disk):
    assert not disk.read(slice(0, ROWS), slice(0, 1000), ranks=2)


def test_a_probe_does_not_take_its_own_read_for_a_cached_page(disk):
    file = LocalPath(disk.path).current_version()
    positions = range(0, file.size, 2 * mmap.PAGESIZE)
    assert not any(in_page_cache(file, position) for position in positions)
    disk.path.read_bytes()
    assert all(in_page_cache(file, position) for position in positions)


def test_a_cached_file_is_not_read_from_the_disk(disk):
    disk.path.read_bytes()
    assert not disk.read(slice(0, ROWS))


def test_a_small_budget_leaves_no_room_for_direct_reads(disk):
    assert not disk.read(slice(0, ROWS), budget=8 << 20)


def test_other_file_systems_are_read_through_the_page_cache(disk, monkeypatch):
    monkeypatch.setattr(mounts, "magic_number", lambda path: mounts.FUSE)
    assert not disk.read(slice(0, ROWS))


def test_a_slow_disk_is_left_to_the_page_cache(disk, monkeypatch):
    monkeypatch.setattr(direct_io, "_MIN_RATE", 1e9)
    monkeypatch.setattr(direct_io, "_TRIAL_SECONDS", 0.01)
    monkeypatch.setattr(extents, "_MIN_BATCH_BYTES", 1 << 19)
    disk.before_read = lambda: time.sleep(0.02)

    assert disk.read(slice(0, ROWS))
    assert sum(disk.direct_reads) < 0.6 * disk.tensors["w"].nbytes


def fail(code):
    raise OSError(code, os.strerror(code))


def test_a_refused_direct_read_is_made_through_the_page_cache(disk):
    disk.before_read = lambda: fail(errno.EINVAL)
    assert disk.read(slice(0, ROWS))


def test_a_disk_error_in_a_direct_read_names_the_file(disk):
    disk.before_read = lambda: fail(errno.EIO)
    message = refusal(blanks(disk.tensors), disk.path)
    assert "model.safetensors cannot be read (Input/output error)" in message


@pytest.mark.parametrize("size", [0, 5000, 2 << 20, 7_000_001])
def test_a_file_cut_short_during_direct_reads_is_an_error(disk, size):
    disk.before_read = lambda: os.truncate(disk.path, size)
    assert "model.safetensors changed while" in refusal(blanks(disk.tensors), disk.path)
    assert disk.direct_reads


def test_a_file_overwritten_during_direct_reads_is_an_error(disk):
    def overwrite():
        with disk.path.open("r+b") as file:
            file.seek(5_000_000)
            file.write(b"other bytes")

    disk.before_read = overwrite
    assert "model.safetensors changed while" in refusal(blanks(disk.tensors), disk.path)


def test_a_cold_file_replaced_after_its_header_was_read_is_an_error(disk, tmp_path):
    checkpoint, local = Checkpoint(disk.path), torch.empty(ROWS, COLUMNS)
    checkpoint.info("w")
    save_file({name: -tensor for name, tensor in disk.tensors.items()}, tmp_path / "new")
    (tmp_path / "new").replace(disk.path)
    disk.evict()

    with pytest.raises(Error, match=r"model\.safetensors changed while"):
        read_box(checkpoint, (0, 0), local)
