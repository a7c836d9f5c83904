"""This module serves a folder by range on loopback, and misbehaves when told to."""

import hashlib
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    path: str
    headers: object


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.log, self.ranges, self.gathered = [], True, None
        # From a request's path to a status, a URL to redirect to, "reset", "short" or None.
        self.fault = lambda path: None

    def gather(self, pattern, count):
        """Holds requests whose path and range match until there are `count` of them."""
        self.gathered = pattern, threading.Barrier(count, timeout=20)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    # Headers for every answer to the present request.
    common = {}  # noqa: RUF012

    def do_GET(self):
        server, asked = self.server, self.headers.get("Range", "")
        server.log.append(Request(self.path, self.headers))
        if server.gathered and re.search(server.gathered[0], f"{self.path} {asked}"):
            server.gathered[1].wait()
        fault = server.fault(self.path)
        self.close_connection = fault in ("reset", "short")
        if isinstance(fault, int):
            self.answer(fault)
        elif fault and "://" in fault:
            self.answer(302, Location=fault)
        elif fault != "reset":
            self.serve()

    do_HEAD = do_GET

    def serve(self):
        file = self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        return self.send_file(file) if file.is_file() else self.answer(404)

    def send_file(self, file):
        whole = body = file.read_bytes()
        status, headers = 200, {"ETag": hashlib.sha256(whole).hexdigest()}
        if (asked := self.headers.get("Range")) and self.server.ranges:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            body = whole[first : last + 1]
            status = 206 if body else 416
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(whole)}"
        self.answer(status, body, len(body) // 2 if self.close_connection else None, **headers)

    def answer(self, status, body=b"", cut=None, **headers):
        self.send_response(status)
        for name, value in (self.common | headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


def served(folder, tls=None):
    server = Server(folder)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = server.url.replace("http", "https")
    return running(server)


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
