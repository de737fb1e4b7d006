"""Each load generator's command line, and where it reports time to the first token."""

import importlib.util
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from studies import KVGAUGE

MODEL = "openai-community/gpt2"
PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Client:
    line: str
    # Fills {load} in the line, from {n}.
    at_once: str
    at_rate: str
    # The mean and p99, in seconds, from the folder that it ran in.
    ttft_s: Callable[[Path], tuple[float, float]]
    python_peer: bool = True

    def command(self, url: str, tokens: int, requests: int, load: str, n: float) -> list[str]:
        shape = (self.at_rate if load == "rate" else self.at_once).format(n=n)
        return shlex.split(self.line.format(url=url, tokens=tokens, requests=requests, load=shape))


def _json(path: Path) -> Any:
    return json.loads(path.read_text())


def _ours(folder: Path) -> tuple[float, float]:
    lines = (folder / "log").read_text().splitlines()
    figures = json.loads("".join(lines[lines.index("{") :]))["ttft_s"]
    return figures["mean"], figures["p99"]


def _vllm(folder: Path) -> tuple[float, float]:
    figures = _json(next(folder.glob("*.json")))
    return figures["mean_ttft_ms"] / 1e3, figures["p99_ttft_ms"] / 1e3


def _aiperf(folder: Path) -> tuple[float, float]:
    figures = _json(next(folder.rglob("profile_export_aiperf.json")))["time_to_first_token"]
    return figures["avg"] / 1e3, figures["p99"] / 1e3


def _guidellm(folder: Path) -> tuple[float, float]:
    (only,) = _json(folder / "out.json")["benchmarks"]
    figures = only["metrics"]["time_to_first_token_ms"]["successful"]
    return figures["mean"] / 1e3, figures["percentiles"]["p99"] / 1e3


def clients(peers: Path) -> dict[str, Client]:
    """`peers` holds the environments that `make peers` installs."""
    tokenizer = snapshot_download(MODEL, allow_patterns=["tokenizer*.json", "config.json"])
    vllm = importlib.util.find_spec("vllm")
    assert vllm
    assert vllm.origin
    bench = (
        f"bench serve --backend openai --base-url {{url}} --model {MODEL} --tokenizer {tokenizer} "
        f"--dataset-name random --random-input-len {PROMPT_TOKENS} --random-output-len {{tokens}} "
        "--num-prompts {requests} --ignore-eos --disable-tqdm --save-result {load}"
    )
    shapes = "--max-concurrency {n}", "--request-rate {n} --burstiness 1e9"
    return {
        "kvgauge": Client(
            f"{KVGAUGE} run --url {{url}} -w prompt={PROMPT_TOKENS},output={{tokens}} "
            "--requests {requests} {load} --out run --json",
            "--concurrency {n}",
            "--rate {n} --arrivals constant",
            _ours,
            python_peer=False,
        ),
        "vllm-rs": Client(
            f"{Path(vllm.origin).with_name('vllm-rs')} {bench}", *shapes, _vllm, python_peer=False
        ),
        "vllm bench": Client(f"{Path(KVGAUGE).with_name('vllm')} {bench}", *shapes, _vllm),
        "aiperf": Client(
            f"{peers / 'aiperf/bin/aiperf'} profile --model {MODEL} --tokenizer {MODEL} "
            f"--url {{url}} --endpoint-type completions --streaming --isl {PROMPT_TOKENS} "
            "--osl {tokens} --request-count {requests} --no-gpu-telemetry "
            "--use-server-token-count --ui-type none {load}",
            "--concurrency {n}",
            "--request-rate {n} --arrival-pattern constant",
            _aiperf,
        ),
        "guidellm": Client(
            f"env GUIDELLM__MAX_WORKER_PROCESSES=1 GUIDELLM__MAX_CONCURRENCY=4096 "
            f"{peers / 'guidellm/bin/guidellm'} run --disable-console-interactive "
            "--backend kind=openai_http,target={url},request_format=/v1/completions "
            f"--tokenizer kind=huggingface_auto,model={tokenizer} "
            f"--data kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={{tokens}} "
            "--constraint kind=max_requests,count={requests} --output kind=json,path=out.json "
            "--profile {load}",
            "kind=concurrent,streams={n}",
            "kind=constant,rate={n}",
            _guidellm,
        ),
    }
