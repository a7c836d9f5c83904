"""This module has GCS's errors, the rules that its emulator ignores, and what GCS would bill.

Only the proxy next to the emulator keeps the rules, so they have a single judge. `bucket` starts
another such proxy, whose quirks say what kind of bucket it is:

    "versioned"      Object Versioning is on. Soft delete always is, as it is by default.
    "coldline"       The default storage class is Coldline.
    "retention"      A retention policy forbids deleting or replacing any object.
    "hierarchical"   Folders outlast their objects, until they are deleted.
    "zonal"          Objects are in Rapid storage, and cannot be uploaded or composed.
    "grpc-only"      Nor can they be downloaded, as some clients of zonal buckets report.
    "paged"          A page of a listing has two entries.
    "partial"        Of each request of a resumable upload, only the first 256 KiB are kept.
"""

import asyncio
import json
import re
from dataclasses import dataclass, replace
from http import HTTPStatus
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from harness.wire import Head, joined, pieces_of, response

_BILL = "/_bill"
_CHUNK = 256 << 10


def bucket(place, *quirks, **settings):
    """Returns the same place in a bucket with these quirks, and with a bill of its own."""
    from harness.proxy import proxied

    return proxied(replace(place, port=place.server_port), quirks=quirks, **settings)


def bill(place):
    """Returns what GCS would charge for besides live objects, as (reason, name, bytes), and the
    folders.

    The reasons are "soft-deleted", "noncurrent", "deleted early" and "folder".
    """
    from harness.stores import call

    return [tuple(each) for each in json.loads(call(place.port, "GET", _BILL)[1])]


@dataclass
class _Session:
    name: str
    storage_class: str | None
    kept: int = 0
    # The body of the last answer, once the upload is complete.
    result: bytes | None = None


def _json(value):
    return response(200, json.dumps(value).encode())


class Service:
    def __init__(self, nearest):
        self.nearest, self.sessions, self.turn = nearest, {}, asyncio.Lock()
        # The storage class of each object that was written through this proxy.
        self.classes = {}
        self.charges, self.noncurrent, self.folders = [], {}, set()

    def error(self, status, message=None):
        body = {"error": {"code": status, "message": message or HTTPStatus(status).phrase}}
        return response(status, json.dumps(body).encode())

    def intercepts(self, settings):
        return self.nearest

    async def answer(self, head, body, fetch, settings):
        """Forwards to the GCS emulator, keeping the rules of GCS that it ignores.

        One request at a time, which is how the emulator works anyway, so that nothing comes
        between a check and the write that it allows.
        """
        async with self.turn:
            self.quirks, self.fetch = settings.quirks, fetch
            return await self.route(head, body)

    async def route(self, head, body):
        method, target, _ = head.line.split()
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        if path == _BILL:
            old = [("noncurrent", o["name"], int(o["size"])) for o in self.noncurrent.values()]
            return _json([*self.charges, *old, *(("folder", name, 0) for name in self.folders)])
        if found := re.fullmatch(r".*/b/[^/]+/folders/([^/]+)", path):
            return self.delete_folder(unquote(found[1]))
        # Of a copy's two objects, this finds the destination.
        if not (found := re.fullmatch(r".*/b/([^/]+)/o(?:/([^/]+))?(?:/(\w+))?/?", path)):
            answer, content = await self.fetch(head, body)
            return answer, pieces_of(content)
        self.bucket, name, verb = found[1], unquote(found[2] or ""), found[3]
        if "upload_id" in query:
            return await self.continue_upload(head, body, self.sessions[query["upload_id"]])
        if method == "GET" and not name:
            return await self.list(head, query)
        metadata = {}
        if query.get("uploadType") in ("multipart", "resumable") and b"{" in body:
            start = body[body.index(b"{") :][: 1 << 16].decode(errors="replace")
            metadata = json.JSONDecoder().raw_decode(start)[0]
        name = name or query.get("name") or metadata["name"]

        if method == "DELETE" and self.noncurrent.get(query.get("generation")):
            self.retire(self.noncurrent.pop(query["generation"]), by_generation=True)
            return response(204)
        old = await self.describe(name)
        current = old["generation"] if old else "0"
        if method != "POST" and (not old or query.get("generation", current) != current):
            return self.error(404, f"No such object: {self.bucket}/{name}")
        if query.get("ifGenerationMatch", current) != current:
            return self.error(412)
        if method == "GET":
            return await self.read(head, query, old)
        if old and "retention" in self.quirks:
            return self.error(403, f"Object '{name}' is subject to bucket's retention policy.")
        if method == "POST" and "zonal" in self.quirks:
            return self.error(400, "This bucket requires appendable objects.")
        if verb == "compose":
            return await self.compose(head, body, name, old)

        answer, content = await self.fetch(head, body)
        if location := answer.get("location"):
            upload = dict(parse_qsl(urlsplit(location).query))["upload_id"]
            self.sessions[upload] = _Session(name, metadata.get("storageClass"))
        elif method == "DELETE":
            self.retire(old, by_generation="generation" in query)
            self.classes.pop(name, None)
        elif method == "POST" and answer.status == 200:
            return self.written(content, old, metadata.get("storageClass"))
        return answer, pieces_of(content)

    async def request(self, method, name):
        line = f"{method} /storage/v1/b/{self.bucket}/o/{quote(name, safe='')} HTTP/1.1"
        return await self.fetch(Head(line, []), b"")

    async def describe(self, name):
        """Returns the metadata of the live object, or None."""
        answer, body = await self.request("GET", name)
        return self.classed(json.loads(body)) if answer.status == 200 else None

    def classed(self, item):
        default = "COLDLINE" if "coldline" in self.quirks else "STANDARD"
        default = "RAPID" if "zonal" in self.quirks else default
        kept = (
            {"retentionExpirationTime": "2100-01-01T00:00:00Z"}
            if "retention" in self.quirks
            else {}
        )
        return item | {"storageClass": self.classes.get(item["name"]) or default, **kept}

    def written(self, content, old, storage_class):
        """Records a new object, which has replaced `old`, and returns the answer."""
        item = json.loads(content)
        if old:
            self.retire(old, by_generation=False)
        self.classes[name := item["name"]] = storage_class
        if "hierarchical" in self.quirks:
            self.folders |= {name[: slash.end()] for slash in re.finditer("/", name)}
        return _json(self.classed(item))

    def retire(self, item, *, by_generation):
        """Records an object that was replaced, or deleted other than by a compose."""
        if "versioned" in self.quirks and not by_generation:
            self.noncurrent[item["generation"]] = item
            return
        reasons = ["soft-deleted"] + ["deleted early"] * (item["storageClass"] == "COLDLINE")
        self.charges += [(reason, item["name"], int(item["size"])) for reason in reasons]

    async def read(self, head, query, item):
        if query.get("alt") != "media":
            return _json(item)
        if "grpc-only" in self.quirks:
            return self.error(400, "Zonal objects only support gRPC API.")
        answer, content = await self.fetch(head, b"")
        fields = [*answer.fields, ("X-Goog-Generation", item["generation"])]
        return replace(answer, fields=fields), pieces_of(content)

    async def list(self, head, query):
        answer, content = await self.fetch(head, b"")
        if answer.status != 200:
            return answer, pieces_of(content)
        page, start = json.loads(content), query.get("prefix", "")
        items, prefixes = [self.classed(item) for item in page["items"]], set(page["prefixes"])
        if query.get("versions") == "true":
            items += [item for item in self.noncurrent.values() if item["name"].startswith(start)]
        if query.get("includeFoldersAsPrefixes") == "true":
            prefixes |= {f for f in self.folders if re.fullmatch(f"{re.escape(start)}[^/]*/", f)}
        entries, more = [*sorted(prefixes), *items], {}
        if "paged" in self.quirks:
            at = int(query.get("pageToken", 0))
            more = {"nextPageToken": str(at + 2)} if at + 2 < len(entries) else {}
            entries = entries[at : at + 2]
        items = [each for each in entries if isinstance(each, dict)]
        prefixes = [each for each in entries if isinstance(each, str)]
        # GCS leaves out a list that would be empty.
        return _json({k: v for k, v in {"items": items, "prefixes": prefixes, **more}.items() if v})

    async def compose(self, head, body, name, old):
        request = json.loads(body)
        names = [source["name"] for source in request["sourceObjects"]]
        if not 1 <= len(names) <= 32:
            return self.error(400, f"Compose takes 1 to 32 sources, not {len(names)}.")
        sources = [await self.describe(source) for source in names]
        if None in sources:
            return self.error(404, f"No such object: {names[sources.index(None)]}")
        if len(classes := {source["storageClass"] for source in sources}) > 1:
            return self.error(400, "The source objects must have the same storage class.")
        _, content = await self.fetch(head, body)
        if request.get("deleteSourceObjects"):
            for source in set(names):
                await self.request("DELETE", source)
                self.classes.pop(source, None)
        return self.written(content, old, *classes)

    async def continue_upload(self, head, body, session):
        """Ignores the bytes that it has already, as GCS does when a request is repeated."""
        if session.result:
            return response(200, session.result)
        if span := re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", head.get("content-range", "")):
            start, size = int(span[1]), span[3]
            if start > session.kept or (len(body) % _CHUNK and str(start + len(body)) != size):
                return self.error(400, "The request must follow on, in multiples of 256 KiB.")
            body = body[session.kept - start :][: _CHUNK if "partial" in self.quirks else None]
            if not body:
                kept = [("Range", f"bytes=0-{session.kept - 1}"), ("Content-Length", 0)]
                return Head("HTTP/1.1 308 Resume Incomplete", kept), pieces_of()
            sent = f"bytes {session.kept}-{session.kept + len(body) - 1}/{size}"
            fields = [f for f in head.fields if not f[0].lower().startswith("content-")]
            head = Head(
                head.line, [*fields, ("Content-Range", sent), ("Content-Length", len(body))]
            )
        old = await self.describe(session.name)
        answer, content = await self.fetch(head, body)
        session.kept += len(body)
        if answer.status != 200:
            return answer, pieces_of(content)
        session.result = await joined(self.written(content, old, session.storage_class)[1])
        return response(200, session.result)

    def delete_folder(self, name):
        if "hierarchical" not in self.quirks:
            return self.error(409, "The bucket does not support hierarchical namespace.")
        if name not in self.folders:
            return self.error(404)
        if any(other.startswith(name) for other in {*self.folders, *self.classes} - {name}):
            return self.error(409, "The folder you tried to delete is not empty.")
        self.folders.remove(name)
        return response(204)
