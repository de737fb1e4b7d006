"""Score predictions from one calibration on workloads and settings that it did not see.

On the real vLLM with the virtual GPU, in about 20 minutes for each step-time curve. Name curves,
`full-size` or `search` as arguments to run only those. The two curves from measured kernels need
--tables, the folder that holds LLMServingSim's attention times.
"""

import argparse
import json
import shlex
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from studies import RUNS, Results, agrees, conclude, kvgauge, published, recorded, serving

from harness.servers.virtual.cards import find_card

CURVES = ("a100-40gb", "mixed-1.6", "mixed-3", "roofline", "tiled")
TABLES = {name: f"{name}_Llama-3.1-8B_mixed_attention.csv" for name in ("rtx4090", "rtxpro6000")}
# Latency is scored too on this curve, for the servers that answer quickly.
WITH_LATENCY, QUICK_SERVERS = "a100-40gb", 4
# Each server's settings, as `serve` and `predict` both take them, and its workloads.
CASES = {
    "--kv-tokens 12800 --max-num-batched-tokens 512": (
        "prompt=100..400,output=40..160",
        "prompt=800..2000,output=4..16",
        "prefix=1000,prefixes=3,prompt=100..300,output=60..140",
    ),
    "--kv-tokens 32000 --max-num-seqs 24 --max-num-batched-tokens 1024": (
        "prompt=20..200,output=30..120",
        "prompt=256,output=64",
        "prompt=lognormal(median=200,sigma=0.8),output=lognormal(median=50,sigma=0.6)",
    ),
    "--kv-tokens 12800 --block-size 64 --watermark 0.05": (
        "prompt=50..300,output=50..200",
        "prompt=50..150,output=30..90,weight=9;prompt=2000..3000,output=100..200,weight=1",
        "prompt=1200..2400,output=20..60",
    ),
    "--kv-tokens 24000 --max-num-seqs 48 --max-num-batched-tokens 256": (
        "prompt=300..700,output=5..25",
        "prompt=40..120,output=30..70,turns=3",
        "prompt=10..60,output=60..140",
    ),
    # Long documents, with 2 to 6 decoding. The second's are longer than any that was calibrated.
    "--kv-tokens 40000 --max-model-len 16384": (
        "prompt=4000..7800,output=40..120",
        "prompt=8000..14000,output=30..90",
    ),
    # The paper's settings, for the cards whose own cache is that large.
    "--kv-tokens 131000 --max-num-batched-tokens 512": ("pd-8:1", "pd-2:1"),
}
LOADS, SENDING_S, FEWEST = (0.5, 0.85), 20, 80
FIGURES = [(metric, p) for metric in ("ttft_s", "tpot_s") for p in ("p50", "p95")]
MEAN_GAP, WORST_GAP, COVERED, LATENCY_GAP = 0.02, 0.04, 0.9, 0.10
FULL_SIZE_GAP = 0.03

Record = dict[str, Any]


def case(
    name: str, url: str, profile: str, flags: str, workload: str, loads: Sequence[float]
) -> Record:
    """The latencies are predicted and saved before their requests are sent."""
    common = f"-w {shlex.quote(workload)}"
    watermark = flags[flags.index("--watermark") :] if "--watermark" in flags else ""
    command = f"validate --url {url} {common} --profile {profile} --sweep none {watermark}"
    (row,) = recorded(name, command)["rows"]
    gaps, valid = {}, row["verdict"] == "pass"
    for load in loads:
        rate = round(load * row["mu_predicted"], 3)
        sent = f"{common} --rate {rate} --requests {max(round(SENDING_S * rate), FEWEST)} --seed 1"
        if not (saved := RUNS / f"{name}-{load}-predicted.json").exists():
            arguments = shlex.split(f"predict --profile {profile} {flags} {sent}")
            saved.write_text(json.dumps(kvgauge(*arguments)))
        predicted = json.loads(saved.read_text())
        measured = recorded(f"{name}-{load}", f"run --url {url} {sent}")
        gaps[load] = [predicted[m][p] / measured[m][p] - 1 for m, p in FIGURES]
        valid &= measured["valid"]
    return dict(row, latency_gaps=gaps, valid=valid)


def cases(curve: str, card: str) -> Iterator[Record]:
    if not (profile := RUNS / f"profile-{curve}.json").exists():
        kvgauge("calibrate", "--virtual-gpu", card, "--out", str(profile))
    for server, (flags, workloads) in enumerate(CASES.items(), 1):
        if int(flags.split()[1]) > find_card(card).kv_tokens:
            continue
        names = [f"predict-{curve}-{server}{letter}" for letter in "abc"[: len(workloads)]]
        loads = LOADS if curve == WITH_LATENCY and server <= QUICK_SERVERS else ()
        done = (RUNS / f"{names[-1]}{f'-{loads[-1]}' if loads else ''}.json").exists()
        with nullcontext("") if done else serving(f"--virtual-gpu {card} {flags}") as url:
            for name, workload in zip(names, workloads, strict=True):
                row = case(name, url, str(profile), flags, workload, loads)
                latency = " | ".join(
                    " ".join(f"{gap:+.1%}" for gap in gaps) for gaps in row["latency_gaps"].values()
                )
                print(
                    f"| {name} | {row['limit']}, {row['limit_predicted']} | "
                    f"{row['mu_measured']:.4g} | {row['gap']:+.2%} | {latency} |",
                    flush=True,
                )
                yield row


def score(curve: str, card: str) -> Results:
    rows = list(cases(curve, card))
    calibration = json.loads((RUNS / f"profile-{curve}.json").read_text())
    yield (
        f"{curve}: calibrated in {calibration['server_time_s']:.0f} s, "
        f"to ± {calibration['error']:.1%}",
        calibration["server_time_s"] <= 90,
    )
    gaps, limits = [abs(row["gap"]) for row in rows], {row["limit"] for row in rows}
    paper = [abs(row["mu_paper"] / row["mu_measured"] - 1) for row in rows]
    inside = sum(
        row["mu_predicted_interval"][0] <= row["mu_measured"] <= row["mu_predicted_interval"][1]
        for row in rows
    )
    yield (
        f"{curve}: μ off by {statistics.mean(gaps):.2%} on average and {max(gaps):.2%} at worst "
        f"(the paper's formula: {statistics.median(paper):.0%} at the median), inside its interval "
        f"in {inside} of {len(rows)}; limits seen: {', '.join(sorted(limits))}, and named in "
        f"{sum(row['limit'] == row['limit_predicted'] for row in rows)}",
        statistics.mean(gaps) <= MEAN_GAP
        and max(gaps) <= WORST_GAP
        and inside >= COVERED * len(rows)
        and limits >= {"kv_cache", "max_num_seqs", "token_budget"}
        and all(row["valid"] for row in rows),
    )
    for load in LOADS if curve == WITH_LATENCY else ():
        for index, (metric, p) in enumerate(FIGURES):
            errors = [abs(row["latency_gaps"][load][index]) for row in rows if row["latency_gaps"]]
            yield (
                f"{curve}: at {load:.0%} of μ, {metric[:4].upper()} {p} off by "
                f"{statistics.mean(errors):.1%} on average and {max(errors):.1%} at worst",
                max(errors) <= LATENCY_GAP,
            )


def full_size() -> Results:
    """The paper's five mixes and its settings, calibrated in the same run."""
    command = "validate --virtual-gpu a100-40gb --max-num-batched-tokens 512 --sweep none"
    mixes = " ".join(f"-w pd-{mix}" for mix in ("1:1", "2:1", "1:2", "mixed", "8:1"))
    for row in published("calibrated", f"{command} {mixes}")["rows"]:
        gap, paper = row["gap"], row["mu_paper"] / row["mu_measured"] - 1
        text = (
            f"{row['workload']}: μ {row['mu_measured']:.3f}, {gap:+.2%}; the paper's {paper:+.1%}"
        )
        yield text, agrees(row, row["limit_predicted"], FULL_SIZE_GAP)


def search() -> Results:
    """The highest rate within an SLO, found live."""
    slo = "-w prompt=100..400,output=40..160 --slo ttft_p95<300ms"
    with serving("--virtual-gpu a100-40gb --kv-tokens 12800 --max-num-batched-tokens 512") as url:
        found = recorded("search", f"plan {slo} --url {url}")
    live = found["live"]
    yield (
        f"search: predicted {found['rate']:.2f}; met at {live['rate_met']} and missed at "
        f"{live['rate_missed']}, in {len(live['stages'])} stages",
        found["verdict"] == "pass" and len(live["stages"]) <= 4,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--tables", type=Path)
    given = parser.parse_args()
    cards = {curve: curve for curve in CURVES}
    if given.tables:
        cards |= {curve: str(given.tables / name) for curve, name in TABLES.items()}
    parts = {curve: score(curve, card) for curve, card in cards.items()}
    parts |= {"full-size": full_size(), "search": search()}
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    return conclude(parts[name] for name in given.parts or parts)


if __name__ == "__main__":
    sys.exit(main())
