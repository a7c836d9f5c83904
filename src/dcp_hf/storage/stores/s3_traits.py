"""What this process has learned of the store behind an S3 endpoint, for all of its saves there."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from dcp_hf.storage.stores.s3_bucket import Bucket

# botocore's names for the two conditions of a write.
Condition = Literal["IfMatch", "IfNoneMatch"]
# An uncertain condition is sent but not relied on: the store has ignored it, or denied the test.
Support = Literal["enforced", "uncertain", "refused"]
Maker = Literal["amazon", "ceph", "minio", "seaweedfs", "unknown"]

_MAKERS: dict[str, Maker] = {
    "amazons3": "amazon",
    "ceph": "ceph",
    "minio": "minio",
    "seaweedfs": "seaweedfs",
}
_CEPH_REQUEST_ID = re.compile("tx[0-9a-f]{21}-[0-9a-f]{10}-")


@dataclass
class Traits:
    """Each field starts as on Amazon S3, or as unknown, and changes when the store shows otherwise.

    Every rank learns by itself. A value that is out of date costs a request, and never a save.
    """

    maker: Maker = "unknown"
    # Whether the parts of an upload are known to be free to differ in size. On R2 they are not.
    takes_unequal_parts: bool = False
    takes_crc32: bool = True
    # Whether the ETag in `If-Match` has quotes, as HTTP prescribes. Ceph takes it only without.
    quotes_etags: bool = True
    conditions: dict[Condition, Support] = field(default_factory=dict)
    # Whether the credentials have read an object.
    has_read: bool = False
    has_completed_upload: bool = False

    def note_headers(self, headers: Mapping[str, str]) -> None:
        """Recognizes the store by an response's headers, which are in lower case.

        Only the completion of an upload would reveal R2's rule, and R2 can be behind any address.
        So parts are equal unless the store is one of those that are known not to need it.
        """
        server = headers.get("server", "").lower()
        named = next((maker for word, maker in _MAKERS.items() if word in server), None)
        # A reverse proxy puts its own name in `Server`, and passes the other headers on.
        ceph = _CEPH_REQUEST_ID.match(headers.get("x-amz-request-id", ""))
        self.maker = named or ("ceph" if ceph else "unknown")
        known = self.maker != "unknown" or "x-amz-id-2" in headers
        self.takes_unequal_parts = known and "cf-ray" not in headers


_learned: dict[tuple[object, str], Traits] = {}


def traits_of(bucket: Bucket) -> Traits:
    """Returns the traits that all saves with the same bucket and `storage_options` share."""
    return _learned.setdefault((bucket.connection.filesystem, bucket.name), Traits())
