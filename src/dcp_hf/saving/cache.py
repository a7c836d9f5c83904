"""The plans of a process's last few saves. A training loop makes a new writer for each."""

import threading
from typing import Generic, TypeVar

_Plan = TypeVar("_Plan")

# Enough for an actor, a critic and their averages. None holds a tensor.
_KEPT = 4


class Recent(Generic[_Plan]):
    """Keys are compared, and need no hash. Async saves may overlap."""

    def __init__(self) -> None:
        self._entries: list[tuple[object, _Plan]] = []
        self._lock = threading.Lock()

    def find(self, key: object) -> _Plan | None:
        with self._lock:
            return next((plan for each, plan in self._entries if each == key), None)

    def keep(self, key: object, plan: _Plan) -> None:
        with self._lock:
            self._entries = [(key, plan), *(each for each in self._entries if each[0] != key)][
                :_KEPT
            ]

    def clear(self) -> None:
        self._entries = []
