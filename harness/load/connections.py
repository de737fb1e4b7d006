"""Connections for token streams: as many as are asked for, and no request ever sent twice."""

import asyncio
import contextlib
import ssl
from collections import deque
from time import monotonic
from typing import cast
from urllib.parse import quote, urlsplit

from harness.load.batching import Batcher
from harness.load.stream import Stream

# A request that races the server's closing of an idle socket may or may not have been run. So
# instead of retrying, use no socket that has been idle for longer than any server allows.
REUSE_WITHIN_S = 0.04
USABLE_WITHIN_S = 0.08
_CLOSES_WITHIN_S = 0.15


class Connection(asyncio.Protocol):
    __slots__ = ("batcher", "idle_since", "stream", "transport")
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.stream: Stream | None = None
        self.batcher: Batcher | None = None
        self.idle_since = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.stream is not None:
            self.stream.feed(data)
            if self.batcher is not None and self.stream is not None:
                self.batcher.after_read(len(data), len(self.stream.times))
        else:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.batcher = None
        if self.stream is not None:
            self.stream.close(f"the connection was lost: {exc or 'closed by the server'}")

    def fresh(self, within_s: float) -> bool:
        return monotonic() - self.idle_since < within_s and not self.transport.is_closing()


class Pool:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        self._name = parts.hostname or ""
        self._address = self._name
        self._port = parts.port or (443 if secure else 80)
        self._tls = ssl.create_default_context() if secure else None
        self._idle: deque[Connection] = deque()
        self._health = f"GET {quote(parts.path, '/%')}/health HTTP/1.1\r\nHost: {parts.netloc}\r\n"
        self.handshake_s = 0.0
        # Whether the server hangs up when a request asks it to.
        self.closes = False

    async def try_closing(self) -> None:
        """Over TLS a server waits for our word before it hangs up, which would never wake us."""
        if self._tls:
            return
        with contextlib.suppress(OSError):  # A time-out is one.
            async with asyncio.timeout(_CLOSES_WITHIN_S):
                reader, writer = await asyncio.open_connection(self._address, self._port)
                with contextlib.closing(writer):
                    writer.write(f"{self._health}Connection: close\r\n\r\n".encode())
                    answered = await reader.read(1 << 16)
                    while await reader.read(1 << 16):
                        pass
                    self.closes = bool(answered)

    async def prepare(self) -> None:
        """Look the host up once, and learn how long a handshake takes."""
        first = await self.connect()
        self._address = (first.transport.get_extra_info("peername") or [self._name])[0]
        first.transport.abort()
        began = monotonic()
        self.release(await self.connect(), reusable=True)
        self.handshake_s = monotonic() - began

    async def connect(self) -> Connection:
        _, connection = await asyncio.get_running_loop().create_connection(
            Connection,
            self._address,
            self._port,
            ssl=self._tls,
            server_hostname=self._name if self._tls else None,
        )
        connection.idle_since = monotonic()
        return connection

    def take(self, due: float | None) -> Connection | None:
        if due and due - monotonic() > USABLE_WITHIN_S - REUSE_WITHIN_S:
            return None  # It would be stale by then.
        while self._idle:
            if (connection := self._idle.pop()).fresh(REUSE_WITHIN_S):
                return connection
            connection.transport.abort()
        return None

    def release(self, connection: Connection, *, reusable: bool) -> None:
        connection.stream = connection.batcher = None
        if reusable:
            connection.idle_since = monotonic()
            self._idle.append(connection)
        else:
            connection.transport.abort()

    def close_stale(self) -> None:
        while self._idle and not self._idle[0].fresh(REUSE_WITHIN_S):
            self._idle.popleft().transport.abort()
