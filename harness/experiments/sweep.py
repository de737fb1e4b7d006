"""The stability sweep: Poisson arrivals at rates below and above μ."""

import math
from collections.abc import Sequence

import pandas as pd

from analysis.findings import StageFindings
from analysis.measure.stability import stability
from analysis.run.schema import ClientRow, Load, Stage
from harness.experiments.bench import Bench, Plan
from harness.experiments.saturate import cohort_for
from harness.load.job import CANCEL, FINISH

# A window needs this many service times for a 30% overload to stand out from chance.
_WINDOW_REQUESTS = 350
_WINDOW_LIFETIMES = 3
_MIN_WINDOW_S = 10.0
# An unclear stage is extended by half its window, at most this many times.
_EXTENSIONS = 4
# A heavy overload is cut short at about this queue for each engine, which is proof enough.
_LONGEST_QUEUE = 1500


def timing(rate: float, mu: float, lifetime_s: float, engines: int) -> tuple[float, float]:
    """How long to let the queue settle, and then to watch it."""
    window_s = max(_WINDOW_REQUESTS / max(mu, rate / 2), _WINDOW_LIFETIMES * lifetime_s)
    room_s = _LONGEST_QUEUE * engines / (rate - mu) if rate > mu else math.inf
    return min(lifetime_s, room_s / 3), max(min(window_s, room_s * 2 / 3), _MIN_WINDOW_S)


async def sweep(
    bench: Bench, measured: StageFindings, rates: Sequence[float], duration_s: float | None
) -> None:
    """Sweep the mix whose μ has just been measured."""
    assert measured.rate
    mu, lifetime_s, like = measured.rate.mu, measured.rate.lifetime_s, measured.data.stage
    for rate in rates:
        settle_s, window_s = timing(rate, mu, lifetime_s, bench.run.server.capacity.engines)
        stage = Stage(
            purpose="sweep",
            load=Load(rate=rate),
            workload=like.workload,
            phase=like.phase,
            settle_s=settle_s,
        )
        # From cold, an overloaded server would spend lifetimes filling up before it queued.
        cohort = cohort_for(bench, stage) if rate > mu else []
        planner = _Planner(stage, duration_s or window_s, 0 if duration_s else _EXTENSIONS)
        label = f"Sweep of {bench.run.name_of(stage)} at {rate / mu:.3g} μ ({rate:.3g} req/s)"
        await bench.run_stage(label, stage, planner, cohort)


class _Planner:
    def __init__(self, stage: Stage, window: float, extensions: int) -> None:
        self._stage, self._window, self._extensions = stage, window, extensions
        self._end_s = stage.settle_s + window
        self._order = b""

    def __call__(self, rows: list[ClientRow]) -> Plan:
        elapsed_s = rows[-1].time_s - rows[0].time_s
        if elapsed_s >= self._end_s and not self._order:
            result = stability(pd.DataFrame(rows), self._stage)
            trend = result.trend if result else "unclear"
            if trend == "unclear" and self._extensions:
                self._extensions -= 1
                self._end_s += self._window / 2
            else:
                # A bounded queue is worth draining, for whole latencies. A growing one has none.
                self._order = FINISH if trend == "bounded" else CANCEL
        return Plan(self._end_s - elapsed_s, self._order)
