"""This module writes an S3 object only if it is unchanged, as surely as the store allows.

Amazon S3 decides this atomically, from `If-Match` or `If-None-Match`. Other stores want the ETag
without quotes, refuse one header or both, or ignore them. Where a condition is not known to be
enforced, the object's version is compared just before the write. Only what another save writes
between those two requests can then be missed.

Each function here is one attempt, which the caller repeats whole. So a write that has waited out an
outage is compared again.
"""

from collections.abc import Callable
from typing import Any

from dcp_hf.storage.stores.s3_bucket import S3Bucket, S3Error, bare_etag
from dcp_hf.storage.stores.s3_capabilities import Capabilities, Condition, Support

# A function that sends `put_object` for a name with further arguments, and returns the new ETag.
Put = Callable[..., str]

# This ETag has the usual form, and no object has it.
_WRONG_ETAG = "0" * 32
# S3 answers 404 to `If-Match` for an absent object.
_FAILED = (404, 412)


def condition_for(version: str | None) -> Condition:
    """Returns the condition under which a write replaces that version, or no object at all."""
    return "IfMatch" if version else "IfNoneMatch"


def put_if(
    bucket: S3Bucket, capabilities: Capabilities, put: Put, name: str, version: str | None
) -> str:
    """Replaces that version of an object, or none. Raises `FileExistsError` if it has another."""
    condition = condition_for(version)
    support = capabilities.conditions.get(condition)
    if support != "enforced":
        _compare(bucket, name, version)
    if support == "refused":
        return put(name)
    errors: list[S3Error] = []
    # A condition may have failed because of another save's file that is gone again.
    for _ in range(2):
        for quoted in (capabilities.quotes_etags, not capabilities.quotes_etags)[
            : 2 if version else 1
        ]:
            try:
                etag = put(name, **_argument(version, quoted=quoted))
            except S3Error as error:
                if not (
                    error.status in _FAILED or error.is_refusal or _is_denied(error, condition)
                ):
                    raise
                errors.append(error)
            else:
                if version:
                    capabilities.quotes_etags = quoted
                return etag
            # This comes before the other spelling, which the store may ignore as malformed.
            _compare(bucket, name, version)
        if not any(error.status in _FAILED for error in errors):
            break
    # No other save has been here: the store fails a condition that holds.
    etag = put(name)
    # A store that has enforced the condition has only had a passing fault.
    if support != "enforced" and all(error.is_refusal for error in errors):
        capabilities.conditions[condition] = "refused"
    return etag


def try_condition(capabilities: Capabilities, put: Put, name: str, condition: Condition) -> Support:
    """Writes a scratch object under a condition that is false if the object exists."""
    version = _WRONG_ETAG if condition == "IfMatch" else None
    for quoted in (capabilities.quotes_etags, not capabilities.quotes_etags)[: 2 if version else 1]:
        try:
            put(name, **_argument(version, quoted=quoted))
        except S3Error as error:
            if error.status in _FAILED or error.code == "ConditionalRequestConflict":
                return "enforced"
            if _is_denied(error, condition):
                return "uncertain"
            if not error.is_refusal:
                raise
        else:
            return "uncertain"
    return "refused"


def _is_denied(error: S3Error, condition: Condition) -> bool:
    """Tells whether `If-Match` was denied, as Amazon S3 does to those who may not read.

    That says nothing about another prefix, or about a later save.
    """
    return condition == "IfMatch" and error.code == "AccessDenied"


def _argument(version: str | None, *, quoted: bool) -> dict[str, Any]:
    if not version:
        return {"IfNoneMatch": "*"}
    return {"IfMatch": f'"{version}"' if quoted else version}


def _compare(bucket: S3Bucket, name: str, version: str | None) -> None:
    """Raises `FileExistsError` unless the object has that version now."""
    if _current_version(bucket, name) != version:
        raise FileExistsError(name)


def _current_version(bucket: S3Bucket, name: str) -> str | None:
    try:
        return bare_etag(bucket.send("head_object", name).get("ETag")) or None
    except S3Error as error:
        if error.status == 404:
            return None
        # A listing needs neither the right to read the object nor its encryption key.
        if error.status not in (400, 403):
            raise
    folder, _, last = name.rpartition("/")
    return bucket.entries(folder, bucket.send).get(last, (None, ""))[1] or None
