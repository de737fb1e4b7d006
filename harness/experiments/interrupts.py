"""Ctrl-C, SIGTERM and a closed terminal, turned into an orderly stop."""

import asyncio
import contextlib
import signal
from collections.abc import Iterator
from typing import Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """A signal cancels the current task, whose clean-up then runs."""

    def __init__(self) -> None:
        self.seen = asyncio.Event()
        self._gentle = False
        self._task = asyncio.current_task()
        # Under nohup, a closed terminal is meant to be survived.
        ignoring_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._signals = [s for s in _SIGNALS if not (s == signal.SIGHUP and ignoring_hangup)]

    def __enter__(self) -> Self:
        for number in self._signals:
            asyncio.get_running_loop().add_signal_handler(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number in self._signals:
            asyncio.get_running_loop().remove_signal_handler(number)

    @contextlib.contextmanager
    def gently(self) -> Iterator[None]:
        """Meanwhile a signal only sets `seen`, so that a stage can save what it has."""
        self._gentle = True
        try:
            yield
        finally:
            self._gentle = False

    def _handle(self) -> None:
        if not self._gentle and not self.seen.is_set() and self._task:
            self._task.cancel()
        self.seen.set()
