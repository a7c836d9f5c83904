"""This module assigns MindFormers' tensors to its files."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from dcp_hf.errors import Error
from dcp_hf.layouts.framework import (
    ConversionSource,
    CopiedEntry,
    Framework,
    FrameworkFile,
    json_document,
)
from dcp_hf.layouts.mindformers.ckpt import ckpt_file
from dcp_hf.layouts.mindformers.options import CKPT, INFERENCE, VARIANTS, MindFormersOptions
from dcp_hf.layouts.mindformers.rules import EXPERTS, MindFormersRules

_TESTED_FAMILIES = ("deepseek_v3", "kimi_k2")

_Contents = Callable[[], dict[str, CopiedEntry]]


class MindFormers(Framework):
    """This framework has whole tensors, in one or more files for each layer or in one `.ckpt`.

    No `config.json` is written, since transformers would then take the files for its own.
    """

    name, options_class = "mindformers", MindFormersOptions
    commit_marker = "param_name_map.json"
    options: MindFormersOptions

    def __init__(self, source: ConversionSource, options: MindFormersOptions) -> None:
        super().__init__(source, options)
        if options.variant not in VARIANTS:
            raise Error(f"variant must be one of {', '.join(VARIANTS)}, not {options.variant!r}.")
        if source.family.name not in _TESTED_FAMILIES:
            raise Error(
                f"The mindformers layout is for {' and '.join(_TESTED_FAMILIES)}, but this model "
                f"is {source.family.name}: choose another layout."
            )
        if not source.sizes.layers:
            raise Error("config.json gives no layers: restore the model's own config.json.")
        self._rules = MindFormersRules(source, options.variant)

    def files(self) -> Sequence[FrameworkFile]:
        if self.options.ckpt:
            return [ckpt_file(CKPT, self.tensors)]
        return [FrameworkFile(name, contents) for name, contents in self._contents()]

    def documents(self) -> dict[str, bytes]:
        files = [(CKPT, self.tensors)] if self.options.ckpt else self._contents()
        return {
            self.commit_marker: json_document(
                {name: file for file, contents in files for name in contents()}
            )
        }

    def tensors(self) -> dict[str, CopiedEntry]:
        """Returns all of the model's tensors, as a `.ckpt` file has them."""
        layers = map(self._with_ends, range(self._rules.layers))
        return {name: entry for layer in layers for name, entry in layer.items()}

    def omits(self, name: str) -> bool:
        return self.source.architecture.optional_part(name) == name

    def _contents(self) -> Iterator[tuple[str, _Contents]]:
        """Yields the name of each safetensors file, with a function that returns its tensors."""
        rules = self._rules
        if self.options.variant != INFERENCE:
            for layer in range(rules.layers):
                name = f"ms-model-{layer + 1:05d}-of-{rules.layers:05d}.safetensors"
                yield name, partial(self._with_ends, layer)
            return
        yield "model.safetensors", lambda: rules.before_layers() | rules.after_layers()
        for layer in range(rules.layers):
            yield f"model_layer_{layer}.safetensors", partial(self._beside_experts, layer)
            for matrix in ("w1", "w2", "w3") if rules.routed(layer) else ():
                name = f"model_layer_{layer}_routed_experts_{matrix}.safetensors"
                yield name, partial(self._experts, layer, matrix)

    def _with_ends(self, layer: int) -> dict[str, CopiedEntry]:
        """Returns a layer's tensors. The first has the embedding too, and the last the head."""
        rules = self._rules
        tensors = (rules.before_layers() if layer == 0 else {}) | rules.layer(layer)
        return tensors | (rules.after_layers() if layer == rules.layers - 1 else {})

    def _beside_experts(self, layer: int) -> dict[str, CopiedEntry]:
        return {n: entry for n, entry in self._rules.layer(layer).items() if EXPERTS not in n}

    def _experts(self, layer: int, matrix: str) -> dict[str, CopiedEntry]:
        return {n: entry for n, entry in self._rules.layer(layer).items() if EXPERTS + matrix in n}
