"""This module keeps what the process has learned of an S3 endpoint, for all of its saves there."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from dcp_hf.storage.stores.s3_bucket import S3Bucket

# These are botocore's names for the two conditions of a write.
Condition = Literal["IfMatch", "IfNoneMatch"]
# An uncertain condition is sent but not relied on: the store has ignored it, or denied the test.
Support = Literal["enforced", "uncertain", "refused"]
Vendor = Literal["amazon", "ceph", "minio", "seaweedfs", "unknown"]

_VENDORS: dict[str, Vendor] = {
    "amazons3": "amazon",
    "ceph": "ceph",
    "minio": "minio",
    "seaweedfs": "seaweedfs",
}
_CEPH_REQUEST_ID = re.compile("tx[0-9a-f]{21}-[0-9a-f]{10}-")


@dataclass
class Capabilities:
    """A `Capabilities` says how one S3 store behaves, as far as this process has seen.

    Each field starts as on Amazon S3, or as unknown, and changes when the store shows otherwise.
    Every rank learns by itself. A value that is out of date costs a request, and never a save.

    Attributes:
        takes_unequal_parts: An upload's parts are known to be free to differ in size. On R2 they
            are not.
        takes_crc32: A body may come with its CRC-32. Otherwise it comes with its MD5.
        quotes_etags: The ETag in `If-Match` has quotes, as HTTP prescribes. Ceph wants none.
        conditions: How the store takes each condition that has been tested.
        has_read: The credentials have read an object.
        has_completed_upload: A test of multipart uploads has passed.
    """

    vendor: Vendor = "unknown"
    takes_unequal_parts: bool = False
    takes_crc32: bool = True
    quotes_etags: bool = True
    conditions: dict[Condition, Support] = field(default_factory=dict)
    has_read: bool = False
    has_completed_upload: bool = False

    def identify(self, headers: Mapping[str, str]) -> None:
        """Recognizes the store by a response's headers, which are in lower case.

        Only the completion of an upload would reveal R2's rule, and R2 can be behind any address.
        So parts are equal unless the store is one of those that are known not to need it.
        """
        server = headers.get("server", "").lower()
        named = next((vendor for word, vendor in _VENDORS.items() if word in server), None)
        # A reverse proxy puts its own name in `Server`, and passes the other headers on.
        ceph = _CEPH_REQUEST_ID.match(headers.get("x-amz-request-id", ""))
        self.vendor = named or ("ceph" if ceph else "unknown")
        known = self.vendor != "unknown" or "x-amz-id-2" in headers
        self.takes_unequal_parts = known and "cf-ray" not in headers


_learned: dict[tuple[object, str], Capabilities] = {}


def capabilities_of(bucket: S3Bucket) -> Capabilities:
    """Returns the capabilities that all saves with the same bucket and `storage_options` share."""
    return _learned.setdefault((bucket.connection.filesystem, bucket.name), Capabilities())
