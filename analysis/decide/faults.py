"""The detectors. Each looks at one stage, and says what it saw, what that costs and what to try."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from analysis.decide.case import LEAST_COST, Case, Finding
from analysis.measure.cache import rounding_share
from analysis.measure.cycle import cycle
from analysis.measure.engines import engines, imbalance
from analysis.measure.gpus import HEAT_AND_BRAKES
from analysis.measure.stability import stability
from analysis.measure.stalls import counted, recomputed_share
from analysis.measure.tails import FEWEST
from analysis.measure.watched import FULL
from analysis.report.wording import figure_name, number, seconds

_LONG_TAIL, _NOTICEABLE_S = 8, 0.1
_TAIL_CURES = {
    "queueing": "Bursts outrun the server. Add a replica, or smooth the arrivals; `kvgauge plan` "
    "says how many it takes.",
    "prefill": "Long prompts hold up steps. Lower --max-num-batched-tokens, or set "
    "--long-prefill-token-threshold.",
    "stalls": "Requests are preempted. Try --watermark 0.05, or a lower --max-num-seqs.",
    None: "Send the same traffic with `kvgauge run`, whose timings show where the time goes.",
}


def _throttling(case: Case) -> Iterator[Finding]:
    slowed = {}
    for uuid, own in case.data.gpu.dropna(subset="throttle_reasons").groupby("uuid"):
        hot = own.throttle_reasons.to_numpy(dtype=np.int64) & HEAT_AND_BRAKES > 0
        if hot.mean() >= LEAST_COST:
            clock = own.sm_clock_mhz[hot].mean() / case.data.gpu.sm_clock_mhz.max()
            slowed[str(uuid)] = hot.mean(), clock
    if slowed:
        cost = max(share * (1 - clock) if clock > 0 else 0 for share, clock in slowed.values())
        each = (f"{uuid} for {share:.0%} of the time" for uuid, (share, _) in slowed.items())
        evidence = f"Heat or a hardware brake slowed {' and '.join(each)}."
        cure = "Check the airflow, the inlet temperature and the power supply."
        yield Finding("throttling", max(float(cost), LEAST_COST), "capacity", evidence, cure)


def _front_end(case: Case) -> Iterator[Finding]:
    data, totals = case.data, case.counters.totals.dropna(subset="running")
    if (client := data.client).empty or not (ours := client.outstanding.median()):
        return
    if len(totals := totals.loc[client.time_s.min() : client.time_s.max()]) >= 3:
        sent = np.interp(totals.index, client.time_s, client.outstanding)
        hidden = float(np.median(sent - totals.waiting.fillna(0) - totals.running))
        evidence = f"{hidden:,.0f} of {ours:,.0f} open requests were inside the API server."
    else:
        # It may be too busy even for /metrics. It then also sends several tokens in a chunk.
        tokens, steps = (counted(data.scrapes, name) for name in ("output_tokens", "steps"))
        merged = data.requests.output_tokens.sum() > 1.5 * data.requests.chunks.sum()
        if not (tokens and steps and merged and data.server.engine.isna().any()):
            return
        hidden = ours - (held := data.capacity.engines * tokens / steps)
        evidence = (
            f"The API server stopped answering /metrics and sent tokens in bunches, while a step "
            f"held {held:,.0f} of the {ours:,.0f} open requests."
        )
    if hidden >= 4 and hidden > ours / 4:
        cure = "Give it more CPU, raise --api-server-count, or try VLLM_USE_RUST_FRONTEND=1."
        yield Finding("front_end", min(float(hidden / ours), 1), "waiting", evidence, cure)


def _kv_leak(case: Case) -> Iterator[Finding]:
    scrapes = case.data.scrapes
    rests = scrapes[(scrapes.running == 0) & (scrapes.waiting == 0)].groupby("engine").tail(3)
    each = rests.groupby("engine").kv_usage
    if (held := each.min()[each.count() > 1].max()) > 0.01:
        evidence = f"With nothing running, {held:.1%} of an engine's KV cache was still held."
        cure = "Restart it. If that recurs, suspect a KV connector, or try another vLLM release."
        yield Finding("kv_leak", max(float(held), LEAST_COST), "capacity", evidence, cure)


def _uneven_engines(case: Case) -> Iterator[Finding]:
    times_s = case.busy.time_s
    if case.busy.empty or not (found := engines(case.data, times_s.min(), times_s.max(), 1)):
        return
    run, served = case.data.run, max([len(case.data.requests), *case.counters.ended[-1:]])
    if slow := [each for each in found if each.slow]:
        loss = 1 - min(each.relative_speed or 1 for each in slow)
        names = " and ".join(run.engine_name(each.engine) for each in slow)
        cure = (
            "Check its GPU's clocks, power and other users; meanwhile route by fewest outstanding."
        )
        yield Finding(
            "uneven_engines", loss, "capacity", f"Steps were {loss:.0%} slower on {names}.", cure
        )
    # Shares differ by chance, the more the fewer the requests.
    elif served and (over := imbalance(found) or 0) > 0.2 + 4 * (len(found) / served) ** 0.5:
        name = run.engine_name(max(found, key=lambda each: each.share).engine)
        cure = "Route by fewest outstanding, and look for sticky sessions or a pinned rank."
        evidence = f"The busiest, {name}, served {over:.0%} more than an even share."
        yield Finding("uneven_engines", over / (1 + over), "capacity", evidence, cure)


def _idle_gpu(case: Case) -> Iterator[Finding]:
    counters = case.counters
    use = case.busy.kv_usage[case.busy.waiting > 0].mean()
    if (
        (ceiling := counters.ceiling)
        and (queued := (case.busy.waiting > 0).mean()) > 0.5
        and 0 < use < 0.6
    ):
        evidence = (
            f"Requests waited {queued:.0%} of the time, with {ceiling:,} running and only "
            f"{use:.0%} of the KV cache in use."
        )
        cure = f"Raise --max-num-seqs, up to about {slots_for(ceiling, use):,}."
        yield Finding("idle_gpu", float(queued * (1 - use)), "capacity", evidence, cure)
    elif len(case.busy) >= 5 and len(case.busy) > 0.9 * len(case.data.scrapes.iloc[1:-1]):
        loaded = case.data.gpu[case.data.gpu.time_s.between(*case.busy.time_s.iloc[[0, -1]])]
        if (least := loaded.groupby("uuid").utilization.median().min()) < 0.6:
            evidence = f"With requests always running, a GPU was at work {least:.0%} of the time."
            cure = (
                "The engine waits for the CPU. Give it a core of its own, and drop --enforce-eager."
            )
            yield Finding("idle_gpu", float(1 - least), "capacity", evidence, cure)


def slots_for(running: float, kv_usage: float) -> int:
    """How many such requests leave the cache a little room to grow in."""
    return max(round(running * (FULL - 0.05) / kv_usage), 1)


def _block_rounding(case: Case) -> Iterator[Finding]:
    capacity, block = case.data.capacity, case.data.capacity.block_size
    if not (case.kv_is_tight and capacity.kv_tokens and block > 16):
        return
    if (case.data.requests.status == "ok").any():
        share = rounding_share(case.data.requests, block)
    else:
        share = (
            case.busy.running.mean()
            * (block - 1)
            / 2
            / (case.busy.kv_usage.mean() * capacity.kv_tokens)
        )
    if share >= 2 * LEAST_COST:
        evidence = (
            f"The cache was full, and {share:.0%} of it was the empty ends of {block}-token blocks."
        )
        yield Finding("block_rounding", float(share), "capacity", evidence, "Try --block-size 16.")


def _growing_queue(case: Case) -> Iterator[Finding]:
    data, load = case.data, case.data.stage.load
    if load.backlog or load.concurrency:
        return
    series, totals = data.client, case.counters.totals
    if series.empty:
        columns = {
            "sent": case.counters.arrived,
            "unstarted": totals.waiting,
            "cohort_unstarted": 0,
        }
        series = pd.DataFrame(columns).dropna().reset_index(names="time_s")
    found = stability(series, data.stage)
    if found and found.trend == "growing" and found.growth * (found.end_s - found.start_s) >= 10:
        served = found.arrival_rate - found.growth
        evidence = (
            f"{number(found.arrival_rate, 3)} requests arrived a second and {number(served, 3)} "
            "were served, so the wait grows without end."
        )
        cure = (
            f"Add {found.growth / max(served, 1e-9):.0%} more capacity and a margin, or shed load "
            "with --max-num-queued-reqs."
        )
        inside = series.outstanding if "outstanding" in series else totals.waiting + totals.running
        yield Finding(
            "growing_queue",
            float(series.unstarted.mean() / inside.mean()),
            "waiting",
            evidence,
            cure,
        )


def _head_of_line(case: Case) -> Iterator[Finding]:
    if len(timed := case.timed) < FEWEST:
        return
    short = timed[timed.planned_prompt_tokens <= timed.planned_prompt_tokens.median()]
    every = case.data.requests.dropna(subset="first_token_s")
    long = every[every.planned_prompt_tokens >= 8 * timed.planned_prompt_tokens.median()]
    behind = pd.Series(False, short.index)
    for replica, own in long.groupby("replica"):
        sent, begun = (
            np.searchsorted(np.sort(own[name]), short.sent_s)
            for name in ("sent_s", "first_token_s")
        )
        behind |= (short.replica == replica) & (sent > begun)
    waits_s = short.first_token_s - short.scheduled_s
    if min(behind.sum(), (~behind).sum()) < 10:
        return
    stuck_s, free_s = waits_s[behind].median(), waits_s[~behind].median()
    if stuck_s > max(3 * free_s, _NOTICEABLE_S):
        cost = (waits_s[behind] - free_s).sum() / (timed.last_token_s - timed.scheduled_s).sum()
        evidence = (
            f"{behind.mean():.0%} of the prompts of up to {short.planned_prompt_tokens.max():,.0f} "
            f"tokens came behind one of {long.planned_prompt_tokens.min():,.0f} or more. They "
            f"waited {seconds(stuck_s)}, and the others {seconds(free_s)}."
        )
        cure = (
            "Set --long-prefill-token-threshold below the token budget, or give long prompts "
            "replicas of their own."
        )
        yield Finding("head_of_line", float(cost), "waiting", evidence, cure)


def _eviction(case: Case) -> Iterator[Finding]:
    scrapes = case.data.scrapes
    if not (count := counted(scrapes, "preemptions")):
        return
    if case.stalls:
        share = case.stalls.recomputed_share
    else:  # The victim is the newest request, which holds little more than its prompt.
        useful = sum(counted(scrapes, name) or 0 for name in ("prompt_tokens", "output_tokens"))
        share = recomputed_share(count * (case.counters.per_request("prompt_tokens") or 0), useful)
    evidence = f"{count:,.0f} preemptions threw away {share:.0%} of the tokens computed"
    evidence += (
        ", though the prefix cache may have kept some."
        if case.data.capacity.prefix_caching
        else "."
    )
    use = case.busy[case.busy.engine == case.busy.engine.min()].dropna(subset="kv_usage")
    if found := cycle(use.time_s.to_numpy(), use.kv_usage.to_numpy()):
        evidence += f" KV use swings by {found.swing:.0%} every {seconds(found.period)}."
    cap = (
        slots_for(case.busy.running.mean(), case.busy.kv_usage.mean())
        if len(use) and use.kv_usage.any()
        else 0
    )
    cure = "Try --watermark 0.05" + f", or --max-num-seqs {cap:,}" * bool(cap)
    yield Finding("eviction", share, "capacity", evidence, f"{cure}; `kvgauge tune` weighs them.")


def _tail(case: Case) -> Iterator[Finding]:
    # End to end differs with the length of the answer, which is no fault.
    long = {
        name: each
        for name, each in case.tails.items()
        if name != "e2e" and each.ratio >= _LONG_TAIL and each.p99_s > _NOTICEABLE_S
    }
    for name, tail in sorted(long.items(), key=lambda pair: -pair[1].excess)[:1]:
        evidence = (
            f"{figure_name(f'{name}_p99')} is {seconds(tail.p99_s)}, {tail.ratio:.0f} times its "
            f"p50 of {seconds(tail.p50_s)}."
            + f" The slowest lose most to {tail.cause}."
            * bool(tail.cause)
        )
        yield Finding("tail", tail.excess, "waiting", evidence, _TAIL_CURES[tail.cause])


DETECTORS: tuple[Callable[[Case], Iterator[Finding]], ...] = (
    _throttling,
    _front_end,
    _kv_leak,
    _uneven_engines,
    _idle_gpu,
    _block_rounding,
    _growing_queue,
    _head_of_line,
    _eviction,
    _tail,
)
