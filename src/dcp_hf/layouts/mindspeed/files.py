"""This module declares the checkpoint that MindSpeed's `--load` reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from dcp_hf.catalog import TensorInfo
from dcp_hf.layouts.framework import FileEntries, Framework, FrameworkFile
from dcp_hf.layouts.megatron.torch_dist.files import RELEASE, STATE, TRACKER
from dcp_hf.layouts.mindspeed.options import MindSpeedOptions
from dcp_hf.layouts.mindspeed.tensors import MindSpeedRank
from dcp_hf.layouts.rank import RankCoordinates
from dcp_hf.storage.distcp.skeleton import TensorPlaceholder, frame_of


class MindSpeed(Framework):
    """This framework has a file for each rank, which is what `torch.save` makes of its dict."""

    name, options_class, commit_marker = "mindspeed", MindSpeedOptions, TRACKER
    # Without a tracker, Megatron would start from random weights. With this content it fails.
    marker_placeholder = b"A conversion is replacing this checkpoint.\n"
    options: MindSpeedOptions

    def files(self) -> Sequence[FrameworkFile]:
        return [
            FrameworkFile(
                f"{RELEASE}/{name}", partial(self._tensors, coordinates), self._file_format
            )
            for name, coordinates in rank_files(self.options)
        ]

    def documents(self) -> dict[str, bytes]:
        return {TRACKER: RELEASE.encode()}

    def omits(self, name: str) -> bool:
        part = self.source.architecture.optional_part(name)
        return part == name or (part == "MTP" and not self.options.mtp)

    def _tensors(self, coordinates: RankCoordinates) -> FileEntries:
        rank = MindSpeedRank(self.source.architecture, self.options, coordinates)
        return {name: self.source.entry(expr) for name, expr in rank.tensors.items()}

    def _file_format(self, tensors: Mapping[str, TensorInfo]) -> Iterator[bytes | str]:
        """Yields the `torch.save` archive of a rank's dict, with an entry for each virtual
        stage.
        """
        vpp = self.options.vpp
        state: dict[str, Any] = defaultdict(dict)
        for label, info in tensors.items():
            chunk, _, name = label.partition(".") if vpp > 1 else ("model", "", label)
            state[chunk][name] = TensorPlaceholder(label, info)
        chunks = [f"model{n}" for n in range(vpp)] if vpp > 1 else ["model"]
        return frame_of(STATE | {chunk: state[chunk] for chunk in chunks})


def rank_files(options: MindSpeedOptions) -> Iterator[tuple[str, RankCoordinates]]:
    """Yields each rank's file name within an iteration's folder, and its coordinates."""
    for coordinates in map(
        RankCoordinates._make, product(*map(range, (options.tp, options.pp, options.ep, 1)))
    ):
        stage = f"_{coordinates.pp_rank:03}" * (options.pp > 1)
        experts = f"_{coordinates.ep_rank:03}" * (options.ep > 1)
        yield f"mp_rank_{coordinates.tp_rank:02}{stage}{experts}/model_optim_rng.pt", coordinates
