"""From a run folder to findings: each stage's figures, a row for each workload, and a verdict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from analysis.measure.latency import Latency, latency
from analysis.measure.limit import Bottleneck, bottleneck
from analysis.measure.rate import MIN_LIFETIMES, ServiceRate, service_rate
from analysis.measure.stability import Stability, stability
from analysis.measure.validity import Doubt, stage_doubts
from analysis.run.reader import Recording, StageData
from analysis.run.schema import Limit, Prediction, Run
from analysis.theory.bounds import in_turn, predict_phases

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class StageFindings:
    data: StageData
    latency: Latency
    doubts: list[Doubt]
    rate: ServiceRate | None = None
    bottleneck: Bottleneck | None = None
    stability: Stability | None = None

    @property
    def valid(self) -> bool:
        return not any(doubt.fatal for doubt in self.doubts)


@dataclass(frozen=True)
class Row:
    """One workload's μ, measured and predicted. `gap` is (predicted − measured) / measured."""

    workload: str
    stages: list[StageFindings]
    doubts: list[Doubt]
    mu_measured: float | None = None
    mu_interval: tuple[float, float] | None = None
    limit: Limit = "unknown"
    prediction: Prediction | None = None
    gap: float | None = None
    verdict: Verdict = "inconclusive"


@dataclass(frozen=True)
class SweepPoint:
    workload: str
    rate: float
    mu: float
    stage: StageFindings
    doubts: list[Doubt]
    # None between μ(1 − δ) and μ, where the theory says nothing.
    expected: Literal["bounded", "growing"] | None = None
    expected_growth: float | None = None
    verdict: Verdict = "inconclusive"


@dataclass(frozen=True)
class Findings:
    run: Run
    stages: list[StageFindings]
    rows: list[Row]
    sweep: list[SweepPoint]
    # Each with the workload or rate that it concerns, if it is not the whole run.
    doubts: list[tuple[str, Doubt]]

    @property
    def valid(self) -> bool:
        return not any(doubt.fatal for _, doubt in self.doubts)

    @property
    def verdict(self) -> Verdict:
        """A sound measurement that fails is not undone by doubts about another."""
        verdicts = [row.verdict for row in self.rows] + [point.verdict for point in self.sweep]
        if "fail" in verdicts:
            return "fail"
        return "pass" if self.valid and set(verdicts) == {"pass"} else "inconclusive"


def examine(data: StageData) -> StageFindings:
    stage = data.stage
    times = latency(data)
    found = StageFindings(data, times, stage_doubts(data, times))
    if stage.purpose == "sweep":
        return replace(found, stability=stability(data.client, stage))
    if not stage.load.backlog:
        return found
    rate = service_rate(data.client, stage, data.run.mix_of(stage))
    seen = bottleneck(data, rate, data.run.server.capacity) if rate else None
    doubts = found.doubts + (list(_saturation_doubts(rate, seen)) if stage.ending == "done" else [])
    return replace(found, rate=rate, bottleneck=seen, doubts=doubts)


def analyse(recording: Recording) -> Findings:
    run = recording.run
    stages = [examine(data) for data in recording.stages]
    rows, sweep = [], []
    for index in range(len(run.workloads)):
        own = [each for each in stages if each.data.stage.workload == index]
        if run.settings.saturate:
            row = _row(run, index, own)
            rows.append(row)
            sweep += [_point(row, each) for each in own if each.data.stage.purpose == "sweep"]
    doubts = [(row.workload, doubt) for row in rows for doubt in row.doubts]
    doubts += [(f"{p.workload} at {p.rate:.3g} req/s", d) for p in sweep for d in p.doubts]
    for each in stages:
        stage = each.data.stage
        if stage.purpose == "load" or (stage.workload is None and stage.ending != "done"):
            doubts += [("", doubt) for doubt in each.doubts]
    if not run.complete and all(stage.ending == "done" for stage in run.stages):
        doubts.append(("", Doubt("interrupted", "The run was stopped before it finished.")))
    return Findings(run, stages, rows, sweep, doubts + [("", doubt) for doubt in _missing(run)])


def _saturation_doubts(rate: ServiceRate | None, seen: Bottleneck | None) -> Iterator[Doubt]:
    if rate is None or rate.window_s < MIN_LIFETIMES * rate.lifetime_s:
        yield Doubt(
            "short_window",
            f"The server was not held saturated for the {MIN_LIFETIMES:g} request lifetimes (and "
            "4 s) that μ needs. Run for longer, or leave the length for kvgauge to choose.",
        )
    if seen and seen.saturated is False:
        cause = (
            "requests piled up in the API server instead, so this rate is the front end's and not "
            "the GPU's. Give it more CPU, raise --api-server-count or try VLLM_USE_RUST_FRONTEND=1."
            if seen.limit == "frontend"
            else "it can serve more than was measured. Check that load reaches every engine."
        )
        yield Doubt("not_saturated", f"An engine's queue kept emptying: {cause}")


def _row(run: Run, index: int, stages: list[StageFindings]) -> Row:
    workload = run.workloads[index]
    used = [each for each in stages if each.data.stage.purpose in ("pilot", "saturate")]
    measured = [each for each in used if each.data.stage.purpose == "saturate"]
    doubts = {doubt.kind: doubt for each in used for doubt in each.doubts if not doubt.fatal}
    doubts |= {doubt.kind: doubt for each in used for doubt in each.doubts if doubt.fatal}
    row = Row(workload.name, measured, list(doubts.values()))
    rates = [each.rate for each in measured if each.rate]
    if len(rates) < len(workload.phases):
        return row
    shares = [phase.share for phase in workload.phases]
    mu = in_turn(shares, [rate.mu for rate in rates])
    time_shares = [mu * share / rate.mu for share, rate in zip(shares, rates, strict=True)]
    errors = [t * rate.half_width / rate.mu for t, rate in zip(time_shares, rates, strict=True)]
    low, high = (mu * max(0.0, 1 + sign * math.hypot(*errors)) for sign in (-1, 1))
    seen = measured[time_shares.index(max(time_shares))].bottleneck
    row = replace(row, mu_measured=mu, mu_interval=(low, high))
    row = replace(row, limit=seen.limit if seen else "unknown")
    if run.verb != "validate":
        return row
    predictions = [each.data.stage.prediction for each in measured if each.data.stage.prediction]
    if len(predictions) < len(measured):
        return replace(row, doubts=[*row.doubts, _no_prediction(run)])
    return _judged(row, predict_phases(shares, predictions), run.settings.tolerance)


def _judged(row: Row, prediction: Prediction, tolerance: float) -> Row:
    assert row.mu_measured
    assert row.mu_interval
    low, high = row.mu_interval
    row = replace(row, prediction=prediction, gap=prediction.mu_predicted / row.mu_measured - 1)
    if any(doubt.fatal for doubt in row.doubts):
        return row
    least, most = (prediction.mu_predicted / (1 + sign * tolerance) for sign in (1, -1))
    if least <= low and high <= most:
        return replace(row, verdict="pass")
    if high < least or most < low:
        return replace(row, verdict="fail")
    message = (
        f"The measured interval lies across the edge of the {tolerance * 100:g}% tolerance. "
        "A longer --duration will narrow it."
    )
    return replace(row, doubts=[*row.doubts, Doubt("too_close", message)])


def _no_prediction(run: Run) -> Doubt:
    cause = "the pilot gave no step time. Mend what the other warnings name, and run again."
    if not run.server.capacity.full_attention:
        cause = "this is a sliding-window or hybrid model, which the theory does not cover."
    elif not run.server.capacity.kv_tokens:
        cause = "the server does not publish its KV capacity. Give it with --kv-tokens."
    return Doubt("no_prediction", f"μ was measured, but cannot be predicted: {cause}")


def _point(row: Row, found: StageFindings) -> SweepPoint:
    """Each phase is swept by itself, against its own μ."""
    run, stage, result = found.data.run, found.data.stage, found.stability
    measured = row.stages[stage.phase or 0]
    assert measured.rate
    mu, error = measured.rate.mu, measured.rate.half_width
    point = SweepPoint(run.name_of(stage), stage.load.rate or 0.0, mu, found, found.doubts)
    if not found.valid:
        return point
    if result:
        # Judge the arrivals that chance really sent, not their nominal rate.
        growth = max(0.0, result.arrival_rate - mu)
        point = replace(point, expected_growth=growth)
        delta = row.prediction.delta if row.prediction else 0.0
        if result.arrival_rate > mu + error:
            point = replace(point, expected="growing")
        elif result.arrival_rate < (mu - error) * (1 - delta):
            point = replace(point, expected="bounded")
        if result.trend != "unclear" or point.expected is None:
            near = abs(result.growth - growth) <= result.half_width + run.settings.tolerance * mu
            wrong_way = {point.expected, result.trend} == {"bounded", "growing"}
            # Growth too slow for the test to tell from none is no contradiction.
            wrong_way &= not result.interval[0] <= growth <= result.interval[1]
            return replace(point, verdict="pass" if near and not wrong_way else "fail")
    message = (
        "The queue was shown to be neither bounded nor growing. Raise --sweep-duration, or choose "
        "--loads further from 1."
    )
    return replace(point, doubts=[*point.doubts, Doubt("unclear_trend", message)])


def _missing(run: Run) -> Iterator[Doubt]:
    if not run.server.has_metrics:
        message = (
            "The server has no vLLM /metrics, so KV use, the limit and other people's traffic "
            "cannot be seen. Rates, latencies and the queue come from the client alone."
        )
        yield Doubt("no_metrics", message, fatal=False)
    if run.no_gpu_reason and not run.server.virtual:
        yield Doubt("no_gpu", f"There are no GPU readings: {run.no_gpu_reason}", fatal=False)
