"""The main job: for each workload a pilot, a prediction and then a measurement; and a sweep."""

from dataclasses import dataclass

from analysis.findings import StageFindings
from analysis.report.wording import duration
from analysis.run.schema import Prediction
from analysis.theory.bounds import decoding_requests, predict
from harness.experiments.bench import Bench
from harness.experiments.prepare import find_token_budget, learn, warm_up
from harness.experiments.progress import say
from harness.experiments.saturate import PILOT, StopRule, measurement, saturate
from harness.experiments.sweep import sweep, window_s


@dataclass(frozen=True)
class Validation:
    duration_s: float | None
    # Multiples of μ, and how many of the workloads are swept with them.
    loads: tuple[float, ...]
    swept_workloads: int
    sweep_duration_s: float | None

    async def __call__(self, bench: Bench) -> None:
        await warm_up(bench)
        await find_token_budget(bench)
        rule = measurement(bench.run.settings.precision, self.duration_s)
        say(
            f"This will take about {duration(self._expected_s(bench, rule))}, or more if μ is slow "
            "to settle. Ctrl-C stops it and keeps the data."
        )
        for index, workload in enumerate(bench.run.workloads):
            for phase in range(len(workload.phases)):
                pilot = await saturate(bench, "pilot", index, phase, PILOT)
                prediction = _predict(bench, pilot)
                measured = await saturate(bench, "saturate", index, phase, rule, prediction)
                if index < self.swept_workloads and measured.valid:
                    await sweep(bench, measured, self.loads, self.sweep_duration_s)

    def _expected_s(self, bench: Bench, rule: StopRule) -> float:
        total_s, capacity = 0.0, bench.run.server.capacity
        for index, workload in enumerate(bench.run.workloads):
            for mix in workload.phases:
                lifetime_s = bench.rough_step_s * mix.moment(output=1)
                mu = capacity.engines * max(decoding_requests(mix, capacity), 16) / lifetime_s
                total_s += PILOT.expected_s(lifetime_s) + rule.expected_s(lifetime_s)
                if index < self.swept_workloads:
                    window = self.sweep_duration_s or window_s(mu, lifetime_s)
                    total_s += len(self.loads) * (2 + 1.5 * lifetime_s + window)
        return total_s


def _predict(bench: Bench, pilot: StageFindings) -> Prediction | None:
    seen = pilot.bottleneck
    if seen and seen.max_num_seqs and not bench.run.server.capacity.max_num_seqs:
        learn(bench, "max_num_seqs", seen.max_num_seqs)
    capacity = bench.run.server.capacity
    if seen and seen.step_time_s and capacity.kv_tokens and capacity.full_attention:
        return predict(bench.run.mix_of(pilot.data.stage), capacity, seen.step_time_s)
    return None
