"""One commit of a Hub repository as an origin. Nothing in it can change."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from dcp_hf.storage import faults, outages
from dcp_hf.storage.remote.answers import answer_of, range_headers
from dcp_hf.storage.remote.origin import PIECE_BYTES, Answer, Entry, Origin
from dcp_hf.storage.urls import STALL_SECONDS

_Result = TypeVar("_Result")


class HubOrigin(Origin):
    def __init__(self, repo: str, commit: str, files: Iterable[str]) -> None:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        super().__init__(f"hf://{repo}@{commit}")
        self._repo, self._commit, self._files = repo, commit, list(files)
        self._headers = build_hf_headers()
        # Where the Hub has redirected each file. It limits how often it may be asked.
        self._signed: dict[str, str] = {}

    def survey(self, names: Iterable[str]) -> None:
        """The commit vouches for every version."""

    def _retrying(self, call: Callable[[], _Result]) -> _Result:
        token = self._headers.get("authorization", "").split()[1:]
        return outages.endpoint("The Hub").retrying(call, token)

    def _list(self, folder: str) -> Mapping[str, Entry]:
        prefix = f"{folder}/" if folder else ""
        within = (f.removeprefix(prefix) for f in self._files if f.startswith(prefix))
        return {file.partition("/")[0]: Entry("/" in file) for file in within}

    @contextmanager
    def _get(self, name: str, start: int, end: int) -> Iterator[Answer]:
        from huggingface_hub import constants, get_session, hf_hub_url

        signed = self._signed.get(name)
        url = signed or hf_hub_url(self._repo, name, revision=self._commit)
        # The token is for the Hub alone, not for where it redirects.
        headers = ({} if signed else self._headers) | range_headers(start, end)
        stall = max(STALL_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=stall
        ) as response:
            if signed and response.status_code in (400, 401, 403, 404, 410):
                self._signed.pop(name, None)
                raise faults.Interrupted("the address that the Hub gave has expired")
            response.raise_for_status()
            if response.history and response.url.netloc != response.history[0].url.netloc:
                self._signed[name] = str(response.url)
            pieces = response.iter_bytes(PIECE_BYTES)
            yield answer_of(self.url(name), range(start, end), response.headers, "", pieces)
