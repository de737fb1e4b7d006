"""Read most of a heavy load's streams many tokens at a time, since waking is what a token costs.

The kernel holds a batched stream's bytes until enough have come. Its first token and its last
are still read as they arrive, so only the gaps between its tokens are unknown.
"""

import asyncio
import random
import socket
import struct

# An answer that is shorter gains less than its own connection costs.
FEWEST_TOKENS = 32
# Each stream has its own size of batch, or streams that began together would all wake together.
_TOKENS = (48, 144)
_LAST_TOKENS = 1
# Chunks differ in size, so a batch is taken to be a little smaller than it should be.
_MARGIN = 0.9
_MOST_BYTES = 32 << 10
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Batcher:
    """The request must say `Connection: close`: an answer that ends early then still wakes us."""

    __slots__ = ("_batch", "_chunks", "_socket", "_tokens", "_waiting_for")

    def __init__(self, transport: asyncio.Transport, tokens: int) -> None:
        self._socket = transport.get_extra_info("socket")
        # Or each request would keep a port in TIME_WAIT for a minute.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._tokens, self._batch = tokens, random.randint(*_TOKENS)
        self._chunks, self._waiting_for = 0, 1

    def after_read(self, size: int, chunks: int) -> None:
        """`chunks` counts those of every read so far. The first read may hold the headers too."""
        if 0 < self._chunks < chunks:
            wanted = max(min(self._batch, self._tokens - _LAST_TOKENS - chunks), 1)
            if wanted != self._waiting_for:
                self._wait_for(wanted, size / (chunks - self._chunks))
        self._chunks = chunks

    def stop(self) -> None:
        if self._waiting_for > 1:
            self._wait_for(1, 0)
        self._batch = 1

    def _wait_for(self, chunks: int, chunk_bytes: float) -> None:
        self._waiting_for = chunks
        size = min(int((chunks - 1) * chunk_bytes * _MARGIN) + 1, _MOST_BYTES)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
