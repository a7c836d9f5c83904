"""This module compresses plans for their way between ranks.

Plans are very repetitive, and the coordinator receives one from every rank.
"""

import pickle
from itertools import repeat
from typing import Any, TypeVar

from zlib_ng import zlib_ng

_Row = TypeVar("_Row", bound=tuple[Any, ...])


class Table(list[_Row]):
    """A `Table` is a list of named tuples of one type, and is pickled as a tuple for each field.

    Pickling them one by one would call Python code for each, and take ten times as long.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return (_from_columns, (type(self[0]), *zip(*self, strict=True))) if self else (Table, ())


def _from_columns(row_type: type[_Row], *columns: tuple[Any, ...]) -> Table[_Row]:
    return Table(map(tuple.__new__, repeat(row_type), zip(*columns, strict=True)))


def packed(value: object) -> bytes:
    """Returns the value pickled and compressed."""
    return zlib_ng.compress(pickle.dumps(value), 1)


def unpacked(content: bytes) -> Any:
    """Returns the value that was given to `packed`.

    Unpickling can run code. So the content must come from a rank of this job, as it does in torch's
    object collectives, and never from a file.
    """
    return pickle.loads(zlib_ng.decompress(content))
