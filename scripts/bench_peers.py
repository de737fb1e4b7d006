"""kvgauge and its peers, side by side against metronome.py. Run nothing else meanwhile.

Usage: bench_peers.py PEERS [CLIENT]...    Exits 1 if a Python peer is not beaten twice over.
"""

import sys
from pathlib import Path

import numpy as np
from peers import MODEL, Client, clients
from yardstick import LIFETIME_S, PACED, TOKENS, Outcome, Yardstick, yardstick

STREAMS, FEW_STREAMS = 1024, 64
# The Python peers take minutes a round, and are further off than any noise.
ROUNDS = 3
MORE_IS_BETTER = ("Burst tokens a second", "Requests a second")


def measure(stick: Yardstick, client: Client) -> dict[str, float]:
    def run(tokens: int, requests: int, load: str, n: float, *, paced: bool) -> Outcome:
        command = client.command(stick.url, tokens, requests, load, n)
        return stick.run(command, PACED if paced else {})

    # Each flat-out run lasts a few seconds, whatever the client's speed.
    more = 1 if client.python_peer else 25
    light = run(TOKENS, 3 * FEW_STREAMS, "concurrency", FEW_STREAMS, paced=True)
    heavy = run(TOKENS, 4 * STREAMS, "rate", round(STREAMS / LIFETIME_S), paced=True)
    burst = run(1000, 128 * more, "concurrency", FEW_STREAMS, paced=False)
    single = run(1, 2000 * more, "concurrency", FEW_STREAMS, paced=False)
    true_s, (mean_s, p99_s) = heavy.true_s("arrival", "first_token"), client.ttft_s(heavy.folder)
    return {
        "CPU per token at 1,024 streams, µs": heavy.cpu_per_token_us,
        "CPU per token at 64 streams, µs": light.cpu_per_token_us,
        "Burst tokens a second": burst.truth["tokens_sent"] / burst.busy_s,
        "Requests a second": single.truth["completed"] / single.busy_s,
        "Peak memory, MiB": heavy.memory_mib,
        "First request after, s": min(light.truth["arrival"]) - light.began,
        "Error in mean TTFT at 1,024 streams, ms": abs(mean_s - true_s.mean()) * 1e3,
        "Error in its p99, ms": abs(p99_s - np.percentile(true_s, 99)) * 1e3,
        "Share of that load's rate kept, %": 100
        * (len(true_s) - 1)
        / np.ptp(heavy.truth["arrival"])
        / round(STREAMS / LIFETIME_S),
    }


def main(peers: Path, names: list[str]) -> int:
    chosen = {n: c for n, c in clients(peers).items() if not names or n in ("kvgauge", *names)}
    figures = {}
    with yardstick(MODEL) as stick:
        for name, client in chosen.items():
            rounds = [measure(stick, client) for _ in range(1 if client.python_peer else ROUNDS)]
            figures[name] = {k: float(np.median([each[k] for each in rounds])) for k in rounds[0]}
            print(name, rounds, file=sys.stderr, flush=True)
    print(f"| | {' | '.join(figures)} |\n|---|{'--:|' * len(figures)}")
    missed = False
    for row, ours in figures["kvgauge"].items():
        cells = []
        for name, own in figures.items():
            cell = f"{own[row]:,.0f}" if own[row] >= 100 else f"{own[row]:.3g}"
            if name != "kvgauge" and not row.startswith("Share"):
                ratio = ours / own[row] if row in MORE_IS_BETTER else own[row] / ours
                missed |= (short := chosen[name].python_peer and ratio < 2)
                cell += f" ({ratio:,.1f}×{', missed' * short})"
            cells.append(cell)
        print(f"| {row} | {' | '.join(cells)} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
