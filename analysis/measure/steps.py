"""The step time b, which vLLM does not export, and the token budget, seen from outside."""

import math
from itertools import pairwise

import numpy as np

from analysis.measure.rate import ServiceRate
from analysis.run.reader import StageData
from analysis.theory.admission import prompts_are_large
from analysis.theory.sharing import Sharing
from workloads.lengths import Floats

_FEW_DECODING = 4
_SLICES = 40


def step_time_s(data: StageData, rate: ServiceRate, shared: Sharing) -> float | None:
    """The mean time of one engine's step in a saturated window.

    vLLM's step counter is exact with one API server, but each further one counts the steps
    again. So it is believed only if the token streams, which tick once a step, bear it out.
    """
    capacity = data.capacity
    counted, ticked = _counted_steps(data, rate.edges_s), _ticked_steps(data, rate.edges_s)
    steps = counted
    if ticked is not None and (counted is None or counted.sum() > 1.15 * ticked.sum()):
        steps = ticked
    steps_a_second = 0.0 if steps is None else rate.steady_rate(steps)
    # Both miss steps that hold only unfinished prefill. Counting those takes the budget on trust,
    # so it is done only where they are likely, or it would hide a wrong budget.
    few = rate.mu * rate.lifetime_s < _FEW_DECODING * capacity.engines
    if capacity.token_budget and (few or prompts_are_large(shared, capacity)):
        if capacity.engines == 1:
            steps_a_second = rate.steady_rate(_retraced_steps(data, rate.edges_s, shared))
        elif data.stage.prediction:  # Requests cannot be told apart by engine.
            return data.stage.prediction.step_time_s
        else:
            return None
    return 1 / steps_a_second if steps_a_second > 0 else None


def ticked_step_s(data: StageData, start_s: float, end_s: float) -> float | None:
    """The mean time of a step as the token streams show it, whatever the load."""
    steps = _ticked_steps(data, np.linspace(start_s, end_s, _SLICES + 1))
    return (end_s - start_s) / float(steps.sum()) if steps is not None and steps.sum() else None


def _retraced_steps(data: StageData, edges_s: Floats, shared: Sharing) -> Floats:
    """Steps in each bin, from the requests' own timelines.

    Prompts are computed in turn. From one's first token to the next's, a stream that lasts so long
    ticks once a step. If none does, they tick while the next waits to fit, and then its prefill
    takes its tokens over the budget.
    """
    capacity = data.capacity
    assert capacity.token_budget
    started = data.streamed.sort_values("first_token_s")
    prompts = started.planned_prompt_tokens.to_numpy()
    own, computed = (prompts * share for share in shared.prompt_shares())
    streams, firsts = data.chunk_times(started), started.first_token_s.to_numpy()
    steps, running = [0.0], [0]

    def tokens_by(index: int, moment: float) -> float:
        return float(np.searchsorted(streams[index], moment, "right") * data.tokens_per_chunk)

    def ticks(start: float, end: float) -> float:
        return max((tokens_by(i, end) - tokens_by(i, start) for i in running), default=0.0)

    def fits(index: int, moment: float) -> bool:
        others = [i for i in running if streams[i][-1] > moment]
        held = sum(own[i] + tokens_by(i, moment) for i in others) + own[index]
        room = capacity.kv_tokens or math.inf
        return not others or (held <= room and len(others) != capacity.max_num_seqs)

    for index, (before, first) in enumerate(pairwise(firsts), 1):
        running = [i for i in running if streams[i][-1] > before]
        if lasting := [i for i in running if streams[i][-1] > first]:
            gained = np.array([tokens_by(i, first) - tokens_by(i, before) for i in lasting])
            steps.append(gained[gained >= gained.max() - 1].mean())  # The others were preempted.
        else:
            moments = [before, *sorted(streams[i][-1] for i in running)]
            admitted = min(next(moment for moment in moments if fits(index, moment)), first)
            prefill = computed[index] / max(capacity.token_budget - len(running), 1)
            steps.append(max(ticks(before, first), ticks(before, admitted) + prefill))
        running.append(index)
    total = np.cumsum(steps)
    beyond = (edges_s - firsts[-1]).clip(0) * total[-1] / max(np.ptp(firsts), 1e-9)
    return np.asarray(np.diff(np.interp(edges_s, firsts, total) + beyond))


def _counted_steps(data: StageData, edges_s: Floats) -> Floats | None:
    steps = data.scrapes.groupby("time_s").steps.mean().dropna()
    if len(steps) < 2 or steps.index[0] > edges_s[0] or steps.index[-1] < edges_s[-3]:
        return None
    # The last scrape under load may come before the window's end; carry its pace on.
    loaded = steps[steps.index <= edges_s[-1]]
    times, counts = loaded.index.to_numpy(), loaded.to_numpy()
    if len(times) < 3:
        return None
    pace = (counts[-1] - counts[-3]) / (times[-1] - times[-3])
    carried: Floats = np.interp(edges_s, times, counts) + pace * (edges_s - times[-1]).clip(0)
    return np.diff(carried)


def _ticked_steps(data: StageData, edges_s: Floats) -> Floats | None:
    """Steps in each bin: the tokens that a typical stream got. The median ignores the preempted."""
    streamed = data.requests[data.requests.chunks > 1]
    ok = streamed[streamed.status == "ok"]
    if ok.empty:
        return None
    # Slices short enough for most streams to span, though not so short that jitter matters.
    lifetime_s = (ok.last_token_s - ok.first_token_s).median()
    slices = math.ceil(np.ptp(edges_s) / max(lifetime_s / 4, 0.01))
    cuts = np.linspace(edges_s[0], edges_s[-1], max(slices, len(edges_s)) + 1)
    ticks: list[list[float]] = [[] for _ in cuts[1:]]
    for times in data.chunk_times(streamed):
        first, last = np.searchsorted(cuts, [times[0], times[-1]])
        gained = np.diff(np.interp(cuts[first:last], times, np.arange(len(times))))
        for index, count in enumerate(gained.tolist(), first):
            ticks[index].append(count)
    typical = np.array([np.median(each) if each else np.nan for each in ticks])
    if np.isnan(typical).mean() > 0.5:
        return None
    typical = np.nan_to_num(typical, nan=float(np.nanmean(typical)))
    total = np.concatenate([[0], np.cumsum(typical)]) * data.tokens_per_chunk
    return np.asarray(np.diff(np.interp(edges_s, cuts, total)))


def token_budget(probe: StageData, stream_interval: int) -> int | None:
    """Read the budget from a probe: one decoding request as a clock, then a queue of prompts.

    Each step gives the clock one token and the prompts the rest of the budget.
    """
    requests = probe.requests.sort_values("request")
    prompts = requests.iloc[1:].dropna(subset="first_token_s").sort_values("first_token_s")
    clocks = probe.chunk_times(requests.iloc[:1])
    if not clocks:
        return None
    # Between two chunks the steps are taken to be alike, which those before the prompts are not.
    clock = clocks[0][1:] if stream_interval > 1 else clocks[0]
    if not len(clock):
        return None
    # The first prompts may reach the engine one at a time, in steps that are not full.
    prompts = prompts.iloc[len(prompts) // 8 :]
    prompts = prompts[prompts.first_token_s.between(clock[0], clock[-1])]
    if len(prompts) < 3:
        return None
    steps = np.interp(prompts.first_token_s, clock, np.arange(len(clock)) * stream_interval)
    if (span := np.ptp(steps)) < 3:
        return None
    budget = 1 / np.polyfit(prompts.planned_prompt_tokens.cumsum(), steps, 1)[0] + 1
    nearest_power = 1 << round(math.log2(budget))
    return nearest_power if abs(budget / nearest_power - 1) < 0.01 + 0.5 / span else round(budget)
