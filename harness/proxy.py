"""This module puts an HTTP proxy before one test server, to delay, fail and count its requests.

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
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from urllib.parse import unquote

from harness.stores import Place, call
from harness.wire import Wire, joined, pieces_of, response

# "reset" comes before the server sees the request, and the last three after it has acted on it.
# "short" and "stall" stop halfway through the body, or send nothing if the answer has none.
FAULTS = ("503", "reset", "lost", "short", "stall")
# In an outage connections are refused, or every request is reset, gets 503, or gets no answer.
OUTAGES = ("refused", "reset", "503", "silence")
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
    skip: int = 0  # This many of the requests that match `only` pass before any can fail.
    # One of OUTAGES and its seconds. It begins once a request has met its fault, and cuts all
    # connections. While they are refused, so are `log`, `reset` and `configure`.
    outage: tuple | None = None
    seed: int = 0
    stall: float = 2.0  # Seconds of silence before the connection is reset.
    forbid: str | None = None  # Requests that match get 403.
    quirks: tuple = ()  # Behaviors of particular stores, which `harness.services` defines.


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
    """A `Proxied` is a place behind a proxy. Any process that is given it can read the log."""

    def log(self):
        """Returns every request since the last `reset`, in order of arrival."""
        return [Request(**each) for each in json.loads(call(self.port, "GET", _CONTROL + "log")[1])]

    def reset(self):
        call(self.port, "POST", _CONTROL + "reset")

    def configure(self, **settings):
        """Replaces all the settings."""
        call(self.port, "POST", _CONTROL + "configure", json.dumps(asdict(Settings(**settings))))


@contextmanager
def proxied(place, **settings):
    """Yields the same place through a new proxy. The keywords are the fields of `Settings`."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        arguments = [descriptor, place.port, place.service, int(place.port == place.server_port)]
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


class _Proxy:
    def __init__(self, listener, port, service, nearest):
        self.listener, self.port, self.log = listener, port, []
        self.connections, self.outage = set(), None
        self.service = import_module(f"harness.services.{service}").Service(nearest)
        self.configure(Settings())

    def configure(self, settings):
        self.settings, self.random, self.failed = settings, random.Random(settings.seed), 0
        self.skipped = 0
        self.end_outage()

    def listen(self):
        def accept():
            with suppress(BlockingIOError):
                task = asyncio.create_task(self.serve(Wire(self.listener.accept()[0])))
                self.connections.add(task)
                task.add_done_callback(self.connections.discard)

        self.listener.setblocking(False)
        self.listener.listen(1024)
        asyncio.get_running_loop().add_reader(self.listener, accept)

    def begin_outage(self, kind, seconds):
        loop = asyncio.get_running_loop()
        self.outage, self.over = kind, asyncio.Event()
        self.timer = loop.call_later(seconds, self.end_outage)
        for task in self.connections - {asyncio.current_task()}:
            task.cancel()
        if kind == "refused":
            # A socket that is bound but not listening keeps the port.
            address = self.listener.getsockname()
            loop.remove_reader(self.listener)
            self.listener.close()
            self.listener = socket.socket()
            self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.listener.bind(address)

    def end_outage(self):
        if self.outage == "refused":
            self.listen()
        if self.outage:
            self.outage = None
            self.timer.cancel()
            self.over.set()

    async def serve(self, client):
        buffer = memoryview(bytearray(_BUFFER))
        with closing(client), suppress(ConnectionError):
            try:
                while await self.exchange(client, buffer):
                    pass
            except asyncio.CancelledError:
                if self.outage == "silence":
                    await self.over.wait()
                client.reset_on_close()

    async def exchange(self, client, buffer):
        """Handles one request, and says whether the connection may carry another."""
        head = await client.head()
        method, target, _ = head.line.split()
        if head.get("expect"):
            await client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        head, body = await client.body(head, buffer)
        request, settings = Request(method, unquote(target), head.get("range")), self.settings
        if target.startswith(_CONTROL):
            answer = self.control(target.removeprefix(_CONTROL), await joined(body))
            return await self.reply(client, request, *answer)
        self.log.append(request)
        if self.outage:
            request.fault = "503" if self.outage == "503" else "reset"
            if self.outage == "silence":
                await self.over.wait()
            return await self.answer(client, request, head, body, buffer)
        request.fault = self.draw(f"{method} {request.path}")
        goes_on = await self.answer(client, request, head, body, buffer)
        if request.fault and settings.outage and not self.outage:
            self.begin_outage(*settings.outage)
            return False
        return goes_on

    async def answer(self, client, request, head, body, buffer):
        settings = self.settings

        async def counted():
            async for piece in body:
                request.up += len(piece)
                yield piece

        await asyncio.sleep(settings.latency)
        if request.fault == "reset":
            client.reset_on_close()
            return False
        if request.fault in ("403", "501", "503"):
            await joined(counted())
            return await self.reply(client, request, *self.service.error(int(request.fault)))
        if self.service.intercepts(settings):
            fetch = partial(self.fetch, buffer=buffer)
            answer = await self.service.answer(head, await joined(counted()), fetch, settings)
            return await self.reply(client, request, *answer)
        with closing(Wire(socket.socket())) as server:
            answer = await self.forward(server, head, counted(), buffer)
            return await self.reply(client, request, *answer)

    def control(self, command, body):
        if command == "configure":
            self.configure(Settings(**json.loads(body)))
        elif command == "reset":
            self.log = []
        else:
            return response(200, json.dumps([vars(each) for each in self.log]).encode())
        return response(200)

    def draw(self, line):
        settings = self.settings
        if settings.forbid is not None and re.search(settings.forbid, line):
            return "403"
        if self.failed == settings.limit or not re.search(settings.only, line):
            return None
        self.skipped += 1
        if self.skipped <= settings.skip or self.random.random() >= settings.fraction:
            return None
        self.failed += 1
        return self.random.choice(settings.faults)

    async def forward(self, server, head, body, buffer):
        await server.loop.sock_connect(server.sock, ("127.0.0.1", self.port))
        await server.send(head.encode())
        async for piece in body:
            # A server that refuses a request may answer and hang up before it has all of it.
            with suppress(ConnectionError):
                await server.send(piece)
        answer = await server.head()
        if head.line.startswith("HEAD ") or answer.status in (204, 304):
            return answer, pieces_of()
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
        with closing(Wire(socket.socket())) as server:
            answer, pieces = await self.forward(server, head, pieces_of(body), buffer)
            return answer, await joined(pieces)


async def _main(descriptor, port, service, nearest):
    _Proxy(socket.socket(fileno=int(descriptor)), int(port), service, nearest == "1").listen()
    # The pipe closes when the parent ends, however it does.
    asyncio.get_running_loop().add_reader(sys.stdin, sys.exit)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
