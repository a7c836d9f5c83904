"""This module makes the requests that count toward the Hub's quotas, each once for the whole job.

The Hub allows an account some thousand requests in five minutes, however many ranks make them. So
one rank asks, and the others get its reply from a `JobCache`. A failure is shared in the same way,
and then each rank waits as if it had met it.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urljoin, urlsplit

from dcp_hf.errors import Error
from dcp_hf.storage import credentials, faults, outages
from dcp_hf.storage.stores.connection import STALL_SECONDS
from dcp_hf.storage.stores.job_cache import JobCache

_Result = TypeVar("_Result")

_NAME = "The Hub"
# The Hub keeps larger files on its CDN. A mirror may serve any file itself.
_MAX_BODY_BYTES = 16 << 20
_MAX_REDIRECTS = 5
# Ranks share a failure for this long, unless it says when to try again.
FAILURE_SECONDS = 1.0
_KEPT_HEADERS = ("x-error-code", "x-error-message", "ratelimit-policy")


class Reply(NamedTuple):
    """A `Reply` is the Hub's reply to one request, in a form that ranks can share.

    Attributes:
        status: The HTTP status, or 0 if no response came.
        url: Where the content is. Another host's address is signed, and needs no token.
        body: The content, or None if it was not asked for or is too large.
        version: Which of the job's requests for this address it answers.
    """

    status: int
    headers: dict[str, str]
    url: str
    body: bytes | None = None
    version: int = 0

    def encode(self) -> bytes:
        head = json.dumps([self.status, self.headers, self.url, self.body is not None])
        return b"\n".join([head.encode(), self.body or b""])

    @classmethod
    def decode(cls, data: bytes, version: int) -> "Reply":
        head, _, body = data.partition(b"\n")
        status, headers, url, has_body = json.loads(head)
        return cls(status, headers, url, body if has_body else None, version)

    @property
    def quota(self) -> int | None:
        """The requests of this kind that the Hub allows in one window, if it has said so."""
        match = re.search(r";\s*q=([0-9]{1,9})", self.headers.get("ratelimit-policy", ""))
        return int(match[1]) if match else None


class HTTPFailure(Exception):
    """An `HTTPFailure` is an error response, in a form that `faults` understands."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        reason = headers.get("x-error-message") or headers.get("x-error-code")
        super().__init__(f"HTTP {status}: {reason}" if reason else f"HTTP {status}")
        self.status, self.headers = status, headers

    @classmethod
    def of(cls, response: Any) -> "HTTPFailure":
        """Reads the start of the body, where a CDN gives its reason."""
        headers = dict(response.headers)
        if "html" not in headers.get("content-type", ""):
            start = next(response.iter_bytes(300), b"")
            headers.setdefault("x-error-message", start.decode(errors="replace"))
        return cls(response.status_code, headers)


class NoAccess(Error):
    """`NoAccess` means that the repository is absent, private or gated, or the token is invalid."""


class HubClient:
    """A `HubClient` reaches one repository on the Hub with one account.

    `options` may give a `token` and `endpoint`.
    """

    def __init__(self, repo: str, options: Mapping[str, Any] | None = None) -> None:
        from huggingface_hub import __version__, constants, utils

        options = options or {}
        self.repo, self.site = repo, (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        # `build_hf_headers` would make an API request of its own, on every rank.
        self.token = utils.get_token_to_send(options.get("token"))  # type: ignore[attr-defined]
        self._headers = {"User-Agent": f"dcp-hf; hf_hub/{__version__}"}
        self.download_timeout = max(STALL_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        self._cache = JobCache(f"{self.site} {self.token}")

    def retrying(self, call: Callable[[], _Result], *, optional: bool = False) -> _Result:
        """Calls `call`, and waits out an outage, as `outages.Endpoint.retrying` describes."""
        secrets = credentials.secrets_of(self.site, {"token": self.token})
        return outages.endpoint(_NAME, self.site).retrying(call, secrets, optional=optional)

    def info_url(self, revision: str | None) -> str:
        ending = f"/revision/{quote(revision, safe='')}" if revision else ""
        return f"{self.site}/api/models/{self.repo}{ending}"

    def file_url(self, commit: str, name: str) -> str:
        return f"{self.site}/{self.repo}/resolve/{commit}/{quote(name)}"

    def is_own(self, url: str) -> bool:
        """Tells whether a URL has the Hub's own scheme, host and port, and so may get the token."""
        return urlsplit(url)[:2] == urlsplit(self.site)[:2]

    def stream(
        self, method: str, url: str, headers: Mapping[str, str], timeout: float, *, follow: bool
    ) -> AbstractContextManager[Any]:
        """Makes one request of this rank's own. httpx drops the token at a redirect elsewhere."""
        from huggingface_hub import get_session

        sent = {**self._headers, **headers}
        if self.token and self.is_own(url):
            sent["Authorization"] = f"Bearer {self.token}"
        session = get_session()
        return session.stream(method, url, headers=sent, follow_redirects=follow, timeout=timeout)

    def ask(self, method: str, url: str, *, seconds: float, version: int = 0) -> Reply:
        """Returns the job's reply to a request, or raises its failure. Call it within `retrying`.

        A file's redirect to another host is not followed. For `seconds` and `version`, see
        `JobCache.get`.
        """
        is_api = url.startswith(f"{self.site}/api/")
        timeout = STALL_SECONDS if is_api else self.download_timeout

        def fetch() -> tuple[bytes, float]:
            try:
                reply = self._request(method, url, timeout, follow=is_api)
            except Exception as cause:
                # Other failures may be this host's alone, such as an untrusted certificate.
                if not faults.is_transient(cause) or faults.is_unknown_host(cause):
                    raise
                reason = credentials.scrub(faults.describe(cause))
                reply = Reply(0, {"x-error-message": reason}, url)
            if 200 <= reply.status < 400:
                return reply.encode(), seconds
            return reply.encode(), float(reply.headers.get("retry-after", FAILURE_SECONDS))

        shared = self._cache.get(f"{method} {url}", fetch, timeout=timeout + 10, version=version)
        reply = Reply.decode(shared.value, shared.version)
        if not reply.status:
            raise faults.Interrupted(reply.headers["x-error-message"])
        if "retry-after" in reply.headers:
            reply.headers["retry-after"] = f"{shared.seconds_left:.3f}"
        if reply.status >= 400:
            raise self.translating_errors(HTTPFailure(reply.status, reply.headers), is_api=is_api)
        return reply

    def translating_errors(self, failure: HTTPFailure, *, is_api: bool = False) -> Exception:
        """Returns the error for an answer that concerns the whole repository, or else `failure`."""
        code, status, repo = failure.headers.get("x-error-code"), failure.status, self.repo
        reason = credentials.scrub(str(failure), filter(None, [self.token]))
        login = "run `hf auth login`, or set HF_TOKEN, with a token that may read it"
        if code == "RevisionNotFound":
            return Error(
                f"{repo} has no such revision ({reason}): check the branch, tag or commit."
            )
        if code == "GatedRepo":
            page = credentials.scrub(f"{self.site}/{repo}")
            return NoAccess(f"{repo} is gated ({reason}): ask for access at {page}, and {login}.")
        if status == 401 and self.token and "credentials" in reason.lower():
            return NoAccess(f"The Hub refuses the token ({reason}). For {repo}, {login}.")
        if code == "RepoNotFound" or (is_api and status in (401, 403, 404)):
            return NoAccess(
                f"{repo} is not a local path, and on the Hub it does not exist or is private "
                f"({reason}): check the name. For a private model, {login}."
            )
        return failure

    def _request(self, method: str, url: str, timeout: float, *, follow: bool) -> Reply:
        """Follows the redirects within the Hub, as of a renamed repository or a small file."""
        for _ in range(_MAX_REDIRECTS):
            with self.stream(method, url, {}, timeout, follow=follow) as response:
                status, headers = response.status_code, response.headers
                kept = {name: headers[name] for name in _KEPT_HEADERS if name in headers}
                if status >= 400:
                    failure = HTTPFailure.of(response)
                    kept["x-error-message"] = failure.headers.get("x-error-message", "")
                    if seconds := faults.retry_after(failure):
                        kept["retry-after"] = str(seconds)
                    return Reply(status, kept, url)
                if status < 300 or "location" not in headers:
                    return Reply(status, kept, url, _body(response) if method == "GET" else None)
                # Reading it keeps the connection.
                _body(response)
                url = urljoin(url, headers["location"])
            if not self.is_own(url):
                return Reply(status, kept, url)
        raise Error(f"The Hub redirects the requests for {self.repo} in a loop: check HF_ENDPOINT.")


def _body(response: Any) -> bytes | None:
    """Reads a response's body. Returns None if it is too large to share."""
    if int(response.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        return None
    body = bytearray()
    for piece in response.iter_bytes():
        body += piece
        if len(body) > _MAX_BODY_BYTES:
            return None
    return bytes(body)
