"""This module has the other contenders: bare requests for the same bytes, and
runai-model-streamer.

The floors are spared all that can be done beforehand. They know every header, have their work cut
up, and keep their connections from one turn to the next.
"""

import asyncio
import os
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from harness.stores import BUCKET, KEY, SECRET

MIB = 1 << 20


@dataclass(frozen=True)
class Rows:
    """These are whole rows of a stored tensor, some or all of whose columns belong in `target`."""

    key: str
    start: int
    width: int
    columns: slice  # In bytes, like the width and the target.
    target: np.ndarray

    @property
    def size(self):
        return len(self.target) * self.width

    def split(self, size):
        step = max(1, size // self.width)
        return [
            Rows(self.key, self.start + at * self.width, self.width, self.columns, target)
            for at in range(0, len(self.target), step)
            for target in [self.target[at : at + step]]
        ]

    def fill(self, data):
        self.target[:] = np.frombuffer(data, np.uint8).reshape(-1, self.width)[:, self.columns]

    async def stream(self, pieces, scratch):
        """Receives the rows, straight into the target if they are wanted whole."""
        whole = self.target.shape[1] == self.width
        memory, at = memoryview(self.target.reshape(-1) if whole else scratch)[: self.size], 0
        async for piece in pieces:
            memory[at : at + len(piece)] = memoryview(piece)
            at += len(piece)
        assert at == self.size
        if not whole:
            self.fill(memory)


async def _in_parallel(work, items, workers):
    """Calls `work` with each item and the number of the worker that takes it."""
    pending = iter(items)

    async def worker(number):
        for item in pending:
            await work(item, number)

    await asyncio.gather(*map(worker, range(workers)))


def _s3fs(place, **config):
    import s3fs

    config = {"max_pool_connections": 64, **config}
    return s3fs.S3FileSystem(**place.options, config_kwargs=config, skip_instance_cache=True)


def _wait(files, start):
    return asyncio.run_coroutine_threadsafe(start(), files.loop).result()


def gets(place, reads):
    """Returns variants of concurrent ranged GETs that fill the targets of `reads`, by name."""
    from obstore.store import S3Store

    files = _s3fs(place)
    store = S3Store(
        BUCKET,
        endpoint=place.endpoint,
        access_key_id=KEY,
        secret_access_key=SECRET,
        region="us-east-1",
        client_options={"allow_http": True},
    )

    async def cat(rows, _scratch):
        path, end = f"{BUCKET}/{rows.key}", rows.start + rows.size
        rows.fill(await files._cat_file(path, start=rows.start, end=end))

    async def stream(rows, scratch):
        span = f"bytes={rows.start}-{rows.start + rows.size - 1}"
        answer = await files._call_s3("get_object", Bucket=BUCKET, Key=rows.key, Range=span)
        await rows.stream(answer["Body"].iter_chunks(4 * MIB), scratch)

    async def obstore_range(rows, _scratch):
        rows.fill(await store.get_range_async(rows.key, start=rows.start, length=rows.size))

    def variant(get, megabytes, workers):
        chunks = [chunk for rows in reads for chunk in rows.split(megabytes * MIB)]
        scratch = np.empty((workers, megabytes * MIB), np.uint8)
        start = partial(_in_parallel, lambda rows, at: get(rows, scratch[at]), chunks, workers)
        return partial(_wait, files, start)

    return {
        f"{name}, {workers} x {megabytes} MiB)": variant(get, megabytes, workers)
        for name, get, megabytes, workers in [
            ("floor (s3fs cat_file", cat, 8, 16),
            ("floor (s3fs streaming", stream, 16, 16),
            ("floor (s3fs streaming", stream, 32, 8),
            ("obstore floor (get_range", obstore_range, 8, 16),
        ]
    }


def runai(place, shards, reads):
    """Returns the streamer as inference servers use it. Where that reads too much, a second variant
    is given only the rows.
    """
    os.environ.update(place.environment, RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
    from runai_model_streamer import FileChunks, FileStreamer, SafetensorsStreamer

    by_file = {}
    for rows in sorted(reads, key=lambda rows: (rows.key, rows.start)):
        by_file.setdefault(f"s3://{BUCKET}/{rows.key}", []).append(rows)
    groups = list(by_file.values())
    requests = [
        FileChunks(number, url, [rows.start for rows in group], [rows.size for rows in group])
        for number, (url, group) in enumerate(by_file.items())
    ]

    def tensors():
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(list(by_file), owned=False)
            for name, tensor in streamer.get_tensors():
                local, box, _ = shards[name]
                local.copy_(tensor[box])

    def ranges():
        with FileStreamer() as streamer:
            streamer.stream_files(requests, owned=False)
            for file, number, data in streamer.get_chunks():
                groups[file][number].fill(data.numpy())

    sharded = any(rank for _, _, rank in shards.values())
    return {"runai-model-streamer": tensors} | (
        {"runai-model-streamer given the ranges": ranges} if sharded else {}
    )


def rows_of(place, extents, shapes, shards):
    """Returns the rows that cover each shard."""
    found = []
    for name, (local, box, _) in shards.items():
        (file, start), shape, item = extents[name], shapes[name], local.element_size()
        rows, columns = box if len(box) == 2 else (slice(0, 1), *box)
        width, columns = shape[-1] * item, slice(columns.start * item, columns.stop * item)
        target = local.view(-1, local.shape[-1]).view(torch.uint8).numpy()
        found.append(Rows(place.key(file.name), start + rows.start * width, width, columns, target))
    return found


def puts(place, name, data):
    """Returns variants of a parallel multipart upload of `data` to one object, by name."""
    where = {"Bucket": BUCKET, "Key": place.key(name)}
    parts = [data[at : at + 16 * MIB] for at in range(0, len(data), 16 * MIB)]
    # Over plain HTTP, botocore otherwise takes both a SHA-256 and a CRC-32 of every body.
    unhashed = _s3fs(
        place, request_checksum_calculation="when_required", s3={"payload_signing_enabled": False}
    )

    async def upload(files):
        started = await files._call_s3("create_multipart_upload", **where)
        session, done = where | {"UploadId": started["UploadId"]}, {}

        async def put(part, _):
            number, body = part
            answer = await files._call_s3("upload_part", **session, PartNumber=number, Body=body)
            done[number] = {"PartNumber": number, "ETag": answer["ETag"]}

        await _in_parallel(put, enumerate(parts, 1), 8)
        listed = {"Parts": [done[number] for number in sorted(done)]}
        await files._call_s3("complete_multipart_upload", **session, MultipartUpload=listed)

    def variant(files):
        return partial(_wait, files, partial(upload, files))

    return {
        "floor (s3fs, 8 x 16 MiB a rank, no hashes)": variant(unhashed),
        "floor with botocore's hashes": variant(_s3fs(place)),
    }
