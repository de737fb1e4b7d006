"""The service rate μ of a saturated server, with a 95% interval.

Any kind of work that requests add up to gives an estimate of μ: its rate over its known mean
for a request. Output tokens, the context behind them and prompt tokens are three kinds. While
the server leans to one it does less of another, so the blend of the three that varies least
settles far sooner than any alone. The blend is found by regression (control variates).
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from analysis.run.schema import Stage
from workloads.lengths import Floats
from workloads.model import Mix

_BLOCKS = 8
_BINS = 40
# In request lifetimes: the wait before the window opens, and the shortest window to trust.
_SETTLE_AFTER_COHORT = 0.25
_SETTLE_FROM_COLD = 3.0
MIN_LIFETIMES = 2.0
MIN_REQUESTS = 16


@dataclass(frozen=True)
class ServiceRate:
    # The steady window, cut into bins.
    edges_s: Floats
    # For each bin, the requests' worth of each kind of work that was done.
    work: Floats
    # The mean time from a request's first token to its last.
    lifetime_s: float
    completions: int

    @property
    def start_s(self) -> float:
        return float(self.edges_s[0])

    @property
    def end_s(self) -> float:
        return float(self.edges_s[-1])

    @property
    def window_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def mu(self) -> float:
        return self.steady_rate(self.work[:, 0])

    @property
    def half_width(self) -> float:
        """A jackknife over long blocks: it respects serial correlation and counts the blend."""
        block = np.arange(_BINS) // (_BINS // _BLOCKS)
        without = [self.steady_rate(self.work[:, 0], block != k) for k in range(_BLOCKS)]
        return float(stdtrit(_BLOCKS - 1, 0.975) * np.sqrt((_BLOCKS - 1) * np.var(without)))

    def steady_rate(self, counts: Floats, bins: NDArray[np.bool_] | slice = slice(None)) -> float:
        """The rate of what is counted in each bin, where the kinds of work agree."""
        seconds = np.diff(self.edges_s)
        design = np.column_stack([seconds, self.work[:, 1:] - self.work[:, :1]])
        weights = seconds**-0.5
        weighted = (design * weights[:, None])[bins], (counts * weights)[bins]
        return float(np.linalg.lstsq(*weighted, rcond=1e-6)[0][0])


def service_rate(client: pd.DataFrame, stage: Stage, mix: Mix) -> ServiceRate | None:
    """None if the backlog was not held for long enough to say anything."""
    assert stage.load.backlog
    begun = client[(client.cohort_unstarted == 0) & (client.output_tokens > 0)]
    held = begun[begun.time_s <= begun.time_s[begun.unstarted >= stage.load.backlog / 2].max()]
    if len(held) < 2 or (lifetime_s := _lifetime_s(held, mix)) is None:
        return None
    settle_s = lifetime_s * (_SETTLE_AFTER_COHORT if stage.cohort else _SETTLE_FROM_COLD)
    window = held[held.time_s >= held.time_s.iloc[0] + settle_s]
    if len(window) <= _BINS:
        return None
    edges = window.iloc[np.linspace(0, len(window) - 1, _BINS + 1).round().astype(int)]
    tokens = np.diff(edges[["output_tokens", "context_tokens", "prompt_tokens"]], axis=0)
    work = tokens / [mix.moment(output=1), mix.context_tokens, mix.moment(prompt=1)]
    rate = ServiceRate(edges.time_s.to_numpy(), work, lifetime_s, int(np.ptp(edges.ok)))
    return rate if rate.mu > 0 else None


def _lifetime_s(client: pd.DataFrame, mix: Mix) -> float | None:
    """By Little's law."""
    requests = np.ptp(client.output_tokens) / mix.moment(output=1)
    decoding = (client.outstanding - client.unstarted).mean()
    return float(decoding * np.ptp(client.time_s) / requests) if requests else None
