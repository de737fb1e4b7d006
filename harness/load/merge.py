"""Several workers' updates as those of one."""

import math
from collections import deque

from analysis.run.schema import ClientRow, RequestRow
from harness.load.job import UPDATE_EVERY_S, Update

# The busiest worker's figure tells whether the load was sent truly. The others are summed.
_WORST = ("lag_s", "cpu_s")


class Merge:
    """Workers report at moments of their own, so each one's totals are interpolated to one time."""

    def __init__(self, workers: int) -> None:
        self._rows: list[deque[ClientRow]] = [deque() for _ in range(workers)]
        self._silences_s = dict.fromkeys(range(workers), 0.0)
        self._requests: list[RequestRow] = []
        self._times = bytearray()
        self._fault, self._lag_s, self._time_s = "", 0.0, -math.inf

    def add(self, worker: int, update: Update) -> Update | None:
        self._rows[worker].append(row := update.client)
        idle = not (row.outstanding or update.silence_s)
        self._silences_s[worker] = math.inf if idle else update.silence_s
        self._requests += update.requests
        self._times += update.chunk_times
        self._fault, self._lag_s = self._fault or update.fault, max(self._lag_s, row.lag_s)
        if not all(self._rows):
            return None
        time_s = min(self._rows[each][-1].time_s for each in self._silences_s)
        return self._at(time_s) if time_s > self._time_s + 0.8 * UPDATE_EVERY_S else None

    def leave(self, worker: int) -> None:
        """Its last totals stand from now on."""
        del self._silences_s[worker]

    def last(self) -> Update | None:
        times_s = [rows[-1].time_s for rows in self._rows if rows]
        return self._at(max(times_s)) if times_s else None

    def _at(self, time_s: float) -> Update:
        columns = zip(*(_interpolated(rows, time_s) for rows in self._rows if rows), strict=True)
        totals = {
            name: round(max(values) if name in _WORST else sum(values), 4)
            for name, values in zip(ClientRow._fields, columns, strict=True)
        }
        counts = {k: round(totals[k]) for k, t in ClientRow.__annotations__.items() if t is int}
        row = ClientRow._make((totals | counts | {"time_s": time_s, "lag_s": self._lag_s}).values())
        silence_s = min((each for each in self._silences_s.values() if each < math.inf), default=0)
        update = Update(row, self._requests, bytes(self._times), self._fault, silence_s)
        self._requests, self._times, self._lag_s, self._time_s = [], bytearray(), 0.0, time_s
        return update


def _interpolated(rows: deque[ClientRow], time_s: float) -> list[float]:
    """Drops the rows that no later time will need."""
    while len(rows) > 1 and rows[1].time_s <= time_s:
        rows.popleft()
    if len(rows) == 1 or rows[0].time_s >= time_s:
        return list(rows[0])
    share = (time_s - rows[0].time_s) / (rows[1].time_s - rows[0].time_s)
    return [a + share * (b - a) for a, b in zip(rows[0], rows[1], strict=True)]
