"""Time each command that needs no server, on a usual input and on one at least ten times as large.

Prints a Markdown table, and exits 1 if a target is missed. Run nothing else meanwhile.
Usage: [INPUTS=FOLDER_TO_KEEP_THEM_IN] bench_commands.py [COMMAND]...
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from generate_run import write_run
from generate_soak import generate
from generate_traces import write_traces
from studies import KVGAUGE

from analysis.run.manifest import save_json
from analysis.theory.catalogue import load_catalogue
from analysis.theory.deployment import Deployment
from analysis.theory.estimated import estimated
from harness.servers.model_config import load_shape

GPU, MODEL = "a100-40gb", "meta-llama/Llama-3.1-8B-Instruct"
CARD = f"--gpu {GPU} --model {MODEL}"
SLO = "--slo ttft_p95<10s"
POLICY = """model = "m"
workload = "prompt=10..1600,output=1..255"
slo = "ttft_p99<1s"
[[stage]]
kind = "baseline"
slo_rate = 50
"""
_TRACE = "{}/trace-azure-2024.csv".format


class Case(NamedTuple):
    name: str
    line: str
    # What fills the line, and how the table describes that.
    inputs: tuple[str, str]
    sizes: str
    target_s: float = float("inf")
    target_mib: float = float("inf")


TRACES = (_TRACE("rows-20000"), _TRACE("rows-200000")), "20,000; 200,000 rows"
RUNS = ("run-10000", "run-1000000"), "10,000; 1,000,000 requests"
LENGTHS = ("pd-1:1", "prompt=100..16000,output=100..16000"), "1,600; 16,000 tokens"
CASES = [
    Case("--help", "{} --help", ("", "validate"), "of kvgauge; of validate", 0.3),
    Case("workload", "workload {}", *TRACES),
    Case("predict, formula", "predict -w {} --kv-tokens 1310000 --step-time 0.03", *LENGTHS, 1),
    Case("predict --rate", f"predict -w {{}} {CARD} --rate 2", *TRACES),
    Case("plan", f"plan -w {{}} {CARD} {SLO}", *TRACES),
    Case("tune, simulated", f"tune -w {{}} --profile profile.json {SLO}", *TRACES),
    Case(
        "congestion",
        "congestion -w prompt=500,output={} --kv-tokens 131000",
        ("100..800", "1000..8000"),
        "800; 8,000 output tokens",
    ),
    Case("report", "report {}", *RUNS, 20, 1024),
    Case("diagnose", "diagnose {}", *RUNS),
    Case("compare", "compare {0} {0}-again", *RUNS),
    Case("report of a soak", "report {}", ("soak-72", "soak-720"), "72; 720 hours"),
    Case("validate --dry-run", "validate {} --dry-run", ("demo", "paper-virtual"), "demo; a suite"),
    Case("gate --recorded", "gate policy.toml --recorded {}", *RUNS),
    Case(
        "probe, simulated",
        f"probe --readings simulated --gpu {GPU} --count {{}}",
        ("1", "10"),
        "1; 10 GPUs",
    ),
]


def timed(line: str) -> tuple[float, float]:
    """Seconds and MiB. `time` is small, so the peak is not that of this process at the fork."""
    began = perf_counter()
    command = ["/usr/bin/time", "-f", "%M", KVGAUGE, *shlex.split(line)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 2 or "Traceback" in done.stderr:
        sys.exit(f"{line} failed:\n{done.stderr}")
    return perf_counter() - began, int(done.stderr.split()[-1]) / 1024


def prepare() -> None:
    Path("policy.toml").write_text(POLICY)
    card, shape = load_catalogue()[GPU], load_shape(MODEL)
    setup = estimated(Deployment(card=card, shape=shape, block_size=16)).setup
    save_json(Path("profile.json"), setup.profile)
    for rows in (20_000, 200_000):
        Path(f"rows-{rows}").mkdir()
        write_traces(Path(f"rows-{rows}"), rows)
    for requests in (10_000, 1_000_000):
        write_run(Path(f"run-{requests}"), requests)
        subprocess.run(["cp", "-rl", f"run-{requests}", f"run-{requests}-again"], check=True)
    for hours in (72, 720):
        generate(Path(f"soak-{hours}"), hours=hours)


def main(names: list[str]) -> int:
    if not Path("soak-720").exists():
        prepare()
    print("| Command | Inputs | Usual | Large | Its peak memory | Target |")
    print("|---|---|--:|--:|--:|---|")
    missed = False
    for case in (each for each in CASES if not names or each.name in names):
        (usual_s, _), (large_s, mib) = (timed(case.line.format(each)) for each in case.inputs)
        met = max(usual_s, large_s) <= case.target_s and mib <= case.target_mib
        missed |= not met
        target = f"{case.target_s:g} s, {'met' if met else 'missed'}" * (case.target_s < 1e9)
        cells = f"{usual_s:.2f} s | {large_s:.2f} s | {mib:,.0f} MiB | {target}"
        print(f"| `{case.name}` | {case.sizes} | {cells} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(os.environ.get("INPUTS", scratch))
        sys.exit(main(sys.argv[1:]))
