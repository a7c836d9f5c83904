"""This module has the options for reading an ordinary DCP checkpoint. It imports no torch."""

from dataclasses import dataclass

from dcp_hf.layouts.options import Options, option

# This is the format's name for `layout` and `--from`. Nothing is converted to it.
DCP = "dcp"


@dataclass(frozen=True)
class DcpOptions(Options):
    """A `DcpOptions` says which of a checkpoint's keys are the model's, if that is in doubt."""

    key_prefix: str | None = option(None, "what stands before the model's names in SRC's keys")
    skip_keys: tuple[str, ...] = option((), "globs for keys of SRC to leave out")
