"""Launch vLLM for the user: show that we are waiting for it, and keep it up if asked."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from analysis.run.writer import claimed
from harness.experiments.interrupts import Interrupts
from harness.experiments.progress import Show, activity, say
from harness.servers.command import LaunchSpec
from harness.servers.launch import Launched, launch
from harness.servers.startup_log import explain

SERVER_LOG = "vllm.log"


@contextlib.asynccontextmanager
async def started(spec: LaunchSpec, folder: Path) -> AsyncIterator[Launched]:
    async def keep_showing(show: Show) -> None:
        while True:
            await asyncio.sleep(0.5)
            show(None, "")

    where = f" on a virtual GPU ({spec.virtual_gpu})" if spec.virtual_gpu else ""
    async with contextlib.AsyncExitStack() as stack:
        with activity(f"Starting vLLM{where}") as show:
            ticker = asyncio.create_task(keep_showing(show))
            try:
                launched = await stack.enter_async_context(launch(spec, folder / SERVER_LOG))
            finally:
                ticker.cancel()
        if ports := launched.exposed_ports():
            say(
                f"Warning: vLLM's API is on loopback, but its workers opened {ports} to the "
                "network. On a shared network, keep those ports behind a firewall."
            )
        yield launched


async def keep_serving(spec: LaunchSpec, folder: Path) -> int:
    """Until a signal (exit code 0) or the server's death (1)."""
    with claimed(folder), Interrupts(), contextlib.suppress(asyncio.CancelledError):
        async with started(spec, folder) as server:
            log = folder / SERVER_LOG
            say(f"Ready. Its log is {log}. Ctrl-C stops it.")
            print(server.url, flush=True)
            while server.process.poll() is None:
                await asyncio.sleep(0.5)
            say(f"vLLM stopped. {explain(log.read_text(errors='replace'))} Its log is {log}.")
            return 1
    return 0
