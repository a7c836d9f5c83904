"""The default layout for plain tensors and DTensors."""

import re
import warnings
from collections.abc import Sequence

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, printable
from dcp_hf.families import architecture_of, nesting
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.transformers.classes import Classes
from dcp_hf.layouts.transformers.twin import Twin
from dcp_hf.pieces import Expr, Stored

# What torch.compile and activation checkpointing add to a name.
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module)\.")
_DDP = "module."
# Where there is no twin to ask: what a model with a head puts before its base model's names.
_BASE_PREFIXES = ("model.", "transformer.")
_VOCABULARY = re.compile(
    r"(?:^|\.)(?:embed_tokens|word_embeddings|wte|embed_in|embed_out|shared|lm_head)\.(?:weight|bias)$"
)
STALE_BUFFERS = ("rotary_emb.inv_freq", ".position_ids")
_UNBUILT = (
    "No transformers model can be built from config.json ({}), so tensors are matched by name "
    "alone, without the conversions that from_pretrained would apply. Repair config.json, or if "
    'the stored tensors are wanted as they are, pass HFLoadPlanner(layout="plain").'
)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).removeprefix(_DDP)


class TransformersLayout(Layout):
    """Names as transformers holds them in memory, or else as they are on disk.

    `names` are the state dict's, each in every spelling that it might have.
    """

    def __init__(self, catalog: Catalog, classes: Classes, names: Sequence[Sequence[str]]) -> None:
        self._catalog = catalog
        self._architecture = architecture_of(catalog)
        self._twin: Twin | None = None
        self._rivals: list[Twin] = []
        names = [[self._unwrapped(name) for name in spellings] for spellings in names]
        on_disk = all(any(map(self._stored, spellings)) for spellings in names)
        if classes.converts or not on_disk:
            twins = classes.twins_for(names)
            # A name that transformers would have replaced shows that the dict is not its own.
            if twins and (not on_disk or all(map(twins[0].renamed.isdisjoint, names))):
                self._twin, *self._rivals = twins
            elif not twins and classes.converts and classes.failure:
                warnings.warn(_UNBUILT.format(printable(classes.failure)), stacklevel=1)
        self._guess_prefix = self._twin is None and not on_disk

    def sources(self, name: str) -> list[str]:
        """The stored tensors that `bind` would mention. Reads no header."""
        name = self._unwrapped(name)
        if self._twin and (sources := self._twin.sources(name)):
            return sources
        stored = self._fallback(name)
        return [stored] if stored else []

    def bind(self, name: str) -> Binding | None:
        name = self._unwrapped(name)
        self._check_rivals(name)
        expr = self._twin.expr(name) if self._twin else None
        if expr is None and (stored := self._fallback(name)):
            expr = Stored(stored, self._catalog.info(stored).shape)
        return Binding(expr, padded=self._is_vocabulary(name, expr)) if expr else None

    def own_name(self, name: str) -> str:
        return unwrapped(name) if self._catalog.names else name

    def optional(self, name: str) -> bool:
        return (
            name.endswith(STALE_BUFFERS)
            or bool(self._architecture and self._architecture.optional(name))
            or bool(self._twin and self._twin.ignores(name))
        )

    def rebuilt(self, name: str) -> bool:
        return bool(self._twin and self._twin.rebuilds(self._unwrapped(name)))

    def _check_rivals(self, name: str) -> None:
        ours = self._twin.sources(name) if self._twin and self._rivals else []
        for rival in self._rivals if ours else ():
            if (theirs := rival.sources(name)) and theirs != ours:
                raise Error(
                    f"{name} could be {ours[0]} or, in a {rival.label}, {theirs[0]}. Load the "
                    "whole state dict, or give the stored names with HFLoadPlanner(rename=...)."
                )

    def _unwrapped(self, name: str) -> str:
        return name if name in self._catalog.names else unwrapped(name)

    def _stored(self, name: str) -> str | None:
        """The name itself, or the embedding's for a head that is tied to it."""
        if name in self._catalog.names:
            return name
        architecture = self._architecture
        if architecture and architecture.tied and name == architecture.name("head"):
            embedding = architecture.name("embedding")
            return embedding if embedding in self._catalog.names else None
        return None

    def _fallback(self, name: str) -> str | None:
        # A tensor that the twin has given to another name is not this one.
        if self._twin and self._twin.has(name) and name in self._catalog.names:
            return None
        if (stored := self._stored(name)) or not self._guess_prefix:
            return stored
        guesses = (
            guess
            for prefix in _BASE_PREFIXES
            for guess in (name.removeprefix(prefix), prefix + name)
        )
        return next((guess for guess in guesses if guess in self._catalog.names), None)

    def _is_vocabulary(self, name: str, expr: Expr) -> bool:
        if not expr.shape or not _VOCABULARY.search(name):
            return False
        # Fewer rows than config.json states is damage, which padding must not hide.
        stated = nesting.text_of(self._catalog.config).get("vocab_size")
        return stated in (None, expr.shape[0])
