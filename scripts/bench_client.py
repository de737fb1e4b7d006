"""What the load generator costs and how true its times are, against metronome.py.

The metronome gets one core and the client, with all its processes, another. Run nothing else
meanwhile. Exits 1 if a target is missed.
"""

import contextlib
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from harness.load.process import reserve_sockets
from harness.servers.virtual.model import write_model

HERE = Path(__file__).parent
KVGAUGE = str(Path(sys.executable).with_name("kvgauge"))
STREAMS, TOKENS, ITL_MS, TTFT_MS = 1024, 128, 20, 100
REPEATS = 3


@dataclass(frozen=True)
class Outcome:
    truth: dict[str, Any]
    cpu_s: float
    peak_bytes: int
    began: float


@dataclass
class Yardstick:
    url: str
    core: int
    scratch: Path
    runs: int = 0

    def run(
        self, command: list[str], ttft_ms: float, itl_ms: float, memory: bool = False
    ) -> Outcome:
        pace = json.dumps({"ttft_ms": ttft_ms, "itl_ms": itl_ms}).encode()
        urllib.request.urlopen(f"{self.url}/reset", pace).close()
        cpu_before_s, began, peak = _children_cpu_s(), time.monotonic(), 0
        quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
        with (self.scratch / "log").open("wb") as log:
            client = psutil.Popen(
                ["taskset", "-c", str(self.core), *command],
                stdout=log,
                stderr=log,
                env=os.environ | quiet,
            )
            while memory and client.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family = [client, *client.children(recursive=True)]
                    peak = max(peak, sum(each.memory_info().rss for each in family))
                time.sleep(0.05)
            # 3 is kvgauge doubting itself, as it should when driven flat out.
            if client.wait() not in (0, 3):
                sys.exit(f"{command[0]} failed:\n{(self.scratch / 'log').read_text()}")
        with urllib.request.urlopen(f"{self.url}/stats") as response:
            return Outcome(json.load(response), _children_cpu_s() - cpu_before_s, peak, began)

    def kvgauge(self, tokens: int, *load: object) -> list[str]:
        self.runs += 1
        target = ["--url", self.url, "--out", str(self.scratch / str(self.runs))]
        return [KVGAUGE, "run", *target, "-w", f"prompt=32,output={tokens}", *map(str, load)]

    def last_requests(self) -> pd.DataFrame:
        return pd.read_csv(self.scratch / str(self.runs) / "requests.csv").sort_values("sent_s")

    def closed_loop(self, client: str, requests: int) -> list[str]:
        if client == "kvgauge":
            return self.kvgauge(TOKENS, "--concurrency", STREAMS, "--requests", requests)
        if client == "aiohttp":
            counts = map(str, (STREAMS, requests, TOKENS))
            return [sys.executable, str(HERE / "aiohttp_reader.py"), self.url, *counts]
        flags = (
            f"bench serve --backend openai --base-url {self.url} --model metronome "
            f"--tokenizer {self.scratch} --dataset-name random --random-input-len 32 "
            f"--random-output-len {TOKENS} --num-prompts {requests} --max-concurrency {STREAMS} "
            "--ignore-eos --disable-tqdm"
        )
        return [client, *flags.split()]


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_per_token_us(stick: Yardstick, client: str) -> float:
    """A long run less a short one, so that start-up does not count."""
    short, long = (
        stick.run(stick.closed_loop(client, n * STREAMS), TTFT_MS, ITL_MS) for n in (1, 7)
    )
    tokens = long.truth["tokens_sent"] - short.truth["tokens_sent"]
    return float((long.cpu_s - short.cpu_s) / tokens * 1e6)


def ttft_error_ms(stick: Yardstick) -> float:
    """Even arrivals that keep STREAMS open. The first lifetime, with fewer, is left out."""
    rate = STREAMS / (TTFT_MS + (TOKENS - 1) * ITL_MS) * 1e3
    load = "--rate", rate, "--arrivals", "constant", "--duration", 12
    truth = stick.run(stick.kvgauge(TOKENS, *load), TTFT_MS, ITL_MS).truth
    assert truth["peak_open_streams"] >= STREAMS
    ours = stick.last_requests()
    true_s = np.subtract(truth["first_token"], truth["arrival"])
    error_s = (ours.first_token_s - ours.scheduled_s).to_numpy() - true_s
    return float(np.abs(error_s[STREAMS:]).mean() * 1e3)


def arrival_error_ms(stick: Yardstick) -> float:
    """At the server, against a perfect grid that starts with the least delayed request."""
    load = "--rate", 500, "--arrivals", "constant", "--duration", 10
    arrivals = np.sort(stick.run(stick.kvgauge(16, *load), TTFT_MS, ITL_MS).truth["arrival"])
    error_s = arrivals - np.arange(len(arrivals)) / 500
    return float(np.percentile(error_s - error_s.min(), 99) * 1e3)


def measure(stick: Yardstick, peers: dict[str, str]) -> dict[str, float]:
    figures = {
        f"CPU per paced token, {name} (µs)": cpu_per_token_us(stick, client)
        for name, client in {"kvgauge": "kvgauge", **peers}.items()
    }
    figures["TTFT error at 1,024 streams, mean (ms)"] = ttft_error_ms(stick)
    figures["Arrival error at 500 req/s, p99 (ms)"] = arrival_error_ms(stick)
    command = stick.kvgauge(16, "--concurrency", 10_000, "--requests", 10_000)
    held = stick.run(command, 5000, 100, memory=True)
    assert (stick.last_requests().status == "ok").all()
    figures["Requests outstanding"] = held.truth["peak_open_streams"]
    figures["Peak memory with those (MiB)"] = held.peak_bytes / 2**20
    figures["First request after (s)"] = min(held.truth["arrival"]) - held.began
    burst = stick.run(stick.kvgauge(1, "--concurrency", 64, "--duration", 3), 0, 0).truth
    figures["Requests a second, flat out"] = burst["completed"] / np.ptp(burst["arrival"])
    return figures


def main() -> int:
    reserve_sockets(10_000)
    client_core, server_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {server_core})
    peers = {"bare aiohttp": "aiohttp"}
    command = [sys.executable, str(HERE / "metronome.py")]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            if (vllm := importlib.util.find_spec("vllm")) and vllm.origin:
                write_model(Path(scratch))
                peers["vllm-rs"] = str(Path(vllm.origin).with_name("vllm-rs"))
            assert server.stdout
            stick = Yardstick(server.stdout.readline().split()[-1], client_core, Path(scratch))
            rounds = [measure(stick, peers) for _ in range(REPEATS)]
        finally:
            server.terminate()
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    rust_us = medians.get("CPU per paced token, vllm-rs (µs)", 0)
    targets = {
        "CPU per paced token, kvgauge (µs)": (0, max(11, rust_us)),
        "TTFT error at 1,024 streams, mean (ms)": (0, 3),
        "Arrival error at 500 req/s, p99 (ms)": (0, 2),
        "Requests outstanding": (10_000, np.inf),
        "Peak memory with those (MiB)": (0, 250),
        "First request after (s)": (0, 2),
    }
    met = {name: low <= medians[name] <= high for name, (low, high) in targets.items()}
    print(f"{'':42}{'median':>10}  each round")
    for name, median in medians.items():
        each = ", ".join(f"{figures[name]:.2f}" for figures in rounds)
        verdict = "" if name not in met else "met" if met[name] else "MISSED"
        print(f"{name:42}{median:10,.2f}  {each}  {verdict}")
    return 0 if all(met.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
