"""Start the load worker and talk to it."""

import asyncio
import contextlib
import resource
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass

from harness.load.job import Job, Order, Update
from harness.load.worker import read_message, write_message
from workloads.errors import InputError

_SPARE_FILES = 64
_ENOUGH_FILES = 1 << 20


def reserve_sockets(count: int) -> None:
    """Raise the open-file limit as far as it goes, and refuse a load that would not fit in it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count + _SPARE_FILES > limit:
        raise InputError(
            f"This load holds {count:,} connections, but a process here may open only {limit:,} "
            "files. Raise the hard limit of `ulimit -n`, or lower the load."
        )


@dataclass(frozen=True)
class LocalWorker:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    clock_error_s = 0.0

    def order(self, order: Order) -> None:
        if not self.writer.is_closing():
            write_message(self.writer, order)

    async def updates(self) -> AsyncIterator[Update]:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                yield await read_message(self.reader)
        if status := await self.process.wait():
            raise ChildProcessError(f"its process ended with status {status}")


@contextlib.asynccontextmanager
async def start_worker(job: Job) -> AsyncIterator[LocalWorker]:
    ours, theirs = socket.socketpair()
    with theirs:
        # In a session of its own, Ctrl-C reaches it only as an order, so its records are kept.
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",
            "-m",
            "harness.load.worker",
            stdin=theirs.fileno(),
            start_new_session=True,
        )
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    try:
        write_message(writer, job)
        yield LocalWorker(process, reader, writer)
    finally:
        writer.close()
        with contextlib.suppress(ProcessLookupError):
            process.kill()  # It has nothing more to tell, and may be hung.
        await process.wait()
