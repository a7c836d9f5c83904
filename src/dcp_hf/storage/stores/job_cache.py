"""This module lets one rank fetch a small value for all, through the job's key-value store.

No collective is involved. Whichever rank first wants a value claims its key, fetches the value and
publishes it, and ranks that want it meanwhile poll for it. So no rank waits for one that never
asks, as with `no_dist=True` or a subgroup. Without a process group, only threads share.
"""

import hashlib
import struct
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from os import register_at_fork, urandom
from typing import Any, NamedTuple

import torch.distributed as dist

# A `TCPStore` drops a client that sends it a value of over 8 MiB.
_MAX_BYTES = 4 << 20
_POLL_SECONDS = (0.002, 0.25)
# A record starts with its kind, the value's version, when it expires, and who wrote it.
_HEAD = struct.Struct("<BQd8s")
_CLAIM, _VALUE, _TOO_LARGE = range(3)

# A forked child shares this store's socket with its parent, and so must not use it.
_inherited: object = None


class CachedValue(NamedTuple):
    """A `CachedValue` is a value with its version and the seconds until it expires."""

    value: bytes
    version: int
    seconds_left: float


class JobCache:
    """A `JobCache` is shared by all threads and all ranks with the same `scope`."""

    def __init__(self, scope: str) -> None:
        self._scope, self._private = scope, dist.HashStore()  # type: ignore[attr-defined]
        self._locks: dict[str, threading.Lock] = {}

    def get(
        self,
        key: str,
        fetch: Callable[[], tuple[bytes, float]],
        *,
        timeout: float,
        version: int = 0,
    ) -> CachedValue:
        """Returns the value that some rank has fetched, or else fetches it.

        Args:
            key: The name of the value.
            fetch: Returns the value, and for how many seconds others may use it.
            timeout: How long others wait for this rank's `fetch` before one of them takes over.
            version: The least version that will do. To replace a value, pass its version plus one.
        """
        name = "dcp_hf/" + hashlib.sha256(f"{self._scope} {key}".encode()).hexdigest()
        with self._locks.setdefault(key, threading.Lock()):
            if (store := _default_store()) is not None:
                # The rank that hosts the store may have ended, and some stores cannot compare.
                with suppress(_StoreFailed):
                    return _get(store, name, fetch, timeout, version)
            return _get(self._private, name, fetch, timeout, version)


class _StoreFailed(Exception):
    """`_StoreFailed` means that the process group's key-value store cannot be used."""


def _get(
    store: Any, key: str, fetch: Callable[[], tuple[bytes, float]], timeout: float, version: int
) -> CachedValue:
    """Waits for a key's value in `store`, or claims the key and publishes what `fetch` returns."""

    def swap(old: bytes, new: bytes) -> bytes:
        try:
            return bytes(store.compare_set(key, old, new))
        except RuntimeError as cause:
            raise _StoreFailed from cause

    (pause, longest), stale, writer = _POLL_SECONDS, b"", urandom(8)
    while True:
        claim = _HEAD.pack(_CLAIM, version, time.time() + timeout, writer)
        if (record := swap(stale, claim)) == claim:
            break
        kind, stored_version, expires, _ = _HEAD.unpack_from(record)
        left, stale = expires - time.time(), b""
        if left <= 0 or (kind != _CLAIM and stored_version < version):
            stale, version = record, max(version, stored_version)
        elif kind == _VALUE:
            return CachedValue(zlib.decompress(record[_HEAD.size :]), stored_version, left)
        elif kind == _TOO_LARGE:
            value, seconds = fetch()
            return CachedValue(value, stored_version, seconds)
        else:
            time.sleep(pause)
            pause = min(longest, 1.5 * pause)

    try:
        value, seconds = fetch()
    except BaseException:
        # An expired claim lets another rank take over at once.
        with suppress(_StoreFailed):
            swap(claim, _HEAD.pack(_CLAIM, version, 0, writer))
        raise
    packed = zlib.compress(value, 1)
    kind, packed = (_VALUE, packed) if len(packed) <= _MAX_BYTES else (_TOO_LARGE, b"")
    record = _HEAD.pack(kind, version, time.time() + seconds, writer) + packed
    # A late value replaces the claim of a rank that has taken over. Otherwise, if every fetch
    # outlasted `timeout`, none would be published, and the ranks would fetch one after another.
    with suppress(_StoreFailed):
        if (present := swap(claim, record))[0] == _CLAIM:
            swap(present, record)
    return CachedValue(value, version, seconds)


def _default_store() -> Any:
    if not dist.is_initialized():
        return None
    store = dist.distributed_c10d._get_default_store()
    return None if store is _inherited else store


def _after_fork() -> None:
    global _inherited
    _inherited = _default_store() or _inherited


register_at_fork(after_in_child=_after_fork)
