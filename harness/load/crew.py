"""Share a job among load workers, start them together, and follow them as one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from time import monotonic
from typing import Protocol

from harness.load.job import CANCEL, Job, Order, Shard, Start, Update
from harness.load.merge import Merge

# Long enough for the order to reach every worker, and for each to connect.
_START_IN_S = 0.3
# A worker may be silent for this much longer while it starts.
_SILENCE_LIMIT_S, _GRACE_S = 30, 120


class Worker(Protocol):
    @property
    def clock_error_s(self) -> float:
        """The most by which its times may be off those of kvgauge."""

    def order(self, order: Order) -> None: ...

    def updates(self) -> AsyncIterator[Update]:
        """Raises ChildProcessError if the worker died."""


Hire = Callable[[Job], contextlib.AbstractAsyncContextManager[Worker]]


class Crew:
    def __init__(self, workers: Sequence[Worker], origin: float) -> None:
        self.workers, self._origin = workers, origin
        # Why a worker was lost. The others are then cancelled, and their records kept.
        self.loss = ""
        self._news: asyncio.Queue[tuple[int, Update | None]] = asyncio.Queue()
        self._silent_s = dict.fromkeys(range(len(workers)), -_GRACE_S)

    def order(self, order: Order) -> None:
        for worker in self.workers:
            worker.order(order)

    async def updates(self) -> AsyncIterator[Update]:
        count = len(self.workers)
        merge, unready = Merge(count), set(range(count))
        while self._silent_s:
            index, update = await self._news.get()
            if index not in self._silent_s:
                continue
            if update is None:
                del self._silent_s[index]
                merge.leave(index)
                continue
            self._silent_s[index] = 0
            if unready == {index} and not self.loss:
                self.order(Start(monotonic() + _START_IN_S - self._origin if count > 1 else None))
            unready.discard(index)
            if merged := merge.add(index, update) if count > 1 else update:
                yield merged
        if last := merge.last():
            yield last

    async def listen(self, index: int) -> None:
        try:
            async for update in self.workers[index].updates():
                self._news.put_nowait((index, update))
        except ChildProcessError as error:
            self._lose(index, str(error))
        finally:
            self._news.put_nowait((index, None))

    async def count_silence(self) -> None:
        """In ticks, so that time for which kvgauge itself was suspended does not count."""
        while True:
            await asyncio.sleep(1)
            for index in self._silent_s:
                self._silent_s[index] += 1
                if self._silent_s[index] == _SILENCE_LIMIT_S:
                    self._lose(index, "it stopped answering")
                    self._news.put_nowait((index, None))

    def _lose(self, index: int, cause: str) -> None:
        named = f"worker {index + 1} of {len(self.workers)} was lost, as {cause}"
        self.loss = self.loss or (named if len(self.workers) > 1 else cause)
        self.order(CANCEL)


@contextlib.asynccontextmanager
async def start_crew(job: Job, hire: Hire, most: int) -> AsyncIterator[Crew]:
    count = min(most, job.most_workers)
    async with contextlib.AsyncExitStack() as stack:
        jobs = (replace(job, shard=Shard(index, count)) for index in range(count))
        crew = Crew([await stack.enter_async_context(hire(each)) for each in jobs], job.origin)
        for work in (crew.count_silence(), *map(crew.listen, range(count))):
            stack.callback(asyncio.create_task(work).cancel)
        yield crew
