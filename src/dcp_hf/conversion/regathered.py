"""Another stack's files, seen as the Hugging Face checkpoint that they stand for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import FLOATS, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of, mtp
from dcp_hf.pieces import Piece, Shape, Stored, View, Window, meet, tiles
from dcp_hf.planners.dtypes import commonest_float
from dcp_hf.planners.rank_plan import Tie
from dcp_hf.quant.decoded import Decoded
from dcp_hf.storage.blocks import Block, blocks_of
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.header import Chunk
from dcp_hf.storage.remote.path import AnyPath
from dcp_hf.storage.ties import check_ties
from dcp_hf.storage.transfer import Transfer

_HEADS = ("lm_head.weight", "output_layer.weight")
_UNTIED = (
    "The source's config.json ties the head, but the files have one of their own, which would be "
    "lost. Set tie_word_embeddings to false there:"
)


class Patch(NamedTuple):
    """Part of a Hugging Face tensor. The window's buffer, `chunk`, has it plus `shift`."""

    chunk: Chunk
    window: Window
    shift: float
    # What the stack calls the tensor that holds it.
    holder: str


class Patchwork:
    """Collects the patches of each tensor. Of replicas, the first is kept."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}
        self.patches: defaultdict[str, dict[View, Patch]] = defaultdict(dict)
        # Those that the stack's head holds, even if they pass for replicas of the embedding's.
        self.heads: defaultdict[str, dict[View, Patch]] = defaultdict(dict)

    def add(
        self, chunk: Chunk, pieces: Iterable[Piece], shift: float = 0.0, holder: str = ""
    ) -> None:
        """The pieces' buffer is the chunk's elements."""
        for source, window in pieces:
            if source:
                self.shapes[source.name] = source.shape
                (first,), axes, _ = window.flat(source.shape)
                view = View(first, tuple((axis.size, axis.step) for axis in axes)).merged()
                patch = Patch(chunk, window, shift, holder)
                self.patches[source.name].setdefault(view, patch)
                if holder.endswith(_HEADS):
                    self.heads[source.name].setdefault(view, patch)

    def check(self, where: object) -> None:
        if partial := [name for name in self.shapes if not self._settle(name)]:
            raise Error(listing(f"The files in {where} do not add up to these tensors:", partial))

    def _settle(self, name: str) -> bool:
        """A tied head may be cut otherwise than the embedding. Either is then the whole."""
        patches, whole = self.patches[name], View(0, ((math.prod(self.shapes[name]), 1),))
        if tiles(patches, whole):
            return True
        for holder in dict.fromkeys(patch.holder for patch in patches.values() if patch.holder):
            own = {view: patch for view, patch in patches.items() if patch.holder == holder}
            if tiles(own, whole):
                self.patches[name] = own
                return True
        return False


class Regathered(Checkpoint):
    """`original` supplies side files and the optional parts that the stack leaves out, if given.

    `dtypes` are those of tensors that the stack has widened.
    """

    def __init__(
        self,
        files: Checkpoint,
        config: Mapping[str, Any],
        patchwork: Patchwork,
        original: Checkpoint | None = None,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> None:
        super().__init__("")
        patchwork.check(files.folder)
        self.source, self.config = files.source, config
        self._files, self._original, self._dtypes = files, original, dtypes or {}
        self._shapes = dict(patchwork.shapes)
        self._patches = {name: list(each.values()) for name, each in patchwork.patches.items()}
        self.names = dict.fromkeys(self._patches, ())
        # Set if the original is quantised and the files are not: what they hold, and all else then.
        self.dequantised: torch.dtype | None = None
        self._complete()

    @property
    def version(self) -> str:
        return ""

    @cached_property
    def stamp(self) -> object:
        return None

    @property
    def interrupted(self) -> bool:
        return False

    def side_folder(self) -> AnyPath:
        return (self._original or self._files).side_folder()

    def side_config(self, file: str) -> Mapping[str, Any]:
        return (self._original or self._files).side_config(file)

    def expect(self, names: Iterable[str]) -> None:
        if self._original:
            self._original.expect(name for name in names if name not in self._patches)

    def info(self, name: str) -> TensorInfo:
        if name not in self._patches and self._original:
            return self._original.info(name)
        return TensorInfo(self._shapes[name], self._dtypes.get(name) or self.chunks(name)[0].dtype)

    def chunks(self, name: str) -> list[Chunk]:
        """Those that hold any of it. Only `blocks` knows how."""
        if name not in self._patches and self._original:
            return self._original.chunks(name)
        return [patch.chunk for patch in self._patches[name]]

    def transposed(self, name: str) -> bool:
        last = len(self._shapes.get(name, ())) - 1
        axes = (axis for patch in self._patches.get(name, ())[:1] for axis in patch.window.axes)
        return any(axis.stride == 1 and axis.dim < last for axis in axes)

    def blocks(
        self, name: str, window: Window, tensor: torch.Tensor, shift: float
    ) -> Iterator[Block]:
        if name not in self._patches and self._original:
            yield from self._original.blocks(name, window, tensor, shift)
        for chunk, held, own, _ in self._patches.get(name, ()):
            for part in meet(held, window):
                flat = chunk._replace(shape=(math.prod(chunk.shape),))
                yield from blocks_of(name, [flat], part, tensor, shift - own)

    def compare_heads(self, patchwork: Patchwork, budget: int) -> None:
        """Files that keep a tied head beside the embedding do not say that their model tied it."""
        for name, held in patchwork.heads.items():
            patches, shape = list(held.values()), self._shapes[name]
            if patches == self._patches[name] or not tiles(held, View(0, ((math.prod(shape), 1),))):
                continue
            label = f"the files' {patches[0].holder}"
            self._patches[label], self._shapes[label] = patches, shape
            tie = Tie(Stored(name, shape), Stored(label, shape), range(shape[0]), _UNTIED)
            check_ties(Decoded(self), Transfer(self, budget // 2), [tie], budget)
            del self._patches[label], self._shapes[label]

    def _offered(self) -> Iterable[str]:
        """The original's tensors, without the codes and scales of weights that the files hold."""
        if self._original is None:
            return ()
        decoded = Decoded(self._original)
        held = {name: self.info(name) for name in decoded.encoded if name in self._patches}
        plain = {name: info for name, info in held.items() if info.dtype in FLOATS}
        self.dequantised = commonest_float(plain.values())
        replaced = {each for name in plain for each in decoded.encoded[name].values()}
        replaced |= decoded.extras if plain else set()
        return [name for name in self._original.names if name not in replaced]

    def _complete(self) -> None:
        """Adds what repeats the embedding and head, and whole optional parts. Nothing may lack."""
        architecture, names = architecture_of(Decoded(self)), dict(self.names)
        assert architecture is not None
        part_of, naming = architecture.optional_part, architecture.mtp
        begun = {part_of(name) for name in names} | {None}
        predicts = any(map(naming.holds, names))
        layers = range(architecture.sizes.mtp_layers if predicts and not self._original else 0)
        wanted = [name for layer in layers for name in naming.copies_in(layer)]
        lacking = []
        for name in (*wanted, *self._offered()):
            if name in names:
                continue
            tied = architecture.tied and name == architecture.name("head")
            first = architecture.name("embedding") if tied else naming.original(name)
            if first in self._patches:
                self._patches[name], self._shapes[name] = self._patches[first], self._shapes[first]
            elif part_of(name) in begun:
                lacking.append(name)
            names[name] = ()
        self.names = names
        if not any(map(naming.holds, names)):
            self.config = mtp.with_count(self.config, 0)
        complete = architecture_of(Decoded(self))
        assert complete is not None
        if lacking := lacking or list(islice(complete.absent(), 100)):
            heading = (
                f"The files in {self._files.folder} do not keep these weights. Towers can be taken "
                "from a source; anything else cannot be converted back:"
            )
            raise Error(listing(heading, lacking))
