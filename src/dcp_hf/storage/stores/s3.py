"""This module has the store for S3 and its imitations, each of which differs in ways of its own.

No option says which store it is. A request is first sent as Amazon S3 takes it, and if the store
refuses that, in another form, which `s3_capabilities` then keeps for the process.
"""

import base64
import builtins
import errno
import hashlib
import json
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from io import BytesIO
from itertools import islice
from typing import Any

from fsspec.asyn import sync
from zlib_ng.zlib_ng import crc32

from dcp_hf.errors import Error
from dcp_hf.storage import faults
from dcp_hf.storage.stores.connection import Connection
from dcp_hf.storage.stores.http import range_headers, range_response, read_pieces
from dcp_hf.storage.stores.objects import ObjectStore, deadline, regrouped
from dcp_hf.storage.stores.s3_bucket import S3Bucket, S3Error, bare_etag
from dcp_hf.storage.stores.s3_capabilities import Capabilities, Condition, Support, capabilities_of
from dcp_hf.storage.stores.s3_conditions import condition_for, put_if, try_condition
from dcp_hf.storage.stores.s3_obstore import obstore_client
from dcp_hf.storage.stores.s3_preflight import Preflight
from dcp_hf.storage.stores.store import (
    PIECE_BYTES,
    Blocks,
    Entry,
    FileVersion,
    Needs,
    RangeResponse,
)

# One request deletes or lists at most this many keys.
_PAGE = 1000
# One request copies an object of at most this size.
_MAX_COPY = 5 << 30
# A store may be silent until it has copied an object, which must not be taken for an outage.
_SLOWEST_COPY_BYTES_PER_SECOND = 5 << 20
# An upload is completed up to this often while the store's 200 has neither a result nor an error.
_COMPLETIONS = 3
# This key in an object's metadata tells which upload made it.
_UPLOAD_MARK = "dcphfupload"
_CHECKSUM_SETTING = "request_checksum_calculation"
# After this many failures in a row, obstore is taken to lack something that s3fs has, such as the
# bucket's region or renewed credentials.
_OBSTORE_FAILURES = 4


class _PartBody:
    """A `_PartBody` holds a part once, however often it is sent.

    aiohttp sends a stream in small pieces. It would copy `bytes` whole before that, and anything
    else would pass whole through asyncio's buffer.
    """

    def __init__(self, data: BytesIO) -> None:
        self._data, self._is_used = data, False

    def view(self) -> memoryview:
        return self._data.getbuffer()

    def stream(self) -> BytesIO:
        """Returns a stream for one request. An abandoned one may still be reading the last."""
        if self._is_used:
            content = self._data.getvalue()
            self.close()
            self._data = BytesIO(content)
        self._is_used = True
        self._data.seek(0)
        return self._data

    def close(self) -> None:
        """Frees the memory now, unless a traceback has a view of it."""
        with suppress(BufferError):
            self._data.close()


class S3Store(ObjectStore):
    """An `S3Store` is a folder in an S3 bucket.

    s3fs lists it, finds the credentials and has the last word on any failure. A load reads ranges
    through obstore where it can. A save adds its own checksum to each body, because botocore would
    hash every body twice, all in one thread.
    """

    streams = True

    def __init__(self, connection: Connection, budget: int | None = None) -> None:
        config = dict(connection.options.get("config_kwargs") or {})
        self._checksum_setting = config.get(_CHECKSUM_SETTING)
        if budget is not None:
            config[_CHECKSUM_SETTING] = "when_required"
            config["s3"] = {"payload_signing_enabled": False} | (config.get("s3") or {})
            connection = connection.with_options(config_kwargs=config)
        super().__init__(connection, budget)
        self._bucket = S3Bucket(connection)
        self._capabilities = Capabilities() if budget is None else capabilities_of(self._bucket)
        self._additional: Mapping[str, Any] = self._filesystem.s3_additional_kwargs
        # This holds the mark of each upload that this process has begun.
        self._marks: dict[str, str] = {}
        self._preflight: Preflight | None = None
        self._obstore_failures = 0

    def list(self, folder: str = "") -> dict[str, Entry]:
        entries = self._bucket.entries(folder, self._call)
        # A save lists its folder before it cuts any file into parts.
        if "fixed_upload_size" not in self._filesystem.storage_options:
            self.part_sizes = self.part_sizes._replace(
                uniform=not self._capabilities.takes_unequal_parts
            )
        return {name: Entry(size, etag or None) for name, (size, etag) in entries.items()}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        # Without a range, an empty object can be read too.
        span = {"Range": f"bytes={start}-{end - 1 if end else ''}"} if start or end else {}

        def attempt() -> bytes:
            body, loop = self._send("get_object", name, **span)["Body"], self._filesystem.loop
            try:
                return bytes(sync(loop, body.read))
            except Exception as cause:
                raise faults.Interrupted(faults.describe(cause)) from None
            finally:
                loop.call_soon_threadsafe(body.close)

        content = self._sending(attempt)
        self._capabilities.has_read = True
        return content

    @contextmanager
    def request_range(
        self, name: str, start: int, end: int, pinned: FileVersion | None
    ) -> Iterator[RangeResponse]:
        # An unpinned file may well be absent, which would then take two requests to find out.
        tries_obstore = pinned and self._obstore_failures < _OBSTORE_FAILURES and self._obstore
        if tries_obstore and (served := self._request_through_obstore(name, start, end)):
            yield served
            return
        # Unlike `cat_file`, this gives the ETag, and the body as it arrives.
        response = self._bucket.send("get_object", name, Range=range_headers(start, end)["Range"])
        # A failure that both clients meet, as in an outage, says nothing about obstore.
        self._obstore_failures += bool(tries_obstore)
        body, headers = response["Body"], response["ResponseMetadata"]["HTTPHeaders"]
        loop = self._filesystem.loop
        try:
            tag, pieces = bare_etag(response.get("ETag")), read_pieces(loop, body.read)
            yield range_response(self.url(name), range(start, end), headers, tag, pieces)
        finally:
            loop.call_soon_threadsafe(body.close)

    def _request_through_obstore(self, name: str, start: int, end: int) -> RangeResponse | None:
        """Returns None after any failure, so that s3fs can try."""
        with suppress(Exception):
            result = self._obstore.get(self._bucket.prefix + name, options={"range": (start, end)})
            version = FileVersion(result.meta["size"], bare_etag(result.meta["e_tag"]))
            self._obstore_failures = 0
            return RangeResponse(version, iter(result.stream(PIECE_BYTES)))
        return None

    @cached_property
    def _obstore(self) -> Any:
        return obstore_client(self._filesystem, self._bucket.name)

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        part = self.part_sizes.for_file(size).best
        if size <= part:
            self._sending(partial(self._put, next(regrouped(blocks(), part), b""), name))
        else:
            self._upload_in_parts(name, regrouped(blocks(), part), partial(self.complete, name))

    def copy(self, name: str, new: str, size: int) -> None:
        """Copies within the store. A large object, or one not confirmed, is read and written."""
        silence = self._filesystem.config_kwargs["read_timeout"] or math.inf
        source = {"Bucket": self._bucket.name, "Key": self._bucket.prefix + name}
        # A customer's encryption key is needed twice: for the source and for the copy.
        key = {f"CopySource{k}": v for k, v in self._additional.items() if "SSECustomer" in k}
        with suppress(OSError):
            if size <= min(_MAX_COPY, silence * _SLOWEST_COPY_BYTES_PER_SECOND):
                response = self._call("copy_object", new, CopySource=source, **key)
                if "ETag" in response.get("CopyObjectResult", ()):
                    return
        super().copy(name, new, size)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete_object", name)

    def remove_folder(self, name: str) -> None:
        self._remove_listed(name)
        self._remove_empty_folders(name)

    def remove_known_folder(self, name: str, files: Sequence[str]) -> None:
        """Removes these files while the folder is being listed, which can save a round trip."""
        keys = [self._bucket.key_of(name) + file for file in files]
        if keys and self._preflight:
            inside = (each for each in self._preflight.written if each.startswith(f"{name}/"))
            keys += (self._bucket.prefix + each for each in inside)
        known = [partial(self._remove_keys, keys)] if keys else []
        self.together(*known, partial(self._remove_listed, name, keys))
        self._remove_empty_folders(name)

    def prune(self, names: Iterable[str]) -> None:
        self.each(self._remove_empty_folders, {n.partition("/")[0] for n in names if "/" in n})

    def begin_upload(self, name: str, scratch: str) -> str:
        mark = secrets.token_hex(8)
        metadata = {**self._additional.get("Metadata", {}), _UPLOAD_MARK: mark}

        def attempt() -> str:
            try:
                response = self._send("create_multipart_upload", name, Metadata=metadata)
            except S3Error as error:
                if error.status not in (405, 501) and error.code != "NotImplemented":
                    raise
                reason = self._connection.scrub(str(error))
                raise Error(
                    f"{self.label} takes no multipart uploads ({reason}), which large files need: "
                    "save to a local folder, and copy that to the store."
                ) from None
            return _field(response, "UploadId")

        self._marks[upload := self._sending(attempt)] = mark
        return upload

    def put_part(self, name: str, upload: str, number: int, data: BytesIO) -> str:
        """Uploads a part. Its receipt is its entry in the request that joins them, in JSON."""
        body = _PartBody(data)

        def attempt() -> str:
            response = self._send_body(
                "upload_part", name, body, UploadId=upload, PartNumber=number
            )
            receipt = {"ETag": _field(response, "ETag")}
            if (field := f"Checksum{self._additional.get('ChecksumAlgorithm')}") in response:
                receipt[field] = response[field]
            return json.dumps(receipt)

        with closing(body):
            return self._sending(attempt)

    def complete(self, name: str, upload: str, receipts: Sequence[str]) -> None:
        """Joins the parts. S3 sends its 200 before it does, so only the body shows success."""
        parts = [
            {"PartNumber": at, **json.loads(receipt)} for at, receipt in enumerate(receipts, 1)
        ]
        request = {"UploadId": upload, "MultipartUpload": {"Parts": parts}}
        for _ in range(_COMPLETIONS):
            try:
                if "ETag" in self._call("complete_multipart_upload", name, **request):
                    return
            except FileNotFoundError:
                # If only the response was lost, the upload is gone because it is the object now.
                if self._is_made_by(name, upload):
                    return
                raise
            except OSError as cause:
                if "same length" not in str(cause):
                    raise
                raise Error(
                    f"{self.label} takes only parts of one size ({cause.strerror}): add "
                    '"fixed_upload_size": True to storage_options, and save again.'
                ) from None
            if self._is_made_by(name, upload):
                return
        raise OSError(errno.EIO, f"HTTP 200 with no result, and the parts of {name} are not joined")

    def abort(self, name: str, upload: str) -> None:
        with suppress(FileNotFoundError):
            self._call("abort_multipart_upload", name, UploadId=upload)

    def abort_uploads(self, ours: Callable[[str], bool]) -> None:
        prefix, vendor = self._bucket.prefix, self._capabilities.vendor
        listings: builtins.list[Iterable[tuple[str, str]]] = []
        if vendor != "minio" or not prefix:
            listings.append(self._uploads(prefix))
        # MinIO takes a prefix for a whole key, so the start of the bucket's list is searched.
        if vendor in ("minio", "unknown") and prefix:
            listings.append(islice(self._uploads(""), _PAGE))
        uploads = {
            (key.removeprefix(prefix), upload)
            for listing in self.each(tuple, listings)
            for key, upload in listing
            if key.startswith(prefix)
        }
        with suppress(PermissionError):
            self.each(lambda pair: self.abort(*pair), (pair for pair in uploads if ours(pair[0])))

    def _preflight_tests(self, scratch: str, needs: Needs) -> Sequence[Callable[[], None]]:
        self._preflight = Preflight(self, self._capabilities, self._try_condition, scratch)
        return self._preflight.tests(needs)

    def _try_condition(self, name: str, condition: Condition) -> Support:
        put = partial(self._put, b"")
        return self._sending(lambda: try_condition(self._capabilities, put, name, condition))

    def _swap(self, name: str, content: bytes, version: str | None) -> str:
        if self._preflight:
            self._preflight.wait_for(condition_for(version))
        put = partial(self._put, content)
        return self._sending(lambda: put_if(self._bucket, self._capabilities, put, name, version))

    def _put(self, body: bytes | bytearray, name: str, **condition: str) -> str:
        """Makes one attempt to write an object, and returns its version."""
        return bare_etag(_field(self._send_body("put_object", name, body, **condition), "ETag"))

    def _send_body(
        self, method: str, name: str, body: bytes | bytearray | _PartBody, **arguments: Any
    ) -> Any:
        """Sends a body with its CRC-32, or with its MD5 to a store that refuses that header."""

        def content() -> bytes | bytearray | memoryview:
            return body.view() if isinstance(body, _PartBody) else body

        def send(**more: Any) -> Any:
            timeout = deadline(len(content()))
            sent = body.stream() if isinstance(body, _PartBody) else body
            return self._send(method, name, Body=sent, timeout=timeout, **more)

        if not self._adds_checksums:
            return send(**arguments)
        damaged = False
        if self._capabilities.takes_crc32:
            try:
                return send(ChecksumCRC32=_base64(crc32(content()).to_bytes(4)), **arguments)
            except S3Error as error:
                # Stores word this refusal in many ways, so only another request can tell.
                if not error.is_refusal:
                    raise
                damaged = error.code == "XAmzContentChecksumMismatch"
        digest = hashlib.md5(content(), usedforsecurity=False).digest()
        response = send(ContentMD5=_base64(digest), **arguments)
        self._capabilities.takes_crc32 = damaged
        return response

    @cached_property
    def _adds_checksums(self) -> bool:
        """Whether to add checksums. The caller may have turned them off, or chosen botocore's."""
        session = self._filesystem.s3 and self._filesystem.session
        setting = self._checksum_setting or session.get_config_variable(_CHECKSUM_SETTING)
        turned_off = str(setting).lower() == "when_required"
        return not turned_off and "ChecksumAlgorithm" not in self._additional

    def _is_made_by(self, name: str, upload: str) -> bool:
        """Tells whether the object is that upload's. An older one may have the same name."""
        try:
            metadata = self._call("head_object", name).get("Metadata", {})
        except FileNotFoundError:
            return False
        marks = {key.lower(): value for key, value in metadata.items()}
        return bool(marks.get(_UPLOAD_MARK) == self._marks[upload])

    def _remove_listed(self, folder: str, skipped: Sequence[str] = ()) -> None:
        for page in self._bucket.pages(folder, self._call):
            listed = (item["Key"] for item in page.get("Contents", ()))
            if keys := [key for key in listed if key not in skipped]:
                self._remove_keys(keys)

    def _remove_keys(self, keys: Sequence[str]) -> None:
        """Removes one by one what the store does not remove in a single request.

        Some stores lack DeleteObjects, or want an MD5 with it, which botocore no longer sends.
        """
        objects = [{"Key": key} for key in keys]
        try:
            response = self._call("delete_objects", Delete={"Objects": objects, "Quiet": True})
            left = [error["Key"] for error in response.get("Errors", ())]
        except OSError:
            left = [*keys]
        self.each(self.remove, (key.removeprefix(self._bucket.prefix) for key in left))

    def _remove_empty_folders(self, folder: str) -> None:
        """Removes a folder on SeaweedFS, which lists it for minutes after its last object.

        SeaweedFS keeps a folder that still has any objects.
        """
        if self._capabilities.vendor == "seaweedfs":
            inner = [
                f"{folder}/{n}" for n, entry in self.list(folder).items() if entry.size is None
            ]
            self.each(self._remove_empty_folders, inner)
            self.remove(f"{folder}/")

    def _send(self, method: str, name: str | None = None, **arguments: Any) -> Any:
        """Makes one attempt at a request. A listing's headers tell which store this is."""
        response = self._bucket.send(method, name, **arguments)
        if method == "list_objects_v2":
            self._capabilities.identify(response["ResponseMetadata"]["HTTPHeaders"])
        return response

    def _call(self, method: str, name: str | None = None, **arguments: Any) -> Any:
        """Makes a request, and repeats it through an outage."""
        return self._sending(lambda: self._send(method, name, **arguments))

    def _uploads(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Yields the key and the id of each unfinished upload, as far as they can be listed."""
        after: dict[str, Any] = {}
        while True:
            try:
                page = self._call("list_multipart_uploads", Prefix=prefix, **after)
            except faults.Unavailable:
                raise
            except OSError:
                # Many roles may not list uploads, and some stores cannot.
                return
            yield from ((item["Key"], item["UploadId"]) for item in page.get("Uploads", ()))
            if not page.get("IsTruncated"):
                return
            after = {key: page.get(f"Next{key}", "") for key in ("KeyMarker", "UploadIdMarker")}


def _field(response: Mapping[str, Any], name: str) -> str:
    """Returns a field that a successful response must have. Its absence counts as transient."""
    if not response.get(name):
        raise faults.Interrupted(f"HTTP 200 with no {name}")
    return str(response[name])


def _base64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()
