"""The floor of a load is contiguous positioned reads of as many bytes into the same tensors.

This module also has bare reads and writes with direct I/O, which show what that can gain on a disk.
"""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

import numpy as np
import torch

_CHUNK = 16 << 20
_BLOCK, _HUGE_PAGE = 4096, 2 << 20
_WRITERS = 4


def floors(reads):
    """Returns variants of the bare read, by name. A case's floor is the fastest of them.

    `reads` holds (file, position, tensor). They are cut up here, outside the timed part.
    """
    chunks = _chunks(reads, _CHUNK)
    return {
        f"floor ({threads} threads, {'no ' * exact}read-ahead)": partial(
            _read, chunks, [_read_chunk] * threads, exact=exact
        )
        for threads in _thread_counts()
        for exact in (False, True)
    }


def direct_floors(reads):
    """Returns bare reads with direct I/O, which are shown beside a cold case's floor.

    One kind goes through a huge page for each thread. The other goes straight into the tensors'
    aligned blocks, from the nearest aligned positions: it shows the most that a load could gain if
    tensors were aligned as their files are. There are none if the file system has no direct I/O.
    """
    if not _has_direct_io(reads[0][0].parent):
        return {}
    small, large = _chunks(reads, _HUGE_PAGE - _BLOCK), _chunks(reads, _CHUNK)
    contenders = {}
    for threads in _thread_counts():
        buffered = [partial(_read_through, _huge_page()) for _ in range(threads)]
        contenders[f"direct I/O and a copy ({threads} threads)"] = partial(
            _read, small, buffered, os.O_DIRECT
        )
        contenders[f"direct I/O in place ({threads} threads)"] = partial(
            _read, large, [_read_aligned] * threads, os.O_DIRECT
        )
    return contenders


def direct_write_floors(tensors, path):
    """Returns bare, synced writes of the tensors' whole blocks with direct I/O, in both ways."""
    if not _has_direct_io(path.parent):
        return {}
    memories = [_bytes_of(tensor) for tensor in tensors]
    aligned = [memory[-memory.ctypes.data % _BLOCK :] for memory in memories]
    buffers = [_huge_page() for _ in range(_WRITERS)]
    return {
        "direct I/O and a copy": partial(_write, memories, path, buffers),
        "direct I/O in place": partial(_write, aligned, path, [None] * _WRITERS),
    }


def _has_direct_io(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        return False
    return True


def _bytes_of(tensor):
    return tensor.detach().view(-1).view(torch.uint8).numpy()


def _thread_counts():
    cores = len(os.sched_getaffinity(0))
    return cores, 4 * cores


def _chunks(reads, size):
    return [
        (file, position + at, memory[at : at + size])
        for file, position, tensor in sorted(reads, key=lambda read: read[:2])
        for memory in [_bytes_of(tensor)]
        for at in range(0, len(memory), size)
    ]


def _huge_page():
    mapping = mmap.mmap(-1, 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:_HUGE_PAGE]


def _read_chunk(descriptor, position, memory):
    assert os.preadv(descriptor, [memory], position) == len(memory)


def _read_through(buffer, descriptor, position, memory):
    skipped = position % _BLOCK
    end = skipped + len(memory)
    assert os.preadv(descriptor, [buffer[: end + -end % _BLOCK]], position - skipped) >= end
    ctypes.memmove(memory.ctypes.data, buffer.ctypes.data + skipped, len(memory))


def _read_aligned(descriptor, position, memory):
    blocks = memory[-memory.ctypes.data % _BLOCK :]
    _read_chunk(descriptor, position - position % _BLOCK, blocks[: len(blocks) // _BLOCK * _BLOCK])


def _read(chunks, readers, flags=0, *, exact=False):
    """Reads the chunks, with a thread for each of `readers`."""
    files = {chunk[0] for chunk in chunks}
    descriptors = {file: os.open(file, os.O_RDONLY | flags) for file in files}
    for descriptor in descriptors.values() if exact else ():
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    pending = iter(chunks)

    def work(read):
        for file, position, memory in pending:
            read(descriptors[file], position, memory)

    with ThreadPoolExecutor(len(readers)) as pool:
        for worker in [pool.submit(work, read) for read in readers]:
            worker.result()
    for descriptor in descriptors.values():
        os.close(descriptor)


def _write(memories, path, buffers):
    """Writes a new file directly, with a thread for each buffer. None stands for no copy."""
    whole = [memory[: len(memory) // _BLOCK * _BLOCK] for memory in memories]
    chunks = [
        each[at : at + _HUGE_PAGE] for each in whole for at in range(0, len(each), _HUGE_PAGE)
    ]
    *positions, size = accumulate(map(len, chunks), initial=0)
    pending = zip(positions, chunks, strict=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o644)
    os.posix_fallocate(descriptor, 0, size)

    def work(buffer):
        for position, chunk in pending:
            if buffer is not None:
                ctypes.memmove(buffer.ctypes.data, chunk.ctypes.data, len(chunk))
            data = chunk if buffer is None else buffer[: len(chunk)]
            assert os.pwrite(descriptor, data, position) == len(chunk)

    with ThreadPoolExecutor(len(buffers)) as pool:
        list(pool.map(work, buffers))
    os.fsync(descriptor)
    os.close(descriptor)
