"""How accurate are μ, its interval and the prediction? Measured on the virtual A100.

Usage: study_accuracy.py [paper] [coverage]    (both take about 75 minutes)

Run nothing else meanwhile. Exits 1 if a target is missed.
"""

import sys

from studies import Results, against, agrees, conclude, recorded, serving

PAPER = "--virtual-gpu a100-40gb --max-num-batched-tokens 512"
TENTH = f"{PAPER} --kv-tokens 13100 --speed 0.6"
SEEDS = range(1, 21)
# A tenth of P/D 1:2 lives 3.7 s here, not 38 s; this gives it a window of the same 3 lifetimes.
TENTH_DURATION_S = 14


def saturation(mix: str, duration_s: int, seed: int) -> str:
    load = f"-w {mix} --saturate --duration {duration_s} --seed {seed}"
    return f"run {load} --max-num-batched-tokens 512 --max-num-seqs 256"


def paper() -> Results:
    for row in recorded("paper-mixes", f"validate {PAPER}")["rows"]:
        mix = row["workload"]
        long = against(PAPER, f"long-{mix.replace(':', '-')}", saturation(mix, 900, seed=100))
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


def coverage() -> Results:
    with serving(TENTH) as url:
        long = recorded("tenth-long", f"{saturation('mini-1:2', 240, seed=100)} --url {url}")
        runs = [
            recorded(
                f"tenth-{seed}", f"{saturation('mini-1:2', TENTH_DURATION_S, seed)} --url {url}"
            )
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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (paper, coverage)}
    sys.exit(conclude(parts[name]() for name in sys.argv[1:] or parts))
