"""This module simulates any rank's state dict of a transformers model under FSDP2, without memory.

transformers builds the checkpoint's class on the meta device. As `fully_shard` does by default,
each parameter is then cut along its first dimension, and each buffer is left whole.
"""

import torch

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, printable
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.layouts.transformers.classes import CandidateClasses
from dcp_hf.layouts.transformers.layout import TransformersLayout
from dcp_hf.requirements import unusable
from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.simulated import RankCoordinates, check_whole_model, check_world
from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.pytorch import from_box


class SimulatedFSDP:
    """A `SimulatedFSDP` is a checkpoint's transformers model, sharded over `parallel.fsdp` ranks.

    If `parallel.dp` is larger, consecutive ranks shard each replica, as under HSDP. Its dtypes are
    those of the checkpoint after dequantization.
    """

    def __init__(self, catalog: Catalog, parallel: ParallelSizes) -> None:
        assert parallel.fsdp is not None
        check_whole_model(catalog)
        self._shards, self.world = parallel.fsdp, parallel.dp or parallel.fsdp
        check_world(self.world)
        if self.world % self._shards:
            raise Error(f"dp is {self.world}, but must be a multiple of fsdp: choose other sizes.")
        self.sizes = {"fsdp": self._shards, "dp": self.world}
        # FSDP2 has no pipeline stages.
        self.stages: list[range] = []

        classes = CandidateClasses(catalog)
        if (reference := classes.likeliest) is None:
            reason = unusable("transformers") or classes.failure or "it lacks this model_type"
            raise Error(
                "A plan for FSDP2 needs transformers to build the model, which it cannot "
                f"({printable(reason)}). Install a release that has this model."
            )
        self.layout = TransformersLayout(catalog, classes, [[name] for name in reference.tensors])
        self._parameters = reference.parameter_names()
        # Tied weights share one whole tensor, so that their shards share memory too.
        wholes: dict[object, torch.Tensor] = {}
        self._wholes: dict[str, torch.Tensor] = {}
        for name, built in reference.tensors.items():
            source = next(iter(reference.sources(name)), None)
            dtype = catalog.info(source).dtype if source else torch.bfloat16
            whole = torch.empty(built.shape, dtype=dtype, device="meta")
            self._wholes[name] = wholes.setdefault(built.untyped_storage(), whole)

    def coordinates(self, rank: int) -> RankCoordinates:
        """Returns the coordinates of a global rank."""
        return RankCoordinates(fsdp_rank=rank % self._shards)

    def items(self, rank: RankCoordinates) -> Items:
        """Returns the state dict that the model would give on a rank."""
        items = []
        for name, whole in self._wholes.items():
            start, shard = [0] * whole.dim(), whole
            if name in self._parameters and start:
                # As with `torch.chunk`, the last ranks' shards may be short or empty.
                rows = -(-len(whole) // self._shards)
                start[0] = min(len(whole), rank.fsdp_rank * rows)
                shard = whole[start[0] : start[0] + rows]
            local = from_box(name, shard, tuple(whole.shape), tuple(start))
            items.append(((name,), Resolved([local])))
        return items
