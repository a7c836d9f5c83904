"""This module handles the arguments that loads and saves share: paths, sizes and `progress`."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch.distributed as dist
from tqdm import tqdm

from dcp_hf.errors import Error

_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([KMGT])(I?))?B?\s*")


def check_path(argument: str, value: object, expected: str) -> None:
    """Raises unless the value is a path or a string. It does not look at any storage."""
    if isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str):
        return
    is_config = isinstance(value, Mapping) or hasattr(value, "to_json_string")
    remedy = "Pass a config as config=." if is_config else "Name the checkpoint's folder."
    raise Error(f"{argument} must be {expected}, not a {type(value).__name__}. {remedy}")


def parse_budget(budget: int | str) -> int:
    """Returns a `memory_budget` argument in bytes."""
    if (size := parse_size(budget)) < 1024:
        raise Error(
            f'memory_budget must be a size of at least 1KiB, such as "256MiB", not {budget!r}.'
        )
    return size


def parse_size(size: int | str) -> int:
    """Returns the bytes in a size such as "5GB" or "64MiB", or 0 if it is not a size."""
    match = _SIZE.fullmatch(str(size).upper())
    if not match:
        return 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def world_size() -> int:
    """Returns the size of the default process group, or 1 if there is none."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_rank() -> int:
    """Returns this process's rank in the default process group, or 0 if there is none."""
    return dist.get_rank() if world_size() > 1 else 0


@contextmanager
def progress_bar(
    wanted: bool | None, label: str, sizes: Iterable[int], unit: str = "B"
) -> Iterator[Callable[[int], object]]:
    """Shows a progress bar on rank 0, and yields the function that advances it.

    `sizes` add up to its total, and are not iterated unless the bar is shown.
    """
    shown = sys.stderr.isatty() if wanted is None else wanted
    if not shown or (world_size() > 1 and dist.get_rank() != 0):
        yield lambda size: None
        return
    with tqdm(desc=label, total=sum(sizes), unit=unit, unit_scale=unit == "B") as bar:
        yield bar.update
