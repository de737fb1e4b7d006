from typing import Annotated

import typer

from harness.cli import options


def run(
    url: Annotated[list[str], typer.Option(help="A running vLLM server; one for each replica.")],
    workload: options.Workload,
    rate: options.Rate = None,
    arrivals: options.Arrivals = None,
    cv: options.Cv = None,
    concurrency: Annotated[int | None, options.count("Keep this many outstanding.")] = None,
    saturate: Annotated[
        bool, typer.Option("--saturate", help="Hold a backlog; measure μ.")
    ] = False,
    replay: Annotated[
        bool, typer.Option("--replay", help="Send a trace at its own times.")
    ] = False,
    replay_speed: Annotated[
        float | None,
        typer.Option(
            "--speed",
            "--replay-speed",
            callback=options.within(1e-4, 1e6),
            help="Replay this many times as fast. Default: 1.",
        ),
    ] = None,
    window: options.Window = None,
    requests: Annotated[int | None, options.count("Send this many.")] = None,
    duration: Annotated[
        float | None,
        options.seconds("Send for this long. Default: 60, the trace, or until μ is known."),
    ] = None,
    endpoint: options.Endpoint = "completions",
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    router: options.Router = "round-robin",
    tokenizer: options.Tokenizer = None,
    longbench: options.LongBench = None,
    max_num_seqs: options.MaxNumSeqs = None,
    max_num_batched_tokens: options.TokenBudget = None,
    kv_tokens: options.KvTokens = None,
    gpus: options.Gpus = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    time_every_token: Annotated[
        bool,
        typer.Option(
            "--time-every-token", help="Even under a heavy load, record every stream's token gaps."
        ),
    ] = False,
    api_key_env: options.ApiKeyEnv = "VLLM_API_KEY",
    allow_busy: options.AllowBusy = False,
    precision: options.Precision = None,
    stall_timeout: options.StallTimeout = 600,
    temperature: options.Temperature = 0,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Send one load to a running server, and record it.

    Example: kvgauge run --url http://127.0.0.1:8000 -w pd-1:1 --rate 2 --duration 120
    """
    given = dict(locals())

    from harness.cli import experiments, recording

    recording.record_one(experiments.run_session(given), given)
