"""Whether heavy loads leave the schedule and the percentiles true, against metronome.py."""

import sys
from typing import Any

import numpy as np
from studies import KVGAUGE, Results, conclude
from yardstick import PACED, TOKENS, Outcome, Yardstick, yardstick

from analysis.findings import Findings, analyse
from analysis.run.reader import load_run

STREAMS = 8192


def run(stick: Yardstick, flags: str, pace: dict[str, Any]) -> tuple[Outcome, Findings]:
    seen = stick.run([KVGAUGE, "run", "--url", stick.url, "--out", "run", *flags.split()], pace)
    return seen, analyse(load_run(seen.folder / "run"))


def percentiles(stick: Yardstick, flags: str) -> Results:
    """At 1,024 streams, whose gaps have a long tail."""
    load = f"-w prompt=32,output={TOKENS} --rate 350 --duration 20 {flags}"
    seen, found = run(stick, load, PACED | {"pause_share": 0.03, "pause_ms": 100})
    times, gaps_s = found.stages[0].latency, found.stages[0].data.token_gaps()
    true_s = {
        "ttft_s": seen.true_s("arrival", "first_token"),
        "tpot_s": seen.true_s("first_token", "last_token") / (TOKENS - 1),
        "e2e_s": seen.true_s("arrival", "last_token"),
    }
    errors = {
        f"{name[:-2]} p{p}": getattr(getattr(times, name), f"p{p}") / np.percentile(each, p) - 1
        for name, each in true_s.items()
        for p in (50, 99)
    }
    for name, gap_s in seen.truth["gap_s"].items():
        errors[f"gap {name}"] = np.percentile(gaps_s, float(name[1:])) / gap_s - 1
    listed = ", ".join(f"{name} {error:+.2%}" for name, error in errors.items())
    yield (
        f"{flags or 'as it comes'}: {seen.cpu_per_token_us:.1f} µs a token; {listed}",
        found.valid and max(map(abs, errors.values())) < 0.03,
    )


def schedule(stick: Yardstick, name: str, flags: str, rate: float, pace: dict[str, Any]) -> Results:
    """Arrivals are timed at the server, against a grid that starts with the least delayed."""
    seen, found = run(stick, f"{flags} --rate {rate} --arrivals constant", pace)
    arrivals = np.sort(seen.truth["arrival"])
    error_s = arrivals - np.arange(len(arrivals)) / rate
    arrived_ms = np.percentile(error_s - error_s.min(), 99) * 1e3
    sent_ms = (found.stages[0].latency.lateness_s.p99 or 0) * 1e3
    yield (
        f"{name}: {seen.truth['peak_open_streams']:,} streams, sent {sent_ms:.2f} ms and arrived "
        f"{arrived_ms:.2f} ms late at p99; {seen.memory_mib:.0f} MiB, "
        f"{seen.cpu_per_token_us:.1f} µs a token",
        found.valid and sent_ms < 2,
    )


def too_much(stick: Yardstick) -> Results:
    _, found = run(stick, "-w prompt=32,output=1 --rate 50000 --requests 100000", {})
    kinds = [doubt.kind for _, doubt in found.doubts if doubt.fatal]
    yield f"50,000 requests a second: inconclusive, for {', '.join(kinds)}", not found.valid


def main() -> int:
    def node(tokens_per_s: int, per_write: int) -> tuple[str, str, float, dict[str, Any]]:
        itl_ms = STREAMS / tokens_per_s * 1e3 * TOKENS / (TOKENS - per_write)
        pace = {"ttft_ms": 100, "itl_ms": itl_ms, "per_write": per_write}
        flags = f"-w prompt=512,output={TOKENS} --duration {1.5 * TOKENS * itl_ms / 1e3}"
        return f"{tokens_per_s:,} tokens/s, {per_write} a write", flags, tokens_per_s / TOKENS, pace

    long = "128,000-token prompts", f"-w prompt=128000,output={TOKENS} --duration 10", 20, PACED
    with yardstick() as stick:
        return conclude(
            [
                *(percentiles(stick, flags) for flags in ("", "--time-every-token")),
                *(schedule(stick, *case) for case in (node(50_000, 1), node(100_000, 4), long)),
                too_much(stick),
            ]
        )


if __name__ == "__main__":
    sys.exit(main())
