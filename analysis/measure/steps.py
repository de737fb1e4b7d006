"""The step time b, which vLLM does not export, and the token budget, seen from outside."""

import math

import numpy as np

from analysis.measure.rate import ServiceRate
from analysis.run.reader import StageData
from analysis.run.schema import Capacity
from workloads.lengths import Floats

_FEW_DECODING = 4


def step_time_s(data: StageData, rate: ServiceRate, capacity: Capacity) -> float | None:
    """The mean time of one engine's step in a saturated window.

    vLLM's step counter is exact with one API server, but each further one counts the steps
    again. So it is believed only if the token streams, which tick once a step, bear it out.
    """
    counted, ticked = _counted_steps(data, rate.edges_s), _ticked_steps(data, rate.edges_s)
    steps = counted
    if ticked is not None and (counted is None or counted.sum() > 1.15 * ticked.sum()):
        steps = ticked
    steps_a_second = 0.0 if steps is None else rate.steady_rate(steps)
    # With few requests decoding, both miss steps that hold only unfinished prefill. The work
    # done needs at least this many. Otherwise this is left out, or it would hide a wrong budget.
    if capacity.token_budget and rate.mu * rate.lifetime_s < _FEW_DECODING * capacity.engines:
        tokens_a_second = computed_tokens_a_second(data, rate) / capacity.engines
        steps_a_second = max(steps_a_second, tokens_a_second / capacity.token_budget)
    return 1 / steps_a_second if steps_a_second > 0 else None


def computed_tokens_a_second(data: StageData, rate: ServiceRate) -> float:
    mix = data.run.mix_of(data.stage)
    return rate.mu * (mix.moment(prompt=1) + mix.moment(output=1) - 1)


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
    return np.diff(np.interp(edges_s, times, counts) + pace * (edges_s - times[-1]).clip(0))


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
    total = np.concatenate([[0], np.cumsum(typical)]) * ok.output_tokens.sum() / ok.chunks.sum()
    return np.asarray(np.diff(np.interp(edges_s, cuts, total)))


def token_budget(probe: StageData) -> int | None:
    """Read the budget from a probe: one decoding request as a clock, then a queue of prompts.

    Each step gives the clock one token and the prompts the rest of the budget.
    """
    requests = probe.requests.sort_values("request")
    prompts = requests.iloc[1:].dropna(subset="first_token_s").sort_values("first_token_s")
    clocks = probe.chunk_times(requests.iloc[:1])
    if not clocks:
        return None
    (clock,) = clocks
    # The first prompts may reach the engine one at a time, in steps that are not full.
    prompts = prompts.iloc[len(prompts) // 8 :]
    prompts = prompts[prompts.first_token_s.between(clock[0], clock[-1])]
    if len(prompts) < 3:
        return None
    steps = np.interp(prompts.first_token_s, clock, np.arange(len(clock)))
    if (span := np.ptp(steps)) < 3:
        return None
    budget = 1 / np.polyfit(prompts.planned_prompt_tokens.cumsum(), steps, 1)[0] + 1
    nearest_power = 1 << round(math.log2(budget))
    return nearest_power if abs(budget / nearest_power - 1) < 0.01 + 0.5 / span else round(budget)
