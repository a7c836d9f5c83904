"""This module has S3's errors, and the quirks by which S3-compatible stores depart from it.

A quirk that rewrites a request's headers breaks its signature, so it needs moto behind the proxy.

| Quirk | The store |
|---|---|
| `bare-if-match` | Answers 412 to an `If-Match` with quotes, as Ceph and DigitalOcean Spaces do. |
| `quoted-if-match` | Answers 400 to one without, and lists its ETags without. |
| `ignores-bare-if-match` | Takes one without quotes for no condition at all. |
| `if-match=ANSWER`, `if-none-match=ANSWER` | Answers a PUT with that header with this status, or `ignored` drops the header. Alibaba's OSS says 400 or 501. |
| `complete=CODE`, `copy=CODE`, `list=CODE` | Does nothing, and sends 200 with that error for a body, or with none for `empty`. `CODE:once` strikes each key once. |
| `slow-copy` | Copies 3 MiB a second, and is silent meanwhile, as Amazon S3 is at its own speed. |
| `equal-parts` | Completes an upload only if its parts but the last have one size, as R2 does. |
| `cloudflare` | Has the headers of Cloudflare's network in its answers. |
| `no-checksums` | Refuses all `x-amz-checksum-*` headers, as Backblaze B2 did. |
| `needs-digest` | Refuses a body that has neither a checksum nor its MD5, as under Object Lock. |
| `no-delete-objects`, `no-multipart`, `no-list-uploads` | Answers 501 to that kind of request. |
| `expired-token` | Answers 400 to every write, as Amazon S3 does once a session has expired. |
| `requester-pays` | Answers 403 unless the request says that its sender pays. |
"""  # noqa: E501

import asyncio
import base64
import hashlib
import re
from collections import defaultdict
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

from harness.wire import Head, pieces_of, response

_CODES = {
    400: "InvalidArgument",
    403: "AccessDenied",
    412: "PreconditionFailed",
    501: "NotImplemented",
    503: "SlowDown",
}
_IDENTITY = ("host", "authorization")
# S3 sends the declaration at once, and then blanks for as long as it works.
_WORKING = b'<?xml version="1.0" encoding="UTF-8"?>\n   '


class Service:
    def __init__(self, nearest):
        self.nearest = nearest
        # The size of each part by upload and number, and the quirks that have struck a key.
        self.parts, self.struck = defaultdict(dict), set()

    def error(self, status, message=None, code=None):
        body = _error_body(code or _CODES[status], message or HTTPStatus(status).phrase)
        return response(status, body, "application/xml")

    def intercepts(self, settings):
        return bool(settings.quirks)

    async def answer(self, head, body, fetch, settings):
        quirks = dict(quirk.partition("=")[::2] for quirk in settings.quirks)
        method, target, _ = head.line.split()
        query = dict(parse_qsl(urlsplit(target).query, keep_blank_values=True))
        kind = _kind_of(method, query, head)
        refusal = (
            self.refuse_request(kind, head, body, quirks)
            or self.refuse_condition(kind, head, quirks)
            or self.refuse_parts(kind, query, body, quirks)
            or self.fail_in_the_body(kind, urlsplit(target).path, quirks)
        )
        if refusal:
            return refusal
        if kind == "copy" and "slow-copy" in quirks:
            source = Head(f"HEAD /{head.get('x-amz-copy-source').lstrip('/')} HTTP/1.1", [])
            found, _ = await fetch(_with(source, {n: head.get(n) for n in _IDENTITY}), b"")
            await asyncio.sleep(int(found.get("content-length", 0)) / (3 << 20))
        answer, content = await fetch(_as_the_server_takes_it(head, quirks), body)
        if kind == "list" and "quoted-if-match" in quirks:
            content = re.sub(rb'<ETag>(?:"|&\w+;)(.*?)(?:"|&\w+;)<', rb"<ETag>\1<", bytes(content))
            answer = _with(answer, {"content-length": len(content)})
        if "cloudflare" in quirks:
            answer = _with(answer, {"cf-ray": "0123456789abcdef-AMS"})
        return answer, pieces_of(content)

    def refuse_request(self, kind, head, body, quirks):
        if "requester-pays" in quirks and head.get("x-amz-request-payer") != "requester":
            return self.error(403)
        if "expired-token" in quirks and kind == "put":
            return self.error(400, "The token has expired.", "ExpiredToken")
        if f"no-{kind}" in quirks:
            return self.error(501)
        sums = [name for name, _ in head.fields if re.match("(?i)x-amz-(sdk-)?checksum", name)]
        if "no-checksums" in quirks and sums:
            return self.error(400, f"The header {sums[0]} is not supported.")
        md5 = base64.b64encode(hashlib.md5(body).digest()).decode()
        digested = sums or head.get("content-md5") == md5
        if "needs-digest" in quirks and kind in ("put", "part") and not digested:
            return self.error(400, "A checksum or Content-MD5 is required.", "InvalidRequest")
        return None

    def refuse_condition(self, kind, head, quirks):
        if kind != "put":
            return None
        for header in ("if-match", "if-none-match"):
            if head.get(header) and quirks.get(header, "ignored") != "ignored":
                status = int(quirks[header])
                return self.error(status, code="NotImplemented" if status == 400 else None)
        etag = head.get("if-match", "")
        if "bare-if-match" in quirks and etag.startswith('"'):
            return self.error(412)
        if "quoted-if-match" in quirks and etag and not etag.startswith('"'):
            return self.error(400, "If-Match is not an entity tag.")
        return None

    def refuse_parts(self, kind, query, body, quirks):
        if kind == "part":
            self.parts[query["uploadId"]][int(query["partNumber"])] = len(body)
        if kind == "complete" and "equal-parts" in quirks:
            *sizes, last = (size for _, size in sorted(self.parts[query["uploadId"]].items()))
            if len(set(sizes)) > 1 or last > max(sizes, default=last):
                message = "All non-trailing parts must have the same length."
                return self.error(400, message, "InvalidPart")
        return None

    def fail_in_the_body(self, kind, path, quirks):
        code, _, once = quirks.get(kind, "").partition(":")
        if not code or (once and (kind, path) in self.struck):
            return None
        self.struck.add((kind, path))
        body = b"" if code == "empty" else _WORKING + _error_body(code, "It failed after the 200.")
        return response(200, body, "application/xml")


def _kind_of(method, query, head):
    if method == "PUT":
        return "part" if "uploadId" in query else "copy" if head.get("x-amz-copy-source") else "put"
    marks = {
        "POST": {"uploads": "multipart", "uploadId": "complete", "delete": "delete-objects"},
        "GET": {"uploads": "list-uploads", "list-type": "list"},
    }
    return next((kind for mark, kind in marks.get(method, {}).items() if mark in query), "other")


def _as_the_server_takes_it(head, quirks):
    changes = {name: None for name in ("if-match", "if-none-match") if name in quirks}
    if "bare-if-match" in quirks and (etag := head.get("if-match")):
        changes["if-match"] = f'"{etag}"'
    if "ignores-bare-if-match" in quirks and not head.get("if-match", "").startswith('"'):
        changes["if-match"] = None
    return _with(head, changes)


def _with(head, changes):
    """Returns the head with these fields in place of any others of their names. None
    removes one.
    """
    kept = [field for field in head.fields if field[0].lower() not in changes]
    added = [(name, value) for name, value in changes.items() if value is not None]
    return replace(head, fields=[*kept, *added])


def _error_body(code, message):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
