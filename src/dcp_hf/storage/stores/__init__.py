"""This package has one `Store` for each kind of place, which loads and saves share.

`store.py` is the interface. `locations.open_store` picks the class, and callers then ask the store
what it can do, never which class it has.

    posix.py      a disk or a mount, with positioned writes where the mount allows them
    generic.py    any fsspec file system, which `connection.py` sets up
      http.py     a web server
      objects.py  multipart uploads, conditional writes and preflight tests, for:
        s3.py     S3 and compatible stores; `s3_*.py` handle their differences, and obstore
        gcs.py    Google Cloud Storage
        azure.py  Azure Blob Storage
    hub.py        one commit on the Hub; `hub_client.py` and `job_cache.py` make each request that
                  counts towards a quota only once for the whole job

`s3_bucket.py`, `gcs_bucket.py` and `azure_container.py` each send single requests. The stores
repeat them through `outages.py`, and the clients' own retries are turned off.

A load calls `list` and `request_range` through `pinning.py`, which keeps it to one version of each
file. It reads local files through their descriptors instead, so that `preadv` can fill tensors.

A save's uploads stay within its memory budget: a rank has at most 16 parts in flight, and allows
for each of them four times. A part has 5 to 16 MiB, unless its file would have over 10,000 parts.
A read holds 512 KiB of a body at a time if the store `streams`, and otherwise its range twice.
"""
