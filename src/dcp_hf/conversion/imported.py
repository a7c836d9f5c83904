"""This module presents another framework's files as a Hugging Face checkpoint."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, product
from typing import Any

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, TensorInfo, commonest_float
from dcp_hf.conversion.piece_map import FilePiece, PieceMap
from dcp_hf.engine.derived import DerivedCheckpoint
from dcp_hf.engine.read import scan_reader
from dcp_hf.engine.samples import summarize_rows
from dcp_hf.engine.ties import check_ties, distinct_mtp_tensors
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.pieces import Shape, Stored, View, Window, covers_once, intersect
from dcp_hf.planners.load.plan import Tie
from dcp_hf.planners.save.vocabulary import rows_in_use, rows_to_keep
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.schemes import modelopt
from dcp_hf.quant.schemes.editing import Edit, config_edited, settings_edited
from dcp_hf.storage.checkpoint import Checkpoint, StoredWindow
from dcp_hf.storage.files import parse_object
from dcp_hf.storage.folder import encode_json
from dcp_hf.storage.header import Chunk
from dcp_hf.storage.side_files.search import QUANTIZATION_FILES, SideFile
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


class ImportedCheckpoint(DerivedCheckpoint):
    """An `ImportedCheckpoint` finds each Hugging Face tensor in a framework's files.

    If `original` is given, it supplies the side files and the optional parts that the framework
    leaves out. `dtypes` has the former dtypes of tensors that the framework has widened.
    """

    def __init__(
        self,
        files: Checkpoint,
        config: Mapping[str, Any],
        piece_map: PieceMap,
        original: Checkpoint | None = None,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> None:
        super().__init__(files, original or files, config)
        piece_map.check(files.folder)
        self._files, self._original, self._dtypes = files, original, dtypes or {}
        self._shapes = dict(piece_map.shapes)
        self._pieces = {name: list(by_view.values()) for name, by_view in piece_map.pieces.items()}
        self.names = dict.fromkeys(self._pieces, ())
        # If the original is quantized and the files are not, this is the files' dtype. Whatever the
        # original supplies is then dequantized to it.
        self.dequantized: torch.dtype | None = None
        # These modules are in float, though the stored quantization settings may not say so.
        self._in_float: set[str] = set()
        self._edit: Edit = dict
        self.left_out = piece_map.left_out
        if piece_map.carried is None:
            self._complete()
        else:
            self._carry(piece_map.carried)

    @property
    def version(self) -> str:
        return ""

    def side_files(self) -> list[SideFile]:
        """Lists the side files, with those about quantization made to fit the tensors."""
        files, decoded = super().side_files(), DequantizedCatalog(self)
        if not (decoded.quantized_weights or decoded.extras or decoded.unsupported_reason):
            return [file for file in files if file.name not in QUANTIZATION_FILES]
        for index, file in enumerate(files):
            if file.name == modelopt.SIDE_FILE:
                stated = parse_object(file.read(), file.name)
                if (settings := self._restated(modelopt.ModelOpt.exclusions, stated)) != stated:
                    files[index] = SideFile.of(file.name, encode_json(settings))
        return files

    def restate_quantization(self, in_float: Iterable[str], edit: Edit) -> None:
        """Makes the quantization settings true of the files, since other loaders decide by them.

        They get the framework's `edit`, and exclude the weights `in_float` and others known to be.
        """
        self._in_float |= {name.removesuffix(".weight") for name in in_float}
        self._edit, keys = edit, DequantizedCatalog(self).scheme.exclusions
        self.config = config_edited(self.config, partial(self._restated, keys))

    def _restated(self, keys: tuple[str, ...], settings: Mapping[str, Any]) -> dict[str, Any]:
        return settings_edited(settings, self._edit, keys, self._in_float)

    def prefetch_headers(self, names: Iterable[str]) -> None:
        if self._original:
            self._original.prefetch_headers(name for name in names if name not in self._pieces)

    def info(self, name: str) -> TensorInfo:
        if name not in self._pieces and self._original:
            return self._original.info(name)
        return TensorInfo(self._shapes[name], self._dtypes.get(name) or self.chunks(name)[0].dtype)

    def chunks(self, name: str) -> list[Chunk]:
        """Returns the chunks that hold any part of a tensor. `locate_window` says which part."""
        if name not in self._pieces and self._original:
            return self._original.chunks(name)
        return [piece.chunk for piece in self._pieces[name]]

    def transposed(self, name: str) -> bool:
        last = len(self._shapes.get(name, ())) - 1
        axes = (axis for piece in self._pieces.get(name, ())[:1] for axis in piece.window.axes)
        return any(axis.stride == 1 and axis.dim < last for axis in axes)

    def locate_window(self, name: str, window: Window) -> Iterator[StoredWindow]:
        if name not in self._pieces and self._original:
            yield from self._original.locate_window(name, window)
        for chunk, held, shift, _ in self._pieces.get(name, ()):
            for part in intersect(held, window):
                flat = chunk._replace(shape=(math.prod(chunk.shape),))
                yield StoredWindow([flat], part, shift)

    def compare_heads(self, piece_map: PieceMap, budget: int) -> None:
        """Raises if the config ties the head, and the files have one that is not the embedding.

        Files that keep a head beside the embedding do not say whether their model tied the two.
        """
        for (name, _), by_view in piece_map.heads.items():
            pieces, shape = list(by_view.values()), self._shapes[name]
            if pieces == self._pieces[name] or not covers_once(
                by_view, View(0, ((math.prod(shape), 1),))
            ):
                continue
            label = f"the files' {pieces[0].framework_name}"
            with self._as_tensor(label, pieces, shape) as head:
                tie = Tie(Stored(name, shape), head, range(shape[0] if shape else 1), _UNTIED)
                check_ties(self, DequantizedCatalog(self), [tie], budget)

    def compare_replicas(self, piece_map: PieceMap, budget: int) -> None:
        """Raises if the files of two ranks differ at either end of a part that both hold."""
        replicas, reader, differing = piece_map.replicas, scan_reader(self, budget), []
        for batch in (replicas[at : at + _BATCH] for at in range(0, len(replicas), _BATCH)):
            copies, buffers = list[Copy](), list[torch.Tensor]()
            with ExitStack() as labels:
                for name, kept, other in batch:
                    for window, piece in product(_ends(kept.window), (kept, other)):
                        label, shape, dtype = (
                            f"sample {len(copies)}",
                            self._shapes[name],
                            kept.chunk.dtype,
                        )
                        sample = labels.enter_context(self._as_tensor(label, [piece], shape))
                        buffers.append(torch.empty(window.numel, dtype=dtype, device="cpu"))
                        copies.append(Copy(sample, window, len(copies)))
                reader.fill(copies, LocalTensors.wrapping(*buffers))
            samples = (values.view(torch.uint8) for values in buffers)
            for name, kept, other in (replica for replica in batch for _ in range(2)):
                if not torch.equal(next(samples), next(samples)):
                    files = (
                        replica_piece.chunk.file.path.parent.name for replica_piece in (kept, other)
                    )
                    differing.append(f"{name} in {' and '.join(files)}")
        if differing:
            raise Error(listing(_DIFFERENT, differing))

    def keep_added_tokens(self, piece_map: PieceMap, budget: int) -> None:
        """Grows the vocabulary by the rows beyond `vocab_size` that tokens use, as a save does."""
        summaries, rows = [], {}
        for name, by_start in piece_map.padding.items():
            first, *row = self._shapes[name]
            count = 1 + max(piece.window.last(0) for piece in by_start.values())
            rows[name], label = range(first, first + count), f"the padding of {name}"
            if row:
                reader, numel = scan_reader(self, budget), count * math.prod(row)
                with self._as_tensor(label, list(by_start.values()), (count, *row)) as stored:
                    (values,) = reader.tiles(stored, torch.float32, range(numel), numel)
                summaries.append(summarize_rows(name, rows[name], values.view(count, -1)))
        if not rows:
            return
        most = min(span.stop for span in rows.values())
        kept = rows_to_keep(most, rows_in_use(summaries), [tokenizer_size(self.side_bytes)])
        for name in (name for name in rows if kept > rows[name].start):
            pieces, padding = self._pieces[name], piece_map.padding[name].values()
            pieces += (p._replace(window=p.window.moved(0, rows[name].start)) for p in padding)
            # A tied head and MTP's copies share the list.
            for alias in (alias for alias, shared in self._pieces.items() if shared is pieces):
                self._shapes[alias] = (kept, *self._shapes[alias][1:])
            self.config = model_config.with_text(self.config, {"vocab_size": kept})

    @contextmanager
    def _as_tensor(self, label: str, pieces: list[FilePiece], shape: Shape) -> Iterator[Stored]:
        """Lets the engine read some pieces as a tensor named `label`, until the block ends."""
        self._pieces[label], self._shapes[label] = pieces, shape
        try:
            yield Stored(label, shape)
        finally:
            del self._pieces[label], self._shapes[label]

    def _supplied_by_original(self) -> Iterable[str]:
        """Returns the names that the original may supply, and sets `dequantized`.

        They exclude the quantized data and scales of weights that the files hold dequantized.
        """
        if self._original is None:
            return ()
        decoded = DequantizedCatalog(self._original)
        in_files = {
            name: self.info(name) for name in decoded.quantized_weights if name in self._pieces
        }
        plain = {name: info for name, info in in_files.items() if info.dtype in FLOATS}
        self.dequantized = commonest_float(plain.values())
        self._in_float |= {name.removesuffix(".weight") for name in plain}
        replaced = {
            operand for name in plain for operand in decoded.quantized_weights[name].values()
        }
        replaced |= decoded.extras if plain else set()
        biases = (f"{name.removesuffix('weight')}bias" for name in in_files)
        replaced |= decoded.zero_biases(name for name in biases if name not in self._pieces)
        return [name for name in self._original.names if name not in replaced]

    def _carry(self, weights: list[str]) -> None:
        """Adds these weights of the original, with the scales of those that are quantized."""
        if weights and self._original:
            quantized = DequantizedCatalog(self._original).quantized_weights
            operands = (name for each in weights for name in quantized.get(each, {}).values())
            wanted = {*weights, *operands}
            carried = filter(wanted.__contains__, self._supplied_by_original())
            self.names = dict.fromkeys((*self.names, *carried), ())

    def _complete(self) -> None:
        """Adds the copies of the embedding and head, and the original's whole optional parts.

        It raises if a tensor of the model is still missing after that.
        """
        architecture, names = architecture_of(DequantizedCatalog(self)), dict(self.names)
        assert architecture is not None
        part_of, naming = architecture.optional_part, architecture.mtp
        present_parts = {part_of(name) for name in names} | {None}
        has_mtp = any(map(naming.holds, names))
        layers = range(architecture.sizes.mtp_layers if has_mtp and not self._original else 0)
        wanted = [name for layer in layers for name in naming.copies_in(layer)]
        lacking, supplied, distinct = [], self._supplied_by_original(), set[str]()
        if self._original:
            carried = (
                n for n in supplied if naming.original(n) and part_of(n) not in present_parts
            )
            distinct = distinct_mtp_tensors(self._original, naming, carried)
        for name in (*wanted, *supplied):
            if name in names:
                continue
            tied = architecture.tied and name == architecture.name("head")
            first = architecture.name("embedding") if tied else naming.original(name)
            if first in self._pieces and name not in distinct:
                self._pieces[name], self._shapes[name] = self._pieces[first], self._shapes[first]
            elif part_of(name) in present_parts:
                lacking.append(name)
            names[name] = ()
        self.names = names
        if not any(map(naming.holds, names)):
            self.config = model_config.with_mtp_layers(self.config, 0)
        complete = architecture_of(DequantizedCatalog(self))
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
