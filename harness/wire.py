"""This module reads and writes the proxy's HTTP/1.1 messages on a socket."""

import asyncio
import re
import socket
import struct
from dataclasses import dataclass
from http import HTTPStatus


@dataclass(frozen=True)
class Head:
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


class Wire:
    """A `Wire` wraps a socket, without the copies that asyncio's streams make of all they carry."""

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
        return Head(line, [[part.strip() for part in each.split(":", 1)] for each in fields])

    async def exactly(self, size, buffer):
        """Yields `size` bytes in pieces. Each piece is valid until the next is asked for."""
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
        """Returns the head to pass on, and the body's pieces. A chunked body is given a length."""
        if head.get("transfer-encoding") != "chunked":
            return head, self.exactly(int(head.get("content-length", 0)), buffer)
        whole = bytearray()
        while size := int((await self.until(b"\r\n")).split(";")[0], 16):
            whole += await joined(self.exactly(size, buffer))
            await self.until(b"\r\n")
        while await self.until(b"\r\n"):
            pass
        fields = [each for each in head.fields if each[0].lower() != "transfer-encoding"]
        return Head(head.line, [*fields, ("Content-Length", len(whole))]), pieces_of(whole)


async def pieces_of(*pieces):
    for piece in pieces:
        yield piece


async def joined(pieces):
    whole = bytearray()
    async for piece in pieces:
        whole += piece
    return whole


def response(status, body=b"", kind="application/json"):
    fields = [("Content-Type", kind), ("Content-Length", len(body))]
    return Head(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", fields), pieces_of(body)
