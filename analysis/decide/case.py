"""What the detectors of faults look at, and what they give back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import pandas as pd

from analysis.measure.stalls import Stalls, stalls
from analysis.measure.steady import steady
from analysis.measure.tails import Tail, client_tails, server_tails
from analysis.measure.watched import Counters
from analysis.run.reader import StageData

Kind = Literal[
    "throttling",
    "front_end",
    "kv_leak",
    "uneven_engines",
    "idle_gpu",
    "block_rounding",
    "growing_queue",
    "head_of_line",
    "eviction",
    "tail",
]
# A finding that costs less is left out.
LEAST_COST = 0.05
_TIGHT_KV = 0.85


@dataclass(frozen=True)
class Finding:
    kind: Kind
    # The share that it takes: of the server's capacity, or of the time that users wait.
    cost: float
    of: Literal["capacity", "waiting"]
    evidence: str
    cure: str


@dataclass(frozen=True)
class Case:
    """A stage, and what several detectors want of it."""

    data: StageData

    @cached_property
    def counters(self) -> Counters:
        return Counters(self.data)

    @cached_property
    def stalls(self) -> Stalls | None:
        return stalls(self.data) if self.data.requests.chunks.sum() else None

    @cached_property
    def timed(self) -> pd.DataFrame:
        """The requests whose latency is the server's doing: not of a backlog, nor of the start."""
        stage = self.data.stage
        if stage.load.backlog or not (self.stalls and (held := steady(self.data.requests, stage))):
            return self.data.requests[:0]
        rows = self.data.streamed
        return rows[rows.request.isin(held.requests.index) & (rows.status == "ok")]

    @cached_property
    def tails(self) -> dict[str, Tail]:
        return (
            client_tails(self.stalls, self.data.streamed, self.timed)
            if self.stalls
            else server_tails(self.data.histogram)
        )

    @cached_property
    def busy(self) -> pd.DataFrame:
        return self.data.scrapes[self.data.scrapes.running > 0]

    @property
    def kv_is_tight(self) -> bool:
        return bool(self.busy.kv_usage.quantile(0.75) > _TIGHT_KV)
