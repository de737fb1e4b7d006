"""Callbacks at exact times. uvloop's timers tick in milliseconds, which would make sends late."""

import asyncio
import contextlib
import heapq
import itertools
import os
import sys
import time
from collections.abc import Callable


class Alarms:
    """Never early. On Linux a timerfd wakes the loop; elsewhere its own timers have to do."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pending: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._timer = -1
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._timer = os.timerfd_create(time.CLOCK_MONOTONIC, flags=os.TFD_NONBLOCK)
        if self._timer >= 0:
            self._loop.add_reader(self._timer, self._ring)

    def call_at(self, due: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._pending, (due, next(self._order), callback))
        if self._pending[0][2] is callback:
            self._arm(due)

    def _ring(self) -> None:
        while self._pending and self._pending[0][0] <= time.monotonic():
            heapq.heappop(self._pending)[2]()
        self._arm(self._pending[0][0] if self._pending else 0)

    def _arm(self, due: float) -> None:
        """0 disarms. Setting a timerfd also clears it, so it need never be read."""
        if self._timer >= 0:
            os.timerfd_settime(self._timer, flags=os.TFD_TIMER_ABSTIME, initial=due)
        elif due:
            self._loop.call_later(max(due - time.monotonic(), 0.001), self._ring)
