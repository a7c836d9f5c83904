"""This module has the default layout for plain tensors and DTensors."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import torch

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, printable
from dcp_hf.families import MtpNames, architecture_of
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.transformers.classes import CandidateClasses
from dcp_hf.layouts.transformers.experts import moe_renamed, stack_of, unstacked
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.layouts.transformers.unused import unused_but_required
from dcp_hf.model_config import MTP_COUNT_KEYS
from dcp_hf.pieces import Expr, Stored
from dcp_hf.requirements import unusable

# torch.compile, activation checkpointing and FSDP1 add these parts to a name.
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_DDP = re.compile(r"^(?:module\.)+")
# A model with a head puts one of these before its base model's names. They are tried only if there
# is no reference model to ask.
_BASE_PREFIXES = ("model.", "transformer.")
VOCABULARY = re.compile(
    r"(?:^|\.)(?:embed_tokens|word_embeddings|wte|embed_in|embed_out|shared|lm_head)\.(?:weight|bias)$"
)
STALE_BUFFERS = ("rotary_emb.inv_freq", ".position_ids")
# Old releases of transformers stored these masks and tables, which every model now computes.
_COMPUTED = re.compile(r"\.(?:(?:attn|attention)\.(?:masked_)?bias|causal_mask|inv_freq)$")
# Wrappers seldom nest deeper, and each depth that is tried costs a search for the class.
_MAX_WRAPPER_DEPTH = 3
_BUILD_FAILURE = (
    "No transformers model can be built from config.json ({}), so tensors are matched by name "
    "alone, without the conversions that from_pretrained would apply. Repair config.json, or "
    "upgrade transformers if a later release wrote it. If the stored tensors are wanted as they "
    'are, pass HFLoadPlanner(layout="plain").'
)


def unwrapped(name: str) -> str:
    """Returns a tensor's name without the parts that DDP, FSDP and other wrappers add."""
    return _DDP.sub("", _WRAPPERS.sub("", name))


class TransformersLayout(Layout):
    """This layout reads names as a transformers model has them in memory, or else as stored.

    `names` has an entry for each tensor of the state dict, which lists the names that it may have.
    """

    def __init__(
        self, catalog: Catalog, classes: CandidateClasses, names: Sequence[Sequence[str]]
    ) -> None:
        self._catalog, self._classes = catalog, classes
        self._architecture = architecture_of(catalog)
        self._reference: ReferenceModel | None = None
        # These other classes fit the state dict's names as well as the reference model does.
        self._alternatives: list[ReferenceModel] = []
        # This says why transformers' conversions cannot be followed, if it has any.
        self._build_failure: str | None = None
        # Only a prefix of every name is sure to be DDP's, and not a submodule called `module`.
        self._in_ddp = all(_DDP.match(_WRAPPERS.sub("", spellings[0])) for spellings in names)
        names = [[self._unwrapped(name) for name in spellings] for spellings in names]
        self._names = dict.fromkeys(spellings[0] for spellings in names)
        on_disk = all(
            any(self._stored(name) or stack_of(name, catalog) for name in spellings)
            for spellings in names
        )
        if classes.converts or not on_disk:
            references = classes.best_matches(names)
            # A name that transformers would have replaced shows that the dict is not its own.
            if references and (not on_disk or all(map(references[0].renamed.isdisjoint, names))):
                self._reference, *self._alternatives = references
            elif not references and classes.converts and classes.failure:
                self._build_failure = _BUILD_FAILURE.format(printable(classes.failure))
                warnings.warn(self._build_failure, stacklevel=1)
        self._on_disk = on_disk
        self._guess_prefix = self._reference is None and not on_disk

    def check_version(self) -> None:
        """Raises if the names need transformers to explain them, and it is too old for that."""
        self._classes.check_version(named_as_stored=self._on_disk)

    def why_unavailable(self) -> str | None:
        """Returns the reason why transformers could not be asked about the checkpoint, if any."""
        return unusable("transformers") if "model_type" in self._catalog.config else None

    def sources(self, name: str) -> list[str]:
        """Returns the names of the stored tensors that `bind` would mention. It reads no header."""
        name = self._unwrapped(name)
        if self._reference and (sources := self._reference.sources(name)):
            return sources
        stored = self._fallback(name) or stack_of(name, self._catalog)
        return [stored] if stored else []

    def bind(self, name: str) -> Binding | None:
        name = self._unwrapped(name)
        self._check_unambiguous(name)
        if self._build_failure and self._classes.changes_in_place(name, self._names):
            raise Error(f"{name} is not in memory what it is on disk. {self._build_failure}")
        expr = self._reference.expr(name) if self._reference else None
        if expr is None and (stored := self._fallback(name)):
            expr = Stored(stored, self._catalog.info(stored).shape)
        if expr is None:
            expr = unstacked(name, self._catalog, self._architecture, self._classes)
        return Binding(expr, padded=self._is_vocabulary(name, expr)) if expr else None

    def discarded_rows(self, name: str, binding: Binding) -> Expr | None:
        expr = binding.expr
        if isinstance(expr, Stored) or not VOCABULARY.search(name) or len(expr.names()) != 1:
            return None
        (stored,), rows = expr.sources(), expr.shape[0]
        shorter = rows < stored.shape[0] and expr == stored.narrow(0, 0, rows)
        return stored.narrow(0, rows, stored.shape[0] - rows) if shorter else None

    def own_name(self, name: str) -> str:
        if prefix := self._wrapper_prefix:
            raise Error(
                f"The source or config has the model's tensors without the prefix {prefix!r}. Pass "
                "the inner model's state dict, or HFSavePlanner(rename=lambda name: "
                f"name.replace({prefix!r}, '', 1))."
            )
        return unwrapped(name) if self._catalog.names or self._in_ddp else _WRAPPERS.sub("", name)

    def optional(self, name: str) -> bool:
        return (
            name.endswith(STALE_BUFFERS)
            or bool(self._architecture and self._architecture.optional(name))
            or bool(self._reference and self._reference.ignores(name))
        )

    def rebuilt(self, name: str) -> torch.Tensor | None:
        return self._reference.rebuilt(self._unwrapped(name)) if self._reference else None

    def unused_but_required(self, unused: Sequence[str], *, whole_layers: bool) -> list[str]:
        if all(map(self._may_go_unused, unused)):
            return []
        stored = self._catalog.names
        used = stored.keys() - unused
        needed = (name for name in stored if name in used or not self._may_go_unused(name))
        candidates = list(unused_but_required(needed, used, whole_layers=whole_layers))
        # The class is built only now, since most loads need none.
        reference = self._reference or (self._classes.likeliest if candidates else None)
        return [name for name in candidates if not (reference and reference.ignores(name))]

    def outer_prefix(self, missing: Sequence[str]) -> str | None:
        names, matches = [self._unwrapped(name) for name in missing], {}
        for depth in range(1, _MAX_WRAPPER_DEPTH + 1):
            prefixes = Counter(".".join(name.split(".")[:depth]) + "." for name in names)
            ((prefix, _),) = prefixes.most_common(1)
            inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
            layout = TransformersLayout(self._catalog, self._classes, [[name] for name in inner])
            matches[prefix] = sum(bool(layout.sources(name)) for name in inner)
            if matches[prefix] == len(names):
                break
        best = max(matches, key=matches.__getitem__)
        return best if 2 * matches[best] > len(names) else None

    @cached_property
    def _wrapper_prefix(self) -> str | None:
        """The prefix of a module that wraps the model, if it hides all of the model's names."""
        if not (self._catalog.names and self._names) or any(map(self.sources, self._names)):
            return None
        return self.outer_prefix(list(self._names))

    def _may_go_unused(self, name: str) -> bool:
        """Returns whether a whole model may leave the stored tensor unused."""
        if self.optional(name) or _COMPUTED.search(name):
            return True
        text = model_config.text_of(self._catalog.config)
        undeclared = self._architecture is None and any(map(text.get, MTP_COUNT_KEYS))
        return undeclared and MtpNames.guessed(text).holds(name)

    def _check_unambiguous(self, name: str) -> None:
        """Raises if two classes that fit equally well load different tensors for `name`."""
        ours = self._reference.sources(name) if self._reference and self._alternatives else []
        for alternative in self._alternatives if ours else ():
            if (theirs := alternative.sources(name)) and theirs != ours:
                raise Error(
                    f"{name} could be {ours[0]} or, in a {alternative.label}, {theirs[0]}. Load "
                    "the whole state dict, or give the stored names with HFLoadPlanner(rename=...)."
                )

    def _unwrapped(self, name: str) -> str:
        """Removes the wrappers' parts from a name, except those that the stored name has too."""
        if name in self._catalog.names:
            return name
        inner = _WRAPPERS.sub("", name)
        return inner if inner in self._catalog.names else _DDP.sub("", inner)

    def _stored(self, name: str) -> str | None:
        """Returns the stored name for `name`, which for a tied head is the embedding's."""
        if name in self._catalog.names:
            return name
        # A file with stacked experts has their router under its name in memory too.
        if (renamed := moe_renamed(name)) in self._catalog.names:
            return renamed
        architecture = self._architecture
        if architecture and architecture.tied and name == architecture.name("head"):
            embedding = architecture.name("embedding")
            return embedding if embedding in self._catalog.names else None
        return None

    def _fallback(self, name: str) -> str | None:
        """Returns the stored name for a tensor that the reference model does not explain."""
        # If the reference model has given this stored tensor another name, it is not this tensor.
        if self._reference and self._reference.has(name) and name in self._catalog.names:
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
        """Returns whether the tensor has a row for each token, and so may be padded."""
        if not expr.shape or not VOCABULARY.search(name):
            return False
        # Fewer rows than config.json states is damage, which padding must not hide.
        stated = model_config.text_of(self._catalog.config).get("vocab_size")
        return stated in (None, expr.shape[0])
