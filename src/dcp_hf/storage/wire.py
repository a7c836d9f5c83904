"""This module compresses plans for their way between ranks.

Plans are very repetitive, and the coordinator receives one from every rank.
"""

import pickle
import zlib
from typing import Any


def packed(value: object) -> bytes:
    """Returns the value pickled and compressed."""
    return zlib.compress(pickle.dumps(value), 1)


def unpacked(content: bytes) -> Any:
    """Returns the value that was given to `packed`.

    Unpickling can run code. So the content must come from a rank of this job, as it does in torch's
    object collectives, and never from a file.
    """
    return pickle.loads(zlib.decompress(content))
