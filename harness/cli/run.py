from functools import partial
from typing import Annotated, Literal

import typer

from harness.cli import options
from workloads.errors import InputError

_DEFAULT_DURATION_S = 60.0
_GAMMA_CV = 2.0


def run(
    url: Annotated[str, typer.Option(help="A running vLLM server.")],
    workload: options.Workload,
    rate: Annotated[
        float | None, typer.Option(callback=options.within(1e-4, 1e5), help="Requests a second.")
    ] = None,
    arrivals: Annotated[
        Literal["poisson", "constant", "gamma"] | None,
        typer.Option(help="How --rate is spaced. Default: poisson."),
    ] = None,
    cv: Annotated[
        float | None,
        typer.Option(
            callback=options.within(0.01, 10),
            help="For gamma: the gaps' deviation over their mean; above 1 is bursty. Default: 2.",
        ),
    ] = None,
    concurrency: Annotated[int | None, options.count("Keep this many outstanding.")] = None,
    saturate: Annotated[
        bool, typer.Option("--saturate", help="Hold a backlog; measure μ.")
    ] = False,
    requests: Annotated[int | None, options.count("Send this many.")] = None,
    duration: Annotated[
        float | None, options.seconds("Send for this long. Default: 60, or until μ is known.")
    ] = None,
    endpoint: options.Endpoint = "completions",
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    max_num_seqs: options.MaxNumSeqs = None,
    max_num_batched_tokens: options.TokenBudget = None,
    kv_tokens: options.KvTokens = None,
    gpus: options.Gpus = None,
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

    from analysis.run.schema import Load
    from harness.cli import recording, settings
    from harness.experiments.single import run_load, run_saturated
    from harness.load.process import reserve_sockets
    from workloads.spec import load_workload

    if sum(map(bool, (rate, concurrency, saturate))) != 1:
        raise InputError("Give exactly one of --rate, --concurrency and --saturate.")
    if requests and duration:
        raise InputError("Give --requests or --duration, not both.")
    if (arrivals and not rate) or (cv and arrivals != "gamma"):
        raise InputError("--arrivals goes with --rate, and --cv with --arrivals gamma.")
    chosen = load_workload(workload)
    if len(chosen.phases) > 1 and concurrency and not requests:
        raise InputError(f"{chosen.name}'s phases are shares of its requests. Add --requests.")
    load = Load(
        rate=rate,
        arrival_cv={"constant": 0.0, "gamma": cv or _GAMMA_CV}.get(arrivals or "", 1.0),
        concurrency=concurrency,
        requests=requests,
        duration_s=None if requests else duration or _DEFAULT_DURATION_S,
    )
    reserve_sockets(min(concurrency or 0, requests or concurrency or 0))
    experiment = partial(run_saturated, duration, requests) if saturate else partial(run_load, load)
    recording.record(settings.session("run", given, [chosen]), experiment, as_json)
