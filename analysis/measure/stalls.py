"""Preemptions as a client sees them: a stream stands still while the others go on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.run.reader import StageData
from workloads.lengths import Floats

# A victim misses a step at least. Others that are stalled too make it seem fewer.
_STEPS = 1.6


@dataclass(frozen=True)
class Stalls:
    # The requests that were looked at, each with its `stalled_s`.
    requests: pd.DataFrame
    # Every gap between their chunks, and whether it was a stall.
    gaps_s: Floats
    stalled: NDArray[np.bool_]
    # Over the whole stage, by vLLM's count if there is one.
    preemptions: float
    # What the victims held, which is computed again unless the prefix cache still has it.
    evicted_tokens: float
    # The stage's prompts and answers.
    useful_tokens: float

    @property
    def recomputed_share(self) -> float:
        return recomputed_share(self.evicted_tokens, self.useful_tokens)


def counted(scrapes: pd.DataFrame, counter: str) -> float | None:
    """A counter's rise over all engines, through any restarts."""
    rises = scrapes.groupby("engine")[counter].diff().clip(lower=0)
    return None if rises.isna().all() else float(rises.sum())


def stalls(data: StageData) -> Stalls:
    streamed, (rows, gaps) = data.streamed, data.latest_timed()
    chunks, share = rows.chunks.to_numpy(dtype=int), len(rows) / max(len(streamed), 1)
    owner, firsts = np.repeat(np.arange(len(rows)), chunks), np.cumsum(chunks) - chunks
    gaps_s = gaps.astype(np.float64)
    elapsed_s, place = np.cumsum(gaps_s), np.arange(len(owner)) - firsts[owner]
    times_s = rows.first_token_s.to_numpy()[owner] + elapsed_s - elapsed_s[firsts][owner]
    steps = np.zeros(len(owner))
    replicas = rows.replica.to_numpy()
    for replica in np.unique(replicas):
        own = replicas[owner] == replica
        steps[own] = _steps_in(times_s[own], gaps_s[own], rows[replicas == replica])
    stalled = (steps > _STEPS) & (place > 0)
    # Several engines behind one URL have long steps of their own, which would pass for stalls.
    total = counted(data.scrapes, "preemptions")
    if total is not None and stalled.sum() > (most := round(total * share)):
        stalled[np.argsort(np.where(stalled, -steps, 0), kind="stable")[most:]] = False
    per_chunk = (rows.output_tokens / rows.chunks).fillna(1).to_numpy()
    held = (rows.planned_prompt_tokens.to_numpy()[owner] + place * per_chunk[owner])[stalled].sum()
    seen = stalled.sum() / (share or 1)
    # One that is preempted before its first token shows no stall, and holds part of a prompt.
    unseen = max((total or 0) - seen, 0) * rows.planned_prompt_tokens.sum() / max(2 * len(rows), 1)
    stalled_s = np.bincount(owner[stalled], (gaps_s * (1 - 1 / steps.clip(1)))[stalled], len(rows))
    return Stalls(
        rows.assign(stalled_s=stalled_s),
        gaps_s[place > 0],
        stalled[place > 0],
        float(seen if total is None else total),
        float(held / (share or 1) + unseen),
        float(
            (streamed.planned_prompt_tokens + streamed.output_tokens.fillna(streamed.chunks)).sum()
        ),
    )


def _steps_in(times_s: Floats, gaps_s: Floats, requests: pd.DataFrame) -> Floats:
    """For each gap: how many chunks a stream of the same server got meanwhile, on average."""
    ordered = np.sort(times_s)
    begun = np.searchsorted(np.sort(requests.first_token_s), ordered, "right")
    streams = (begun - np.searchsorted(np.sort(requests.last_token_s), ordered - 1e-4)).clip(1)
    clock = np.cumsum(1 / streams)
    return np.asarray(
        np.interp(times_s, ordered, clock) - np.interp(times_s - gaps_s, ordered, clock)
    )


def recomputed_share(evicted_tokens: float, useful_tokens: float) -> float:
    """Of all the tokens that were computed."""
    return evicted_tokens / (evicted_tokens + useful_tokens) if evicted_tokens else 0.0
