"""The errors of GCS, and the rules of GCS that the emulator ignores."""

import asyncio
import json
import re
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from harness.wire import Head, pieces_of, response


class Service:
    def __init__(self, nearest):
        # Only the proxy next to the emulator keeps the rules, so they have a single judge.
        self.nearest, self.uploads, self.turn = nearest, {}, asyncio.Lock()

    def error(self, status, message=None):
        body = {"error": {"code": status, "message": message or HTTPStatus(status).phrase}}
        return response(status, json.dumps(body).encode())

    def intercepts(self, settings):
        return self.nearest

    async def generation(self, bucket, name, fetch):
        """As a string, and "0" if there is no such object."""
        line = f"GET /storage/v1/b/{bucket}/o/{quote(name, safe='')} HTTP/1.1"
        answer, body = await fetch(Head(line, []), b"")
        return json.loads(body)["generation"] if answer.status == 200 else "0"

    async def answer(self, head, body, fetch, settings):
        """Forwards to the GCS emulator, keeping the rules of GCS that it ignores.

        One request at a time, which is how the emulator works anyway, so that nothing comes
        between a check and the write that it allows.
        """
        method, target, _ = head.line.split()
        query = dict(parse_qsl(urlsplit(target).query))
        bucket, name, verb = self.subject(urlsplit(target).path, query, body)
        async with self.turn:
            current = await self.generation(bucket, name, fetch) if name else "0"
            if name and method in ("GET", "DELETE", "PATCH"):
                if current == "0" or query.get("generation", current) != current:
                    return self.error(404, f"No such object: {bucket}/{name}")
            elif verb == "compose":
                sources = json.loads(body)["sourceObjects"]
                if not 1 <= len(sources) <= 32:
                    return self.error(400, f"Compose takes 1 to 32 sources, not {len(sources)}.")
            if name and query.get("ifGenerationMatch", current) != current:
                return self.error(412)
            answer, content = await fetch(head, body)
        if location := answer.get("location"):
            self.uploads[dict(parse_qsl(urlsplit(location).query))["upload_id"]] = name
        if query.get("alt") == "media":
            answer = replace(answer, fields=[*answer.fields, ("X-Goog-Generation", current)])
        return answer, pieces_of(content)

    def subject(self, path, query, body):
        """The bucket and object that a request's conditions are about, and what follows them."""
        # Of a copy's two objects, this finds the destination.
        if not (found := re.fullmatch(r".*/b/([^/]+)/o(?:/([^/]+))?(?:/(\w+))?/?", path)):
            return None, None, None
        bucket, name, verb = found.groups()
        if name:
            return bucket, unquote(name), verb
        name = query.get("name") or self.uploads.get(query.get("upload_id"))
        if not name and "uploadType" in query and "upload_id" not in query:
            start = body[body.index(b"{") :][: 1 << 16].decode(errors="replace")
            name = json.JSONDecoder().raw_decode(start)[0]["name"]
        return bucket, name, verb
