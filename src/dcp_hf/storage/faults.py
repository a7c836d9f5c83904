"""Tells what a storage client's exception means. Every library has types of its own."""

import errno
from collections.abc import Iterator

_BY_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    410: errno.ENOENT,
    412: errno.EEXIST,
    501: errno.ENOSYS,
}
# Matched by name, so that no library is imported for the sake of its exceptions.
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
    "IncompleteRead",
    "IncompleteReadError",
    "TransportError",
}
_BUSY = {408, 429, 500, 502, 503, 504}


class Interrupted(ConnectionError):
    """A transient failure that no client has seen, such as a short body. Always retried."""


def http_status(error: BaseException) -> int | None:
    for each in _chain(error):
        response = getattr(each, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(each, "status", None)
            status = status or getattr(each, "code", None)
        if isinstance(status, int | str) and str(status).isdigit() and 300 <= int(status) < 600:
            return int(status)
    # gcsfs keeps nothing else of a 403.
    return 403 if str(error).startswith("Forbidden:") else None


def is_transient(error: BaseException) -> bool:
    if status := http_status(error):
        return status in _BUSY
    return not _BROKEN_CONNECTION.isdisjoint(_type_names(error))


def error_number(error: BaseException) -> int:
    """The `errno` with which `OSError` becomes the subclass that fits."""
    known = (_BY_TYPE[name] for name in _type_names(error) if name in _BY_TYPE)
    return _BY_STATUS.get(http_status(error) or 0) or next(known, errno.EIO)


def describe(error: BaseException) -> str:
    """One line, which may hold credentials."""
    text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    status = http_status(error)
    return f"HTTP {status}: {text}" if status and str(status) not in text else text


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _type_names(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]
