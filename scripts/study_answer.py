"""Ask kvgauge and guidellm's sweep for one server's limit, and compare error and server time.

The truth is vLLM's own count of tokens while Poisson arrivals outrun it. Requests of one length
that all begin at once stay in step for ever and are served more slowly, so that is counted too.
Usage: study_answer.py PEERS
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
from studies import Results, conclude, kvgauge, serving
from yardstick import QUIET

from harness.servers.virtual.model import write_model

# The lengths are those of guidellm's README.
PROMPT, OUTPUT, SLOTS = 256, 128, 48
SETTLE_S, SEEDS, OVERLOAD = 20, 3, 1.25


def sweep(peers: Path, url: str, folder: Path) -> tuple[float, int, float]:
    """Its highest rate, the prompt's length with the chat template, and the server time."""
    line = (
        f"run --backend kind=openai_http,target={url} --profile kind=sweep "
        "--constraint kind=max_duration,seconds=30 "
        f"--data kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={OUTPUT} "
        f"--tokenizer kind=huggingface_auto,model={folder} --output kind=json,path=out.json"
    )
    command = [str(peers / "guidellm/bin/guidellm"), *line.split()]
    subprocess.run(command, cwd=folder, env=os.environ | QUIET, stdout=sys.stderr, check=True)
    stages = json.loads((folder / "out.json").read_text())["benchmarks"]
    rates = [each["metrics"]["requests_per_second"]["successful"]["mean"] for each in stages]
    print("guidellm's stages:", np.round(rates, 3), file=sys.stderr)
    prompt = stages[1]["metrics"]["prompt_token_count"]["successful"]["mean"]
    return max(rates), round(prompt), sum(each["duration"] for each in stages)


def wait_until_idle(url: str) -> None:
    while True:
        with urllib.request.urlopen(f"{url}/metrics") as page:
            if not any(map(float, re.findall(rb"num_requests_running\{.*\} (.*)", page.read()))):
                return
        time.sleep(1)


def answers(peers: Path, folder: Path) -> Results:
    write_model(folder)
    with serving(f"--virtual-gpu a100-40gb --model {folder} --max-num-seqs {SLOTS}") as url:
        theirs, prompt, their_s = sweep(peers, url, folder)
        wait_until_idle(url)

        def run(name: str, flags: str) -> tuple[float, pd.DataFrame]:
            line = f"run --url {url} --endpoint chat -w prompt={prompt},output={OUTPUT} {flags}"
            found = kvgauge(*line.split(), "--out", str(folder / name))
            return found.get("mu_measured", 0), pd.read_csv(folder / name / "server.csv")

        ours = [run(f"seed-{seed}", f"--saturate --seed {seed}") for seed in range(SEEDS)]

        def counted(name: str, load: str, seconds: int) -> float:
            _, scrapes = run(name, f"{load} --duration {seconds}")
            full = scrapes[scrapes.time_s.between(SETTLE_S, seconds)]
            assert full.waiting.min() > 0
            return float(np.polyfit(full.time_s, full.output_tokens, 1)[0] / OUTPUT)

        true = counted("truth", f"--rate {OVERLOAD * theirs}", 110)
        in_step = counted("in-step", f"--concurrency {3 * SLOTS}", 50)
    errors, times_s = [mu / true - 1 for mu, _ in ours], [np.ptp(t.time_s) for _, t in ours]
    yield f"true limit {true:.3f} a second; a request lives {SLOTS / true:.1f} s", True
    yield f"in step, from a cold start: {in_step:.3f} a second", True
    listed = ", ".join(f"{error:+.2%}" for error in errors)
    yield (
        f"error: guidellm {theirs / true - 1:+.2%}; kvgauge {listed}",
        max(map(abs, errors)) <= abs(theirs / true - 1) / 2,
    )
    listed = ", ".join(f"{each:.0f} s" for each in times_s)
    yield f"server time: guidellm {their_s:.0f} s; kvgauge {listed}", max(times_s) <= their_s / 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(conclude([answers(Path(sys.argv[1]).resolve(), Path(scratch))]))
