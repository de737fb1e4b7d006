"""What it costs to return to a prefix that has left the GPU's cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from analysis.measure.cache import hit_shares
from analysis.measure.latency import Spread, latency
from analysis.run.reader import StageData

VISITS = ("first", "resident", "return")


@dataclass(frozen=True)
class Visit:
    requests: int
    ttft_s: Spread
    # Shares of the prompt tokens.
    cache_hits: float | None
    external_hits: float | None


def visits(stages: Sequence[StageData]) -> dict[str, Visit]:
    return {
        data.stage.purpose: Visit(times.requests, times.ttft_s, *hit_shares(data.scrapes))
        for data in stages
        if data.stage.purpose in VISITS and (times := latency(data)).requests
    }


def speedup(seen: dict[str, Visit]) -> float | None:
    """How many times sooner the first token comes on a return than on the first visit."""
    first, again = (seen[name].ttft_s.p50 if name in seen else None for name in ("first", "return"))
    return first / again if first and again else None
