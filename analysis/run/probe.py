"""A probe: what NVML says of each GPU, and how long torch took over fixed work on it."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from analysis.run.manifest import check_version
from analysis.run.schema import Gpu
from workloads.errors import InputError

PROBE = "probe.json"
PROBE_VERSION = 2
SIMULATED = "simulated"
NVSWITCH = "NVSwitch"
MAX_GPUS = 64
REPEATS = 16
_MAX_BYTES = 16 << 20

# "stress" is the matrix products again, for longer and on every GPU at once.
Task = Literal["memory", "matrix", "to_gpu", "from_gpu", "peer", "all_reduce", "stress"]
Fabric = Literal["ready", "not started", "in progress", "failed", "degraded"]
Origin = Literal["nvml", "recorded", "simulated"]
Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=1e-9, le=1e6)]


class Timed(Struct, frozen=True, kw_only=True):
    task: Task
    # In each repeat: operations for matrix products, and otherwise bytes. A copy within one memory
    # counts what it reads and what it writes; a copy over a link counts what crosses it; and an
    # all-reduce over n GPUs counts 2(n − 1)/n of its buffer, as bus bandwidth does.
    work: Annotated[float, Meta(ge=1, le=1e21)]
    seconds: Annotated[tuple[Seconds, ...], Meta(min_length=REPEATS)]
    # Whether the copy equalled its source, or the product the CPU's.
    correct: bool = True
    # For a peer copy: the receiver's UUID, and whether the bytes can avoid the host's memory.
    to: str = ""
    direct: bool = False


class MemoryTest(Struct, frozen=True, kw_only=True):
    tested_bytes: Count
    # Reads of 8 bytes that differed from what was written.
    wrong_words: Count


class AllReduce(Struct, frozen=True, kw_only=True):
    timed: Timed | None = None
    # Whether the GPUs can leave the sums to NVSwitch (NVLink SHARP).
    multicast: bool = False
    # The environment variables that were set and may hold NCCL back.
    limited_by: tuple[str, ...] = ()
    # Why there is no timing, and whether that is for want of room in /dev/shm.
    untimed: str = ""
    lacked_shm: bool = False


class Faults(Struct, frozen=True, kw_only=True):
    """What went wrong while the probe ran. None for what this machine would not show."""

    pcie_replays: Count | None = None
    nvlink_crc_errors: Count | None = None
    nvlink_recoveries: Count | None = None
    xids: tuple[Count, ...] | None = None
    # As far back as the kernel's log goes.
    logged_xids: tuple[Count, ...] | None = None


class Health(Struct, frozen=True, kw_only=True):
    """Read after the load, so as to count what it provoked. None for what NVML would not give."""

    ecc: bool | None = None
    corrected_errors: Count | None = None
    uncorrected_errors: Count | None = None
    remapped_rows: Count | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    # The best that the GPU itself can do, whatever its slot.
    best_pcie_generation: Annotated[int, Meta(ge=0, le=99)] | None = None
    nvlinks: Count | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    # On now, or from the next reset.
    mig: bool | None = None
    # False once the GPU has dropped off the bus, when every other field is None.
    answering: bool = True
    # The part of corrected_errors that was not in the DRAM.
    corrected_sram_errors: Count | None = None
    sram_threshold_exceeded: bool | None = None
    inforom_valid: bool | None = None
    # An nvmlDeviceGpuRecoveryAction_t, in which 0 is none.
    recovery_action: Count | None = None
    fabric: Fabric | None = None
    # For each NVLink that is up: NVSWITCH, or the bus id of the GPU at its other end.
    nvlink_ends: tuple[str, ...] | None = None
    max_sm_clock_mhz: float | None = None
    max_memory_clock_mhz: float | None = None


class Sample(Struct, frozen=True, kw_only=True):
    """NVML's view of a GPU while a task was being timed on it."""

    task: Task
    pcie_generation: Count | None = None
    pcie_width: Count | None = None
    throttle_reasons: Count | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    # Including the probe's own.
    processes: Count | None = None


class Reading(Struct, frozen=True, kw_only=True):
    gpu: Gpu
    index: Count
    serial: str | None = None
    vbios: str | None = None
    bus_id: str | None = None
    health: Health = Health()
    samples: tuple[Sample, ...] = ()
    faults: Faults = Faults()
    timings: tuple[Timed, ...] = ()
    # Whether the host copies are known to have run on the GPU's own NUMA node.
    numa_bound: bool = False
    memory_test: MemoryTest | None = None
    # Why some timings are missing.
    untimed: str = ""


class Probe(Struct, frozen=True, kw_only=True):
    probe_version: int = PROBE_VERSION
    command: tuple[str, ...]
    started: str
    versions: dict[str, str]
    origin: Origin
    gpus: Annotated[tuple[Reading, ...], Meta(max_length=MAX_GPUS)]
    all_reduce: AllReduce = AllReduce()
    # GPUs that NVML counts but cannot open: since they do not answer, or are not this user's.
    lost: Count = 0
    denied: Count = 0
    # A rehearsal's timings. They are kept apart so that none can be taken for a GPU's.
    cpu_timings: tuple[Timed, ...] = ()
    cpu_untimed: str = ""

    def __post_init__(self) -> None:
        uuids = [reading.gpu.uuid for reading in self.gpus]
        if not uuids or len(set(uuids)) < len(uuids):
            raise ValueError("it must list each GPU once, and at least one")
        gpus_timed = self.all_reduce.timed or any(reading.timings for reading in self.gpus)
        if gpus_timed if self.stand_in else self.cpu_timings:
            raise ValueError("it mixes a rehearsal with real timings")

    @property
    def stand_in(self) -> str:
        """What is not real, if anything."""
        if self.origin == "nvml":
            return ""
        source = "simulated" if self.origin == SIMULATED else "replayed from a recording"
        return f"Rehearsal: the GPU readings are {source}, and torch ran on the CPU, not a GPU."


def read_probe(path: Path) -> Probe:
    """From its file, or from the folder that has one."""
    path = path / PROBE if path.is_dir() else path
    return read_kept(path, Probe, ("probe_version", PROBE_VERSION))


def read_kept[Kept](path: Path, kind: type[Kept], version: tuple[str, int] | None = None) -> Kept:
    """A JSON file of a probe or a GPU check. `version` is its key, and the newest that is known."""
    try:
        with path.open("rb") as file:
            if len(text := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        if version:
            check_version(path, text.decode("utf-8-sig"), *version)
        return msgspec.json.decode(text.decode("utf-8-sig"), type=kind)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Name what `kvgauge probe` wrote."
        ) from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a usable record of a probe ({error}). Restore a copy, or run "
            "`kvgauge probe` again."
        ) from None
