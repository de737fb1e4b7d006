"""The load worker: a process that sends requests and times tokens, and does nothing else.

Its standard input is a socket to kvgauge: a Job and then orders come in, and Updates go out, each
pickled and after its length.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import socket
import traceback
from time import monotonic
from typing import Any

import uvloop

from harness.load.driver import Driver
from harness.load.job import FINISH, UPDATE_EVERY_S, Job, Start

_QUIET_S = 1.0


def write_message(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(8) + data)


async def read_message(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))


async def _obey(reader: asyncio.StreamReader, driver: Driver) -> None:
    try:
        if isinstance(start := await read_message(reader), Start):
            async with asyncio.TaskGroup() as group:
                sending = group.create_task(driver.send_all(start))
                while await read_message(reader) == FINISH:
                    driver.finish()
                sending.cancel()
    finally:
        driver.cancel()


def _crash(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A fault in a callback would leave the accounts wrong, so die and let kvgauge say so."""
    if (error := context.get("exception")) and not isinstance(error, OSError):
        traceback.print_exception(error)
        os._exit(1)


async def _work() -> None:
    asyncio.get_running_loop().set_exception_handler(_crash)
    reader, writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=0))
    job: Job = await read_message(reader)
    driver = Driver(job)
    # Collections pause every stream, and requests leave no cycles behind.
    gc.freeze()
    gc.set_threshold(500_000)
    write_message(writer, driver.ledger.update(0.0))
    async with asyncio.TaskGroup() as group:
        obeying = group.create_task(_obey(reader, driver))
        while not driver.done.is_set():
            due = monotonic() + UPDATE_EVERY_S
            await asyncio.sleep(UPDATE_EVERY_S)
            if writer.is_closing():
                break
            write_message(writer, update := driver.ledger.update(max(0.0, monotonic() - due)))
            if update.silence_s > _QUIET_S:
                driver.stop_batching()
            for pool in driver.pools:
                pool.close_stale()
        obeying.cancel()
    writer.close()
    await writer.wait_closed()


if __name__ == "__main__":
    # If kvgauge is gone, there is nobody to tell.
    with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
        uvloop.run(_work())
