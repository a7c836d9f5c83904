"""Another stack's files, seen as the Hugging Face checkpoint that they stand for."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice, product
from typing import Any

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, TensorInfo, commonest_float
from dcp_hf.conversion.piece_map import PieceMap
from dcp_hf.engine.read import scan_reader
from dcp_hf.engine.samples import summarize_rows
from dcp_hf.engine.ties import check_ties, distinct_mtp_tensors
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.pieces import Stored, View, Window, meet, tiles
from dcp_hf.planners.load.rank_plan import Tie
from dcp_hf.planners.save.vocabulary import rows_in_use, rows_to_keep
from dcp_hf.quant.decoded import Decoded
from dcp_hf.storage.checkpoint import Checkpoint, StoredWindow
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.header import Chunk
from dcp_hf.storage.side_files.tokenizer import tokenizer_size
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

_UNTIED = (
    "The source's config.json ties the head, but the files have one of their own, which would be "
    "lost. Set tie_word_embeddings to false there:"
)
_DIFFERENT = (
    "Ranks saved different values for the same part of these tensors, so the result would be a mix "
    "of their models. Convert another iteration, or copy the right values into both files:"
)
# Replicas are compared in this many elements at each end, and this many at a time.
_SAMPLE, _BATCH = 2048, 256


class ImportedCheckpoint(Checkpoint):
    """`original` supplies side files and the optional parts that the stack leaves out, if given.

    `dtypes` are those of tensors that the stack has widened.
    """

    def __init__(
        self,
        files: Checkpoint,
        config: Mapping[str, Any],
        piece_map: PieceMap,
        original: Checkpoint | None = None,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> None:
        super().__init__("")
        piece_map.check(files.folder)
        self.source, self.config = files.source, config
        self._files, self._original, self._dtypes = files, original, dtypes or {}
        self._shapes = dict(piece_map.shapes)
        self._patches = {name: list(each.values()) for name, each in piece_map.patches.items()}
        self.names = dict.fromkeys(self._patches, ())
        # Set if the original is quantized and the files are not: what they hold, and all else then.
        self.dequantized: torch.dtype | None = None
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

    def side_folder(self) -> StorePath:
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
        """Those that hold any of it. Only `locate_window` knows how."""
        if name not in self._patches and self._original:
            return self._original.chunks(name)
        return [patch.chunk for patch in self._patches[name]]

    def transposed(self, name: str) -> bool:
        last = len(self._shapes.get(name, ())) - 1
        axes = (axis for patch in self._patches.get(name, ())[:1] for axis in patch.window.axes)
        return any(axis.stride == 1 and axis.dim < last for axis in axes)

    def locate_window(self, name: str, window: Window) -> Iterator[StoredWindow]:
        if name not in self._patches and self._original:
            yield from self._original.locate_window(name, window)
        for chunk, held, shift, _ in self._patches.get(name, ()):
            for part in meet(held, window):
                flat = chunk._replace(shape=(math.prod(chunk.shape),))
                yield StoredWindow([flat], part, shift)

    def compare_heads(self, piece_map: PieceMap, budget: int) -> None:
        """Files that keep a tied head beside the embedding do not say that their model tied it."""
        for name, held in piece_map.heads.items():
            patches, shape = list(held.values()), self._shapes[name]
            if patches == self._patches[name] or not tiles(held, View(0, ((math.prod(shape), 1),))):
                continue
            label = f"the files' {patches[0].holder}"
            self._patches[label], self._shapes[label] = patches, shape
            tie = Tie(Stored(name, shape), Stored(label, shape), range(shape[0]), _UNTIED)
            check_ties(self, Decoded(self), [tie], budget)
            del self._patches[label], self._shapes[label]

    def compare_replicas(self, piece_map: PieceMap, budget: int) -> None:
        """Raises if the files of two ranks differ at either end of a part that both hold."""
        replicas, transfer, differing = piece_map.replicas, scan_reader(self, budget), []
        for batch in (replicas[at : at + _BATCH] for at in range(0, len(replicas), _BATCH)):
            copies, buffers = list[Copy](), dict[str, torch.Tensor]()
            for name, kept, other in batch:
                for window, patch in product(_ends(kept.window), (kept, other)):
                    sample = Stored(label := f"sample {len(copies)}", self._shapes[name])
                    self._patches[label], self._shapes[label] = [patch], sample.shape
                    buffers[label] = torch.empty(window.numel, dtype=kept.chunk.dtype, device="cpu")
                    copies.append(Copy(sample, window, len(copies)))
            transfer.fill(copies, LocalTensors.wrapping(*buffers.values()))
            for label in buffers:
                del self._patches[label], self._shapes[label]
            samples = (values.view(torch.uint8) for values in buffers.values())
            for name, kept, other in (replica for replica in batch for _ in range(2)):
                if not torch.equal(next(samples), next(samples)):
                    files = (each.chunk.file.path.parent.name for each in (kept, other))
                    differing.append(f"{name} in {' and '.join(files)}")
        if differing:
            raise Error(listing(_DIFFERENT, differing))

    def keep_added_tokens(self, piece_map: PieceMap, budget: int) -> None:
        """Grows the vocabulary by the rows beyond `vocab_size` that tokens use, as a save does."""
        summaries, rows = [], {}
        for name, held in piece_map.extra.items():
            first, *row = self._shapes[name]
            count = 1 + max(patch.window.last(0) for patch in held.values())
            rows[name], label = range(first, first + count), f"the padding of {name}"
            if row:
                self._patches[label], self._shapes[label] = list(held.values()), (count, *row)
                padding, numel = Stored(label, (count, *row)), count * math.prod(row)
                transfer = scan_reader(self, budget)
                (values,) = transfer.tiles(padding, torch.float32, range(numel), numel)
                summaries.append(summarize_rows(name, rows[name], values.view(count, -1)))
                del self._patches[label], self._shapes[label]
        if not rows:
            return
        most = min(each.stop for each in rows.values())
        kept = rows_to_keep(most, rows_in_use(summaries), [tokenizer_size(self.side_bytes)])
        for name in (name for name in rows if kept > rows[name].start):
            patches, extra = self._patches[name], piece_map.extra[name].values()
            patches += (p._replace(window=p.window.moved(0, rows[name].start)) for p in extra)
            # A tied head and MTP's copies share the list.
            for each in (each for each, own in self._patches.items() if own is patches):
                self._shapes[each] = (kept, *self._shapes[each][1:])
            self.config = model_config.with_text(self.config, {"vocab_size": kept})

    def _offered(self) -> Iterable[str]:
        """The original's tensors, without the codes and scales of weights that the files hold."""
        if self._original is None:
            return ()
        decoded = Decoded(self._original)
        held = {name: self.info(name) for name in decoded.encoded if name in self._patches}
        plain = {name: info for name, info in held.items() if info.dtype in FLOATS}
        self.dequantized = commonest_float(plain.values())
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
            own = distinct_mtp_tensors(self._original, naming, carried)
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
            self.config = model_config.with_mtp_layers(self.config, 0)
        complete = architecture_of(Decoded(self))
        assert complete is not None
        if lacking := lacking or list(islice(complete.missing_names(), 100)):
            heading = (
                f"The files in {self._files.folder} do not keep these weights. Towers can be taken "
                "from a source; anything else cannot be converted back:"
            )
            raise Error(listing(heading, lacking))


def _ends(window: Window) -> tuple[Window, Window]:
    """Returns windows onto the first and the last elements, each over a buffer of its own."""
    first, last, room = window, window, _SAMPLE
    for axis in sorted(window.axes, key=lambda axis: axis.stride):
        size = min(axis.size, room)
        first, last = first.take(axis, 0, size), last.take(axis, axis.size - size, size)
        room //= size
    return first.packed(), last.packed()
