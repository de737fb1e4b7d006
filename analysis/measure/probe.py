"""Rates, links and slowdowns from a probe's raw record."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from analysis.measure.gpus import HEAT_AND_BRAKES, SLOWDOWNS
from analysis.measure.interval import Estimate, sectioned
from analysis.run.probe import Probe, Reading, Task, Timed

HOST_COPIES: tuple[Task, ...] = ("to_gpu", "from_gpu")

Key = TypeVar("Key")


def rate(timed: Timed) -> Estimate:
    """In TFLOPS for the matrix, and otherwise in GB/s."""
    work, seconds = timed.work / (1e12 if timed.task == "matrix" else 1e9), timed.seconds
    return sectioned(
        lambda part: work / statistics.fmean(seconds[part]), len(seconds), sum(seconds)
    )


def timing(timings: Iterable[Timed], task: Task, to: str = "") -> Timed | None:
    return next((each for each in timings if (each.task, each.to) == (task, to)), None)


def routes(probe: Probe, task: Task) -> list[tuple[Reading, Reading | None, Timed | None]]:
    """Every timing of a task that there should be: whose, to which peer, and what there is."""
    if task != "peer":
        return [(each, None, timing(each.timings, task)) for each in probe.gpus]
    return [
        (each, peer, timing(each.timings, task, peer.gpu.uuid))
        for each in probe.gpus
        for peer in probe.gpus
        if peer is not each
    ]


def against_siblings(rates: Mapping[Key, Estimate]) -> dict[Key, Estimate]:
    """Each over the median of the others. Empty if there are none."""

    def share(key: Key) -> Estimate:
        def median(of: Callable[[Estimate], float]) -> float:
            return statistics.median(of(each) for other, each in rates.items() if other != key)

        return Estimate(
            rates[key].value / median(lambda each: each.value),
            rates[key].low / median(lambda each: each.high),
            rates[key].high / median(lambda each: each.low),
        )

    return {key: share(key) for key in rates if len(rates) > 1}


def pcie_link(reading: Reading) -> tuple[int, int] | None:
    """The generation and width that held for most of the host copies. An idle link slows down."""
    links = [
        (each.pcie_generation, each.pcie_width)
        for each in reading.samples
        if each.task in HOST_COPIES and each.pcie_generation and each.pcie_width
    ]
    return statistics.median_low(links) if links else None


def slowdown(reading: Reading) -> tuple[float, list[str]] | None:
    """For what share of the matrix products heat or the power supply slowed a GPU, and which."""
    faults = {bit: name for bit, name in SLOWDOWNS.items() if bit & HEAT_AND_BRAKES}
    seen = [
        each.throttle_reasons & sum(faults)
        for each in reading.samples
        if each.task == "matrix" and each.throttle_reasons is not None
    ]
    if not seen:
        return None
    causes = [name for bit, name in faults.items() if any(bit & each for each in seen)]
    return statistics.fmean(map(bool, seen)), causes


def disturbance(reading: Reading) -> str:
    """Why a GPU's timings may not be its own."""
    counts = [each.processes for each in reading.samples if each.processes is not None]
    if not counts:
        return "NVML did not say whether another process was using it"
    return "another process used it meanwhile; probe when it is idle" * (max(counts) > 1)
