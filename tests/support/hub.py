"""This module imitates the Hub and its CDN on loopback, with their redirects, errors and quotas."""

import hashlib
import json
import math
import re
import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager
from urllib.parse import parse_qs, quote, unquote, urlsplit

import huggingface_hub

from dcp_hf.storage import outages
from dcp_hf.storage.stores import hub_client
from tests.support.web import Handler, Server, running

COMMIT, OLDER = "a" * 40, "b" * 40
TOKEN = "hf_dummy_token_of_the_tests"
# A free account's, in each window.
QUOTAS = {"api": 1000, "resolvers": 5000}
_API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_SMALL = re.compile(r"/api/resolve-cache/models/(?P<repo>.+)/(?P<revision>\w{40})/(?P<name>.+)")


class Hub:
    """Serves the folder `repo` as org/tiny at `COMMIT`, which each of `branches` names."""

    def __init__(self, repo):
        self.repo, self.branches = repo, {"main", "v1", "refs/pr/1"}
        self.site, self.cdn = Server(repo, _Site), Server(repo, _CDN)
        self.site.hub = self.cdn.hub = self
        self.url = self.site.url
        # Requests by quota, and the CDN's by status.
        self.counts, self.lock = Counter(), threading.Lock()
        self.quotas, self.window_ends = dict(QUOTAS), time.monotonic() + 300
        self.gated = self.private = False
        # Addresses that were signed in an earlier era have expired.
        self.era = 0
        # Whether an address that was resolved without a range serves any range.
        self.signs_whole_files = True

    def limit(self, kind, seconds):
        """Leaves no request of this kind in a window that ends in `seconds`."""
        self.quotas[kind], self.window_ends = 0, time.monotonic() + seconds

    def resolves(self, name):
        path = f"/org/tiny/resolve/{COMMIT}/{quote(name)}"
        return sum(request.path == path for request in self.site.log)


class _Site(Handler):
    def serve(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        kind = "api" if _API.fullmatch(path) else "resolvers"
        with hub.lock:
            if (left := hub.window_ends - time.monotonic()) <= 0:
                hub.quotas, hub.window_ends = dict(QUOTAS), time.monotonic() + 300
            hub.counts[kind] += 1
            remaining = hub.quotas[kind] = hub.quotas[kind] - 1
        self.common = {
            "RateLimit": f'"{kind}";r={max(0, remaining)};t={math.ceil(left)}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={QUOTAS[kind]};w=300',
        }
        match = _API.fullmatch(path) or _SMALL.fullmatch(path) or _FILE.fullmatch(path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if remaining < 0:
            self.answer(429)
        elif token not in ("", TOKEN):
            self.refuse(401, "", "Invalid credentials in Authorization header")
        elif match and match["repo"] == "org/former":
            self.answer(307, Location=path.replace("org/former", "org/tiny"))
        elif not match or match["repo"] != "org/tiny" or (hub.private and not token):
            self.refuse(404 if token else 401, "RepoNotFound", "Repository not found")
        elif unquote(match["revision"] or "main") not in {*hub.branches, COMMIT}:
            self.refuse(404, "RevisionNotFound", "Invalid rev id")
        elif kind == "api":
            files = sorted(f.relative_to(hub.repo) for f in hub.repo.rglob("*") if f.is_file())
            siblings = [{"rfilename": file.as_posix()} for file in files]
            self.answer(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        elif hub.gated:
            self.refuse(403 if token else 401, "GatedRepo", "Access to this model is restricted.")
        else:
            self.resolve(hub, unquote(match["name"]), is_redirected=match.re is _SMALL)

    def resolve(self, hub, name, is_redirected):
        if not (file := hub.repo / name).is_file():
            return self.refuse(404, "EntryNotFound", "Entry not found")
        self.common["X-Repo-Commit"] = COMMIT
        if is_redirected:
            return self.send_file(file)
        if file.suffix not in (".safetensors", ".bin", ".pt"):
            small = f"/api/resolve-cache/models/org/tiny/{COMMIT}/{quote(name)}"
            return self.answer(307, Location=small)
        asked = self.headers.get("Range", "any" if hub.signs_whole_files else "none")
        linked = {
            "X-Linked-ETag": hashlib.sha256(file.read_bytes()).hexdigest(),
            "X-Linked-Size": file.stat().st_size,
        }
        signed = f"{hub.cdn.url}/{quote(name)}?range={quote(asked)}&Signature=hush{hub.era}"
        return self.answer(302, Location=signed, **linked)

    def refuse(self, status, code, message):
        self.answer(status, **{"X-Error-Code": code, "X-Error-Message": message})


class _CDN(Handler):
    def serve(self):
        hub, query = self.server.hub, parse_qs(urlsplit(self.path).query)
        if query["Signature"] != [f"hush{hub.era}"]:
            reason = b"Request has expired"
        elif query["range"][0] not in ("any", self.headers.get("Range", "none")):
            reason = b"Auth failed: invalid range"
        else:
            return super().serve()
        with hub.lock:
            hub.counts[403] += 1
        return self.answer(403, reason)


@contextmanager
def hub_of(folder):
    hub = Hub(folder)
    with running(hub.site), running(hub.cdn):
        yield hub


def use_hub(patch, url, cache_folder):
    def loopback_only(host, *arguments, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1", f"a request was about to go to {host}"
        return resolve(host, *arguments, **options)

    # The URLs in these tests name the real Hub, which must never be asked for them.
    patch.setattr(socket, "getaddrinfo", loopback_only)
    patch.setenv("no_proxy", "*")
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        patch.delenv(name, raising=False)
    patch.setenv("HF_TOKEN", TOKEN)
    patch.setenv("HF_ENDPOINT", url)
    patch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache_folder))
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    patch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    patch.setattr(outages, "_endpoints", {})
    patch.setattr("dcp_hf.storage.hub_ids._commits", {})
    patch.setattr(outages, "PAUSE_SECONDS", (0.02, 0.05))
    patch.setattr(outages, "NOTICE_SECONDS", (0.05, 60))
    patch.setattr(outages, "BRIEF_SECONDS", 0.1)
    patch.setattr(hub_client, "FAILURE_SECONDS", 0.02)
