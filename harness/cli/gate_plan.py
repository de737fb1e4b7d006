"""The sessions of a policy's stages, checked before the first of them begins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from analysis.decide.slo_rate import lengths
from analysis.decide.terms import (
    GATE,
    SIDES,
    BaselineStage,
    CompareStage,
    Floors,
    ProbeStage,
    StageTerms,
    read_gate,
)
from analysis.gate_findings import Judge
from analysis.run.schema import Capacity
from harness.cli import recording
from harness.cli.experiments import run_session
from harness.cli.options import Given
from harness.cli.policy_file import PolicyFile
from harness.cli.soaking import soak_session
from harness.experiments import probe
from harness.experiments.bench import Bench
from harness.experiments.saturate import rough_pace
from harness.experiments.session import Experiment, Session
from harness.experiments.single import Saturation
from workloads import tables
from workloads.errors import InputError
from workloads.model import Workload
from workloads.presets import RESTORE

# By stage, and then by the subfolder of each server.
Live = dict[str, dict[str, list[Session]]]


def checked(file: PolicyFile, folder: Path, given: Given) -> Live:
    """Refuse if anything would go wrong; or for --dry-run, show the plan and leave."""
    names = [each.name for each in file.policy.stages]
    if unknown := [name for name in given["only"] or () if name not in names]:
        raise InputError(f"There is no stage {unknown[0]!r}. Choose from {', '.join(names)}.")
    done = read_gate(folder).finished if given["resume"] and (folder / GATE).exists() else []
    live: Live = {}
    planned: dict[str, Session] = {}
    problems: list[str] = []
    for terms in file.policy.stages:
        if terms.name in done or terms.name not in (given["only"] or names):
            continue
        with tables.within(f"stage {terms.name}"):
            live[terms.name] = _sessions(file, terms, folder / terms.name)
        problems += [f"In stage {terms.name}: {each}" for each in _problems(file, terms)]
        for session in (each for own in live[terms.name].values() for each in own):
            if isinstance(terms, BaselineStage):
                trials = len(terms.slo_floors) + terms.floors.slo_search * bool(file.policy.slos)
                timed = _WithTrials(session.experiment, trials, terms.floors)
                session = replace(session, experiment=timed)
            planned[str(session.folder.relative_to(folder))] = session
    recording.check(planned, given, problems)
    return live


def _sessions(file: PolicyFile, terms: StageTerms, folder: Path) -> dict[str, list[Session]]:
    servers = file.how[terms.name].servers
    match terms:
        case ProbeStage():
            return {}
        case BaselineStage():
            session = run_session(servers[""] | {"out": folder / "saturated"}, file.beside)
            assert isinstance(session.experiment, Saturation)
            return {
                "": [replace(session, experiment=replace(session.experiment, each_engine=True))]
            }
        case CompareStage():
            # A restore sets its own number of requests.
            counted = terms.work.workload.name != RESTORE
            loads = [
                {"concurrency": n, "requests": terms.gains.requests_at(n) if counted else None}
                for n in terms.gains.concurrency
            ]
            return {
                side: [
                    run_session(
                        own
                        | load
                        | {
                            "out": folder / side / f"{load['concurrency']}-at-once",
                            "time_every_token": True,
                        },
                        file.beside,
                    )
                    for load in loads
                ]
                for side, own in servers.items()
            }
    return {"": [soak_session(servers[""] | {"out": folder}, file.beside)[0]]}


def _problems(file: PolicyFile, terms: StageTerms) -> list[str]:
    how = file.how[terms.name]
    if isinstance(terms, ProbeStage):
        return probe.problems(how.gpus, how.readings, terms.card, terms.expected.count)
    if not isinstance(terms, CompareStage) or SIDES[0] in how.servers:
        return []
    if not how.baseline_folder:
        return ["Give baseline, a server; or baseline_folder, its recorded runs."]
    try:
        levels = Judge(file.policy, None).side(terms, how.baseline_folder, SIDES[0])
    except InputError as error:
        return [f"{how.baseline_folder} cannot be used. {error}"]
    seed = terms.work.settings.seed
    reasons = (
        each.distrust or f"Its seed is not the policy's, {seed}." * (each.run.settings.seed != seed)
        for each in levels
    )
    return [f"{how.baseline_folder} cannot be used. {why}" for why in reasons if why][:1]


@dataclass(frozen=True)
class _WithTrials:
    """A saturation, timed with the rates that may be tried after it."""

    saturation: Experiment
    trials: int
    floors: Floors

    async def __call__(self, bench: Bench) -> None:
        await self.saturation(bench)

    def expected_s(self, workloads: Sequence[Workload], capacity: Capacity, step_s: float) -> float:
        lifetime_s, mu = rough_pace(workloads[0].blended(), capacity, step_s)
        each_s = lengths(0.8 * mu, lifetime_s, self.floors)[0] / (0.8 * mu) + lifetime_s
        return self.saturation.expected_s(workloads, capacity, step_s) + self.trials * each_s
