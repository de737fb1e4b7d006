"""A soak's folder: a manifest, a line for each lap, and the whole runs of a few laps."""

from pathlib import Path

import msgspec
from msgspec import Struct

from analysis.run.manifest import check_version, whole_lines
from analysis.run.schema import Load, Run
from workloads.errors import InputError

SOAK, LAPS = "soak.json", "laps.jsonl"
SOAK_VERSION = 1
MAX_LAPS = 10_000

# A GPU's lifetime counts of corrected and uncorrected errors. None is unknown.
Errors = tuple[int | None, int | None]


class GpuLap(Struct, frozen=True, kw_only=True):
    uuid: str
    # How often its throttling was read, and how often that showed heat or a hardware brake.
    samples: int = 0
    throttled: int = 0
    power_w: float | None = None
    hottest_c: float | None = None
    errors: Errors = (None, None)


class Lap(Struct, frozen=True, kw_only=True):
    """A stretch of load, and then a rest. Every lap sends the same lengths at the same times."""

    ended: str
    seconds: float = 0.0
    requests: int = 0
    failed: int = 0
    tokens_per_s: float | None = None
    ttft_p99_s: float | None = None
    tpot_p99_s: float | None = None
    # For each engine, before the load and after it: KV use, and the tokens that it has generated.
    kv_before: tuple[float, ...] = ()
    kv_at_rest: tuple[float, ...] = ()
    tokens_before: tuple[float, ...] = ()
    tokens_after: tuple[float, ...] = ()
    gpus: tuple[GpuLap, ...] = ()
    # The server died, hung or restarted.
    outage: bool = False
    # It is the first since the soak was resumed.
    resumed: bool = False
    # Why its speed and latency count for nothing, if that is so.
    doubt: str = ""


class Soak(Struct, kw_only=True):
    soak_version: int = SOAK_VERSION
    # The server, the GPUs and the workload, as the first lap found them. It has no stages.
    run: Run
    load: Load
    # Whether the user chose the load, or it was fitted to the server.
    chosen: bool
    duration_s: float
    # For each of the run's GPUs, before any load.
    errors: tuple[Errors, ...] = ()


def read_soak(folder: Path) -> tuple[Soak, list[Lap]]:
    try:
        text = (folder / SOAK).read_bytes()
        check_version(folder, text, "soak_version", SOAK_VERSION)
        laps = msgspec.json.Decoder(Lap).decode_lines(whole_lines((folder / LAPS).read_bytes()))
        return msgspec.json.decode(text, type=Soak), laps
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"The soak in {folder} is damaged ({error}). Restore a copy.") from None


def append_lap(folder: Path, lap: Lap) -> None:
    with (folder / LAPS).open("ab") as file:
        file.truncate(len(whole_lines((folder / LAPS).read_bytes())))
        file.write(msgspec.json.encode(lap) + b"\n")
