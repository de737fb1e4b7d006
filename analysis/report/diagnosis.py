"""Diagnoses as tables, a figure and plain data."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from matplotlib.figure import Figure

from analysis.decide.case import Finding
from analysis.decide.diagnosis import Diagnosis
from analysis.measure.tails import PARTS, by_length
from analysis.report.page import WIDTH, Plot
from analysis.report.wording import MISSING, Headline, Table, figure_name, number, seconds

TITLES = {
    "throttling": "Throttling",
    "front_end": "The front end is the bottleneck",
    "kv_leak": "KV that never comes back",
    "uneven_engines": "Uneven engines",
    "idle_gpu": "An idle GPU",
    "block_rounding": "KV lost to block rounding",
    "growing_queue": "A growing queue",
    "head_of_line": "Short requests behind long ones",
    "eviction": "Eviction and recomputation",
    "tail": "A long tail",
}
_COSTS = {"capacity": "up to {:.0%} of capacity", "waiting": "{:.0%} of users' time"}
_MOST_POINTS = 1000


def ranked(found: Sequence[Diagnosis]) -> list[tuple[str, Finding]]:
    """Each stage's own order is kept. Where they are is left out if there is only one."""
    stages = sorted(found, key=lambda each: -max((f.cost for f in each.findings), default=0))
    return [(each.where * (len(found) > 1), f) for each in stages for f in each.findings]


def findings_tables(found: Sequence[Diagnosis]) -> list[Table]:
    rows = [
        [
            TITLES[f.kind] + f" ({where})" * bool(where),
            _COSTS[f.of].format(f.cost),
            f.evidence,
            f.cure,
        ]
        for where, f in ranked(found)
    ]
    note = "The costliest first, but a cause before its effects. Costs overlap, and do not add up."
    return [
        Table("Findings", ["Finding", "Costs", "Evidence", "Try"], rows, note, words=True)
    ] * bool(rows)


def diagnosis_headline(found: Sequence[Diagnosis], *, valid: bool) -> Headline:
    findings = [each for _, each in ranked(found)]
    points = [
        f"{TITLES[f.kind]}, {_COSTS[f.of].format(f.cost)}. {f.evidence} {f.cure}" for f in findings
    ]
    sentence = (
        f"{len(findings)} finding{'s' * (len(findings) > 1)}." if findings else "No findings."
    )
    if not valid:
        sentence += " The run itself is in doubt: see the warnings."
    return Headline("done" if valid else "inconclusive", sentence, points)


def diagnosis_record(found: Sequence[Diagnosis]) -> dict[str, Any]:
    return {
        "findings": [asdict(each) | {"where": where} for where, each in ranked(found)],
        "stages": [
            {
                "where": each.where,
                "tails": {name: asdict(tail) for name, tail in each.case.tails.items()},
                "by_length": by_length(each.case.timed).to_dict("records"),
            }
            for each in found
        ],
    }


def load_record(found: Diagnosis) -> dict[str, Any]:
    counters = found.case.counters
    headroom = counters.headroom
    return {
        "arrival_rate": counters.arrival_rate,
        "capacity": headroom.mu if headroom else None,
        "capacity_measured": bool(headroom and headroom.measured),
        "preemptions_per_request": counters.per_request("preemptions"),
        "advice": found.advice,
    }


def load_table(found: Diagnosis) -> Table:
    counters, record = found.case.counters, load_record(found)
    totals = counters.totals
    capacity = "not yet known"
    if mu := record["capacity"]:
        how = "measured, since it is saturated" if record["capacity_measured"] else "extrapolated"
        capacity = (
            f"{number(mu, 3)} a second, {how}; {record['arrival_rate'] / mu:.0%} of it is asked for"
        )
    gauges = {
        "waiting": ("Waiting", ",.0f"),
        "running": ("Running", ",.0f"),
        "kv_usage": ("KV use", ".0%"),
    }
    rows = [
        [title, f"{seen.iloc[-1]:{form}} now, {seen.mean():{form}} on average"]
        for name, (title, form) in gauges.items()
        if len(seen := totals[name].dropna())
    ]
    rows += [
        ["Preemptions for each request", number(record["preemptions_per_request"], 2)],
        ["Arrivals a second", number(record["arrival_rate"], 3)],
        ["Capacity", capacity],
    ]
    return Table(
        f"Load over {seconds(counters.span_s)}", ["Figure", "Value"], rows, gist=found.advice
    )


def latency_tables(found: Diagnosis) -> list[Table]:
    tails, at = found.case.tails, f": {found.where}" * bool(found.where)
    parts = PARTS * bool(found.case.stalls)
    rows = [
        [
            figure_name(name),
            seconds(tail.p50_s),
            seconds(tail.p99_s),
            f"{tail.ratio:.1f}",
            *(
                f"{seconds(tail.typical[p])} → {seconds(tail.slowest[p])}"
                if p in tail.slowest
                else MISSING
                for p in parts
            ),
        ]
        for name, tail in tails.items()
    ]
    note = (
        "Each part is for those about the p50, and then for the slowest 1%. Prefill is the least "
        "wait seen for a prompt of that length, and between tokens, the time of others' prompts."
        if parts
        else "From the server's histograms, so only as fine as their buckets."
    )
    if (seen := found.case.stalls) and len(seen.requests) < len(found.case.data.streamed):
        note += f" Rows with stalls are from a sample of {len(seen.requests):,} requests."
    headers = ["Time", "p50", "p99", "Ratio", *(part.capitalize() for part in parts)]
    lengths = [
        [
            f"{low:,.0f}" + f" to {high:,.0f}" * bool(high > low),
            f"{count:,.0f}",
            seconds(p50_s),
            seconds(p99_s),
        ]
        for low, high, count, p50_s, p99_s in by_length(found.case.timed).to_numpy()
    ]
    tables = (
        Table(f"p99 against p50{at}", headers, rows, note),
        Table(
            f"TTFT by prompt length{at}",
            ["Tokens", "Requests", "p50", "p99"],
            lengths * (len(lengths) > 1),
        ),
    )
    return [table for table in tables if table.rows]


def diagnosis_plots(found: Sequence[Diagnosis]) -> Iterator[Plot]:
    for place, each in enumerate(found, 1):
        if len(totals := each.case.counters.totals) < 2:
            continue
        totals = totals.iloc[:: len(totals) // _MOST_POINTS + 1]
        figure = Figure(figsize=(WIDTH, 2.6), layout="constrained")
        requests, cache = figure.subplots(1, 2)
        times_s = totals.index - totals.index[0]
        for name in ("waiting", "running"):
            requests.plot(times_s, totals[name], label=name)
        requests.set(title="Requests", xlabel="seconds", ylim=(0, None))
        requests.legend()
        cache.plot(times_s, 100 * totals.kv_usage, color="C2")
        cache.set(title="KV use, %", xlabel="seconds", ylim=(0, 105))
        yield Plot(
            f"gauges-{place}", "vLLM's gauges" + f": {each.where}" * bool(each.where), "", figure
        )
