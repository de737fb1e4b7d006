"""The tables of a report."""

import shlex
from typing import Any

import numpy as np

from analysis.findings import Findings, Row
from analysis.measure.gpus import gpu_use
from analysis.measure.latency import Latency
from analysis.report.attempts import attempts_table
from analysis.report.profile import profile_table
from analysis.report.summary import load_record, row_record
from analysis.report.traffic_tables import traffic_tables
from analysis.report.wording import LIMITS, MISSING, Table, duration, number, percent, seconds, span
from analysis.run.schema import Run


def main_tables(findings: Findings) -> list[Table]:
    """What the terminal ends with, the most important last."""
    if findings.run.verb == "calibrate":
        return _profile(findings)
    if findings.run.verb == "plan":
        return [attempts_table(findings)]
    if findings.run.verb == "run":
        record = load_record(findings)
        if record["restore"]:
            return traffic_tables(findings, [record])
        return [
            *traffic_tables(findings, [record]),
            _run_latency(findings, record),
            _run_figures(findings, record),
        ]
    records = [row_record(findings, row) for row in findings.rows]
    tables = *traffic_tables(findings, records), _sweep(findings), service_rates(records)
    return [table for table in tables if table.rows]


def detail_tables(findings: Findings) -> list[Table]:
    profile = _profile(findings) * (findings.run.verb != "calibrate")
    tables = (
        _predictions(findings),
        _premises(findings),
        *profile,
        _sweep_latency(findings),
        _gpus(findings),
    )
    return [table for table in (*tables, setup_table(findings.run)) if table.rows]


def _profile(findings: Findings) -> list[Table]:
    return [profile_table(findings.profile)] if findings.profile else []


def service_rates(records: list[dict[str, Any]]) -> Table:
    headers = ["Workload", "Measured", "95% interval", "Predicted", "Gap", "Paper", "Limit", "δ"]
    return Table(
        "Service rate μ, in requests a second",
        [*headers, "Verdict"],
        [
            [
                row["workload"],
                number(row["mu_measured"]),
                span(row["mu_interval"]),
                number(row["mu_predicted"]),
                percent(row["gap"], signed=True),
                number(row["mu_paper"]),
                LIMITS[row["limit"]],
                percent(row["delta"]),
                row["verdict"],
            ]
            for row in records
        ],
        "Gap is predicted against measured. Paper is the KV-only formula of Nie, Si and Zhou. "
        "Limit is what the server was seen to run into. Theory promises a stable queue below "
        "μ(1 − δ).",
    )


def _sweep(findings: Findings) -> Table:
    rows = []
    for point in findings.sweep:
        seen = point.stage.stability
        rows.append(
            [
                point.workload,
                number(seen.arrival_rate if seen else point.rate, 3),
                f"{seen.arrival_rate / point.mu:.2f}" if seen else MISSING,
                seen.trend if seen else MISSING,
                f"{seen.growth:z.2f} ± {seen.half_width:.2f}" if seen else MISSING,
                MISSING if point.expected_growth is None else f"{point.expected_growth:.2f}",
                point.verdict,
            ]
        )
    return Table(
        "Stability: does the queue grow?",
        ["Workload", "Arrivals λ", "λ / μ", "Queue", "Growth", "Expected", "Verdict"],
        rows,
        "In requests a second. λ is the rate really sent. Expected growth is λ − μ above μ, and 0 "
        "below it. Each end of the ± is a 99% bound.",
    )


def _predictions(findings: Findings) -> Table:
    limits = "kv_cache", "max_num_seqs", "token_budget"
    method = (
        "The prediction is a simulation of vLLM's scheduler with the profile's step times, and b "
        "is its mean step. Preempted is times for each request. The bounds are formulas at that b"
        if findings.profile
        else "The prediction is the least of the bounds, at the mean step b of a pilot"
    )
    proves = (
        f"The profile is {findings.run.reference}, so agreement shows that this server is as fast "
        "as that one."
        if findings.run.reference
        else "b comes from this server, so agreement shows that the theory explains the rate, not "
        "that the GPU is as fast as it should be."
    )
    return Table(
        "Behind each prediction",
        [
            "Workload",
            "95% interval",
            "Preempted",
            "Step b",
            "Median step",
            "Trimmed mean",
            "E[g]",
            *(f"Bound by {LIMITS[limit]}" for limit in limits),
            "Server time",
        ],
        [
            [
                row.workload,
                span(row.prediction.mu_interval),
                number(row.prediction.preemptions_per_request, 2),
                seconds(row.prediction.step_time_s),
                *map(seconds, _typical_steps(row)),
                number(row.prediction.token_steps),
                *(number(row.prediction.bounds.get(limit)) for limit in limits),
                duration(row_record(findings, row)["server_time_s"]),
            ]
            for row in findings.rows
            if row.prediction
        ],
        f"{method}; a dash is a limit that is unknown. E[g] is the paper's token-steps of KV cache "
        f"for a request. {proves} The paper takes the measured median step, or for skewed steps a "
        "trimmed mean (here without 10% at each end).",
    )


def _premises(findings: Findings) -> Table:
    rows = []
    for stage in (stage for row in findings.rows for stage in row.stages):
        seen, assumed = stage.seen, stage.data.stage.prediction
        if seen and assumed and assumed.running is not None:
            rows.append(
                [
                    findings.run.name_of(stage.data.stage),
                    *(number(each.running, 3) for each in (assumed, seen)),
                    *(percent(each.kv_usage) for each in (assumed, seen)),
                    *(seconds(each.step_time_s) for each in (assumed, seen)),
                ]
            )
    return Table(
        "What each prediction assumed, and what was seen",
        ["Workload", "Running", "Seen", "KV use", "Seen", "Mean step", "Seen"],
        rows,
        "Means for one engine while it was saturated. If the server contradicts what was assumed, "
        "its row gets no verdict.",
    )


def _typical_steps(row: Row) -> tuple[float | None, float | None]:
    gaps = np.sort(np.concatenate([each.data.token_gaps() for each in row.stages]))
    if not len(gaps):
        return None, None
    trim, gaps = len(gaps) // 10, gaps / row.stages[0].data.tokens_per_chunk
    return float(np.median(gaps)), float(gaps[trim : len(gaps) - trim].mean())


def _floor(value: float | None, censored: int) -> str:
    return ("≥ " if censored and value is not None else "") + seconds(value)


def _sweep_latency(findings: Findings) -> Table:
    def cells(times: Latency) -> list[str]:
        return [
            f"{times.requests:,}",
            _floor(times.ttft_s.p50, times.censored_unstarted),
            _floor(times.ttft_s.p99, times.censored_unstarted),
            seconds(times.tpot_s.p50),
            seconds(times.tpot_s.p99),
            _floor(times.e2e_s.p50, times.censored),
            _floor(times.e2e_s.p99, times.censored),
        ]

    measures = [f"{name} {p}" for name in ("TTFT", "TPOT", "End to end") for p in ("p50", "p99")]
    return Table(
        "Latency at each rate",
        ["Workload", "Rate", "Requests", *measures],
        [[p.workload, number(p.rate, 3), *cells(p.stage.latency)] for p in findings.sweep],
        "TTFT is the time to the first token, from when the request was due; TPOT is the time for "
        "each later token. ≥ marks a floor: requests were still waiting when the stage ended, and "
        "a longer overload would give larger figures.",
    )


def _run_figures(findings: Findings, record: dict[str, Any]) -> Table:
    counts = [f"{record[f'requests_{status}']:,} {status}" for status in ("ok", "failed")]
    if cancelled := record["requests_cancelled"]:
        counts.append(f"{cancelled:,} cut off at the end")
    rows = [["Requests", ", ".join(counts)], ["Output tokens", f"{record['output_tokens']:,}"]]
    if findings.rows:
        (row,) = findings.rows
        rows += [
            ["Service rate μ", f"{number(row.mu_measured)} req/s"],
            ["95% interval", span(row.mu_interval)],
            ["Limit", LIMITS[row.limit]],
        ]
    elif record["window_s"]:
        rates = number(record["requests_per_s"]), number(record["output_tokens_per_s"])
        steady = f"{rates[0]} req/s and {rates[1]} tokens/s, over {seconds(record['window_s'])}"
        rows.append(["Steady throughput", steady])
    else:
        rows.append(["Steady throughput", "the run was too short to have a steady window"])
    return Table(findings.run.workloads[0].name, ["Figure", "Value"], rows)


def _run_latency(findings: Findings, record: dict[str, Any]) -> Table:
    measures = [
        ("Time to first token", "ttft_s", record["censored_unstarted"]),
        ("Time per later token", "tpot_s", 0),
        ("End to end", "e2e_s", record["censored"]),
        ("Sent late by", "lateness_s", 0),
    ]
    note = "From when each request was due."
    if findings.rows:
        note = "The queue was held full on purpose, so time to first token is not what users see."
    return Table(
        "Latency",
        ["Measure", "mean", "p50", "p95", "p99"],
        [[name, *(_floor(v, cut) for v in record[key].values())] for name, key, cut in measures],
        note + (" ≥ marks a floor: some requests were cut off." if record["censored"] else ""),
    )


def _gpus(findings: Findings) -> Table:
    uses = gpu_use([each.data for each in findings.stages])
    return Table(
        "GPUs",
        ["GPU", "UUID", "Driver", "Utilisation", "Power", "Energy", "Slowed by"],
        [
            [
                gpu.name,
                gpu.uuid,
                gpu.driver,
                percent(use.utilization),
                f"{number(use.power_w, 3)} W",
                f"{number(use.energy_j and use.energy_j / 1e3, 3)} kJ",
                MISSING if use.slowed_by is None else ", ".join(use.slowed_by) or "nothing",
            ]
            for gpu in findings.run.gpus
            if (use := uses.get(gpu.uuid))
        ],
        "Means and totals over the stages that carried a workload.",
    )


def setup_table(run: Run) -> Table:
    server = run.server
    rows = [
        ["Model", server.model_and_weights],
        ["Server", f"{server.software} at {', '.join(server.urls)}"],
        ["Length limit", f"{server.max_model_len:,}" if server.max_model_len else "unknown"],
    ]
    if run.gpus:
        rows.append(["GPUs", ", ".join(gpu.uuid for gpu in run.gpus)])
    if server.more_urls:
        rows.append(["Router", run.settings.router])
    if server.launch_command:
        rows.append(["Launched as", shlex.join(server.launch_command)])
    names = {
        "engines": "Engines",
        "kv_tokens": "KV tokens M, each engine",
        "block_size": "Block size",
        "max_num_seqs": "max_num_seqs",
        "token_budget": "Token budget",
    }
    origins = {"flag": "from a flag", "server": "from the server", "observed": "observed"}
    for field, name in names.items():
        value, source = getattr(server.capacity, field), server.sources.get(field)
        assumed = "unknown" if value is None else f"{value:,} (assumed)"
        rows.append([name, f"{value:,} ({origins[source]})" if source else assumed])
    rows += [[f"Workload {w.name}", w.describe()] for w in run.workloads]
    settings = run.settings
    sent = f"{settings.endpoint}, temperature {settings.temperature:g}, seed {settings.seed}"
    if (workers := max((stage.workers for stage in run.stages), default=1)) > 1:
        error_s = max(stage.clock_error_s for stage in run.stages)
        clocks = f", with clocks aligned within {seconds(error_s)}" * bool(error_s)
        rows.append(["Load workers", f"{workers}{clocks}"])
    if (one_in := max((stage.load.timed_one_in for stage in run.stages), default=1)) > 1:
        rows.append(["Gaps between tokens", f"from one request in {one_in}, drawn by lot"])
    rows += [
        ["Requests", sent],
        ["Recorded", f"{run.started} by kvgauge {run.versions['kvgauge']}"],
    ]
    return Table("Set-up", ["Setting", "Value"], rows)
