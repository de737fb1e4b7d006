"""The least that an aiohttp client can do: stamp each read, parse nothing.

bench_client.py runs it as a floor for what token streams on aiohttp would cost.
Usage: aiohttp_reader.py URL STREAMS REQUESTS OUTPUT_TOKENS
"""

import asyncio
import sys
from time import monotonic

import aiohttp
import uvloop


async def main(url: str, streams: int, requests: int, tokens: int) -> None:
    body = {"prompt": [100] * 32, "max_tokens": tokens, "stream": True}
    work = iter(range(requests))

    async def keep_reading(session: aiohttp.ClientSession) -> None:
        for _ in work:
            async with session.post(f"{url}/v1/completions", json=body) as response:
                assert [monotonic() async for _ in response.content.iter_any()]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(keep_reading(session) for _ in range(streams)))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], *map(int, sys.argv[2:])))
