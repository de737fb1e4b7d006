"""Tables on where requests came from and went to: data sets, the prefix cache and engines."""

from typing import Any

from analysis.findings import Findings
from analysis.report.wording import MISSING, Table, number, percent, seconds, span

Record = dict[str, Any]

_VISITS = {"first": "First visit", "resident": "Still in the cache", "return": "After eviction"}


def traffic_tables(findings: Findings, records: list[Record]) -> list[Table]:
    """`records` has the summary's record of each workload."""
    named = [(w.name, record) for w, record in zip(findings.run.workloads, records, strict=True)]
    tables = [_engines(findings, name, record) for name, record in named if record["engines"]]
    tables += [_sources(named), _cache(named), *(_restore(r) for r in records if r.get("restore"))]
    return [table for table in tables if table.rows]


def _engines(findings: Findings, name: str, record: Record) -> Table:
    server = findings.run.server
    note = f"The busiest served {percent(record['imbalance'])} more than an even share."
    if scaling := record.get("scaling"):
        note += (
            f" One engine alone sustains {number(record['mu_one_engine'])} req/s, so "
            f"{len(record['engines'])} give {scaling:.2f} times as much."
        )
    return Table(
        f"Each engine: {name}",
        ["Engine", "Req/s", "Share", "Waiting", "Running", "KV use", "Step rate"],
        [
            [
                str(each["engine"])
                + (
                    f" at {server.urls[server.replica_of(each['engine'])]}" * bool(server.more_urls)
                ),
                number(each["requests_per_s"]),
                percent(each["share"]),
                f"{each['waiting']:,.1f}",
                f"{each['running']:,.1f}",
                percent(each["kv_usage"]),
                percent(each["relative_speed"]) + " (slow)" * each["slow"],
            ]
            for each in record["engines"]
        ],
        "Shares are of output tokens. Step rate is against the median of the others.",
        note,
    )


def _sources(named: list[tuple[str, Record]]) -> Table:
    splits = [
        f"{name} is measured on {record['source']['test_rows']} test rows, and its 95% interval "
        f"allows for so few. For those rows alone it is {span(interval)} req/s, which is what a "
        "prediction from the other rows is judged by."
        for name, record in named
        if (interval := record.get("mu_test_interval"))
    ]
    return Table(
        "Rows of data",
        ["Source", "Rows", "Used", "Failed", "Unfit", "Cut in the middle"],
        [
            [
                source["source"],
                *(f"{source[key]:,}" for key in ("rows", "used", "failed", "unfit")),
                f"{source['cut']:,}, to {source['cut_to']:,} tokens"
                if source["cut_to"]
                else MISSING,
            ]
            for _, record in named
            if (source := record["source"])
        ],
        "Unfit rows are longer than the server allows, and are not sent.",
        " ".join(splits),
    )


def _cache(named: list[tuple[str, Record]]) -> Table:
    return Table(
        "Prefix cache",
        ["Workload", "Repeated", "Hits", "External hits"],
        [
            [name, *(percent(cache[key]) for key in ("possible", "hits", "external_hits"))]
            for name, record in named
            if (cache := record["prefix_cache"]) and cache["possible"]
        ],
        "Shares of prompt tokens. Repeated is what one engine with an endless cache would find; "
        "hits are the server's own count.",
    )


def _restore(record: Record) -> Table:
    speedup = record["restore_speedup"]
    return Table(
        "Returning to a long prefix",
        ["Visit", "Requests", "TTFT p50", "TTFT p95", "GPU hits", "External hits"],
        [
            [
                _VISITS[name],
                str(visit["requests"]),
                *(seconds(visit["ttft_s"][share]) for share in ("p50", "p95")),
                percent(visit["cache_hits"]),
                percent(visit["external_hits"]),
            ]
            for name, visit in record["restore"].items()
        ],
        "External hits come from a KV connector, such as an offload to the CPU.",
        f"After eviction, the first token comes {speedup:.2f} times as fast as on a first visit."
        if speedup
        else "",
    )
