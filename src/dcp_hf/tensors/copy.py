"""This module defines `Copy`, the unit of every plan that moves tensor data."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dcp_hf.catalog import Catalog
from dcp_hf.pieces import Stored, Window
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.encoding import QuantFormat
from dcp_hf.quant.weights import QuantizedWeight


class Copy(NamedTuple):
    """A `Copy` ties a window of a stored tensor, element by element, to a local tensor.

    It has no direction: a load fills the local tensor from the stored one, and a save does the
    reverse. It names the local tensor by its number in a `LocalTensors` and holds no memory, so a
    plan that is made of copies can be cached, pickled and compared.
    """

    # None stands for padding, which a load fills with zeros.
    stored: Stored | None
    # In a save, this is a window onto the flattened stored tensor.
    window: Window
    tensor: int = 0
    # The number of the buffer, among those that `LocalTensor.read` returns.
    slot: int = 0
    # This is added to the values on their way, as between a zero-centered norm and a plain one.
    shift: float = 0.0
    # Set in a load if `stored` is quantized, so that its values have to be decoded.
    weight: QuantizedWeight | None = None
    # Set in a save if the local tensor holds FP8 scales: the form in which they are to be stored.
    scales: QuantFormat | None = None

    def decoding(self, catalog: DequantizedCatalog) -> "Copy":
        """Returns the copy with `weight` set, if `catalog` decodes it. This may read a header."""
        weight = self.stored and catalog.quantized(self.stored.name)
        return self._replace(weight=weight) if weight else self


def stored_sizes(stored: Catalog, copies: Iterable[Copy]) -> Iterator[int]:
    """Yields the number of stored bytes that each copy of a load needs. Padding needs none."""
    for copy in copies:
        if copy.weight:
            yield copy.weight.stored_size(copy.window.bounds)
        elif copy.stored:
            yield copy.window.numel * stored.info(copy.stored.name).dtype.itemsize
