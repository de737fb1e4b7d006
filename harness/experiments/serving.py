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

SERVER_LOG = "vllm.log"


@contextlib.asynccontextmanager
async def started(spec: LaunchSpec, log: Path) -> AsyncIterator[list[Launched]]:
    async def keep_showing(show: Show) -> None:
        while True:
            await asyncio.sleep(0.5)
            show(None, "")

    what = f"{spec.replicas} replicas of vLLM" if spec.replicas > 1 else "vLLM"
    where = f" on a virtual GPU ({spec.virtual_gpu})" if spec.virtual_gpu else ""
    async with contextlib.AsyncExitStack() as stack:
        with activity(f"Starting {what}{where}") as show:
            ticker = asyncio.create_task(keep_showing(show))
            try:
                launched = await stack.enter_async_context(launch(spec, log))
            finally:
                ticker.cancel()
        if ports := [port for server in launched for port in server.exposed_ports()]:
            say(
                f"Warning: vLLM's API is on loopback, but its workers opened {ports} to the "
                "network. On a shared network, keep those ports behind a firewall."
            )
        yield launched


async def keep_serving(spec: LaunchSpec, folder: Path) -> int:
    """Until a signal (exit code 0) or the server's death (1)."""
    with claimed(folder), Interrupts(), contextlib.suppress(asyncio.CancelledError):
        async with started(spec, folder / SERVER_LOG) as servers:
            say(f"Ready. Its log is {servers[0].log}. Ctrl-C stops it.")
            print(*(server.url for server in servers), sep="\n", flush=True)
            while not (dead := [server for server in servers if not server.alive]):
                await asyncio.sleep(0.5)
            say(f"vLLM stopped at {dead[0].url}. {dead[0].last_words()}")
            return 1
    return 0
