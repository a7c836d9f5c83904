"""This module recognizes the Hub's URLs, and tells whether the Hub may be contacted."""

import os
import re
import sys
from typing import NamedTuple
from urllib.parse import unquote

from dcp_hf.errors import Error

_SITE = r"(?:https?://(?:[^/@]*@)?)?(?:www\.)?(?:huggingface\.co|hf\.co)(?::443)?"
_NAME = r"\w[\w.-]*"
# Any other revision that has a slash in it is written with an escape.
_REVISION = r"(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+)"
_VIEWS = "tree|blob|resolve|raw|commit"
_REPO = rf"(?P<repo>{_NAME}(?:/(?!(?:{_VIEWS})/){_NAME})?)"
_PAGE = re.compile(rf"{_REPO}(?:/(?P<view>{_VIEWS})/{_REVISION})?(?:/(?P<path>.*))?", re.ASCII)
_FSSPEC = re.compile(
    rf"(?P<repo>{_NAME}(?:/{_NAME})?)(?:@{_REVISION})?(?:/(?P<path>.*))?", re.ASCII
)
_NOT_MODELS = ("datasets/", "spaces/", "buckets/", "kernels/", "collections/")
_WEIGHTS = (".safetensors", ".index.json")


class Address(NamedTuple):
    """An `Address` is a model repository, or a folder or a file in one.

    Attributes:
        is_download: The URL serves the files themselves, so that any HTTP client could read it.
    """

    repo: str
    revision: str | None = None
    path: str = ""
    is_download: bool = False


def is_offline() -> bool:
    """Follows `HF_HUB_OFFLINE` as huggingface_hub does, and also if it was set after the import."""
    setting = os.getenv("HF_HUB_OFFLINE") or os.getenv("TRANSFORMERS_OFFLINE") or ""
    constants = sys.modules.get("huggingface_hub.constants")
    return setting.upper() in ("1", "ON", "YES", "TRUE") or bool(
        getattr(constants, "HF_HUB_OFFLINE", False)
    )


def check_online(label: str) -> None:
    """Raises if a URL that is about to be requested is the Hub's, and the Hub is off limits."""
    if is_offline() and (label.lower().startswith("hf://") or _on_site(label) is not None):
        raise Error(
            f"{label} is on the Hub, and HF_HUB_OFFLINE is set: unset it, or give a local folder "
            "or the id of a model that is in the Hub cache."
        )


def parse(url: str) -> Address | None:
    """Returns what an `hf://` URL or one from a browser names, or None if it is no model's.

    Raises:
        Error: If it is a page of the Hub's site that shows no checkpoint.
    """
    if url.lower().startswith("hf://"):
        rest = url[len("hf://") :].strip("/")
        match = None if rest.startswith(_NOT_MODELS) else _FSSPEC.fullmatch(_unprefixed(rest))
        return match and Address(match["repo"], _revision(match), match["path"] or "")
    if (page := _on_site(url)) is None:
        return None
    match = None if page.startswith(_NOT_MODELS) else _PAGE.fullmatch(page.removesuffix(".git"))
    if not match:
        if "/resolve/" in page:
            return None
        raise Error(
            f"The Hub's page /{page} is not a model's: give the model's id, as in "
            '"Qwen/Qwen3-0.6B", or the URL of its page.'
        )
    path, view = unquote(match["path"] or ""), match["view"]
    is_file = view in ("blob", "raw")
    if path and (not view or (is_file and not path.endswith(_WEIGHTS))):
        raise Error(f'The Hub\'s page /{page} shows no weights: give the id "{match["repo"]}".')
    return Address(match["repo"], _revision(match), path, view == "resolve")


def _on_site(url: str) -> str | None:
    """Returns the path of a URL on the Hub's site or at `HF_ENDPOINT`, without its query."""
    sites = [_SITE, *filter(None, [re.escape(os.getenv("HF_ENDPOINT", "").rstrip("/"))])]
    match = re.fullmatch(rf"(?is)(?:{'|'.join(sites)})(/[^?#]*)?(?:[?#].*)?", url.strip())
    return match and (match[1] or "").strip("/")


def _unprefixed(rest: str) -> str:
    return rest.removeprefix("models/") if rest.count("/") > 1 else rest


def _revision(match: re.Match[str]) -> str | None:
    return match["revision"] and unquote(match["revision"])
