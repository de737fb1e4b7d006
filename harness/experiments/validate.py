"""The main job: for each workload a pilot, a prediction and then a measurement; and a sweep."""

from dataclasses import dataclass

from analysis.findings import StageFindings
from analysis.report.wording import duration
from analysis.run.schema import Prediction
from analysis.theory.bounds import decoding_requests, predict
from harness.experiments.bench import Bench
from harness.experiments.prepare import find_token_budget, learn, warm_up
from harness.experiments.progress import say
from harness.experiments.saturate import PILOT, USUAL_LIMIT_S, measurement, saturate
from harness.experiments.sweep import sweep, window_s

# A saturated step against one of the warm-up, for telling the user how long a run will take.
_SLOWDOWN_UNDER_LOAD = 2.0


@dataclass(frozen=True)
class Validation:
    duration_s: float | None
    # Multiples of μ, and how many of the workloads are swept with them.
    loads: tuple[float, ...]
    swept_workloads: int
    sweep_duration_s: float | None

    async def __call__(self, bench: Bench) -> None:
        step_s = await warm_up(bench) * _SLOWDOWN_UNDER_LOAD
        await find_token_budget(bench)
        expected = duration(self._expected_s(bench, step_s))
        say(f"This will take about {expected}. Ctrl-C stops it and keeps the data.")
        rule = measurement(bench.run.settings.precision, self.duration_s)
        for index, workload in enumerate(bench.run.workloads):
            for phase in range(len(workload.phases)):
                pilot = await saturate(bench, "pilot", index, phase, PILOT)
                prediction = _predict(bench, pilot)
                measured = await saturate(bench, "saturate", index, phase, rule, prediction)
                if index < self.swept_workloads and measured.valid:
                    await sweep(bench, measured, self.loads, self.sweep_duration_s)

    def _expected_s(self, bench: Bench, step_s: float) -> float:
        total_s, capacity = 0.0, bench.run.server.capacity
        for index, workload in enumerate(bench.run.workloads):
            for mix in workload.phases:
                lifetime_s = step_s * mix.moment(output=1)
                mu = capacity.engines * max(decoding_requests(mix, capacity), 16) / lifetime_s
                total_s += 4 + lifetime_s + max(PILOT.lifetimes * lifetime_s, PILOT.window_s)
                total_s += self.duration_s or min(4 + max(4 * lifetime_s, 15), USUAL_LIMIT_S)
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
