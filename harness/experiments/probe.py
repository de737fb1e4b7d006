"""Record what a node's GPUs are and how fast they run, or rehearse doing so."""

import os
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path

from msgspec.structs import replace

from analysis.run.manifest import save_json
from analysis.run.probe import PROBE, SIMULATED, Health, Probe, Reading, Sample, Task, read_probe
from analysis.run.schema import Gpu
from analysis.theory.boards import BOARDS
from analysis.theory.catalogue import Card
from harness.experiments import provenance
from harness.experiments.probe_process import Outcome, run_torch
from harness.telemetry import cuda_order, inventory, nvml
from harness.telemetry.gpus import named_gpus
from workloads.errors import InputError

_NO_TORCH = "torch is not installed beside kvgauge; install the torch extra"
_SIMULATED_DRIVER = "580.0.0"
_SIMULATED_TASKS: tuple[Task, ...] = ("memory", "matrix", "to_gpu", "from_gpu")


def probe_node(
    folder: Path,
    command: tuple[str, ...],
    gpus: str | None,
    readings: str | Path | None,
    card: Card | None = None,
    count: int | None = None,
) -> None:
    """`readings` is None for this machine's GPUs, SIMULATED for `count` of `card`, or a probe."""
    probe = replace(_untimed(gpus, readings, card, count), command=command)
    if probe.stand_in:
        done = run_torch([], "Timing the CPU") if _has_torch() else Outcome(failure=_NO_TORCH)
        probe = replace(probe, cpu_timings=tuple(done.timings[""]), cpu_untimed=done.failure)
    else:
        measured = _measured(probe.gpus)
        # After the load, under which a GPU may drop off the bus.
        lost, denied = (0, 0) if gpus else inventory.unopened()
        probe = replace(probe, gpus=measured, lost=lost, denied=denied)
    save_json(folder / PROBE, probe)


def problems(
    gpus: str | None,
    readings: str | Path | None,
    card: Card | None = None,
    count: int | None = None,
) -> list[str]:
    """What would stop probe_node, or leave it without timings. Bad hardware is for it to find."""
    try:
        probe = _untimed(gpus, readings, card, count)
    except InputError as error:
        return [str(error)]
    if not _has_torch():
        return [f"Nothing can be timed: {_NO_TORCH}."]
    if probe.stand_in:
        return []
    if (version := probe.versions.get("torch", "")).endswith("+cpu"):
        return [f"Nothing can be timed: torch {version} is a CPU build. Install one for CUDA."]
    obstacles = _obstacles([each.gpu for each in probe.gpus])
    return [f"{uuid} cannot be timed: {why}." for uuid, why in obstacles.items()]


def _untimed(
    gpus: str | None, readings: str | Path | None, card: Card | None, count: int | None
) -> Probe:
    if gpus and readings:
        raise InputError("--gpus names real GPUs, and a rehearsal uses none. Leave one out.")
    torch = {each.name: each.version for each in metadata.distributions(name="torch")}
    started, versions = provenance.now(), provenance.versions() | torch
    if readings is None:
        found = _local(gpus, count)
        return Probe(command=(), started=started, versions=versions, origin="nvml", gpus=found)
    if readings == SIMULATED:
        found = tuple(_simulated(card, index) for index in range(count or 1))
        return Probe(command=(), started=started, versions=versions, origin="simulated", gpus=found)
    earlier = read_probe(Path(readings))
    return replace(
        earlier,
        started=started,
        versions=versions,
        origin="simulated" if earlier.origin == SIMULATED else "recorded",
        gpus=tuple(replace(each, timings=()) for each in earlier.gpus),
    )


def _local(names: str | None, count: int | None) -> tuple[Reading, ...]:
    cure = "Run this on the GPU node, or rehearse with simulated or recorded readings (--readings)."
    try:
        local = nvml.local_gpus()
    except nvml.NoGpu as error:
        raise InputError(f"{error} {cure}") from None
    if not local:
        raise InputError(f"NVML can open no GPU here. {cure}")
    chosen = named_gpus(names) if names else list(local.values())
    if names and len(chosen) != (wanted := count or len(chosen) or 1):
        raise InputError(f"--gpus names {len(chosen)}, but {wanted} are expected. Name them all.")
    return tuple(inventory.identity(index, gpu) for index, gpu in local.items() if gpu in chosen)


def _simulated(card: Card | None, index: int) -> Reading:
    if not card or not (board := BOARDS.get(card.name)):
        raise InputError(f"Simulated readings need a GPU to imitate: one of {', '.join(BOARDS)}.")
    memory_bytes = round(card.memory_gib * 2**30)
    health = Health(
        ecc=board.ecc,
        corrected_errors=0,
        uncorrected_errors=0,
        remapped_rows=0,
        remap_pending=False,
        remap_failed=False,
        best_pcie_generation=board.pcie_generation,
        nvlinks=board.nvlinks,
        power_limit_w=board.power_limit_w,
        default_power_limit_w=board.power_limit_w,
        mig=False,
    )
    samples = tuple(
        Sample(task=task, pcie_generation=board.pcie_generation, pcie_width=16, throttle_reasons=0)
        for task in _SIMULATED_TASKS
    )
    gpu = Gpu(f"GPU-SIMULATED-{index}", f"NVIDIA {board.model}", memory_bytes, _SIMULATED_DRIVER)
    return Reading(gpu=gpu, index=index, serial=SIMULATED, health=health, samples=samples)


def _measured(readings: Sequence[Reading]) -> tuple[Reading, ...]:
    """One GPU at a time, so that none is slowed by a neighbour on its PCIe switch."""
    alone = {}
    for each in readings:
        gpu = each.gpu
        why = _obstacles([gpu]).get(gpu.uuid) if _has_torch() else _NO_TORCH
        alone[gpu] = Outcome(failure=why) if why else run_torch([gpu], f"Timing GPU {each.index}")
    sound = [gpu for gpu, outcome in alone.items() if not outcome.failure]
    peers = run_torch(sound, "Timing copies between GPUs") if len(sound) > 1 else Outcome()

    def completed(each: Reading) -> Reading:
        own, uuid = alone[each.gpu], each.gpu.uuid
        return replace(
            each,
            health=inventory.health(each.gpu),
            samples=(*own.samples[uuid], *peers.samples[uuid]),
            timings=(*own.timings[uuid], *peers.timings[uuid]),
            untimed=own.failure or peers.failure,
        )

    return tuple(map(completed, readings))


def _obstacles(gpus: Sequence[Gpu]) -> dict[str, str]:
    """A GPU that is someone else's is not loaded."""
    masked = "CUDA_VISIBLE_DEVICES" in os.environ
    visible = cuda_order.visible_uuids(os.environ) if masked else [gpu.uuid for gpu in gpus]
    found = {}
    for gpu in gpus:
        if gpu.uuid not in visible:
            found[gpu.uuid] = "CUDA_VISIBLE_DEVICES hides it; widen that, or use --gpus"
        elif inventory.in_use(gpu):
            found[gpu.uuid] = "another process is using it; probe when it is idle"
    return found


def _has_torch() -> bool:
    return util.find_spec("torch") is not None
