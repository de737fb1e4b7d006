"""Healthy servers that the theory does not describe are recognised, measured, and never failed."""

import asyncio
import json
import time
from pathlib import Path

import pytest

from tests.fake_server import HEAD, FakeServer, chunk, ending, reply, token

FIXTURES = Path(__file__).parents[1] / "fixtures"
STEP_S, PROMPT_TOKEN_S, KV_TOKENS = 0.008, 5e-5, 16_000

pytestmark = pytest.mark.alone


class Engines(FakeServer):
    """Engines that each stop decoding while they compute a prompt. Options make them otherwise."""

    def __init__(
        self,
        count=1,
        *,
        has_metrics=True,
        lock_step=False,
        obeys_rank=True,
        prompts_elsewhere=False,
        hiccups=0,
        kv_per_token=1,
        connector=None,
        page="",
        models=None,
    ):
        super().__init__()
        vars(self).update({name: value for name, value in locals().items() if name != "self"})
        self.contexts = [{} for _ in range(count)]
        self.prompt_tokens, self.output_tokens = [0] * count, [0] * count
        self.busy_until, self.slots, self.rank = [0.0] * count, asyncio.Semaphore(8), None

    def metrics(self):
        if not self.has_metrics:
            return reply(404, b"")
        info = f'block_size="16",num_gpu_blocks="{self.count * (KV_TOKENS // 16 + 1)}"'
        lines = [self.page, f"vllm:cache_config_info{{{info}}} 1"]
        for engine, contexts in enumerate(self.contexts):
            values = {
                "num_requests_running": len(contexts),
                "num_requests_waiting": self.open - sum(map(len, self.contexts)),
                "kv_cache_usage_perc": self.kv_per_token * sum(contexts.values()) / KV_TOKENS,
                "prompt_tokens_total": self.prompt_tokens[engine],
                "generation_tokens_total": self.output_tokens[engine],
            }
            if self.connector:
                asked = values["external_prefix_cache_queries_total"] = self.prompt_tokens[engine]
                values["external_prefix_cache_hits_total"] = asked if self.connector == "pd" else 0
            lines += [f'vllm:{name}{{engine="{engine}"}} {value}' for name, value in values.items()]
        return reply(200, "\n".join([*lines, ""]).encode())

    async def _route(self, path, headers, body, writer):
        self.rank = headers.get("x-data-parallel-rank") if self.obeys_rank else None
        if path == "/v1/models" and self.models:
            writer.write(reply(200, self.models))
        else:
            await super()._route(path, headers, body, writer)

    async def generate(self, body, writer):
        least = min(range(self.count), key=lambda engine: len(self.contexts[engine]))
        engine, prompt, tokens = int(self.rank or least), len(body["prompt"]), body["max_tokens"]
        async with self.slots:
            self.prompt_tokens[engine] += prompt
            self.contexts[engine][writer] = prompt
            done = max(self.busy_until[engine], time.monotonic()) + prompt * PROMPT_TOKEN_S
            hiccup = prompt > 1000 and self.hiccups > 0
            self.hiccups -= hiccup
            for held in range(self.count):
                if (held == engine or self.lock_step) and (hiccup or not self.prompts_elsewhere):
                    self.busy_until[held] = done
            writer.write(HEAD)
            for index in range(1, tokens + 1):
                wait_s = max(done, self.busy_until[engine]) - time.monotonic()
                await asyncio.sleep(max(wait_s, 0) + STEP_S)
                if writer.is_closing():
                    break
                self.output_tokens[engine] += 1
                self.contexts[engine][writer] += 1
                writer.write(chunk(token(finish="length" if index == tokens else None)))
            else:
                writer.write(chunk(ending(prompt, tokens)) + chunk(b""))
            del self.contexts[engine][writer]


@pytest.fixture
def engines(server):
    started = []
    yield lambda *count, **options: started.append(Engines(*count, **options)) or started[-1].url
    for each in started:
        each.close()


def labels_of(name):
    lines = (FIXTURES / f"{name}_metrics.txt").read_text().splitlines()
    return next(line for line in lines if line.startswith("vllm:cache_config_info"))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"page": labels_of("gpt_oss")}, "sliding-window"),
        ({"connector": "offload"}, "offloads KV cache"),
        ({"connector": "pd"}, "prefill/decode proxy"),
        ({"has_metrics": False, "prompts_elsewhere": True, "hiccups": 1}, "prefill/decode proxy"),
        ({"kv_per_token": 2}, "one token of KV cache"),
        ({"count": 2, "lock_step": True}, "wait for each other"),
        ({"count": 2, "obeys_rank": False}, "X-data-parallel-rank"),
    ],
    ids=["windows", "offload", "decode engine", "proxy", "KV use", "lock-step", "no pinning"],
)
def test_a_server_that_is_not_described_is_not_calibrated(kvgauge, engines, options, named):
    limits = f"--kv-tokens {KV_TOKENS} --max-num-batched-tokens 512 --allow-busy"
    result = kvgauge(f"calibrate --url {engines(**options)} {limits} --out p.json")
    assert (result.code, named in result.err) == (2, True), result.err


@pytest.mark.parametrize("options", [{"count": 2}, {"has_metrics": False}], ids=["two", "bare"])
def test_a_plain_server_is_not_taken_for_one_of_those(kvgauge, engines, tmp_path, options):
    load = "-w prompt=9,output=3 --saturate --requests 20 --max-num-seqs 1000 --kv-tokens 16000"
    kvgauge(f"run --url {engines(**options)} {load} --allow-busy --out run")
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert "recognise" in [stage["purpose"] for stage in manifest["stages"]]
    server = manifest["server"]
    assert (server["capacity"]["departure"], server["ignores_rank"]) == ("", False)


def test_sglang_gets_its_rate_and_the_reason_but_no_verdict(kvgauge, engines, tmp_path):
    models = json.loads((FIXTURES / "sglang_models.json").read_text())
    models["data"][0]["root"] = "s3://key:very-secret@bucket/weights?signature=very-secret"
    url, load = engines(has_metrics=False, models=models), "-w prompt=9,output=20 --duration 6"
    result = kvgauge(f"validate --url {url} {load} --sweep none --allow-busy --out run --json")
    (row,) = result.json["rows"]
    assert (result.code, row["verdict"], row["mu_predicted"]) == (3, "inconclusive", None)
    assert 0 < row["mu_measured"] <= 8 / (20 * STEP_S)
    assert "it is SGLang" in result.json["warnings"][0]
    report = (tmp_path / "run/report.md").read_text()
    assert "μ was measured, but there is no verdict" in report
    assert "loaded from s3://bucket/weights" in report
    assert "very-secret" not in report + (tmp_path / "run/run.json").read_text()
