"""The floor of a load is contiguous positioned reads of as many bytes into the same tensors."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

_CHUNK = 16 << 20


def floors(reads):
    """Returns variants of the bare read, by name. A case's floor is the fastest of them.

    `reads` holds (file, position, tensor). They are cut up here, outside the timed part.
    """
    chunks = [
        (file, position + at, memory[at : at + _CHUNK])
        for file, position, tensor in sorted(reads, key=lambda read: read[:2])
        for memory in [memoryview(tensor.detach().view(-1).view(torch.uint8).numpy())]
        for at in range(0, len(memory), _CHUNK)
    ]
    cores = len(os.sched_getaffinity(0))
    return {
        f"floor ({threads} threads, {'no ' * exact}read-ahead)": (
            lambda threads=threads, exact=exact: _read(chunks, threads, exact)
        )
        for threads in (cores, 4 * cores)
        for exact in (False, True)
    }


def _read(chunks, threads, exact):
    descriptors = {file: os.open(file, os.O_RDONLY) for file in {chunk[0] for chunk in chunks}}
    for descriptor in descriptors.values() if exact else ():
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    pending = iter(chunks)

    def work():
        for file, position, memory in pending:
            assert os.preadv(descriptors[file], [memory], position) == len(memory)

    with ThreadPoolExecutor(threads) as pool:
        for worker in [pool.submit(work) for _ in range(threads)]:
            worker.result()
    for descriptor in descriptors.values():
        os.close(descriptor)
