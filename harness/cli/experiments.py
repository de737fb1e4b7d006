"""From a verb's options to the session that carries it out."""

from pathlib import Path

from analysis.run.schema import Load
from harness.cli import settings
from harness.cli.options import Given
from harness.cli.sources import arrival_cv, refuse_both, source
from harness.experiments.session import Experiment, Session
from harness.experiments.single import Restoration, Saturation, SingleLoad
from harness.load.process import reserve_sockets
from workloads.errors import InputError
from workloads.presets import PAPER_MIXES
from workloads.restore import Restore
from workloads.traffic import Source, Synthetic

_DEFAULT_DURATION_S = 60.0
_DEFAULT_PRECISION = 0.01


def validation_session(given: Given, folder: Path = Path()) -> Session:
    from harness.experiments.profiles import reference_in
    from harness.experiments.validate import Validation

    sources = [source(name, given, folder) for name in given["workload"] or PAPER_MIXES]
    if any(isinstance(each, Restore) for each in sources):
        raise InputError("A restore has no service rate. Use `kvgauge run -w restore`.")
    experiment = Validation(
        given["precision"] or _DEFAULT_PRECISION,
        given["duration"],
        _numbers(given["loads"], 0.01, 50, "--loads takes multiples of μ", "0.5,0.8,1.3,2"),
        _numbers(given["rates"], 1e-4, 1e5, "--rates takes requests a second", "1,3,5,20"),
        {"first": 1, "all": len(sources), "none": 0}[given["sweep"]],
        given["sweep_duration"],
        given["scaling"],
        reference_in(given["profile"] and folder / given["profile"]),
    )
    return settings.session("validate", given, sources, experiment)


def _numbers(
    text: str | None, low: float, high: float, use: str, example: str
) -> tuple[float, ...]:
    if text is None:
        return ()
    try:
        numbers = sorted({float(word) for word in text.split(",")})
    except ValueError:
        numbers = []
    if not numbers or not all(low <= number <= high for number in numbers):
        raise InputError(f"{use} from {low:g} to {high:,g}, as in {example}.")
    return tuple(numbers)


def run_session(given: Given, folder: Path = Path()) -> Session:
    refuse_both(given, "requests", "duration")
    if given["arrivals"] and not given["rate"]:
        raise InputError("--arrivals goes with --rate.")
    cv = arrival_cv(given)
    if given["replay_speed"] and not given["replay"]:
        raise InputError("--speed goes with --replay.")
    chosen = source(given["workload"], given, folder)
    return settings.session("run", given, [chosen], _run_experiment(given, chosen, cv))


def _run_experiment(given: Given, chosen: Source, cv: float | None) -> Experiment:
    rate, concurrency, replay = given["rate"], given["concurrency"], given["replay"]
    requests, duration_s = given["requests"], given["duration"]
    if isinstance(chosen, Restore):
        if rate or replay or given["saturate"] or requests or duration_s:
            raise InputError("A restore sets its own requests. Give it only --concurrency.")
        return Restoration(concurrency or 1)
    if sum(map(bool, (rate, concurrency, given["saturate"], replay))) != 1:
        raise InputError("Give exactly one of --rate, --concurrency, --saturate and --replay.")
    if given["saturate"]:
        return Saturation(given["precision"] or _DEFAULT_PRECISION, duration_s, requests)
    if replay:
        from workloads.traces.source import Trace

        if not isinstance(chosen, Trace):
            raise InputError(f"{chosen.name} has no times to replay. Give a trace file, or --rate.")
        chosen.need_times("--replay")
        speed = given["replay_speed"] or 1.0
        return SingleLoad(Load(replay_speed=speed, requests=requests, duration_s=duration_s))
    phased = isinstance(chosen, Synthetic) and len(chosen.workload.phases) > 1
    if phased and concurrency and not requests:
        raise InputError(f"{chosen.name}'s phases are shares of its requests. Add --requests.")
    reserve_sockets(min(concurrency or 0, requests or concurrency or 0))
    load = Load(
        rate=rate,
        arrival_cv=1.0 if cv is None else cv,
        concurrency=concurrency,
        requests=requests,
        duration_s=None if requests else duration_s or _DEFAULT_DURATION_S,
    )
    return SingleLoad(load, may_sample=not given["time_every_token"])
