"""This module provides a small cache for what one save works out and the next can reuse."""

import threading
from typing import Generic, TypeVar

_Value = TypeVar("_Value")

# This is enough for an actor and a critic, each with its master weights and two moments.
_MAX_ENTRIES = 8


class RecentCache(Generic[_Value]):
    """A `RecentCache` holds the values that were stored last. None of them may hold a tensor.

    Keys are compared for equality and need not be hashable. The cache is thread-safe, because async
    saves may overlap.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[object, _Value]] = []
        self._lock = threading.Lock()

    def get(self, key: object) -> _Value | None:
        with self._lock:
            return next((value for known, value in self._entries if known == key), None)

    def put(self, key: object, value: _Value) -> None:
        with self._lock:
            others = [entry for entry in self._entries if entry[0] != key]
            self._entries = [(key, value), *others][:_MAX_ENTRIES]

    def clear(self) -> None:
        self._entries = []
