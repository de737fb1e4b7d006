"""How far each latency's p99 lies from its p50, and where the slow requests spent their time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.measure import histograms
from analysis.measure.stalls import Stalls
from workloads.lengths import Floats

PARTS = ("queueing", "prefill", "decode", "stalls")
# With fewer, a p99 is one request's luck.
FEWEST = 100
_USUAL = 3


@dataclass(frozen=True)
class Tail:
    p50_s: float
    p99_s: float
    # The share of all requests' time that lay beyond three times the p50.
    excess: float
    # By part: the mean seconds of those about the p50, and of those from the p99 up.
    typical: dict[str, float]
    slowest: dict[str, float]

    @property
    def ratio(self) -> float:
        return self.p99_s / max(self.p50_s, 1e-4)

    @property
    def cause(self) -> str | None:
        """The part that grew most."""
        return max(self.slowest, key=lambda p: self.slowest[p] - self.typical[p], default=None)


def parts_of(requests: pd.DataFrame) -> pd.DataFrame:
    """Prefill is the least wait that a prompt of that length was seen to have."""
    waits_s = requests.first_token_s - requests.scheduled_s
    new = requests.planned_prompt_tokens - requests.repeated_tokens
    quickest = waits_s.groupby(np.log2(new.clip(lower=1)) * 2 // 1).idxmin()
    least_s = np.minimum.accumulate(waits_s[quickest].to_numpy()[::-1])[::-1]
    prefill_s = np.minimum(np.interp(new, new[quickest], least_s), waits_s)
    decode_s = requests.last_token_s - requests.first_token_s
    return pd.DataFrame({"queueing": waits_s - prefill_s, "prefill": prefill_s, "decode": decode_s})


def client_tails(seen: Stalls, streamed: pd.DataFrame, requests: pd.DataFrame) -> dict[str, Tail]:
    """Of `requests`, which are some of `streamed`. Stalls are known only for those in `seen`."""
    if len(requests) < FEWEST:
        return {}
    parts = parts_of(streamed).loc[requests.index]
    all_s = float(parts.to_numpy().sum())
    tails = {"ttft": _split(parts[list(PARTS[:2])], all_s)}
    known = parts.assign(stalls=seen.requests.stalled_s).dropna()
    if len(known) >= FEWEST:
        parts = known.assign(decode=known.decode - known.stalls)
    tails["e2e"] = _split(parts, float(parts.to_numpy().sum()))
    if len(gaps_s := seen.gaps_s) >= FEWEST:
        # A gap that is longer than the usual, and no stall, is a step that held someone's prompt.
        decode_s = gaps_s.clip(max=np.median(gaps_s))
        more_s = gaps_s - decode_s
        gaps = {
            "prefill": more_s * ~seen.stalled,
            "decode": decode_s,
            "stalls": more_s * seen.stalled,
        }
        tails["itl"] = _split(pd.DataFrame(gaps), all_s * len(seen.requests) / len(requests))
    return {name: tails[name] for name in ("ttft", "itl", "e2e") if name in tails}


def server_tails(table: pd.DataFrame) -> dict[str, Tail]:
    samples = {name: histograms.sample(table, name) for name in ("ttft", "itl", "e2e")}
    ends_s, ended = samples["e2e"]
    return {
        name: _tail(seconds, ends_s.mean() * ended * len(seconds) / count, {}, {})
        for name, (seconds, count) in samples.items()
        if min(count, ended) >= FEWEST
    }


def _split(parts: pd.DataFrame, all_s: float) -> Tail:
    seconds = parts.to_numpy().sum(axis=1)
    low, high, top = np.percentile(seconds, [45, 55, 99], method="nearest")
    bands = parts[(seconds >= low) & (seconds <= high)], parts[seconds >= top]
    return _tail(seconds, all_s, *({str(k): float(v) for k, v in b.mean().items()} for b in bands))


def _tail(
    seconds: Floats, all_s: float, typical: dict[str, float], slowest: dict[str, float]
) -> Tail:
    p50_s, p99_s = np.percentile(seconds, [50, 99]).tolist()
    excess = min(float((seconds - _USUAL * p50_s).clip(0).sum() / all_s), 1)
    return Tail(p50_s, p99_s, excess, typical, slowest)


def by_length(requests: pd.DataFrame) -> pd.DataFrame:
    """TTFT for prompts in classes of a factor of four. `upto` is each class's longest prompt."""
    waits_s, prompts = requests.first_token_s - requests.scheduled_s, requests.planned_prompt_tokens
    classes = np.log2(prompts.clip(lower=64)) // 2
    each = waits_s.groupby(classes)
    columns = {"from": prompts.groupby(classes).min(), "upto": prompts.groupby(classes).max()}
    return pd.DataFrame(
        columns | {"requests": each.size(), "p50_s": each.median(), "p99_s": each.quantile(0.99)}
    )
