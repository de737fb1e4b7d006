"""What is wrong with a server, the costliest first; and what max_num_seqs should be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from analysis.decide.case import LEAST_COST, Case, Finding, Kind
from analysis.decide.faults import DETECTORS, slots_for
from analysis.run.reader import StageData

# What each can bring about. An effect never ranks above its cause, whose cure may be its own.
_EFFECTS: dict[Kind, set[Kind]] = {
    "throttling": {"uneven_engines", "growing_queue", "tail"},
    "front_end": {"idle_gpu", "growing_queue", "tail"},
    "kv_leak": {"growing_queue", "eviction", "tail"},
    "uneven_engines": {"growing_queue", "tail"},
    "idle_gpu": {"growing_queue", "tail"},
    "block_rounding": {"growing_queue", "eviction", "tail"},
    "growing_queue": {"head_of_line", "tail"},
    "head_of_line": {"tail"},
}
# Preemptions for each request.
_TOO_MANY = 0.05


@dataclass(frozen=True)
class Diagnosis:
    case: Case

    @property
    def where(self) -> str:
        run, stage = self.case.data.run, self.case.data.stage
        if stage.workload is None:
            return ""
        load = stage.load
        shape = f" at {load.rate:.3g} req/s" if load.rate else ", saturated" * bool(load.backlog)
        return run.name_of(stage) + shape

    @cached_property
    def findings(self) -> list[Finding]:
        seen = (each for detect in DETECTORS for each in detect(self.case))
        left, ranked = sorted((f for f in seen if f.cost >= LEAST_COST), key=lambda f: -f.cost), []

        def take(finding: Finding) -> None:
            left.remove(finding)
            while cause := next(
                (c for c in left if finding.kind in _EFFECTS.get(c.kind, ())), None
            ):
                take(cause)
            ranked.append(finding)

        while left:
            take(left[0])
        # A tail's own cure is for when nothing else explains it.
        cause = next((each for each in ranked if "tail" in _EFFECTS.get(each.kind, ())), None)
        follows = "It may follow from a finding above. Mend that first."
        return [replace(f, cure=follows) if f.kind == "tail" and cause else f for f in ranked]

    @property
    def advice(self) -> str:
        """On max_num_seqs."""
        counters, busy = self.case.counters, self.case.busy
        if len(busy) < 5 or not busy.kv_usage.mean() > 0:
            return "There has been too little load to advise on max_num_seqs."
        fitting = slots_for(busy.running.mean(), busy.kv_usage.mean())
        if (ceiling := counters.ceiling) and fitting > 1.1 * ceiling:
            why = "requests wait while the cache has room"
            return f"Raise max_num_seqs from {ceiling:,}, up to about {fitting:,}: {why}."
        if (counters.per_request("preemptions") or 0) > _TOO_MANY:
            return f"Lower max_num_seqs to about {fitting:,}: more than that get preempted."
        return "Leave max_num_seqs as it is."


def diagnose(stages: Sequence[StageData]) -> list[Diagnosis]:
    """A sweep overloads on purpose, and the other stages only prepare."""
    wanted = ("load", "saturate", "watch")
    return [
        Diagnosis(Case(d)) for d in stages if d.stage.purpose in wanted and not d.stage.superseded
    ]
