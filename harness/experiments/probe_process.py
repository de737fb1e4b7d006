"""Run probe_torch.py apart, where a hung or broken GPU cannot take kvgauge with it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec

from analysis.report.wording import duration
from analysis.run.manifest import whole_lines
from analysis.run.probe import Sample, Task, Timed
from analysis.run.schema import Gpu
from harness.experiments.progress import activity
from harness.telemetry import inventory

# Sets the program's lines apart from whatever a library prints.
MARK = "kvgauge-probe "
_SAMPLE_EVERY_S = 0.1
# Importing torch from a cold network file system can take minutes.
_SILENCE_LIMIT_S = 300
_EXIT_LIMIT_S = 10


class Event(msgspec.Struct, frozen=True):
    # Empty for the CPU.
    uuid: str
    # What is being timed from now until the next event.
    timing: Task | None = None
    timed: Timed | None = None


@dataclass
class Outcome:
    """By UUID. What was timed before a failure is kept."""

    timings: dict[str, list[Timed]] = field(default_factory=lambda: defaultdict(list))
    samples: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    failure: str = ""


def run_torch(gpus: Sequence[Gpu], label: str) -> Outcome:
    """On one GPU, between several, or with none on the CPU."""
    by_uuid, outcome = {gpu.uuid: gpu for gpu in gpus}, Outcome()
    with tempfile.TemporaryDirectory() as scratch, activity(label) as show:
        out, err = Path(scratch, "out"), Path(scratch, "err")
        with out.open("wb") as stdout, err.open("wb") as stderr:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "harness.experiments.probe_torch", *by_uuid],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(by_uuid)},
                stdin=subprocess.PIPE,  # It ends when this closes, even if we are killed.
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            with out.open("rb") as lines:
                last, heard, sample, ended = Event(""), time.monotonic(), None, False
                while not ended and time.monotonic() - heard < _SILENCE_LIMIT_S:
                    ended = child.poll() is not None
                    events = _new_events(lines)
                    if sample and not events:  # So the load lasted all through the sample.
                        outcome.samples[last.uuid].append(sample)
                    for last in events:
                        heard = time.monotonic()
                        if last.timed:
                            outcome.timings[last.uuid].append(last.timed)
                    show(None, (last.timing or "").replace("_", " "))
                    time.sleep(_SAMPLE_EVERY_S)
                    gpu = by_uuid.get(last.uuid)
                    sample = inventory.under_load(gpu, last.timing) if gpu and last.timing else None
        finally:
            _end(child)
        if not ended:
            outcome.failure = f"torch made no progress for {duration(_SILENCE_LIMIT_S)}"
        elif child.returncode:
            outcome.failure = f"torch stopped ({_cause(err) or f'status {child.returncode}'})"
    return outcome


def _new_events(lines: IO[bytes]) -> list[Event]:
    text = lines.read()
    whole = whole_lines(text)
    lines.seek(len(whole) - len(text), os.SEEK_CUR)
    marked = (line for line in whole.decode(errors="replace").split("\n") if line.startswith(MARK))
    return [msgspec.json.decode(line.removeprefix(MARK), type=Event) for line in marked]


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    if child.stdin:
        child.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
        child.wait(_EXIT_LIMIT_S)


def _cause(stderr: Path) -> str:
    """A CUDA error is followed by lines of general advice."""
    lines = stderr.read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines if line.partition(": ")[0].endswith("Error")]
    return (errors or lines or [""])[-1].strip()[:300]
