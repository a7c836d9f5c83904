"""This module refuses a release of another package that is older than dcp-hf supports.

pip enforces the floors only for the extras that it is asked for, and many jobs run in a container
whose packages it has never resolved together. So each is checked where it is first needed.
"""

import importlib
import re
from functools import cache

from dcp_hf.errors import Error

# The floors of pyproject.toml, by module. tests/test_requirements.py keeps the two equal. The
# installed metadata cannot serve: a checkout on PYTHONPATH has none, and reading it lists sys.path.
FLOORS = {
    "adlfs": "2026.2",
    "fsspec": "2026.2",
    "gcsfs": "2026.2",
    "huggingface_hub": "1.5",
    "megatron.core": "0.16",
    "obstore": "0.12",
    "s3fs": "2026.2",
    "torch": "2.11",
    "transformers": "5.9",
}
_RELEASE = re.compile(r"[0-9]+(?:\.[0-9]+)*")


def check_version(module: str, alternative: str = "") -> None:
    """Imports `module`, and raises `Error` if it is below its floor.

    A module that has no floor or cannot be imported passes: what its absence means is for the
    caller to say. `alternative` is a sentence with another way out than the upgrade.
    """
    if problem := too_old(module):
        raise Error(f"{problem} {alternative}".rstrip())


@cache
def unusable(module: str) -> str | None:
    """Returns the problem and its remedy if `module` is absent, broken or below its floor."""
    try:
        importlib.import_module(module)
    # A package that does not fit those beside it may raise anything as it is imported.
    except Exception as cause:
        return (
            f"{module} cannot be imported ({type(cause).__name__}: {cause}). Run "
            f"`pip install '{_package(module)}>={FLOORS[module]}'`."
        )
    return too_old(module)


@cache
def too_old(module: str) -> str | None:
    """Returns the problem and its remedy if `module` can be imported and is below its floor."""
    if (floor := FLOORS.get(module)) is None:
        return None
    try:
        version = str(importlib.import_module(module).__version__)
    except Exception:
        return None
    found = _release(version)
    # A build from a clone without tags calls itself "0+unknown", and may be of any age.
    if not any(found) or found >= _release(floor):
        return None
    package = _package(module)
    return (
        f"{package} {version} is installed, but dcp-hf needs {floor} or later. Run "
        f"`pip install '{package}>={floor}'`."
    )


def _package(module: str) -> str:
    return module.replace(".", "-")


def _release(version: str) -> tuple[int, ...]:
    """Returns the leading numbers, so that a build such as 2.11.0a0+git1234 counts as 2.11.0."""
    match = _RELEASE.match(version)
    return tuple(map(int, match[0].split("."))) if match else ()
