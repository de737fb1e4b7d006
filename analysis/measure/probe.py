"""Rates, links, clocks and slowdowns from a probe's raw record."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from analysis.measure.gpus import HEAT_AND_BRAKES, SLOWDOWNS
from analysis.measure.interval import Estimate, sectioned
from analysis.run.probe import MAX_GPUS, Probe, Reading, Sample, Task, Timed

HOST_COPIES: tuple[Task, ...] = ("to_gpu", "from_gpu")
PRODUCTS: tuple[Task, ...] = ("matrix", "stress")
SHARED = "another process used it meanwhile; probe when it is idle"
# A GPU that draws this much of its limit is held back by it, whatever it reports at that instant.
_NEAR_POWER_LIMIT = 0.9


@dataclass(frozen=True, eq=False)
class Route:
    """A timing that there should be, on one GPU or from one to another."""

    sender: Reading
    receiver: Reading | None
    timed: Timed | None

    @property
    def ends(self) -> tuple[Reading, ...]:
        return (self.sender, self.receiver) if self.receiver else (self.sender,)

    @property
    def at_fault(self) -> Reading:
        """The end that a missing timing is put down to."""
        return next((end for end in self.ends if end.untimed), self.sender)

    @property
    def why_untimed(self) -> str:
        return self.at_fault.untimed or "it was not timed"


@functools.lru_cache(maxsize=MAX_GPUS**2)
def rate(timed: Timed) -> Estimate:
    """In TFLOPS for matrix products, and otherwise in GB/s."""
    work, seconds = timed.work / (1e12 if timed.task in PRODUCTS else 1e9), timed.seconds
    return sectioned(
        lambda part: work / statistics.fmean(seconds[part]), len(seconds), sum(seconds)
    )


def timing(timings: Iterable[Timed], task: Task, to: str = "") -> Timed | None:
    return next((timed for timed in timings if (timed.task, timed.to) == (task, to)), None)


def routes(probe: Probe, task: Task) -> list[Route]:
    if task != "peer":
        return [Route(reading, None, timing(reading.timings, task)) for reading in probe.gpus]
    return [
        Route(sender, receiver, timing(sender.timings, task, receiver.gpu.uuid))
        for sender in probe.gpus
        for receiver in probe.gpus
        if receiver is not sender
    ]


def against_siblings[Key](rates: Mapping[Key, Estimate]) -> dict[Key, Estimate]:
    """Each over the median of the others. Empty if there are none."""

    def others(key: Key) -> Estimate:
        def median(of: Callable[[Estimate], float]) -> float:
            return statistics.median(of(seen) for other, seen in rates.items() if other != key)

        return Estimate(
            median(lambda seen: seen.value),
            median(lambda seen: seen.low),
            median(lambda seen: seen.high),
        )

    return {key: _ratio(rates[key], others(key)) for key in rates if len(rates) > 1}


def share_under_stress(reading: Reading) -> Estimate | None:
    """Its arithmetic speed while every GPU was loaded, over its speed alone."""
    alone, together = (timing(reading.timings, task) for task in PRODUCTS)
    return _ratio(rate(together), rate(alone)) if alone and together else None


def _ratio(part: Estimate, whole: Estimate) -> Estimate:
    return Estimate(part.value / whole.value, part.low / whole.high, part.high / whole.low)


def pcie_link(reading: Reading) -> tuple[int, int] | None:
    """The generation and width that held for most of the host copies. An idle link slows down."""
    links = [
        (sample.pcie_generation, sample.pcie_width)
        for sample in reading.samples
        if sample.task in HOST_COPIES and sample.pcie_generation and sample.pcie_width
    ]
    return statistics.median_low(links) if links else None


def slowdown(reading: Reading) -> tuple[float, list[str]] | None:
    """For what share of the matrix products heat or the power supply slowed a GPU, and which.

    It is that of the worse load: alone, or with every GPU at once.
    """
    loads = [
        [
            sample.throttle_reasons & HEAT_AND_BRAKES
            for sample in reading.samples
            if sample.task == task and sample.throttle_reasons is not None
        ]
        for task in PRODUCTS
    ]
    if not any(loads):
        return None
    seen = {reasons for load in loads for reasons in load}
    causes = [name for bit, name in SLOWDOWNS.items() if any(bit & reasons for reasons in seen)]
    return max(statistics.fmean(map(bool, load)) for load in loads if load), causes


def unrestrained_clock_mhz(reading: Reading) -> float | None:
    """The highest SM clock that a GPU reached with neither power nor heat holding it back.

    None if they may always have done so.
    """
    near_limit_w = _NEAR_POWER_LIMIT * (reading.health.power_limit_w or float("inf"))

    def restrained(sample: Sample) -> bool:
        if sample.throttle_reasons is None or sample.throttle_reasons & sum(SLOWDOWNS):
            return True
        return (sample.power_w or 0) >= near_limit_w

    def unrestrained_mhz(task: Task) -> float | None:
        samples = [sample for sample in reading.samples if sample.task == task]
        if any(map(restrained, samples)):
            return None
        return highest(sample.sm_clock_mhz for sample in samples)

    if clock_mhz := unrestrained_mhz("matrix"):
        return clock_mhz
    # A copy need not raise the clock all the way, but a lock would hold it down in every task.
    if unrestrained_mhz("memory"):
        return highest(sample.sm_clock_mhz for sample in reading.samples)
    return None


def highest(readings: Iterable[float | None]) -> float | None:
    return max(filter(None, readings), default=None)


def busiest(reading: Reading) -> int | None:
    """The most processes seen on a GPU at once, including the probe's own."""
    counts = [sample.processes for sample in reading.samples if sample.processes is not None]
    return max(counts, default=None)


def disturbance(reading: Reading) -> str:
    """Why a GPU's timings may not be its own."""
    if (processes := busiest(reading)) is None:
        return "NVML did not say whether another process was using it"
    return SHARED if processes > 1 else ""
