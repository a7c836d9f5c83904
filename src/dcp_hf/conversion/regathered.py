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
from dcp_hf.families import architecture_of, mtp, nesting
from dcp_hf.pieces import Expr, Piece, Shape, Stored, View, Window, meet, tiles
from dcp_hf.planners.dtypes import commonest_float
from dcp_hf.planners.rank_plan import Tie
from dcp_hf.planners.vocabulary import rows_in_use, rows_to_keep
from dcp_hf.quant.decoded import Decoded
from dcp_hf.storage.blocks import Block, blocks_of
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.header import Chunk
from dcp_hf.storage.mtp_copies import own_copies
from dcp_hf.storage.remote.path import AnyPath
from dcp_hf.storage.saving.samples import summarize_rows
from dcp_hf.storage.ties import check_ties
from dcp_hf.storage.tiling import read_tiles
from dcp_hf.storage.tokenizer import tokenizer_size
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
        # The source's config with the settings that the files record, if they record any.
        self.config: Mapping[str, Any] | None = None
        self.shapes: dict[str, Shape] = {}
        self.patches: defaultdict[str, dict[View, Patch]] = defaultdict(dict)
        # Those that the stack's head holds, even if they pass for replicas of the embedding's.
        self.heads: defaultdict[str, dict[View, Patch]] = defaultdict(dict)
        # The rows beyond vocab_size of the embedding and head, by where each patch starts in them.
        self.extra: defaultdict[str, dict[Shape, Patch]] = defaultdict(dict)

    def add(
        self,
        chunk: Chunk,
        pieces: Iterable[Piece],
        shift: float = 0.0,
        holder: str = "",
        expr: Expr | None = None,
    ) -> None:
        """Adds pieces whose buffer is the chunk's elements.

        If `expr` is what they are pieces of, its padding is kept too, since tokens may use it.
        """
        for source, window in pieces:
            if source is None and expr:
                patch = Patch(chunk, window, shift, holder)
                self.extra[next(expr.sources()).name].setdefault(window.start, patch)
            elif source:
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

    def side_bytes(self, file: str) -> bytes | None:
        return (self._original or self._files).side_bytes(file)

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

    def keep_added_tokens(self, patchwork: Patchwork, budget: int) -> None:
        """Grows the vocabulary by the rows beyond `vocab_size` that tokens use, as a save does."""
        summaries, rows = [], {}
        for name, held in patchwork.extra.items():
            first, *row = self._shapes[name]
            count = 1 + max(patch.window.last(0) for patch in held.values())
            rows[name], label = range(first, first + count), f"the padding of {name}"
            if row:
                self._patches[label], self._shapes[label] = list(held.values()), (count, *row)
                padding, numel = Stored(label, (count, *row)), count * math.prod(row)
                transfer = Transfer(self, budget // 2)
                (values,) = read_tiles(transfer, padding, torch.float32, range(numel), numel)
                summaries.append(summarize_rows(name, rows[name], values.view(count, -1)))
                del self._patches[label], self._shapes[label]
        if not rows:
            return
        most = min(each.stop for each in rows.values())
        kept = rows_to_keep(most, rows_in_use(summaries), [tokenizer_size(self.side_bytes)])
        for name in (name for name in rows if kept > rows[name].start):
            patches, extra = self._patches[name], patchwork.extra[name].values()
            patches += (p._replace(window=p.window.moved(0, rows[name].start)) for p in extra)
            # A tied head and MTP's copies share the list.
            for each in (each for each, own in self._patches.items() if own is patches):
                self._shapes[each] = (kept, *self._shapes[each][1:])
            self.config = nesting.with_text(self.config, {"vocab_size": kept})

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
        biases = (f"{name.removesuffix('weight')}bias" for name in held)
        replaced |= decoded.zero_biases(name for name in biases if name not in self._patches)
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
        lacking, offered, own = [], self._offered(), set[str]()
        if self._original:
            carried = (n for n in offered if naming.original(n) and part_of(n) not in begun)
            own = own_copies(self._original, naming, carried)
        for name in (*wanted, *offered):
            if name in names:
                continue
            tied = architecture.tied and name == architecture.name("head")
            first = architecture.name("embedding") if tied else naming.original(name)
            if first in self._patches and name not in own:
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
