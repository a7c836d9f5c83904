"""This module sets up a URL's fsspec file system, with timeouts and without its own retries."""

import base64
import copy
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from types import MethodType
from typing import Any, TypeVar
from urllib.parse import unquote

from fsspec.config import conf
from fsspec.core import url_to_fs

from dcp_hf.errors import Error
from dcp_hf.requirements import check_version
from dcp_hf.storage import credentials, faults, outages
from dcp_hf.storage.stores import azure_urls, hub_urls

_Result = TypeVar("_Result")

CONNECTIONS = 64
# A connection may stay silent for this long. A whole request has no limit, since links may be slow.
STALL_SECONDS = 20

_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "local": "file"}
_EXTRAS = {
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "hf": ("huggingface_hub", "hub"),
    "az": ("adlfs", "azure"),
}
# These options say which server has a bucket.
_ADDRESSES = ("endpoint_url", "client_kwargs", "account_name", "account_host", "connection_string")
_OBJECT_STORES = ("s3", "gs", "az")
_WEB = ("http", "https")

# File systems are kept for good. If a forked child collected one, it would close connections
# that its parent still uses.
_KEPT: set[Any] = set()


class Connection:
    """A `Connection` is the file system behind a URL. It may be pickled, and used after a fork.

    Making one raises `Error` if the protocol is unknown, its package absent or an option refused.

    Attributes:
        root: The URL's path, as the file system takes it.
        protocol: The usual name of the URL's scheme, such as "s3" for "s3a".
        label: The URL without credentials, for messages.
        query: The URL's query string, which may be a signature.
        options: The caller's `storage_options`, over those in fsspec's configuration.
        stall_seconds: How long a request may stay silent, unless the options say otherwise.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        options = options or {}
        scheme = url.partition("://")[0].lower()
        self.protocol = _ALIASES.get(scheme, scheme)
        bare, user, self.query = credentials.split(url)
        self.label = bare if bare.endswith("://") else bare.rstrip("/")
        hub_urls.check_online(self.label)
        # fsspec's own configuration is merged here, or the defaults below would hide it.
        for alias in (self.protocol, *(a for a, full in _ALIASES.items() if full == self.protocol)):
            options = {**conf.get(alias, {}), **options}
        if self.protocol in ("s3", "gs"):
            _check_bucket_url(self.label, self.query)
        self._secrets = credentials.secrets_of(url, options)
        # These clients log their paths, so their credentials travel as options.
        self._url = bare if self.protocol in _WEB or (self.protocol == "s3" and user) else url
        self._user, self.options = user, dict(options)
        server = "/".join(self.label.split("/")[:3])
        self._endpoint = server, repr([options.get(name) for name in _ADDRESSES])
        self._opened: dict[int, Any] = {}
        self._locks: dict[int, threading.Lock] = {}
        self.stall_seconds = STALL_SECONDS
        root = self._open()
        self.root = root.rstrip("/")
        self._prefix = f"{self.root}/" if root else ""

    def __repr__(self) -> str:
        return f"Connection({self.label!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}, "_locks": {}}

    @property
    def filesystem(self) -> Any:
        """The fsspec file system of this process."""
        if os.getpid() not in self._opened:
            self._open()
        return self._opened[os.getpid()]

    def path(self, name: str) -> str:
        """Returns the file system's path for a name under the root."""
        return self._prefix + name if name else self.root or self._prefix

    def split(self) -> tuple["Connection", str]:
        """Returns a connection to the root's parent, and the last part of the root."""
        parent = copy.copy(self)
        parent.root, slash, name = self.root.rpartition("/")
        parent._prefix, parent.label = parent.root + slash, self.label.removesuffix(f"/{name}")
        parent._opened = self._opened
        return parent, name

    def with_options(self, **options: Any) -> "Connection":
        """Returns a connection to the same place, with some options replaced."""
        other = copy.copy(self)
        other.options = self.options | options
        other._open()
        return other

    def exclusive(self) -> AbstractContextManager[object]:
        """Makes threads take turns on a synchronous file system, which may have one socket."""
        if self.filesystem.async_impl:
            return nullcontext()
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def scrub(self, text: str) -> str:
        """Removes this connection's credentials from a message."""
        return credentials.scrub(text, self._secrets)

    def retrying(self, call: Callable[[], _Result]) -> _Result:
        """Calls `call`, and waits out an outage, as `outages.Endpoint.retrying` describes."""
        endpoint = outages.endpoint(*self._endpoint)
        # With other protocols, one call may rightly take long, since it writes a whole file.
        with endpoint.watching() if self.protocol in _OBJECT_STORES else nullcontext():
            return endpoint.retrying(call, self._secrets)

    def _open(self) -> str:
        """Makes the file system for this process, and returns the URL's path in it."""
        for module in (*_EXTRAS.get(self.protocol, ())[:1], "fsspec"):
            check_version(module)
        try:
            options = _with_defaults(self.protocol, self._user, self.options)
            if self.protocol == "gs":
                # Shown the path, gcsfs would take the end of "run#1" for a generation.
                filesystem, root = url_to_fs("gs://", **options)[0], self.label.partition("://")[2]
            elif self.protocol == "az":
                filesystem, root = azure_urls.open_filesystem(
                    self.label, self._user, self.query, options
                )
            else:
                filesystem, root = url_to_fs(self._url, **options)
        except ImportError as cause:
            problem = _how_to_install(self.protocol) or self.scrub(str(cause))
        # A client may look for credentials, or connect, as it is made.
        except Exception as cause:
            problem = f"{self.scrub(faults.describe(cause))}. Check the URL and storage_options."
        else:
            _turn_off_retries(self.protocol, filesystem)
            self._opened[os.getpid()] = filesystem
            _KEPT.add(filesystem)
            return str(root)
        raise Error(f"{self.label} cannot be opened: {problem}")


def _turn_off_retries(protocol: str, filesystem: Any) -> None:
    """Leaves retries to `outages`. A client's own go on for minutes, silently and past Ctrl-C.

    gcsfs has no option for this. If its internals change, it retries as well.
    """
    with suppress(AttributeError):
        if protocol == "s3":
            filesystem.retries = 1
        elif protocol == "gs":
            filesystem._request = MethodType(type(filesystem)._request.__wrapped__, filesystem)


def _check_bucket_url(label: str, query: str) -> None:
    """Refuses what an S3 or GCS client would misread in a URL."""
    if query:
        raise Error(
            f"{label} is given with a query string, which cannot apply to all of a checkpoint's "
            "files: leave it out, and give credentials in storage_options."
        )
    if "//" in label.partition("://")[2]:
        raise Error(f"{label} has an empty name between two slashes: remove one.")


def _how_to_install(protocol: str) -> str | None:
    if protocol in _WEB:
        return "it needs aiohttp. Run `pip install aiohttp`."
    if protocol in _EXTRAS:
        return "it needs {}. Run `pip install 'dcp-hf[{}]'`.".format(*_EXTRAS[protocol])
    return None


def _with_defaults(protocol: str, user: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds timeouts and the URL's credentials to the options. The caller's own always win."""
    options = dict(given)
    name, _, password = map(unquote, user.partition(":"))
    if protocol in _OBJECT_STORES:
        options.setdefault("use_listings_cache", False)
    if protocol == "s3":
        limits = {
            "max_pool_connections": CONNECTIONS,
            "connect_timeout": STALL_SECONDS,
            "read_timeout": STALL_SECONDS,
            # botocore would ask for checksums with every GET, which some stores refuse.
            "response_checksum_validation": "when_required",
            "retries": {"total_max_attempts": 1},
        }
        options["config_kwargs"] = limits | (options.get("config_kwargs") or {})
        if user:
            options = {"key": name, "secret": password} | options
    elif protocol == "gs" and "timeout" not in (options.get("session_kwargs") or {}):
        options.setdefault("requests_timeout", _stall_timeout())
    elif protocol in _WEB:
        client = options.get("client_kwargs") or {}
        options["client_kwargs"] = {"timeout": _stall_timeout(), "trust_env": True} | client
        if user:
            basic = base64.b64encode(f"{name}:{password}".encode()).decode()
            options["headers"] = {"Authorization": f"Basic {basic}"} | options.get("headers", {})
    return options


def _stall_timeout() -> object:
    from aiohttp import ClientTimeout

    return ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
