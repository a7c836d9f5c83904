"""This module has the options of TensorRT-LLM's layout, and the checks that need no model."""

from dataclasses import dataclass

from dcp_hf.errors import Error
from dcp_hf.layouts.options import Options, option, size

WEIGHT_ONLY = {"int8": "W8A16", "int4": "W4A16"}
# Each value of `split_embedding` shards the embedding along this dimension.
EMBEDDING_DIMS = {"vocab": 0, "hidden": 1}


@dataclass(frozen=True)
class TrtllmOptions(Options):
    """These options give the engine's parallel sizes and its quantization."""

    tp: int = size("tp")
    pp: int = size("pp")
    cp: int = size("cp")
    ep: int | None = size("ep", None)
    etp: int | None = size("etp", None)
    split_embedding: str | None = option(None, "cut the embedding along vocab or hidden")
    share_embedding: bool = option(False, "store no head for a model that ties it")
    weight_only: str | None = option(None, "have the engine quantize weights to int8 or int4")
    kv_cache: str | None = option(
        None, "fp8, int8 or float KV cache, in place of the source's type"
    )
    exclude: tuple[str, ...] = option((), "globs over the modules that are not to be quantized")

    def __post_init__(self) -> None:
        if isinstance(self.exclude, str):
            object.__setattr__(self, "exclude", (self.exclude,))
        super().__post_init__()
        for name, choices in (
            ("split_embedding", tuple(EMBEDDING_DIMS)),
            ("weight_only", tuple(WEIGHT_ONLY)),
            ("kv_cache", ("fp8", "int8", "float")),
        ):
            if (value := getattr(self, name)) not in (None, *choices):
                raise Error(f"{name} must be {' or '.join(choices)}, not {value!r}.")
        if self.moe_ep * self.moe_tp != self.tp:
            raise Error(
                f"TensorRT-LLM spreads experts over the tensor-parallel ranks, so ep * etp must "
                f"equal tp, which is {self.tp}: choose other sizes."
            )
        if self.cp > 1 and self.moe_ep > 1:
            raise Error("TensorRT-LLM does not combine cp with ep: leave one of them at 1.")
        if self.share_embedding and (self.pp > 1 or (self.tp > 1 and not self.by_vocab)):
            raise Error(
                "share_embedding needs every rank to hold the same rows of the embedding as of "
                "the head: use pp=1, and split_embedding=vocab if tp is over 1."
            )

    @property
    def moe_ep(self) -> int:
        """The expert-parallel size, which follows from `tp` and `etp` if it is not given."""
        return self.ep or max(1, self.tp // (self.etp or self.tp))

    @property
    def moe_tp(self) -> int:
        """The tensor-parallel size within an expert, which by default follows from `tp` and
        `ep`.
        """
        return self.etp or self.tp // self.moe_ep

    @property
    def by_vocab(self) -> bool:
        return self.split_embedding == "vocab"

    def stages(self, layers: int) -> list[range]:
        """Returns each stage's layers. The first stages take the remainder."""
        per_stage, extra = divmod(layers, self.pp)
        if not per_stage:
            raise Error(f"{layers} layers cannot fill {self.pp} stages: choose another pp.")
        edges = [stage * per_stage + min(stage, extra) for stage in range(self.pp + 1)]
        return list(map(range, edges, edges[1:]))
