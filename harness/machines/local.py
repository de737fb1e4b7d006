"""This machine, which is all that a run needs."""

import contextlib
from collections.abc import Sequence
from typing import Protocol

from analysis.run.schema import Gpu, GpuRow
from harness.load.crew import Worker
from harness.load.job import Job
from harness.load.process import start_worker
from harness.telemetry.gpus import gpus_behind
from harness.telemetry.sampler import Sampler


class Machines(Protocol):
    @property
    def workers(self) -> int: ...

    def hire(self, job: Job) -> contextlib.AbstractAsyncContextManager[Worker]: ...

    async def find_gpus(self, urls: Sequence[str], names: str | None) -> list[Gpu]:
        """Those that serve these URLs, or those named. Raises NoGpu."""

    async def sample(self, gpus: Sequence[Gpu], time_s: float) -> list[GpuRow]: ...


class ThisMachine:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._sampler = Sampler()

    def hire(self, job: Job) -> contextlib.AbstractAsyncContextManager[Worker]:
        return start_worker(job)

    async def find_gpus(self, urls: Sequence[str], names: str | None) -> list[Gpu]:
        return [gpu for url in urls for gpu in gpus_behind(url, names)]

    async def sample(self, gpus: Sequence[Gpu], time_s: float) -> list[GpuRow]:
        return await self._sampler.sample(gpus, time_s)
