"""The main job: for each workload a pilot, a prediction and then a measurement; and a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from analysis.findings import StageFindings
from analysis.measure.cache import cached_tokens
from analysis.report.wording import duration
from analysis.run.schema import Capacity, Prediction
from analysis.theory.bounds import predict
from harness.experiments.bench import Bench
from harness.experiments.prepare import find_token_budget, learn, warm_up
from harness.experiments.progress import say
from harness.experiments.saturate import PILOT, StopRule, measurement, rough_pace, saturate
from harness.experiments.sweep import sweep, timing
from workloads.model import Workload

_MISJUDGED = 2


@dataclass(frozen=True)
class Validation:
    precision: float
    duration_s: float | None
    # The sweep's rates: `rates` if there are any, or else these multiples of μ.
    loads: tuple[float, ...]
    rates: tuple[float, ...]
    swept_workloads: int
    sweep_duration_s: float | None
    # Whether the first workload is also measured on one engine of several.
    scaling: bool

    @property
    def _rule(self) -> StopRule:
        return measurement(self.precision, self.duration_s)

    def _rates(self, mu: float) -> list[float]:
        return list(self.rates or (load * mu for load in self.loads))

    async def __call__(self, bench: Bench) -> None:
        await warm_up(bench)
        await find_token_budget(bench)
        run = bench.run
        total_s = self.expected_s(run.workloads, run.server.capacity, bench.rough_step_s)
        say(
            f"This will take about {duration(total_s)}, or more if μ is slow to settle. "
            "Ctrl-C stops it and keeps the data."
        )
        for index, workload in enumerate(run.workloads):
            for phase in range(len(workload.phases)):
                pilot = await saturate(bench, "pilot", index, phase, PILOT)
                if bench.first_engine is not None and not _step_time_s(pilot):
                    # Steps that hold only prefill can be counted on one engine alone.
                    pilot = await saturate(bench, "pilot", index, phase, PILOT, engine=0)
                if (step_s := _step_time_s(pilot) or 0) > _MISJUDGED * bench.rough_step_s:
                    bench.rough_step_s = step_s
                    total_s = self.expected_s(run.workloads, run.server.capacity, step_s)
                    say(f"Steps are slower under this load, so allow {duration(total_s)} in all.")
                prediction = _predict(bench, pilot)
                measured = await saturate(bench, "saturate", index, phase, self._rule, prediction)
                if self.scaling and index == 0 and bench.first_engine is not None:
                    await saturate(bench, "solo", index, phase, self._rule, engine=0)
                if index < self.swept_workloads and measured.valid and measured.rate:
                    rates = self._rates(measured.rate.mu)
                    await sweep(bench, measured, rates, self.sweep_duration_s)

    def expected_s(self, workloads: Sequence[Workload], capacity: Capacity, step_s: float) -> float:
        total_s = 0.0
        for index, workload in enumerate(workloads):
            for mix in workload.phases:
                lifetime_s, mu = rough_pace(mix, capacity, step_s)
                total_s += sum(rule.expected_s(lifetime_s, mu) for rule in (PILOT, self._rule))
                if self.scaling and index == 0 and capacity.engines > 1:
                    alone = rough_pace(mix, replace(capacity, engines=1), step_s)
                    total_s += self._rule.expected_s(*alone)
                for rate in self._rates(mu) if index < self.swept_workloads else ():
                    settle_s, window_s = timing(rate, mu, lifetime_s, capacity.engines)
                    total_s += 2 + 1.5 * settle_s + (self.sweep_duration_s or window_s)
        return total_s


def _step_time_s(pilot: StageFindings) -> float | None:
    return pilot.bottleneck.step_time_s if pilot.bottleneck else None


def _predict(bench: Bench, pilot: StageFindings) -> Prediction | None:
    seen = pilot.bottleneck
    if seen and seen.max_num_seqs and not bench.run.server.capacity.max_num_seqs:
        learn(bench, "max_num_seqs", seen.max_num_seqs)
    capacity, step_s = bench.run.server.capacity, _step_time_s(pilot)
    if not (pilot.rate and step_s and capacity.kv_tokens and capacity.full_attention):
        return None
    cached = cached_tokens(pilot.data, pilot.rate.start_s, pilot.rate.end_s)
    return predict(pilot.data.mix, capacity, step_s, cached)
