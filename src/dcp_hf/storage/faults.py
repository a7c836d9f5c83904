"""This module tells what a storage client's exception means. Every library has types of its own."""

import errno
import re
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_BY_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    410: errno.ENOENT,
    412: errno.EEXIST,
    501: errno.ENOSYS,
}
# Types are matched by name, so that no library is imported for the sake of its exceptions.
_BY_TYPE = {
    "FileNotFoundError": errno.ENOENT,
    "NotFoundError": errno.ENOENT,
    "PermissionError": errno.EACCES,
    "PermissionDeniedError": errno.EACCES,
    "UnauthenticatedError": errno.EACCES,
    "NoCredentialsError": errno.EACCES,
    "PartialCredentialsError": errno.EACCES,
    "CredentialRetrievalError": errno.EACCES,
    "DefaultCredentialsError": errno.EACCES,
    "RefreshError": errno.EACCES,
    "FileExistsError": errno.EEXIST,
    "GenerationMismatchError": errno.EEXIST,
    "PreconditionError": errno.EEXIST,
}
_BROKEN_CONNECTION = {
    "ConnectionError",
    "TimeoutError",
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
    "HttpProcessingError",
    "IncompleteRead",
    "IncompleteReadError",
    "ResponseParserError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TransportError",
    "gaierror",
}
_NO_ROUTE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# Clients report these as broken connections too, but they are mistakes in the request.
_MALFORMED = {
    "InvalidURL",
    "LocalProtocolError",
    "OfflineModeIsEnabled",
    "UnsupportedProtocol",
    "ValueError",
}
# 501, 505, 507 and 511 say that a store lacks a feature, room or a login.
_BUSY = {408, 429, *range(500, 600)} - {501, 505, 507, 511}
# S3 sends these codes with a status of 400 or 409.
_BUSY_CODES = {
    "ConditionalRequestConflict",
    "KMS.ThrottlingException",
    "OperationAborted",
    "RequestThrottled",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
}
# A body may have been damaged on its way, or the store may never take such a checksum.
_DAMAGED_CODES = {"BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch"}


class Interrupted(ConnectionError):
    """`Interrupted` is a transient failure that no client has noticed, such as a short body.

    It is retried.
    """


class Unavailable(OSError):
    """`Unavailable` means that a transient failure has outlasted the retries of a request."""

    def __init__(self, answer: str) -> None:
        super().__init__(errno.EIO, answer)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return type(self), (self.strerror,)


def http_status(error: BaseException) -> int | None:
    """Returns the HTTP status that the error, or one that it wraps, stands for."""
    # aiohttp gives the code 400 to an answer that it cannot parse, such as one that broke off.
    if any("HttpProcessingError" in _type_names(link) for link in _chain(error)):
        return None
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(link, "status", None)
            status = status or getattr(link, "code", None)
        if isinstance(status, int | str) and str(status).isdigit() and 300 <= int(status) < 600:
            return int(status)
    # gcsfs keeps nothing else of a 403.
    return 403 if str(error).startswith("Forbidden:") else None


def is_transient(error: BaseException) -> bool:
    """Tells whether the same request may succeed later. An untrusted certificate will not."""
    if (
        isinstance(error, Interrupted)
        or needs_only_brief_retry(error)
        or _is_token_server_down(error)
    ):
        return True
    if status := http_status(error):
        return status in _BUSY or not _BUSY_CODES.isdisjoint(_s3_codes(error))
    if error_number(error) != errno.EIO or any(map(_is_mistake, _chain(error))):
        return False
    return any(
        not _BROKEN_CONNECTION.isdisjoint(_type_names(link))
        or (isinstance(link, OSError) and link.errno in _NO_ROUTE)
        for link in _chain(error)
    )


def needs_only_brief_retry(error: BaseException) -> bool:
    """Tells whether a failure is one that passes at once or never."""
    # GCS answers so to a token that expired on its way, and to a wrong one.
    expired = http_status(error) == 401 and "Invalid Credentials" in str(error)
    expired = expired and not _is_token_server_down(error)
    return expired or not _DAMAGED_CODES.isdisjoint(_s3_codes(error))


def is_unknown_host(error: BaseException) -> bool:
    """Tells whether a name server has said that there is no such host, as for a mistyped one."""
    return any(
        isinstance(link, socket.gaierror) and link.errno != socket.EAI_AGAIN
        for link in _chain(error)
    )


def retry_after(error: BaseException) -> float | None:
    """Returns the seconds that the answer's `Retry-After` or `RateLimit` header asks for."""
    headers, waits = _headers(error), []
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", after):
        waits.append(float(after))
    with suppress(ValueError, OverflowError):
        waits.append(parsedate_to_datetime(after).timestamp() - time.time())
    # As in `"api";r=0;t=55`: no request remains, and the window ends in 55 seconds.
    for policy in headers.get("ratelimit", "").split(","):
        fields = dict(re.findall(r";\s*([rt])\s*=\s*([0-9]{1,9})", policy))
        if fields.get("r") == "0" and "t" in fields:
            waits.append(float(fields["t"]))
    return max(0.0, *waits) if waits else None


def error_number(error: BaseException) -> int:
    """Returns the `errno` with which `OSError` becomes the subclass that fits."""
    known = (_BY_TYPE[name] for name in _type_names(error) if name in _BY_TYPE)
    return _BY_STATUS.get(http_status(error) or 0) or next(known, errno.EIO)


def describe(error: BaseException) -> str:
    """Describes the error in one line, which may hold credentials."""
    text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    # botocore says only that it could not connect, and not why.
    reason = str(getattr(_chain(error)[-1], "strerror", None) or "")
    if reason not in text:
        text = f"{text} ({reason})"
    status = http_status(error)
    return f"HTTP {status}: {text}" if status and str(status) not in text else text


def _is_token_server_down(error: BaseException) -> bool:
    """Tells whether a token could not be renewed for now, which gcsfs reports as a 401."""
    renewals = (link for link in _chain(error) if "RefreshError" in _type_names(link))
    return any(
        getattr(link, "retryable", False) or (link.__cause__ and is_transient(link.__cause__))
        for link in renewals
    )


def _is_mistake(error: BaseException) -> bool:
    """Tells whether what looks like a broken connection is a mistake in the request."""
    # The other TLS failures are connections that broke. This one is https to a plain HTTP port.
    if isinstance(error, ssl.SSLError) and re.search("WRONG_VERSION|RECORD_LAYER", str(error)):
        return True
    # `ssl.SSLCertVerificationError` is a `ValueError`.
    return not _MALFORMED.isdisjoint(_type_names(error))


def _s3_codes(error: BaseException) -> list[str]:
    responses = (getattr(item, "response", None) for item in _chain(error))
    return [item.get("Error", {}).get("Code") for item in responses if isinstance(item, dict)]


def _headers(error: BaseException) -> dict[str, str]:
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(response, "headers", None) or getattr(link, "headers", None)
        if isinstance(headers, Mapping):
            return {str(name).lower(): str(value) for name, value in headers.items()}
    return {}


def _chain(error: BaseException) -> list[BaseException]:
    """Lists the error and those that it wraps. `__context__` may be an unrelated one."""
    chain = [error]
    for link in chain:
        chain += (inner for inner in _wrapped(link) if not any(inner is old for old in chain))
    return chain


def _wrapped(error: BaseException) -> Iterator[BaseException]:
    # botocore keeps it in `kwargs`, Azure in `inner_exception`, and aiohttp and httpx in `args`.
    kept = getattr(error, "kwargs", None)
    inner = kept.get("error") if isinstance(kept, dict) else getattr(error, "inner_exception", None)
    return (e for e in (error.__cause__, inner, *error.args) if isinstance(e, BaseException))


def _type_names(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]
