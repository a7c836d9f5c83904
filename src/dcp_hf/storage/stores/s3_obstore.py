"""This module sets obstore up with the endpoint and the credentials that s3fs has found.

obstore takes a fifth of s3fs's CPU time for a request, and works outside the GIL. It is used only
if it is installed, and if s3fs has been told nothing that obstore would not be.
"""

import base64
import os
import re
import sys
import threading
from datetime import timedelta
from functools import lru_cache
from typing import Any

from fsspec.asyn import sync

from dcp_hf.requirements import check_version

_OPTIONS = {"anon", "endpoint_url", "key", "secret", "token", "profile", "use_listings_cache"}
# `_read_options` passes the first two on, and the third concerns only writing.
_OPTIONS |= {"requester_pays", "s3_additional_kwargs", "fixed_upload_size"}
_CLIENT_OPTIONS = {"endpoint_url", "region_name"}
_CONFIG_OPTIONS = {"max_pool_connections", "connect_timeout", "read_timeout", "retries", "s3"}
_CONFIG_OPTIONS |= {"request_checksum_calculation", "response_checksum_validation"}
_GET_ARGUMENTS = {"RequestPayer", "SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5"}
# obstore would act on these variables, whatever its arguments say.
_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_PROXY_URL", "AWS_TOKEN")
# This excludes access points and directory buckets, whose requests are signed in other ways.
_PLAIN_BUCKET = re.compile(r"[\w.-]+(?<!--x-s3)")

_forked = False
_making = threading.Lock()


def _after_fork() -> None:
    """Turns obstore off in a forked child, where a request would wait forever for its threads."""
    global _forked
    _forked = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)


def obstore_client(filesystem: Any, bucket: str) -> Any:
    """Returns an `obstore.store.S3Store` that acts as the `S3FileSystem` does, or else None."""
    if _forked or not _PLAIN_BUCKET.fullmatch(bucket) or not _is_plain(filesystem):
        return None
    credentials = _credentials(filesystem)
    if credentials is None or (os.getenv("AWS_SESSION_TOKEN") and "token" not in credentials):
        return None
    meta, options = filesystem.s3.meta, credentials | _read_options(filesystem)
    region = "us-east-1" if meta.region_name in (None, "aws-global") else meta.region_name
    timeouts = meta.config.connect_timeout, meta.config.read_timeout
    check_version("obstore", "Or uninstall it, to read through s3fs alone.")
    with _making:
        return _store(bucket, meta.endpoint_url, region, *timeouts, **options)


def _is_plain(filesystem: Any) -> bool:
    """Tells whether s3fs has only settings that obstore can be given too."""
    meta = filesystem.s3.meta
    addressing = meta.config.s3 or {}
    of_get = meta.service_model.operation_model("GetObject").input_shape.members.keys()
    return (
        filesystem.storage_options.keys() <= {*_OPTIONS, "client_kwargs", "config_kwargs"}
        and filesystem.client_kwargs.keys() <= _CLIENT_OPTIONS
        and filesystem.config_kwargs.keys() <= _CONFIG_OPTIONS
        and filesystem.s3_additional_kwargs.keys() & of_get <= _GET_ARGUMENTS
        and addressing.keys() <= {"addressing_style", "us_east_1_regional_endpoint"}
        and addressing.get("addressing_style") != "virtual"
        and not (
            meta.endpoint_url.startswith("https")
            and filesystem.session.get_config_variable("ca_bundle")
        )
        and not any(map(os.getenv, _VARIABLES))
    )


def _read_options(filesystem: Any) -> dict[str, Any]:
    """Returns obstore's options for who pays, and for a customer's encryption key (SSE-C)."""
    arguments, options = filesystem.req_kw | filesystem.s3_additional_kwargs, dict[str, Any]()
    if arguments.get("RequestPayer"):
        options["request_payer"] = True
    if key := arguments.get("SSECustomerKey"):
        key = key.encode() if isinstance(key, str) else key
        # botocore takes a key that comes with its MD5 to be in base64 already.
        encoded = key if "SSECustomerKeyMD5" in arguments else base64.b64encode(key)
        options |= {"server_side_encryption": "sse-c", "sse_customer_key_base64": encoded.decode()}
    return options


def _credentials(filesystem: Any) -> dict[str, Any] | None:
    """Returns s3fs's credentials as obstore's options, so that it never looks for others."""
    if filesystem.anon:
        return {"skip_signature": True}
    key, secret, token = filesystem.key, filesystem.secret, filesystem.token
    if not key:
        if not (provider := sync(filesystem.loop, filesystem.session.get_credentials)):
            return None
        key, secret, token, *_ = sync(filesystem.loop, provider.get_frozen_credentials)
    return {"access_key_id": key, "secret_access_key": secret} | ({"token": token} if token else {})


# A store holds its open connections, which the next load can use.
@lru_cache(maxsize=8)
def _store(
    bucket: str, endpoint: str, region: str, connect: float, stall: float, **options: Any
) -> Any:
    try:
        from obstore.store import S3Store

        return S3Store(
            bucket,
            endpoint=endpoint,
            region=region,
            virtual_hosted_style_request=False,
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "connect_timeout": timedelta(seconds=connect),
                "read_timeout": timedelta(seconds=stall),
                # A slow link is no fault.
                "timeout": timedelta(days=1),
            },
            # s3fs tries next, and `outages` repeats the request.
            retry_config={"max_retries": 0},
            **options,
        )
    # It is not installed, or refuses these options.
    except Exception:
        return None
