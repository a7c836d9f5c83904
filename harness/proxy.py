"""An HTTP proxy in front of one test server, to delay, fail and count its requests.

    with proxied(place, fraction=0.1) as flaky:
        HFReader(flaky.url, storage_options=flaky.options)
        fetched = sum(request.down for request in flaky.log())

The Host header passes unchanged. That keeps S3 signatures valid, and makes the GCS emulator name
the proxy in the addresses that it hands out. Bodies pass through one buffer per connection.
"""

import asyncio
import json
import random
import re
import socket
import struct
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from http import HTTPStatus
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from harness.stores import Place, call

# "reset" comes before the server sees the request, and the last three after it has acted on it.
# "short" and "stall" stop halfway through the body, or send nothing if the answer has none.
FAULTS = ("503", "reset", "lost", "short", "stall")
_CONTROL = "/_proxy/"  # No bucket's name starts with an underscore.
_BUFFER = 1 << 20


@dataclass(frozen=True)
class Settings:
    """Patterns are searched for in "METHOD /path?query", with its escapes decoded."""

    latency: float = 0.0  # Seconds added to each request.
    fraction: float = 0.0  # Of the requests that match `only`, how many fail.
    faults: tuple = FAULTS
    only: str = ""
    limit: int | None = None  # No request fails after this many have.
    seed: int = 0
    stall: float = 2.0  # Seconds of silence before the connection is reset.
    forbid: str | None = None  # Requests that match get 403.


@dataclass
class Request:
    method: str
    path: str  # With its query, decoded.
    range: str | None
    status: int | None = None  # None if the client was sent none.
    up: int = 0  # Bytes of body from the client.
    down: int = 0  # Bytes of body to the client.
    fault: str | None = None


@dataclass(frozen=True)
class Proxied(Place):
    """A place behind a proxy. Any process that is given it can read the log."""

    def log(self):
        """Every request since the last `reset`, in order of arrival."""
        return [Request(**each) for each in json.loads(call(self.port, "GET", _CONTROL + "log")[1])]

    def reset(self):
        call(self.port, "POST", _CONTROL + "reset")

    def configure(self, **settings):
        """Replaces all the settings."""
        call(self.port, "POST", _CONTROL + "configure", json.dumps(asdict(Settings(**settings))))


@contextmanager
def proxied(place, **settings):
    """The same place through a new proxy, whose arguments are the fields of `Settings`."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        # Only the proxy next to the emulator keeps GCS's rules, so they have a single judge.
        arguments = [descriptor, place.port, place.server, int(place.port == place.server_port)]
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, *map(str, arguments)],
            cwd=__file__.rsplit("/", 2)[0],
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
        )
    with process:
        try:
            through = Proxied(**asdict(place) | {"port": port})
            through.configure(**settings)
            yield through
        finally:
            process.kill()


@dataclass(frozen=True)
class _Head:
    line: str
    fields: list

    def get(self, name, default=None):
        return next((value for key, value in self.fields if key.lower() == name), default)

    @property
    def status(self):
        return int(self.line.split()[1])

    def encode(self):
        # Both concern one hop, and neither is signed.
        kept = [f"{k}: {v}" for k, v in self.fields if k.lower() not in ("connection", "expect")]
        line = re.sub(r"^HTTP/1\.0", "HTTP/1.1", self.line)
        return "\r\n".join([line, *kept, "", ""]).encode("latin-1")


class _Wire:
    """A socket, without the copies that asyncio's streams make of all they carry."""

    def __init__(self, sock):
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.loop, self.pending = sock, asyncio.get_running_loop(), b""

    def close(self):
        self.sock.close()

    def reset_on_close(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def send(self, data):
        await self.loop.sock_sendall(self.sock, data)

    async def until(self, mark):
        while mark not in self.pending:
            if not (more := await self.loop.sock_recv(self.sock, 1 << 14)):
                raise ConnectionResetError
            self.pending += more
        found, self.pending = self.pending.split(mark, 1)
        return found.decode("latin-1")

    async def head(self):
        line, *fields = (await self.until(b"\r\n\r\n")).split("\r\n")
        return _Head(line, [[part.strip() for part in each.split(":", 1)] for each in fields])

    async def exactly(self, size, buffer):
        """Each piece is valid until the next is asked for."""
        piece, self.pending = self.pending[:size], self.pending[size:]
        while size:
            piece = piece or buffer[: await self.loop.sock_recv_into(self.sock, buffer[:size])]
            if not piece:
                raise ConnectionResetError
            yield piece
            size, piece = size - len(piece), None
            # A socket that is always ready never suspends, and would starve the others.
            await asyncio.sleep(0)

    async def body(self, head, buffer):
        """The head to pass on, and the body's pieces. A chunked body is given a length."""
        if head.get("transfer-encoding") != "chunked":
            return head, self.exactly(int(head.get("content-length", 0)), buffer)
        whole = bytearray()
        while size := int((await self.until(b"\r\n")).split(";")[0], 16):
            whole += await _join(self.exactly(size, buffer))
            await self.until(b"\r\n")
        while await self.until(b"\r\n"):
            pass
        fields = [each for each in head.fields if each[0].lower() != "transfer-encoding"]
        return _Head(head.line, [*fields, ("Content-Length", len(whole))]), _pieces(whole)


async def _pieces(*pieces):
    for piece in pieces:
        yield piece


async def _join(pieces):
    whole = bytearray()
    async for piece in pieces:
        whole += piece
    return whole


def _answer(status, body=b"", kind="application/json"):
    fields = [("Content-Type", kind), ("Content-Length", len(body))]
    return _Head(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", fields), _pieces(body)


class _Proxy:
    def __init__(self, port, server, nearest):
        self.port, self.gcs, self.emulating = port, server == "gcs", server == "gcs" and nearest
        self.log, self.uploads, self.turn = [], {}, asyncio.Lock()
        self.configure(Settings())

    def configure(self, settings):
        self.settings, self.random, self.failed = settings, random.Random(settings.seed), 0

    async def serve(self, sock):
        buffer = memoryview(bytearray(_BUFFER))
        with closing(_Wire(sock)) as client, suppress(ConnectionError):
            while await self.exchange(client, buffer):
                pass

    async def exchange(self, client, buffer):
        """Handles one request, and says whether the connection may carry another."""
        head = await client.head()
        method, target, _ = head.line.split()
        if head.get("expect"):
            await client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        head, body = await client.body(head, buffer)
        request, settings = Request(method, unquote(target), head.get("range")), self.settings
        if target.startswith(_CONTROL):
            answer = self.control(target.removeprefix(_CONTROL), await _join(body))
            return await self.reply(client, request, *answer)

        async def counted():
            async for piece in body:
                request.up += len(piece)
                yield piece

        self.log.append(request)
        request.fault = self.draw(f"{method} {request.path}")
        await asyncio.sleep(settings.latency)
        if request.fault == "reset":
            client.reset_on_close()
            return False
        if request.fault in ("403", "501", "503"):
            await _join(counted())
            return await self.reply(client, request, *self.error(int(request.fault)))
        if self.emulating:
            answer = await self.emulate(head, await _join(counted()), buffer)
            return await self.reply(client, request, *answer)
        with closing(_Wire(socket.socket())) as server:
            answer = await self.forward(server, head, counted(), buffer)
            return await self.reply(client, request, *answer)

    def control(self, command, body):
        if command == "configure":
            self.configure(Settings(**json.loads(body)))
        elif command == "reset":
            self.log = []
        else:
            return _answer(200, json.dumps([vars(each) for each in self.log]).encode())
        return _answer(200)

    def draw(self, line):
        settings = self.settings
        if settings.forbid is not None and re.search(settings.forbid, line):
            return "403"
        if self.failed == settings.limit or not re.search(settings.only, line):
            return None
        if self.random.random() >= settings.fraction:
            return None
        self.failed += 1
        return self.random.choice(settings.faults)

    def error(self, status, message=None):
        message = message or HTTPStatus(status).phrase
        if self.gcs:
            body = json.dumps({"error": {"code": status, "message": message}})
            return _answer(status, body.encode())
        code = {403: "AccessDenied", 501: "NotImplemented", 503: "SlowDown"}[status]
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return _answer(status, body.encode(), "application/xml")

    async def forward(self, server, head, body, buffer):
        await server.loop.sock_connect(server.sock, ("127.0.0.1", self.port))
        await server.send(head.encode())
        async for piece in body:
            # A server that refuses a request may answer and hang up before it has all of it.
            with suppress(ConnectionError):
                await server.send(piece)
        answer = await server.head()
        if head.line.startswith("HEAD ") or answer.status in (204, 304):
            return answer, _pieces()
        return await server.body(answer, buffer)

    async def reply(self, client, request, head, body):
        size = 0 if request.method == "HEAD" else int(head.get("content-length", 0))
        broken = request.fault in ("lost", "short", "stall")
        if not broken or (size and request.fault != "lost"):
            request.status, size = head.status, size // 2 if broken else size
            await client.send(head.encode())
            async for piece in body:
                sent = piece[: size - request.down]
                # Counted first, so the log is complete by the time the client has its answer.
                request.down += len(sent)
                await client.send(sent)
        if request.fault == "stall":
            await asyncio.sleep(self.settings.stall)
        if request.fault in ("lost", "stall"):
            client.reset_on_close()
        return not broken

    async def fetch(self, head, body, buffer):
        with closing(_Wire(socket.socket())) as server:
            answer, pieces = await self.forward(server, head, _pieces(body), buffer)
            return answer, await _join(pieces)

    async def generation(self, bucket, name, buffer):
        """As a string, and "0" if there is no such object."""
        line = f"GET /storage/v1/b/{bucket}/o/{quote(name, safe='')} HTTP/1.1"
        answer, body = await self.fetch(_Head(line, []), b"", buffer)
        return json.loads(body)["generation"] if answer.status == 200 else "0"

    async def emulate(self, head, body, buffer):
        """Forwards to the GCS emulator, keeping the rules of GCS that it ignores.

        One request at a time, which is how the emulator works anyway, so that nothing comes
        between a check and the write that it allows.
        """
        method, target, _ = head.line.split()
        query = dict(parse_qsl(urlsplit(target).query))
        bucket, name, verb = self.subject(urlsplit(target).path, query, body)
        async with self.turn:
            current = await self.generation(bucket, name, buffer) if name else "0"
            if name and method in ("GET", "DELETE", "PATCH"):
                if current == "0" or query.get("generation", current) != current:
                    return self.error(404, f"No such object: {bucket}/{name}")
            elif verb == "compose":
                sources = json.loads(body)["sourceObjects"]
                if not 1 <= len(sources) <= 32:
                    return self.error(400, f"Compose takes 1 to 32 sources, not {len(sources)}.")
            if name and query.get("ifGenerationMatch", current) != current:
                return self.error(412)
            answer, content = await self.fetch(head, body, buffer)
        if location := answer.get("location"):
            self.uploads[dict(parse_qsl(urlsplit(location).query))["upload_id"]] = name
        if query.get("alt") == "media":
            answer = replace(answer, fields=[*answer.fields, ("X-Goog-Generation", current)])
        return answer, _pieces(content)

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


async def _main(descriptor, port, server, nearest):
    loop, tasks = asyncio.get_running_loop(), set()
    proxy, listener = (
        _Proxy(int(port), server, nearest == "1"),
        socket.socket(fileno=int(descriptor)),
    )
    listener.setblocking(False)
    # The pipe closes when the parent ends, however it does.
    loop.add_reader(sys.stdin, sys.exit)
    while True:
        sock, _ = await loop.sock_accept(listener)
        tasks.add(task := loop.create_task(proxy.serve(sock)))
        task.add_done_callback(tasks.discard)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
