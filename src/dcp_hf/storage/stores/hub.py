"""This module makes a read-only store of one commit of a Hub repository.

A file is resolved once for the job, by a request without a `Range`: the Hub signs an address for
just the range that it is asked for. Reads from that address count towards no quota.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from dcp_hf.errors import Error
from dcp_hf.storage.options import world_size
from dcp_hf.storage.stores.http import range_headers, range_response
from dcp_hf.storage.stores.hub_client import HTTPFailure, HubClient, Reply
from dcp_hf.storage.stores.store import (
    PIECE_BYTES,
    REQUESTS,
    Entry,
    FileVersion,
    RangeResponse,
    Store,
)

_Result = TypeVar("_Result")

# A resolved address is given to other ranks for this long. It is valid for about an hour.
_SHARED_SECONDS = 600
# With these, a CDN refuses an address that has expired, or that was signed for another range.
_REFUSALS = (400, 401, 403, 404, 410)


class HubStore(Store):
    """A `HubStore` has the files of one commit, which are read by range from the Hub's CDN."""

    is_immutable = True
    streams = True

    def __init__(self, client: HubClient, commit: str, files: Iterable[str]) -> None:
        self.label = f"hf://{client.repo}@{commit}"
        self._client, self._commit, self._files = client, commit, tuple(files)
        self._resolved: dict[str, Reply] = {}
        # The CDN may have served a range from a resolved address, or shown that it never will.
        self._signed_works = self._signed_fails = False

    def retrying(self, call: Callable[[], _Result]) -> _Result:
        return self._client.retrying(call)

    def list(self, folder: str = "") -> dict[str, Entry]:
        """Lists a folder without a request. The files' sizes are unknown, and are given as 0."""
        prefix = f"{folder}/" if folder else ""
        within = (file.removeprefix(prefix) for file in self._files if file.startswith(prefix))
        return {file.partition("/")[0]: Entry(None if "/" in file else 0) for file in within}

    @contextmanager
    def request_range(
        self, name: str, start: int, end: int, pinned: FileVersion | None
    ) -> Iterator[RangeResponse]:
        resolved = self._resolved.get(name) or self._resolve(name, version=0)
        if resolved.body is not None:
            version = FileVersion(len(resolved.body), "")
            yield RangeResponse(version, iter([resolved.body[start:end]]))
            return
        with ExitStack() as stack:
            response = self._open(stack, name, resolved, range_headers(start, end))
            pieces = response.iter_bytes(PIECE_BYTES)
            yield range_response(self.url(name), range(start, end), response.headers, "", pieces)

    def _resolve(self, name: str, version: int) -> Reply:
        """Asks the Hub, once for the job, for a file's address. A new `version` renews it."""
        # All ranks read the config and the index, which the Hub serves itself. They are shared too.
        method = "GET" if name.endswith(".json") else "HEAD"
        url = self._client.file_url(self._commit, name)
        reply = self._client.ask(method, url, seconds=_SHARED_SECONDS, version=version)
        self._resolved[name] = reply
        return reply

    def _open(self, stack: ExitStack, name: str, resolved: Reply, headers: dict[str, str]) -> Any:
        """Tries the resolved address, then a renewed one, and then one for this range alone."""
        client = self._client

        def request(url: str) -> Any:
            response = stack.enter_context(
                client.stream("GET", url, headers, client.download_timeout, follow=True)
            )
            if response.status_code >= 400:
                raise HTTPFailure.of(response)
            return response

        reason = "the Hub serves it without a CDN"
        for is_renewed in (False, True):
            if self._signed_fails or client.is_own(resolved.url):
                break
            try:
                response = request(resolved.url)
            except HTTPFailure as failure:
                if failure.status not in _REFUSALS:
                    raise
                reason = f"the CDN refuses an address for all of it with {failure}"
            else:
                self._signed_works = True
                return response
            if is_renewed:
                self._signed_fails = not self._signed_works
            else:
                resolved = self._resolve(name, resolved.version + 1)
        if not self._signed_works:
            self._check_quota(name, resolved.quota, reason)
        try:
            return request(client.file_url(self._commit, name))
        except HTTPFailure as failure:
            raise client.translating_errors(failure) from None

    def _check_quota(self, name: str, quota: int | None, reason: str) -> None:
        """Refuses a job that would spend the quota if each of its ranges were resolved."""
        ranks, shards = world_size(), sum(file.endswith(".safetensors") for file in self._files)
        needed = ranks * (shards + REQUESTS)
        if name.endswith(".safetensors") and quota and ranks > 1 and needed > quota:
            raise Error(
                f"Each range of {self.url(name)} takes a request to the Hub, since {reason}. "
                f"{ranks:,} ranks would make about {needed:,}, and the Hub allows {quota:,} in "
                f"five minutes. Run `hf download {self._client.repo} --revision {self._commit}` "
                "first, with HF_HOME on storage that all ranks see."
            )
