"""Plans on their way between ranks. They repeat themselves, and one rank receives them all."""

import pickle
import zlib
from typing import Any


def packed(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), 1)


def unpacked(content: bytes) -> Any:
    """Made by `packed` on a rank of this job, as in torch's object collectives. Never a file's."""
    return pickle.loads(zlib.decompress(content))
