"""Is the queue bounded or growing?

An overloaded queue is a random walk with drift, on which a fitted line's error bars mean
nothing. Its changes from block to block are nearly independent, so those are tested.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from analysis.run.schema import Stage

_BLOCKS = 12
_CONFIDENCE = 0.99
# Neighbouring changes in a random walk's block means have a correlation of 1/4.
_VARIANCE_INFLATION = 1.5
# A queue is bounded if its growth is shown to be below this share of the arrival rate.
NEGLIGIBLE_GROWTH = 0.1

Trend = Literal["bounded", "growing", "unclear"]


@dataclass(frozen=True)
class Stability:
    trend: Trend
    # In requests a second, as are the others.
    growth: float
    half_width: float
    arrival_rate: float
    start_s: float
    end_s: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.growth - self.half_width, self.growth + self.half_width


def stability(client: pd.DataFrame, stage: Stage) -> Stability | None:
    """The queue is every request sent and not yet started, wherever in the server it waits."""
    sending = client[(client.sent > 0) & (client.sent < client.sent.max())]
    settled = sending.time_s >= sending.time_s.min() + stage.settle_s
    window = sending[settled & (sending.cohort_unstarted == 0)]
    if len(window) < 3 * _BLOCKS:
        return None
    blocks = window.groupby(np.arange(len(window)) * _BLOCKS // len(window))
    means = blocks[["time_s", "unstarted", "sent"]].mean()
    block_s = np.ptp(means.time_s) / (_BLOCKS - 1)
    changes = np.diff(means.unstarted) / block_s
    growth = float(changes.mean())
    error = np.sqrt(_VARIANCE_INFLATION * changes.var(ddof=1) / len(changes))
    half_width = float(stdtrit(len(changes) - 1, _CONFIDENCE) * error)
    arrival_rate = float(np.ptp(means.sent) / np.ptp(means.time_s))
    trend: Trend = "unclear"
    if growth - half_width > 0:
        trend = "growing"
    elif growth + half_width < NEGLIGIBLE_GROWTH * arrival_rate:
        trend = "bounded"
    span = float(window.time_s.iloc[0]), float(window.time_s.iloc[-1])
    return Stability(trend, growth, half_width, arrival_rate, *span)
