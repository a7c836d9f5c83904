"""This module makes single requests to an Azure container, for loads and saves alike.

They go through the SDK client that adlfs has set up. adlfs's own methods cannot stage blocks from
several processes or give a read's ETag, and some of them create a container that is absent.
"""

import copy
import errno
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from fsspec.asyn import sync

from dcp_hf.storage.faults import Interrupted, describe
from dcp_hf.storage.stores.connection import Connection

_Result = TypeVar("_Result")

# Azure's status is 404 or 409 for these, which tell a caller without credentials to bring some.
_DENIED = ("ResourceNotFound", "PublicAccessNotPermitted")
# Other codes share the statuses of these, such as those for a blob that is leased or immutable.
_CONDITION_FAILED = ("ConditionNotMet", "BlobAlreadyExists")
# At INFO the SDK logs some 25 lines for each request, which would bury a training job's own log.
_SILENT = logging.Logger(__name__, logging.WARNING)


class ContainerNotFound(FileNotFoundError):
    """`ContainerNotFound` means that the account has no container of that name."""


class Blob(NamedTuple):
    """A `Blob` has a size and an ETag.

    Azure quotes an ETag in some answers; here it has no quotes.
    """

    size: int
    etag: str


class _ErrorResponse(Exception):
    """An `_ErrorResponse` is an error that Azure has answered with.

    `faults` takes the status from `response`.
    """

    def __init__(self, text: str, response: Any) -> None:
        super().__init__(text)
        self.response = response


class Container:
    """A `Container` reaches the blobs under `container/prefix`. The caller does the retrying."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._name, _, prefix = connection.root.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""

    def list(self, folder: str) -> dict[str, Blob | None]:
        """Returns what lies directly in the folder, with None for a subfolder."""
        start, listing = self._prefix + (f"{folder}/" if folder else ""), dict[str, Blob | None]()

        async def request(client: Any, options: dict[str, Any]) -> None:
            async for item in client.walk_blobs(start, include=["metadata"], **options):
                name = item.name[len(start) :]
                if name.endswith("/") or _is_directory(item):
                    listing[name.rstrip("/")] = None
                else:
                    listing[name] = Blob(item.size, item.etag.strip('"'))

        self._run(request)
        listing.pop("", None)
        return listing

    def find(self, folder: str) -> dict[str, bool]:
        """Tells, of the folder and of each name in it at any depth, whether it is a directory.

        Blobs that have only uncommitted blocks are included. Only an account with a hierarchical
        namespace has directories, unless a tool such as BlobFuse has marked them.
        """
        include = ["metadata", "uncommittedblobs"]

        async def request(client: Any, options: dict[str, Any]) -> dict[str, bool]:
            items = client.list_blobs(self._prefix + folder, include=include, **options)
            return {item.name[len(self._prefix) :]: _is_directory(item) async for item in items}

        return {
            name: directory
            for name, directory in self._run(request).items()
            if name.startswith(f"{folder}/") or (name == folder and directory)
        }

    def read(self, name: str, start: int = 0, end: int | None = None) -> tuple[Blob, bytes]:
        """Reads a range with the version that it belongs to, in one request for up to 32 MiB."""
        # Without a range, an empty blob can be read too.
        span = (start, end and end - start) if start or end else ()

        async def request(client: Any, options: dict[str, Any]) -> tuple[Blob, bytes]:
            download = await client.download_blob(self._prefix + name, *span, **options)
            size = int(download.properties.content_range.rpartition("/")[2])
            return Blob(size, download.properties.etag.strip('"')), await download.readall()

        return self._run(request)

    def etag(self, name: str) -> str | None:
        """Returns a blob's ETag, or None if it is absent or has only uncommitted blocks."""
        try:
            return str(self._on_blob(name, "get_blob_properties").etag).strip('"')
        except FileNotFoundError:
            return None

    def put(self, name: str, content: bytes, seconds: float, **condition: Any) -> str:
        """Writes a blob in one request, and returns its ETag. `if_version` gives `condition`."""

        async def request(client: Any, options: dict[str, Any]) -> Any:
            blob = client.get_blob_client(self._prefix + name)
            # Above this size the SDK stages blocks. It is a setting that all its clients share.
            if len(content) > blob._config.max_single_put_size:
                blob._config = copy.copy(blob._config)
                blob._config.max_single_put_size = len(content)
            return await blob.upload_blob(content, overwrite=True, **options, **condition)

        return str(self._run(request, seconds)["etag"]).strip('"')

    def stage(self, name: str, block: str, content: bytes, seconds: float) -> None:
        """Uploads one block, which stays invisible until it is committed."""
        self._on_blob(name, "stage_block", block, content, seconds=seconds)

    def commit(self, name: str, blocks: Sequence[str], **condition: Any) -> None:
        """Makes these blocks the blob's content. Azure discards all others that are staged."""
        self._on_blob(name, "commit_block_list", [*blocks], **condition)

    def blocks(self, name: str, *, committed: bool) -> Sequence[str]:
        """Returns the ids of the blob's committed blocks, or of those that are only staged."""
        lists = self._on_blob(name, "get_block_list", "committed" if committed else "uncommitted")
        return [block.id for block in lists[not committed]]

    def delete(self, name: str) -> None:
        """Deletes a blob with its uncommitted blocks, or an empty directory."""
        self._on_blob(name, "delete_blob")

    def _on_blob(
        self, name: str, method: str, *arguments: Any, seconds: float | None = None, **given: Any
    ) -> Any:
        async def request(client: Any, options: dict[str, Any]) -> Any:
            blob = client.get_blob_client(self._prefix + name)
            return await getattr(blob, method)(*arguments, **options, **given)

        return self._run(request, seconds)

    def _run(
        self,
        request: Callable[[Any, dict[str, Any]], Awaitable[_Result]],
        seconds: float | None = None,
    ) -> _Result:
        """Runs `request` with the container's client, and the options that every call takes."""
        from azure.core.exceptions import AzureError

        filesystem = self._connection.filesystem
        client, given = filesystem.service_client, filesystem.storage_options
        options: dict[str, Any] = {
            # The SDK would wait for 15 seconds before its first retry.
            "retry_total": 0,
            "connection_timeout": given.get("connection_timeout") or self._connection.stall_seconds,
            "read_timeout": given.get("read_timeout") or self._connection.stall_seconds,
        }
        if not logging.getLogger("azure").isEnabledFor(logging.DEBUG):
            options["logger"] = _SILENT
        try:
            container = client.get_container_client(self._name)
            result: _Result = sync(filesystem.loop, request, container, options, timeout=seconds)
        except AzureError as cause:
            raise _translated(cause) from None
        return result


def if_version(etag: str | None) -> dict[str, Any]:
    """Returns the condition that a blob has this ETag, or with None that there is no blob."""
    from azure.core import MatchConditions

    if etag is None:
        return {"match_condition": MatchConditions.IfMissing}
    return {"match_condition": MatchConditions.IfNotModified, "etag": f'"{etag}"'}


def _is_directory(item: Any) -> bool:
    metadata = {key.lower(): value for key, value in (item.metadata or {}).items()}
    return metadata.get("hdi_isfolder") == "true" and not item.size


def _translated(error: Any) -> Exception:
    """Keeps Azure's status, code and first sentence. The rest may quote a request's signature."""
    from azure.core.exceptions import ClientAuthenticationError

    response = getattr(error, "response", None)
    if isinstance(error, ClientAuthenticationError) and response is None:
        return PermissionError(errno.EACCES, describe(error))
    if response is None or response.status_code < 300:
        # The SDK reports a body that broke off as an HTTP error without a failed response.
        unanswered: Exception = error
        return Interrupted(describe(error)) if hasattr(error, "response") else unanswered
    status, code = response.status_code, response.headers.get("x-ms-error-code", "")
    sentence = str(error.message).partition("\n")[0]
    text = f"HTTP {status} {code}".rstrip() + f": {sentence}"
    if code in _DENIED:
        return PermissionError(errno.EACCES, text)
    if code in _CONDITION_FAILED:
        return FileExistsError(errno.EEXIST, text)
    if status == 404:
        kind = ContainerNotFound if code == "ContainerNotFound" else FileNotFoundError
        return kind(errno.ENOENT, text)
    return OSError(errno.EIO, text) if status == 412 else _ErrorResponse(text, response)
