from typing import Annotated, Literal

import typer

from harness.cli import options
from workloads.errors import InputError
from workloads.presets import MINI_MIXES

_DEMO: dict[str, object] = {"precision": 0.03, "workload": MINI_MIXES}
# Slowed until two cores can carry vLLM's Python front end.
_DEMO_SERVER: dict[str, object] = {
    "virtual_gpu": "a100-40gb",
    "kv_tokens": 13_100,
    "max_num_batched_tokens": 512,
    "speed": 0.6,
}


def validate(
    context: typer.Context,
    suite: Annotated[
        str | None,
        typer.Argument(
            metavar="[SUITE]", help="demo, quick, paper-a100, paper-virtual, node, or a TOML file."
        ),
    ] = None,
    url: options.Urls = None,
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=options.WORKLOAD_HELP + " May be repeated."),
    ] = None,
    model: options.ModelToLaunch = None,
    virtual_gpu: options.VirtualGpu = None,
    profile: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Predict from this profile instead of calibrating."),
    ] = None,
    dry_run: options.DryRun = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, or with the latest.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="SERVER", help="Run only this server of the suite.")
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(
            callback=options.within(1e-4, 1), help="The largest gap that passes, as a share."
        ),
    ] = 0.10,
    sweep: Annotated[
        Literal["first", "all", "none"], typer.Option(help="Which workloads get a stability sweep.")
    ] = "first",
    loads: Annotated[
        str, typer.Option(help="The sweep's rates, as multiples of μ.")
    ] = "0.5,0.8,1.3,2",
    rates: Annotated[
        str | None,
        typer.Option(help="The sweep's rates in req/s, in place of --loads."),
    ] = None,
    scaling: Annotated[
        bool, typer.Option(help="With several engines, also measure one of them alone.")
    ] = True,
    duration: Annotated[
        float | None, options.seconds("Measure each μ for this long. Default: until it is known.")
    ] = None,
    sweep_duration: Annotated[
        float | None, options.seconds("Judge each rate over this long. Default: until it is clear.")
    ] = None,
    precision: options.Precision = None,
    max_num_seqs: options.MaxNumSeqs = None,
    max_num_batched_tokens: options.TokenBudget = None,
    block_size: options.BlockSize = None,
    watermark: options.Watermark = None,
    kv_tokens: options.KvTokens = None,
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    data_parallel_size: options.DataParallelSize = None,
    api_server_count: options.ApiServerCount = None,
    replicas: options.Replicas = None,
    router: options.Router = "round-robin",
    tokenizer: options.Tokenizer = None,
    longbench: options.LongBench = None,
    speed: options.Speed = None,
    vllm_bin: options.VllmBin = None,
    vllm_args: options.VllmArgs = "",
    port: options.Port = 0,
    gpus: options.Gpus = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    endpoint: options.Endpoint = "completions",
    api_key_env: options.ApiKeyEnv = "VLLM_API_KEY",
    allow_busy: options.AllowBusy = False,
    stall_timeout: options.StallTimeout = 600,
    temperature: options.Temperature = 0,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Calibrate, predict μ, measure it, and write a report.

    Give a suite, a running server with --url, or launch one with --model or --virtual-gpu. With
    none of them and no workload, it runs the demo. Workloads default to the paper's three mixes.

    Example: kvgauge validate --url http://127.0.0.1:8000 -w pd-1:1
    """
    given = dict(locals())

    from harness.cli import experiments, recording, resuming

    if resume:
        resuming.repeat_recorded(context, "suite")
    if suite and suite.lower() != "demo":
        from harness.cli.suite import run_suite

        run_suite(suite, context, given)
    if only:
        raise InputError("--only chooses among a suite's servers. Name a suite, or leave it out.")
    if suite or not (url or model or virtual_gpu or workload or gpus or vllm_bin):
        demo = _DEMO | ({} if url or model else _DEMO_SERVER)
        given |= {name: given[name] or value for name, value in demo.items()}
    recording.record_one(experiments.validation_session(given), given)
