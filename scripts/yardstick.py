"""Run a client against metronome.py, on a core each, and note what it cost and what was true."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from harness.load.process import reserve_sockets

QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
PACED = {"ttft_ms": 100, "itl_ms": 20}
TOKENS, LIFETIME_S = 128, 0.1 + 127 * 0.02
_LIMIT_S = 300


class Sample(NamedTuple):
    """Of the client's processes together."""

    tokens: float
    cpu_s: float
    memory_bytes: int


@dataclass(frozen=True)
class Outcome:
    truth: dict[str, Any]
    samples: list[Sample]
    began: float
    folder: Path

    @property
    def cpu_per_token_us(self) -> float:
        """Over the middle of the tokens, so that neither start-up nor reporting counts."""
        tokens, cpu_s, _ = np.transpose(self.samples)
        middle = np.abs(tokens / self.truth["tokens_sent"] - 0.5) < 0.4
        return float(np.ptp(cpu_s[middle]) / np.ptp(tokens[middle]) * 1e6)

    @property
    def memory_mib(self) -> float:
        return max(each.memory_bytes for each in self.samples) / 2**20

    @property
    def busy_s(self) -> float:
        return float(max(filter(None, self.truth["last_token"])) - min(self.truth["arrival"]))

    def true_s(self, start: str, end: str) -> Any:
        pairs = zip(self.truth[start], self.truth[end], strict=True)
        return np.array([b - a for a, b in pairs if b])


@dataclass
class Yardstick:
    url: str
    core: int
    scratch: Path
    runs: list[Path] = field(default_factory=list)

    def run(self, command: Sequence[str], pace: dict[str, Any]) -> Outcome:
        """In a new folder, where the client should save its results."""
        self.runs.append(folder := self.scratch / str(len(self.runs)))
        folder.mkdir()
        urllib.request.urlopen(f"{self.url}/reset", json.dumps(pace).encode()).close()
        began, samples = time.monotonic(), []
        with (folder / "log").open("wb") as log:
            pinned = ["taskset", "-c", str(self.core), *command]
            client = psutil.Popen(
                pinned, stdout=log, stderr=log, cwd=folder, env=os.environ | QUIET
            )
            while client.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family = [client, *client.children(recursive=True)]
                    samples.append(self._sample(family))
                    for each in family * (time.monotonic() > began + _LIMIT_S):
                        each.kill()
                time.sleep(0.25)
        # 3 is kvgauge doubting itself, as it should when driven flat out.
        if client.returncode not in (0, 3):
            sys.exit(f"{command[0]} failed:\n{(folder / 'log').read_text()[-3000:]}")
        with urllib.request.urlopen(f"{self.url}/stats") as response:
            return Outcome(json.load(response), samples, began, folder)

    def _sample(self, family: Sequence[psutil.Process]) -> Sample:
        with urllib.request.urlopen(f"{self.url}/metrics") as page:
            (tokens,) = re.findall(rb"tokens_total\{.*\} (.*)", page.read())
        cpu_s = sum(sum(each.cpu_times()[:4]) for each in family)
        return Sample(float(tokens), cpu_s, sum(each.memory_info().rss for each in family))


@contextlib.contextmanager
def yardstick(model: str = "metronome") -> Iterator[Yardstick]:
    reserve_sockets(10_000)
    client_core, server_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {server_core})
    command = [sys.executable, str(Path(__file__).with_name("metronome.py")), "--model", model]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            assert server.stdout
            yield Yardstick(server.stdout.readline().split()[-1], client_core, Path(scratch))
        finally:
            server.terminate()
