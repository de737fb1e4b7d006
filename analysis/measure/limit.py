"""Which limit a saturated server was seen to run into."""

from dataclasses import dataclass

from analysis.measure.rate import ServiceRate
from analysis.measure.steps import computed_tokens_a_second, step_time_s
from analysis.run.reader import StageData
from analysis.run.schema import Capacity, Limit
from analysis.theory.bounds import usable_kv_tokens

_FULL = 0.85
_NEARLY_FULL = 0.93
_BACKLOGGED_SHARE = 0.8


@dataclass(frozen=True)
class Bottleneck:
    limit: Limit
    # False if an engine was seen without a queue; None without /metrics.
    saturated: bool | None
    step_time_s: float | None
    # The ceiling on running requests, if that was the limit.
    max_num_seqs: int | None = None


def bottleneck(data: StageData, rate: ServiceRate, capacity: Capacity) -> Bottleneck:
    step_s = step_time_s(data, rate, capacity)
    seen = data.scrapes[data.scrapes.time_s.between(rate.start_s, rate.end_s)]
    if seen.waiting.isna().all():
        return Bottleneck("unknown", None, step_s)
    if (seen.waiting > 0).groupby(seen.engine).mean().min() < _BACKLOGGED_SHARE:
        # Requests inside the API server are in no gauge.
        ours = data.client[data.client.time_s.between(rate.start_s, rate.end_s)]
        in_engines = (seen.waiting + seen.running).mean() * seen.engine.nunique()
        hidden = ours.outstanding.mean() - in_engines
        stuck = hidden > ours.unstarted.mean() / 2
        return Bottleneck("frontend" if stuck else "unknown", False, step_s)
    use: dict[Limit, float] = {}
    if seen.kv_usage.notna().any():
        use["kv_cache"] = seen.kv_usage.mean()
    prompt_fits = True
    if capacity.kv_tokens and use:
        usable = usable_kv_tokens(data.run.mix_of(data.stage), capacity) / capacity.kv_tokens
        # A cache is full, however much is free, if the waiting prompt does not fit in the rest.
        prompt_fits = 1 - use["kv_cache"] > 2 * (1 - usable)
        use["kv_cache"] = max(use["kv_cache"] / usable, 0 if prompt_fits else _FULL)
    if capacity.token_budget and step_s:
        tokens = computed_tokens_a_second(data, rate) * step_s / capacity.engines
        use["token_budget"] = tokens / capacity.token_budget
    ceiling = capacity.max_num_seqs or int(seen.running.max())
    # With no stated ceiling, a flat top shows one only if nothing else explains the queue.
    unexplained = prompt_fits and "token_budget" in use and max(use.values()) < _NEARLY_FULL
    if capacity.max_num_seqs or unexplained:
        use["max_num_seqs"] = seen.running.mean() / max(ceiling, 1)
    if max(use.values(), default=0) < _FULL:
        return Bottleneck("unknown", True, step_s)
    limit = max(use, key=lambda name: use[name])
    return Bottleneck(limit, True, step_s, ceiling if limit == "max_num_seqs" else None)
