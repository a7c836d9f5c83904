"""This module opens a Hub model: in the cache if its weights are there, else by range or download.

The weights are downloaded only from a server that does not send ranges, never after a failure.
"""

import json
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.quant.schemes import SIDE_FILES
from dcp_hf.requirements import check_version
from dcp_hf.storage import credentials, folder
from dcp_hf.storage.files import LocalPath, StorePath
from dcp_hf.storage.pinning import PinnedStore, RemotePath, concurrently
from dcp_hf.storage.stores import hub_urls
from dcp_hf.storage.stores.http import NoRanges
from dcp_hf.storage.stores.hub import HubStore
from dcp_hf.storage.stores.hub_client import HubClient, NoAccess
from dcp_hf.storage.threads import share_out

_COMMIT = re.compile("[0-9a-f]{40}")
# A load reads these files beside the weights.
_CONFIGS = (folder.CONFIG, ADAPTER_CONFIG, folder.LAYOUT_MANIFEST, *SIDE_FILES)
# For this long, ranks that open a branch for the nth time get the commit that the first one got.
_BRANCH_SECONDS = 60
_COMMIT_SECONDS = 3600
_DOWNLOADS = 8

# This counts how often the process has resolved each branch, by the URL of the request.
_resolutions = Counter[str]()
# This holds the files of each commit, also by the URL of the request.
_commits: dict[str, list[str]] = {}


class Unreachable(Error):
    """`Unreachable` means that the Hub has given no answer to use."""


def open_hub_url(
    path: str, revision: str | None, options: Mapping[str, Any] | None
) -> tuple[StorePath, str, str] | None:
    """Returns the path, the commit and the id for the URL of a model on the Hub, or else None."""
    if not (address := hub_urls.parse(path)):
        return None
    # Options and credentials that are meant for another client leave the URL to that client.
    if address.is_download and (options or credentials.split(path).user or not _is_installed()):
        return None
    if set(options or ()) - {"token", "endpoint"}:
        if path.lower().startswith("hf://"):
            return None
        raise Error("For a page of the Hub, storage_options can give only a token: drop the rest.")
    # A commit takes the place of a branch when a reader goes back to the version that it loaded.
    pins = _COMMIT.fullmatch(revision or "") and not _COMMIT.fullmatch(address.revision or "")
    if revision and address.revision not in (None, revision) and not pins:
        raise Error(f"The URL names the revision {address.revision}: leave out {revision}.")
    opened = open_repo(address.repo, revision or address.revision, address.path, options)
    return *opened, address.repo


def open_repo(
    repo: str, revision: str | None, inside: str = "", options: Mapping[str, Any] | None = None
) -> tuple[StorePath, str]:
    """Returns the folder, or the path `inside` it, and the commit that all its files come from."""
    if not _is_installed():
        raise Error(
            f"{repo} is not a local path. To read it from the Hub, install huggingface_hub "
            "(the extra `hub` of dcp-hf)."
        )
    check_version("huggingface_hub")
    for name in filter(None, (revision, inside)):
        if not folder.is_relative_name(name):
            raise Error(f"{name!r} is no revision or path that {repo} could have: correct it.")
    cached = _cached_commit(repo, revision)
    if hub_urls.is_offline():
        if not cached or not (_snapshot(repo, cached) / inside).exists():
            command = f"hf download {repo}" + (f" --revision {revision}" if revision else "")
            raise Error(
                f"{posixpath.join(repo, inside).rstrip('/')} is not a local path, and the Hub "
                f"cache does not have it at {revision or 'main'}. HF_HUB_OFFLINE is set: unset "
                f"it, or run `{command}` with this HF_HOME where the Hub can be reached."
            )
        return _snapshot(repo, cached) / inside, cached

    client = HubClient(repo, options)
    in_cache = _snapshot(repo, cached or "") / inside
    # A cluster may be cut off from the Hub. A cached config is all that `megatron.config` needs.
    is_usable = bool(cached) and any((in_cache / name).exists() for name in _CONFIGS)
    is_whole = bool(cached) and (_has_weights(in_cache) or (in_cache / ADAPTER_WEIGHTS).exists())
    try:
        commit, files = resolve(client, revision, optional=is_whole)
    except (Unreachable, NoAccess) as failure:
        if not cached or not (is_whole or (is_usable and isinstance(failure, Unreachable))):
            raise
        if cached != revision or not is_whole:
            warnings.warn(
                f"{repo} is read from the Hub cache at commit {cached}, which may not be the "
                f"latest. Set HF_HUB_OFFLINE=1 to do so without asking the Hub. {failure}",
                stacklevel=1,
            )
        return in_cache, cached
    return _open_commit(client, commit, files, inside), commit


def resolve(client: HubClient, revision: str | None, *, optional: bool) -> tuple[str, list[str]]:
    """Returns a revision's commit and its files. For `optional`, see `Endpoint.retrying`."""
    url, is_commit = client.info_url(revision), bool(_COMMIT.fullmatch(revision or ""))
    if revision and url in _commits:
        return revision, _commits[url]
    _resolutions[url] += not is_commit
    seconds = _COMMIT_SECONDS if is_commit else _BRANCH_SECONDS
    ask = partial(client.ask, "GET", url, seconds=seconds, version=_resolutions[url])
    try:
        info = json.loads(client.retrying(ask, optional=optional).body or b"")
        commit = info["sha"]
        files = [sibling["rfilename"] for sibling in info.get("siblings") or ()]
        if not _COMMIT.fullmatch(commit):
            raise ValueError(commit)
    except OSError as cause:
        raise _unreachable(client, str(cause.strerror)) from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise _unreachable(client, "its answer names no commit") from None
    files = _commits[client.info_url(commit)] = list(filter(folder.is_relative_name, files))
    return commit, files


def download(client: HubClient, commit: str, names: Iterable[str]) -> None:
    """Fetches into the Hub cache those of the files that it lacks."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def fetch(name: str) -> None:
        account: dict[str, Any] = {"token": client.token or False, "endpoint": client.site}
        try:
            hf_hub_download(client.repo, name, revision=commit, **account)
        except LocalEntryNotFoundError as absent:
            # An outage is the cause of this error, which by itself would pass for a 404.
            raise absent.__cause__ or absent from None

    def work(taken: Iterable[str]) -> None:
        for name in taken:
            try:
                client.retrying(partial(fetch, name))
            except OSError as cause:
                raise _unreachable(client, f"{name}: {cause.strerror}") from None

    snapshot = _snapshot(client.repo, commit)
    if missing := [name for name in names if not (snapshot / name).exists()]:
        share_out(missing, work, min(_DOWNLOADS, len(missing)))


def name_in_repo(path: StorePath, repo: str, commit: str) -> str:
    """Returns the name that a path which `open_repo` gave has within its repository."""
    if path.local is None:
        return path.key
    return "/".join(path.local.relative_to(_snapshot(repo, commit)).parts)


def path_on_hub(client: HubClient, commit: str, files: list[str], name: str = "") -> RemotePath:
    """Returns the Hub's own copy of a file or folder, given all the files of its commit."""
    return RemotePath(PinnedStore(HubStore(client, commit, files)), name)


def _open_commit(client: HubClient, commit: str, files: list[str], inside: str) -> StorePath:
    """Returns a path in the cache if the weights are or must be put there, else one on the Hub."""
    local, root = _snapshot(client.repo, commit), path_on_hub(client, commit, files)
    path = root / inside if inside else root
    if not (path.is_dir() or path.exists()):
        raise Error(f"{path} does not exist (404): check the URL.")
    parent = path if path.is_dir() else path.parent
    beside = [file for file in parent.iterdir() if not file.is_dir()]
    configs = [f.key for f in beside if f.name in _CONFIGS or f.name.endswith(".checksums.json")]
    indexes = [file.key for file in beside if file.name.endswith(".safetensors.index.json")]
    # The model's own shards come first, before a copy in some other format.
    beside.sort(key=lambda file: (not file.name.startswith("model"), file.name))
    weights = [file.key for file in beside if file.suffix == ".safetensors"]
    if path.suffix == ".safetensors":
        weights = [path.key]

    if _has_weights(local / inside):
        download(client, commit, configs)
        return local / inside
    is_cached = weights and all((local / name).exists() for name in weights)
    if not is_cached and (not weights or _sends_ranges(parent, weights[0])):
        return path
    download(client, commit, [*configs, *indexes])
    single, index = (parent / folder.SINGLE).key, local / parent.key / folder.INDEX
    if path.is_dir() and single in weights:
        weights = [single]
    elif path.is_dir() and index.exists():
        weights = [folder.relative(file, local) for file in set(folder.read_index(index).values())]
    download(client, commit, weights)
    return local / inside


def _sends_ranges(parent: RemotePath, sample: str) -> bool:
    """Tries a range of one weight file, and meanwhile fetches the config and the index."""
    pinned, wanted = parent.pinned, (parent / folder.CONFIG, parent / folder.INDEX)
    calls = [
        partial(pinned.content, file.key, folder.limit_of(file.name), keep=True)
        for file in wanted
        if file.exists()
    ]
    try:
        # From the second byte, so that the whole file cannot pass for the range.
        concurrently([*calls, partial(pinned.read, sample, 1, 2)])
    except NoRanges:
        return False
    return True


def _is_installed() -> bool:
    return find_spec("huggingface_hub") is not None


def _unreachable(client: HubClient, answer: str) -> Unreachable:
    return Unreachable(
        f"{client.repo} is not a local path, and the Hub did not supply it ({answer}): check the "
        "name, the network and HF_ENDPOINT, and try again."
    )


def _cache_folder(repo: str) -> LocalPath:
    from huggingface_hub import constants

    cache = LocalPath(constants.HF_HUB_CACHE).expanduser()
    return cache / "--".join(["models", *repo.split("/")])


def _snapshot(repo: str, commit: str) -> LocalPath:
    """Returns the folder in the Hub cache that has, or would have, a commit's files."""
    return _cache_folder(repo).absolute() / "snapshots" / commit


def _cached_commit(repo: str, revision: str | None) -> str | None:
    """Returns the commit that the cache has for a revision, which a branch may have left since."""
    commit = revision or "main"
    try:
        if not _COMMIT.fullmatch(commit):
            commit = (_cache_folder(repo) / "refs" / commit).read_text().strip()
        return commit if _COMMIT.fullmatch(commit) and _snapshot(repo, commit).is_dir() else None
    except (OSError, ValueError):
        return None


def _has_weights(path: LocalPath) -> bool:
    """Tells whether a path in the cache has all the weights that transformers would choose."""
    if path.suffix == ".safetensors" or (path / folder.SINGLE).exists():
        return path.exists()
    index = path if path.name.endswith(".index.json") else path / folder.INDEX
    return index.exists() and all(f.exists() for f in set(folder.read_index(index).values()))
