"""Sample a server that others are using, and show what is seen. Nothing is sent to it."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

import numpy as np
import pandas as pd

from analysis.decide.case import Case
from analysis.decide.diagnosis import Diagnosis
from analysis.run.reader import StageData
from analysis.run.schema import COLUMNS, Capacity, Load, Stage, column_kinds
from harness.experiments.bench import Bench, Sampled
from workloads.errors import InputError
from workloads.model import Workload

_BUCKETS_EVERY_S = 10


@dataclass(frozen=True)
class Watching:
    every_s: float
    # How much of the past the view is of.
    window_s: float
    duration_s: float | None
    # None is a server that is not answering.
    view: Callable[[Diagnosis | None], None]

    def expected_s(self, workloads: Sequence[Workload], capacity: Capacity, step_s: float) -> float:
        return self.duration_s or 0

    async def __call__(self, bench: Bench) -> None:
        if not bench.run.server.has_metrics:
            raise InputError(
                f"{bench.run.server.url} has no vLLM /metrics. Give the server's own address."
            )
        bench.run.stages.append(stage := Stage(purpose="watch", load=Load()))
        bench.writer.save_manifest()
        recent = deque[Sampled](maxlen=round(self.window_s / self.every_s) + 1)
        end_s = monotonic() + (self.duration_s or np.inf)
        # Buckets are most of the record, so they are read less often.
        every = max(round(min(_BUCKETS_EVERY_S, self.window_s / 4) / self.every_s), 1)
        for count in itertools.count():
            last, due_s = (
                bench.interrupted.is_set() or monotonic() >= end_s,
                monotonic() + self.every_s,
            )
            recent.append(await bench.sample(buckets=last or count % every == 0))
            if last:
                break
            tables = {
                name: _frame(name, [row for each in recent for row in each.get(name, ())])
                for name in COLUMNS
            }
            data = StageData(bench.run, 0, gaps=np.empty(0, np.float32), **tables)
            self.view(Diagnosis(Case(data)) if bench.engines else None)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(bench.interrupted.wait(), min(due_s, end_s) - monotonic())
        stage.ending = "done"


def _frame(table: str, rows: Sequence[tuple[object, ...]]) -> pd.DataFrame:
    return pd.DataFrame([(0, *row) for row in rows], columns=COLUMNS[table]).astype(
        column_kinds(table)
    )
