"""`kvgauge plan --url`: record the live stages, and add what they showed to the plan."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis.decide.plan import Plan
from analysis.decide.trial import BRACKET
from analysis.findings import analyse
from analysis.report.attempts import attempts_table
from analysis.report.plan import plan_headline, plan_record, plan_tables, plural
from analysis.report.summary import summary
from analysis.report.wording import Headline, number
from analysis.run.reader import load_run
from analysis.run.schema import MANIFEST
from harness.cli import recording, settings
from harness.cli.conclusion import conclude
from harness.cli.kinds import OF_THE_MODEL
from harness.cli.planning import NO_QUESTION, Planner, report
from harness.cli.sources import check_times, refuse_unused, source
from harness.experiments.profiles import reference_in
from harness.experiments.session import conduct
from harness.experiments.trials import LivePlan
from workloads.errors import InputError

_LIVE = "live"


def try_live(planner: Planner, out: Path) -> int:
    given, estimated = planner.given, bool(planner.options)
    refuse_unused(given, ["replicas", "prefix_caching"], "a plan that has no --url")
    if not estimated:
        refuse_unused(
            given, [*OF_THE_MODEL, "max_model_len"], "--gpu, since the server has its own"
        )
    if given["verify"] and not planner.slos:
        raise InputError("--verify needs an SLO to check. Add one, as in --slo 'ttft_p99<2s'.")
    if not (given["rate"] or planner.slos):
        raise InputError(NO_QUESTION)
    chosen = source(given["workload"], given)
    if not given["arrivals"]:
        check_times(chosen)
    reference = reference_in((given["profile"] or [None])[0])
    experiment = LivePlan(planner, reference, estimated, given["verify"], given["duration"])
    server = {name: given[name] for name in given.keys() - set(settings.LAUNCH_OPTIONS)}
    server |= {"out": out / _LIVE, "model": None if estimated else given["model"]}
    session = settings.session("plan", server, [chosen], experiment)
    recording.run_until_stopped(conduct(session), session.folder / MANIFEST)
    if not experiment.made:
        return conclude(out / _LIVE, None, given["as_json"])
    (plan,), found = experiment.made, analyse(load_run(out / _LIVE))
    record, seen = plan_record(plan, planner.refused), summary(found)
    record["warnings"] += seen["warnings"]
    record["virtual"] |= seen["virtual"]
    result, tables = plan_headline(plan), plan_tables(plan, planner.refused)
    live = {key: seen[key] for key in ("stages", "rate_met", "rate_missed")}
    if live["stages"] or not found.valid:
        result = _judged(plan, result, live, found.run.server.capacity.engines, valid=found.valid)
        record |= {"live": live, "verdict": result.outcome, "valid": found.valid}
        tables.append(attempts_table(found))
    return report(plan, result, tables, record, out, given)


def _judged(
    plan: Plan, planned: Headline, live: dict[str, Any], engines: int, *, valid: bool
) -> Headline:
    met, missed = live["rate_met"], live["rate_missed"]
    points = [f"Predicted: {planned.sentence}", *planned.points]
    if not valid or not (met or missed):
        sentence = "The live stages cannot be relied on. The warnings say why, and what to do."
        return Headline("inconclusive", sentence, points)
    if plan.rate:
        tried = f"{plural(engines, 'engine')} at {number(met or missed, 3)} requests a second"
        if not met:
            return Headline("fail", f"The plan does not hold: {tried} missed it.", points)
        return replace(planned, outcome="pass", points=[f"Live, {tried} met it.", *planned.points])
    if not met:
        return Headline("fail", f"No rate tried met the SLOs, down to {number(missed, 3)}.", points)
    sentence = f"This server meets the SLOs at {number(met, 3)} requests a second"
    sentence += f", and not at {number(missed, 3)}." if missed else "."
    if missed and missed > met * BRACKET:
        points.append("The search ran out of stages, so the highest rate may lie between those.")
    return Headline("pass", sentence, points)
