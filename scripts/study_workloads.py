"""Do suites, real prompts and traces give the right figures? Measured on the virtual GPU.

Run nothing else meanwhile. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from generate_documents import write_documents
from generate_traces import write_traces
from studies import KVGAUGE, RUNS, Results, against, agrees, conclude, published, recorded

A100 = "--virtual-gpu a100-40gb --max-num-batched-tokens 512"
# Output tokens, and the limit that should then bind.
DOCUMENTS = {128: "kv_cache", 8: "token_budget"}
SHARING = (
    "prefix=400,prefixes=4,prompt=1..100,output=1..100",
    "turns=4,prompt=10..60,output=20..100",
)
REPLAYED, SPEED = 300, 2
TRACE_ROWS = 10_000_000
# A child's peak memory counts its parent's at the fork, so a small process starts it.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def twin(files: argparse.Namespace) -> Results:
    """The twin of paper-a100, killed in the first of its 8-way runs and then resumed."""
    folder, note = RUNS / "paper-virtual", RUNS / "paper-virtual-killed.json"
    command = f"validate paper-virtual --longbench {shlex.quote(str(files.longbench))}"
    if not note.exists():
        note.write_text(json.dumps(_killed(command, folder)))
    suite = published("paper-virtual", f"{command} --resume")
    killed = json.loads(note.read_text())
    stages = {name: _stages(folder / name) for name in killed["finished"]}
    kept = all(stages[name][: len(done)] == done for name, done in killed["finished"].items())
    counted = [
        (
            name,
            *(each[key] for key in ("purpose", "workload", "phase", "engine")),
            each["load"]["rate"],
        )
        for name, own in stages.items()
        for each in own
        # Each new server is warmed up and checked.
        if each["ending"] == "done" and each["purpose"] not in ("warmup", "recognise")
    ]
    repeated = len(counted) - len(set(counted))
    yield (
        f"twin: {suite['verdict']}; killed after {sum(map(len, killed['finished'].values()))} "
        f"stages, of which {repeated} ran again; {killed['left']} of {killed['processes']} "
        "processes were left",
        suite["verdict"] == "pass" and kept and not repeated and not killed["left"],
    )
    for row in suite["rows"]:
        allowed = 0.03 if row["engines"] else 0.10
        yield _row(f"{row['server']}, {row['workload']}", row), agrees(row, row["limit"], allowed)
    yield _lengths("LongBench rows", folder / "longbench-long-context")


def _stages(run: Path) -> list[dict[str, Any]]:
    return list(json.loads((run / "run.json").read_text())["stages"])


def _killed(command: str, folder: Path) -> dict[str, object]:
    watched = folder / "eight-replicas"
    with subprocess.Popen([KVGAUGE, *shlex.split(command), "--out", folder]) as process:
        while not ((watched / "run.json").exists() and _stages(watched)[2:]):
            assert process.poll() is None, "The suite ended before it could be killed."
            time.sleep(1)
        time.sleep(10)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    _, left = psutil.wait_procs(family, timeout=15)
    runs = (path.parent for path in folder.glob("*/run.json"))
    return {
        "finished": {run.name: [s for s in _stages(run) if s["ending"] == "done"] for run in runs},
        "processes": len(family),
        "left": sum(each.status() != psutil.STATUS_ZOMBIE for each in left),
    }


def documents(files: argparse.Namespace) -> Results:
    write_documents(path := RUNS / "generated-documents.json", (8_000, 120_000))
    command = f"validate {A100} --speed 12 --max-model-len 131000 --sweep none --precision 0.05"
    for output, limit in DOCUMENTS.items():
        name = f"documents-{output}"
        (row,) = recorded(name, f"{command} -w {path},max_output={output}")["rows"]
        scrapes = pd.read_csv(RUNS / name / "server.csv").query("stage == stage.max()")
        missed = 1 - np.ptp(scrapes.steps) / np.ptp(scrapes.time_s) * row["step_time_s"]
        yield f"{_row(name, row)}; {missed:.0%} of steps uncounted", agrees(row, limit, 0.10)
        yield _lengths(name, RUNS / name)


def sharing(files: argparse.Namespace) -> Results:
    workloads = " ".join(f"-w {each}" for each in SHARING)
    command = f"validate {A100} --kv-tokens 13100 --speed 0.4 {workloads} --sweep none"
    for row in recorded("sharing", command)["rows"]:
        yield _row(row["workload"], row), agrees(row, "kv_cache", 0.10)


def replay(files: argparse.Namespace) -> Results:
    """What should have been sent is read from the files here, without kvgauge's reader."""
    azure = pd.read_csv(files.azure, nrows=REPLAYED, parse_dates=["TIMESTAMP"])
    azure["TIMESTAMP"] = (azure.TIMESTAMP - azure.TIMESTAMP[0]).dt.total_seconds()
    mooncake = pd.read_json(files.mooncake, lines=True, nrows=REPLAYED, dtype=False)
    mooncake["timestamp"] /= 1000
    for name, trace in {"azure": azure, "mooncake": mooncake}.items():
        run = against(
            "--virtual-gpu h100-80gb --max-model-len 131072 --kv-tokens 5000000 --speed 2",
            f"replay-{name}",
            f"run -w {shlex.quote(str(vars(files)[name]))} --replay --speed {SPEED} "
            f"--requests {REPLAYED}",
        )
        sent = pd.read_csv(RUNS / f"replay-{name}/requests.csv").sort_values("request")
        times_s, prompts, outputs = (trace.iloc[:, column].to_numpy() for column in range(3))
        exact = ((sent.prompt_tokens == prompts) & (sent.output_tokens == outputs)).sum()
        late_s = np.abs(sent.sent_s - sent.scheduled_s.min() - times_s / SPEED)
        yield (
            f"{name}: {exact} of {REPLAYED} had the trace's lengths; sent within "
            f"{late_s.median() * 1e3:.1f} ms of its times at the median, and "
            f"{late_s.max() * 1e3:.1f} ms at worst",
            run["valid"] and exact == REPLAYED and late_s.max() < 0.05,
        )
    hits, implied = run["prefix_cache"]["hits"], _implied_hits(mooncake)
    yield (
        f"mooncake: {hits:.2%} hits, and its hashes imply {implied:.2%}",
        abs(hits - implied) < 0.03,
    )


def _implied_hits(trace: pd.DataFrame) -> float:
    seen: set[tuple[int, ...]] = set()
    hits = 0
    for length, hashes in zip(trace.input_length, trace.hash_ids, strict=True):
        paths = {tuple(hashes[: end + 1]) for end in range(len(hashes))}
        hits += min(length, 512 * len(paths & seen))
        seen |= paths
    return float(hits / trace.input_length.sum())


def loading(files: argparse.Namespace) -> Results:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_documents(folder / "documents.json")
        write_traces(folder, TRACE_ROWS)
        prepare = "documents.json", "--model", files.tokenizer
        # The arguments, and the seconds and GiB allowed.
        cases = {
            "503 documents": (prepare, 120, 2),
            "the same from the cache": (prepare, 2, 2),
            **{path.name: ((path.name,), 20, 1) for path in sorted(folder.glob("trace-*"))},
        }
        for name, (arguments, most_s, most_gib) in cases.items():
            began = time.monotonic()
            output = subprocess.run(
                [sys.executable, "-c", _PEAK, KVGAUGE, "workload", *arguments, "--json"],
                cwd=folder,
                env=os.environ | {"KVGAUGE_CACHE": str(folder / "cache")},
                stdout=subprocess.PIPE,
                check=True,
            ).stdout
            taken_s, (record, peak_kib) = time.monotonic() - began, output.rsplit(None, 1)
            count, gib = json.loads(record)["count"], int(peak_kib) / 2**20
            yield (
                f"{name}: {count:,} rows in {taken_s:.1f} s and {gib:.2f} GiB",
                count in (503, TRACE_ROWS) and taken_s < most_s and gib < most_gib,
            )


def _row(name: str, row: dict[str, float]) -> str:
    return (
        f"{name}: μ {row['mu_measured']:.4g}; prediction {row['gap']:+.2%}, the paper's "
        f"{row['mu_paper'] / row['mu_measured'] - 1:+.1%}; {row['limit']}"
    )


def _lengths(name: str, run: Path) -> tuple[str, bool]:
    requests = pd.read_csv(run / "requests.csv")
    ok = requests[(requests.status == "ok") & (requests.stage > 0)]
    exact = int((ok.prompt_tokens == ok.planned_prompt_tokens).sum())
    return f"{name}: {exact:,} of {len(ok):,} prompts had the planned length", 0 < exact == len(ok)


def main() -> int:
    parts = {part.__name__: part for part in (twin, documents, sharing, replay, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--longbench", type=Path, help="Rows of LongBench v2, for the twin.")
    parser.add_argument("--azure", type=Path, help="AzureLLMInferenceTrace_code.csv, to replay.")
    parser.add_argument("--mooncake", type=Path, help="Mooncake's conversation trace, to replay.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    files = parser.parse_args()
    for name, part in {"longbench": "twin", "azure": "replay", "mooncake": "replay"}.items():
        if part in files.only and not vars(files)[name]:
            parser.error(f"{part} needs --{name}.")
    return conclude(parts[name](files) for name in files.only)


if __name__ == "__main__":
    sys.exit(main())
