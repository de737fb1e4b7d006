"""The figures of a report."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter
from numpy.typing import ArrayLike

from analysis.findings import Findings, StageFindings, SweepPoint
from analysis.measure.latency import measured_requests, time_to_first_token
from analysis.measure.restore import VISITS
from analysis.report.page import WIDTH, Plot
from analysis.report.wording import number

_MAX_POINTS = 600
_GREY = "#777777"


def plots(findings: Findings) -> Iterator[Plot]:
    """Draw under STYLE."""
    stages = [each for each in findings.stages if each.data.client.sent.any()]
    loaded = [each for each in stages if each.data.stage.purpose in ("saturate", "sweep", "load")]
    saturated = [each for each in loaded if each.data.stage.purpose == "saturate"]
    if any(row.prediction for row in findings.rows):
        yield _rates(findings)
    paced: dict[str, list[StageFindings]] = {}
    for each in loaded:
        if each.data.stage.purpose != "saturate":
            paced.setdefault(findings.run.name_of(each.data.stage), []).append(each)
    for index, (name, own) in enumerate(paced.items(), 1):
        yield _timelines(f"queue-{index}", f"Queue and KV use: {name}", own)
        yield _waits(f"waiting-{index}", f"Waiting time: {name}", own)
        if points := [point for point in findings.sweep if point.workload == name]:
            yield _latency(f"latency-{index}", f"Latency against load: {name}", points)
    if saturated:
        yield _timelines("saturated", "While μ was measured", saturated)
    if several := [each for each in saturated or loaded if each.engines]:
        yield _engines(several[0])
    if returns := [each for each in stages if each.data.stage.purpose in VISITS]:
        yield _waits("restore", "Waiting time on each visit to a prefix", returns)
    if saturated or loaded:
        yield _shapes(saturated or loaded)
    if findings.run.gpus and stages:
        yield _gpus(findings)


def _grid(rows: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def _label(found: StageFindings) -> str:
    stage = found.data.stage
    if stage.purpose in VISITS:
        return stage.purpose
    if stage.load.rate:
        return f"{number(stage.load.rate, 3)} req/s"
    if stage.load.replay_speed:
        return f"replayed at {stage.load.replay_speed:g}×"
    if stage.load.concurrency:
        return f"{stage.load.concurrency:,} at a time"
    return _short(found.data.run.name_of(stage))


def _short(name: str) -> str:
    return name if len(name) <= 34 else name[:33] + "…"


def _line(axes: Axes, x: ArrayLike, y: ArrayLike, color: str, label: str = "") -> None:
    stride = max(1, np.size(x) // _MAX_POINTS)
    axes.plot(np.asarray(x)[::stride], np.asarray(y)[::stride], color=color, label=label)


def _cdf(axes: Axes, samples: ArrayLike, label: str) -> None:
    shares = np.linspace(0, 1, 501)
    values = np.quantile(np.asarray(samples), shares) if np.size(samples) else shares * np.nan
    axes.plot(values, shares, label=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _log(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _rates(findings: Findings) -> Plot:
    rows = [row for row in findings.rows if row.prediction]
    figure, (axes,) = _grid(1, 1, 1 + 0.75 * len(rows))
    for place, row in enumerate(rows):
        assert row.prediction
        values = row.mu_measured or 0, row.prediction.mu_predicted, row.prediction.mu_paper
        names = "Measured", "Predicted", "Paper's formula"
        for offset, (value, color) in enumerate(zip(values, ("C0", "C1", "#bbbbbb"), strict=True)):
            label = "" if place else names[offset]
            bars = axes.barh(place + (offset - 1) * 0.27, value, 0.25, color=color, label=label)
            axes.bar_label(bars, [number(value)], padding=3)
    axes.set_yticks(range(len(rows)), [_short(row.workload) for row in rows])
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.margins(x=0.08)
    axes.set_xlabel("requests a second")
    figure.legend(loc="outside upper center", ncols=3)
    return Plot("service-rate", "Measured against predicted", "", figure)


def _timelines(name: str, title: str, stages: Sequence[StageFindings]) -> Plot:
    bands = -(-len(stages) // 5)
    columns = -(-len(stages) // bands)
    figure, cells = _grid(2 * bands, columns, 4.2 * bands)
    for index, found in enumerate(stages):
        place = index // columns * 2 * columns + index % columns
        _timeline(cells[place], cells[place + columns], found)
    for axes in cells:
        axes.set_visible(axes.has_data() or bool(axes.get_xlabel()))
    cells[0].set_ylabel("requests waiting")
    cells[columns].set_ylabel("KV cache in use")
    figure.legend(*cells[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    caption = "Shading marks the window that was judged. Each queue has its own scale."
    shaded = any(each.stability or each.rate for each in stages)
    return Plot(name, title, caption if shaded else "", figure)


def _timeline(queue: Axes, cache: Axes, found: StageFindings) -> None:
    client, server = found.data.client, found.data.server
    zero = client.time_s.min()
    # Cutting requests off empties the queue, which is no part of the result.
    if (cut_s := found.data.cut_off_s) > zero:
        client, server = client[client.time_s < cut_s], server[server.time_s < cut_s]
    _line(queue, client.time_s - zero, client.unstarted, "#a9c7e4", "no token yet (client)")
    scrapes = server.groupby("time_s")  # A failed scrape is NaN, and so a gap in the line.
    if len(server):
        waiting, usage = scrapes.waiting.sum(min_count=1), scrapes.kv_usage.mean()
        _line(queue, waiting.index - zero, waiting, "C0", "waiting (server)")
        _line(cache, usage.index - zero, usage, "C2")
    else:
        cache.text(0.5, 0.5, "no /metrics", ha="center", color=_GREY, transform=cache.transAxes)
    if window := found.stability or found.rate:
        for axes in (queue, cache):
            axes.axvspan(window.start_s - zero, window.end_s - zero, color="#f1f1f1", zorder=0)
    queue.set_title(_label(found) + (f": {found.stability.trend}" if found.stability else ""))
    queue.set_ylim(0, max(5, queue.get_ylim()[1]))
    cache.set(ylim=(0, 1.04), xlabel="seconds")
    cache.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (queue, cache):
        axes.set_xlim(0, max(client.time_s.max() - zero, 0.1))


def _engines(found: StageFindings) -> Plot:
    figure, (served, queue, cache) = _grid(1, 3, 3.2)
    scrapes = found.data.scrapes
    scrapes = scrapes[scrapes.time_s <= (found.rate.end_s if found.rate else np.inf)]
    for index, (_, own) in enumerate(scrapes.groupby("engine")):
        seconds, color = own.time_s - scrapes.time_s.min(), f"C{index}"
        tokens = own.output_tokens - own.output_tokens.iloc[0]
        _line(served, seconds, tokens, color, f"engine {index}")
        _line(queue, seconds, own.waiting, color)
        _line(cache, seconds, own.kv_usage, color)
    served.set(title="Output tokens so far", xlabel="seconds")
    queue.set(title="Requests waiting", xlabel="seconds")
    cache.set(title="KV cache in use", xlabel="seconds", ylim=(0, 1.04))
    cache.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=8)
    return Plot("engines", f"Each engine: {_label(found)}", "", figure)


def _waits(name: str, title: str, stages: Sequence[StageFindings]) -> Plot:
    figure, (axes,) = _grid(1, 1, 2.8)
    for found in stages:
        _cdf(axes, time_to_first_token(measured_requests(found.data)).clip(1e-4), _label(found))
    if any(found.latency.requests for found in stages):
        _log(axes, "x")
    axes.set(xlabel="seconds to the first token", ylabel="share of requests")
    figure.legend(loc="outside right center")
    caption = "Queueing and prefill together. A request that never started counts until cut off."
    return Plot(name, title, caption, figure)


def _latency(name: str, title: str, points: Sequence[SweepPoint]) -> Plot:
    figure, cells = _grid(1, 3, 3)
    points = sorted(points, key=lambda point: point.rate)
    measures = {"ttft_s": "To the first token", "tpot_s": "Per later token", "e2e_s": "End to end"}
    for axes, (measure, heading) in zip(cells, measures.items(), strict=True):
        spreads = [getattr(point.stage.latency, measure) for point in points]
        for share in ("p50", "p95", "p99"):
            values = np.array([getattr(spread, share) for spread in spreads], dtype=float)
            axes.plot([point.rate for point in points], values, "o-", markersize=4, label=share)
        axes.axvline(points[0].mu, color=_GREY, linestyle="--", label="measured μ")
        axes.set(title=heading, xlabel="requests a second")
        if measure == "ttft_s" and any(spread.p50 for spread in spreads):
            _log(axes, "y")
        else:
            axes.set_ylim(bottom=0)
    cells[0].set_ylabel("seconds")
    figure.legend(*cells[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    caption = "Beyond μ these are floors: waits keep rising for as long as each stage lasts."
    return Plot(name, title, caption, figure)


def _shapes(stages: Sequence[StageFindings]) -> Plot:
    figure, (steps, prompts, outputs) = _grid(1, 3, 3)
    longest_ms = 1.0
    for found in stages:
        gaps_ms, requests = found.data.token_gaps() * 1e3, measured_requests(found.data)
        _cdf(steps, gaps_ms, _label(found))
        _cdf(prompts, requests.planned_prompt_tokens, "")
        _cdf(outputs, requests.planned_output_tokens, "")
        longest_ms = max(longest_ms, float(np.quantile(gaps_ms, 0.98)) if len(gaps_ms) else 0)
    steps.set(title="Step time", xlabel="ms", xlim=(0, 1.3 * longest_ms), ylabel="cumulative share")
    prompts.set(title="Prompt length", xlabel="tokens")
    outputs.set(title="Output length", xlabel="tokens")
    figure.legend(loc="outside upper center", ncols=min(len(stages), 4))
    caption = (
        "vLLM does not export step times. These are the gaps between a stream's tokens, which are "
        "one step each unless the request was preempted."
    )
    return Plot("distributions", "Step times and lengths", caption, figure)


def _gpus(findings: Findings) -> Plot:
    panels = {
        "utilization": ("Utilisation, %", 100),
        "memory_bytes": ("Memory allocated, GiB", 2**-30),
        "power_w": ("Power, W", 1),
        "sm_clock_mhz": ("SM clock, MHz", 1),
        "memory_clock_mhz": ("Memory clock, MHz", 1),
        "temperature_c": ("Temperature, °C", 1),
    }
    figure, cells = _grid(2, 3, 4.8)
    samples = pd.concat([each.data.gpu for each in findings.stages])
    for axes, (column, (heading, scale)) in zip(cells, panels.items(), strict=True):
        for index, gpu in enumerate(findings.run.gpus):
            own = samples[samples.uuid == gpu.uuid]
            _line(axes, own.time_s, own[column] * scale, f"C{index}", gpu.uuid[:12])
        axes.set(title=heading, xlabel="seconds", ylim=(0, 1.08 * axes.get_ylim()[1]))
    figure.legend(*cells[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    caption = "vLLM allocates its cache up front, so memory here does not show KV use."
    return Plot("gpus", "GPUs over the whole run", caption, figure)
