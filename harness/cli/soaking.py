"""`kvgauge soak`: from its options to a session, and from its folder to a verdict."""

from pathlib import Path

from analysis.decide.endurance import USUAL_S, Endurance, Limits, judge_endurance
from analysis.measure.drift import FEWEST_LAPS
from analysis.report.criteria import criteria_headline, criteria_record, criteria_table
from analysis.report.wording import duration
from analysis.run.soak import MAX_LAPS, SOAK, read_soak
from analysis.run.writer import claimed
from harness.cli import folders, recording, settings
from harness.cli.options import Given
from harness.cli.output import announce
from harness.cli.sources import refuse_both, source
from harness.experiments.interrupts import Interrupts
from harness.experiments.progress import say
from harness.experiments.session import Session
from harness.experiments.soak import Soaking, conduct_soak
from workloads.errors import InputError
from workloads.restore import Restore

_SHORTEST_LAP_S = 0.5


def soak_length_s(given: Given) -> float:
    refuse_both(given, "hours", "duration")
    return float(given["duration"] or 3600 * (given["hours"] or 0) or USUAL_S)


def soak_session(given: Given, beside: Path = Path()) -> tuple[Session, Soaking]:
    refuse_both(given, "concurrency", "rate")
    duration_s, folder = soak_length_s(given), folders.folder("soak", given, SOAK)
    soaking = Soaking(folder, duration_s, given["lap"], given["concurrency"], given["rate"])
    if (
        not FEWEST_LAPS <= duration_s / soaking.each_s <= MAX_LAPS
        or soaking.each_s < _SHORTEST_LAP_S
    ):
        raise InputError(
            f"A soak is {FEWEST_LAPS} to {MAX_LAPS:,} laps of {_SHORTEST_LAP_S:g} s or more. "
            "Change its length or --lap."
        )
    if isinstance(chosen := source(given["workload"], given, beside), Restore):
        raise InputError("A restore cannot be soaked. Choose another workload.")
    of_a_lap = {**given, "out": folder, "saturate": False}
    return settings.session("run", of_a_lap, [chosen], soaking), soaking


def run_soak(given: Given) -> int:
    session, soaking = soak_session(given)
    recording.check({"soak": session}, given)

    async def work() -> None:
        with claimed(soaking.folder, SOAK, resume=given["resume"]), Interrupts() as interrupts:
            say(f"Soaking for {duration(soaking.duration_s)}, recording in {soaking.folder}")
            if not await conduct_soak(session, soaking, interrupts):
                say(f"To go on: kvgauge soak --resume {soaking.folder}")

    recording.run_until_stopped(work(), soaking.folder / SOAK)
    return conclude_soak(soaking.folder, soaking.folder, given["as_json"])


def conclude_soak(folder: Path, report_in: Path, as_json: bool) -> int:
    from analysis.report.page import write_single
    from analysis.report.soak import soak_plots, soak_record, soak_tables
    from analysis.report.write import subtitle

    found = Endurance(*read_soak(folder))
    run = found.soak.run
    criteria = judge_endurance(found, Limits(sensors=bool(run.gpus)), found.soak.duration_s)
    record = criteria_record(criteria) | soak_record(found)
    if not run.gpus:
        record["warnings"].append(f"Heat and memory errors were not watched: {run.no_gpu_reason}")
    result, tables = criteria_headline(criteria, ""), [criteria_table(criteria)]
    page = {"title": "vLLM soak", "subtitle": subtitle([run], run.started), "headline": result}
    write_single(
        report_in, page, tables, soak_plots(found), soak_tables(found), run.command, record
    )
    return announce(result, tables, record | {"folder": str(folder)}, as_json, with_points=True)
