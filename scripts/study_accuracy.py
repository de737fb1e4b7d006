"""How accurate are μ, its interval and the prediction? Measured on the virtual A100.

Usage: study_accuracy.py [paper] [limits] [coverage]    (all three take about 85 minutes)

Runs are kept in results/study/, and one that is already there is not repeated. Run nothing
else meanwhile. Exits 1 if a target is missed.
"""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KVGAUGE = str(Path(sys.executable).with_name("kvgauge"))
RUNS, REFERENCE = Path("results/study"), Path("results/reference")
PAPER = "--virtual-gpu a100-40gb --max-num-batched-tokens 512"
TENTH = f"{PAPER} --kv-tokens 13100 --speed 0.6"
# Name: flags, the limit that should bind, and the gap allowed.
LIMITS = {
    "max-num-seqs": ("-w pd-1:1 --max-num-seqs 64", "max_num_seqs", 0.05),
    "blocks-of-64": ("-w pd-1:1 --block-size 64", "kv_cache", 0.05),
    "token-budget": ("-w pd-8:1", "token_budget", 0.10),
}
SEEDS = range(1, 21)
# A tenth of P/D 1:2 lives 3.7 s here, not 38 s; this gives it a window of the same 3 lifetimes.
TENTH_DURATION_S = 14


def kvgauge(*arguments: str) -> dict[str, Any]:
    output = subprocess.run([KVGAUGE, *arguments, "--json"], stdout=subprocess.PIPE).stdout
    return dict(json.loads(output))


def recorded(name: str, command: str) -> dict[str, Any]:
    saved = RUNS / f"{name}.json"
    if not saved.exists():
        saved.write_text(json.dumps(kvgauge(*shlex.split(command), "--out", str(RUNS / name))))
    return dict(json.loads(saved.read_text()))


def published(name: str, command: str) -> dict[str, Any]:
    recorded(name, command)
    shutil.rmtree(REFERENCE / name, ignore_errors=True)
    return kvgauge("report", str(RUNS / name), "--out", str(REFERENCE / name))


@contextlib.contextmanager
def serving(flags: str) -> Iterator[str]:
    command = [KVGAUGE, "serve", *flags.split(), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def saturation(url: str, mix: str, duration_s: int, seed: int) -> str:
    load = f"-w {mix} --saturate --duration {duration_s} --seed {seed}"
    return f"run --url {url} {load} --max-num-batched-tokens 512 --max-num-seqs 256"


def long_run(mix: str) -> dict[str, Any]:
    name = f"long-{mix.replace(':', '-')}"
    if (RUNS / f"{name}.json").exists():
        return recorded(name, "")
    with serving(PAPER) as url:
        return recorded(name, saturation(url, mix, 900, seed=100))


def paper() -> Iterator[tuple[str, bool]]:
    for row in published("paper-mixes", f"validate {PAPER}")["rows"]:
        long = long_run(row["workload"])
        error = row["mu_measured"] / long["mu_measured"] - 1
        yield (
            f"{row['workload']}: μ {row['mu_measured']:.3f} in {row['server_time_s']:.0f} s, "
            f"{error:+.2%} from {long['mu_measured']:.3f} in 15 minutes (where a plain count gives "
            f"{long['completions_per_s']:.3f}); prediction {row['gap']:+.2%}; {row['limit']}",
            long["valid"]
            and row["server_time_s"] <= 180
            and abs(error) <= 0.01
            and agrees(row, "kv_cache", 0.03),
        )


def limits() -> Iterator[tuple[str, bool]]:
    for name, (flags, limit, allowed) in LIMITS.items():
        (row,) = published(name, f"validate {PAPER} {flags} --sweep none")["rows"]
        yield (
            f"{name}: μ {row['mu_measured']:.3f}; prediction {row['gap']:+.2%}, the paper's "
            f"{row['mu_paper'] / row['mu_measured'] - 1:+.1%}; {row['limit']}",
            agrees(row, limit, allowed),
        )


def agrees(row: dict[str, Any], limit: str, allowed: float) -> bool:
    named = row["limit"] == row["limit_predicted"] == limit
    return bool(row["verdict"] == "pass" and named and abs(row["gap"]) <= allowed)


def coverage() -> Iterator[tuple[str, bool]]:
    with serving(TENTH) as url:
        long = recorded("tenth-long", saturation(url, "mini-1:2", 240, seed=100))
        runs = [
            recorded(f"tenth-{seed}", saturation(url, "mini-1:2", TENTH_DURATION_S, seed))
            for seed in SEEDS
        ]
    truth = long["completions_per_s"]  # A plain count, which owes nothing to the estimator.
    intervals = [run["mu_interval"] for run in runs]
    covered = sum(
        run["valid"] and run["mu_interval"][0] <= truth <= run["mu_interval"][1] for run in runs
    )
    width = sum(high - low for low, high in intervals) / len(runs) / 2 / truth
    errors = [run["mu_measured"] / truth - 1 for run in runs]
    yield (
        f"coverage: {covered} of {len(runs)} intervals hold {truth:.2f}; mean half-width "
        f"{width:.2%}; error {sum(errors) / len(errors):+.2%} mean, "
        f"{max(errors, key=abs):+.2%} worst",
        long["valid"] and covered >= 17,
    )


def main() -> int:
    RUNS.mkdir(parents=True, exist_ok=True)
    parts = {part.__name__: part for part in (paper, limits, coverage)}
    results = [result for name in sys.argv[1:] or parts for result in parts[name]()]
    for text, met in results:
        print(f"{'met' if met else 'MISSED':7}{text}")
    return 0 if all(met for _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
