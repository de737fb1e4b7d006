"""What runs on each node of a Ray cluster: the usual load workers and NVML sampler."""

import contextlib
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import IO

from analysis.run.schema import Gpu, GpuRow
from harness.load.crew import Worker
from harness.load.job import Job, Order, Update
from harness.load.process import reserve_sockets, start_worker
from harness.telemetry import nvml
from harness.telemetry.gpus import gpus_behind
from harness.telemetry.sampler import Sampler


class Node:
    def __init__(self) -> None:
        reserve_sockets(0)
        self._workers: dict[int, Worker] = {}
        self._sampler = Sampler()
        self._copies: dict[Path, IO[bytes]] = {}

    async def identity(self) -> tuple[str, str]:
        return socket.gethostname(), metadata.version("kvgauge")

    async def clock(self) -> float:
        return monotonic()

    async def gpus(self, url: str | None) -> list[Gpu]:
        """Those of this node that serve the URL; with no URL, all."""
        with contextlib.suppress(nvml.NoGpu):
            return gpus_behind(url, None) if url else list(nvml.local_gpus().values())
        return []

    async def sample(self, gpus: Sequence[Gpu], time_s: float) -> list[GpuRow]:
        return await self._sampler.sample(gpus, time_s)

    async def keep_documents(self, path: Path, content: bytes) -> None:
        """In a file with no name, which goes when this process does."""
        file = self._copies[path] = tempfile.TemporaryFile()  # noqa: SIM115
        file.write(content)
        file.flush()

    async def work(self, job: Job) -> AsyncIterator[Update]:
        if documents := job.supply.documents:
            copy = Path(f"/proc/{os.getpid()}/fd/{self._copies[documents.path].fileno()}")
            job = replace(job, supply=replace(job.supply, documents=replace(documents, path=copy)))
        async with start_worker(job) as worker:
            self._workers[job.shard.place] = worker
            async for update in worker.updates():
                yield update

    async def order(self, place: int, order: Order) -> None:
        if worker := self._workers.get(place):
            worker.order(order)
