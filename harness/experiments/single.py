"""The experiments of `kvgauge run`: one load, or one saturation."""

from analysis.report.wording import duration
from analysis.run.schema import ClientRow, Load, Stage
from harness.experiments.bench import Bench, Plan
from harness.experiments.progress import say


async def run_load(load: Load, bench: Bench) -> None:
    (workload,) = bench.run.workloads
    sending_s = load.duration_s or (load.requests / load.rate if load.requests and load.rate else 0)
    if sending_s:
        say(f"This will send for about {duration(sending_s)}, then wait for the last answers.")
    else:
        say(f"This will take as long as {load.requests:,} requests do; the time left follows.")

    def time_left(rows: list[ClientRow]) -> Plan:
        elapsed_s, ended = rows[-1].time_s - rows[0].time_s, rows[-1].ok + rows[-1].failed
        if elapsed_s < sending_s:
            return Plan(sending_s - elapsed_s)
        total = load.requests or rows[-1].sent
        return Plan(elapsed_s * (total - ended) / ended if ended else None)

    stage = Stage(purpose="load", load=load, workload=0)
    await bench.run_stage(f"Sending {workload.name}", stage, time_left, workload.phases)


async def run_saturated(duration_s: float | None, requests: int | None, bench: Bench) -> None:
    # These load pandas and scipy, which a plain load does without until it is over.
    from harness.experiments.prepare import find_token_budget, warm_up
    from harness.experiments.saturate import USUAL_LIMIT_S, measurement, saturate

    phases = bench.run.workloads[0].phases
    if duration_s:
        say(f"This will take about {duration(duration_s)}, after a short warm-up.")
    elif not requests:
        limit = duration(len(phases) * USUAL_LIMIT_S)
        say(f"This will take up to {limit}, or longer if requests live for over a minute.")
    await warm_up(bench)
    await find_token_budget(bench)
    for index, phase in enumerate(phases):
        rule = measurement(
            bench.run.settings.precision,
            duration_s and duration_s * phase.share,
            requests and max(1, round(requests * phase.share)),
        )
        await saturate(bench, "saturate", 0, index, rule)
