"""Sample NVML off the event loop. A driver that hangs costs readings, and not the run."""

import asyncio
import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from analysis.run.schema import Gpu, GpuRow
from harness.telemetry import nvml

LIMIT_S = 3


def unread(gpus: Sequence[Gpu], time_s: float) -> list[GpuRow]:
    return [GpuRow(time_s, gpu.uuid) for gpu in gpus]


class Sampler:
    def __init__(self) -> None:
        self._reading: Future[list[GpuRow]] | None = None

    async def sample(self, gpus: Sequence[Gpu], time_s: float) -> list[GpuRow]:
        if self._reading and self._reading.running():
            return unread(gpus, time_s)
        reading = self._reading = Future[list[GpuRow]]()
        reading.set_running_or_notify_cancel()

        def read() -> None:
            try:
                reading.set_result(nvml.sample(gpus, time_s))
            except Exception as error:
                reading.set_exception(error)

        # An executor's thread would keep the process from ending.
        threading.Thread(target=read, daemon=True).start()
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.wrap_future(reading), LIMIT_S)
        return unread(gpus, time_s)
