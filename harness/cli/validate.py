from typing import Annotated, Literal

import typer

from harness.cli import options
from workloads.errors import InputError
from workloads.presets import MINI_MIXES, PAPER_MIXES

_DEMO: dict[str, object] = {"precision": 0.03}
# Slowed until two cores can carry vLLM's Python front end.
_DEMO_SERVER: dict[str, object] = {
    "virtual_gpu": "a100-40gb",
    "kv_tokens": 13_100,
    "max_num_batched_tokens": 512,
    "speed": 0.6,
}


def validate(
    suite: Annotated[
        Literal["demo"] | None,
        typer.Argument(metavar="[SUITE]", help="demo: a tenth of the paper, on the virtual GPU."),
    ] = None,
    url: Annotated[list[str] | None, typer.Option(help="A running vLLM server.")] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=options.WORKLOAD_HELP + " May be repeated."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model to launch; with --url, the one to use.")
    ] = None,
    virtual_gpu: options.VirtualGpu = None,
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
    kv_tokens: options.KvTokens = None,
    max_model_len: options.MaxModelLen = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    speed: options.Speed = None,
    vllm_bin: options.VllmBin = None,
    vllm_args: options.VllmArgs = "",
    port: options.Port = 0,
    gpus: options.Gpus = None,
    endpoint: options.Endpoint = "completions",
    api_key_env: options.ApiKeyEnv = "VLLM_API_KEY",
    allow_busy: options.AllowBusy = False,
    stall_timeout: options.StallTimeout = 600,
    temperature: options.Temperature = 0,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Measure μ, check it against theory, and write a report.

    Give a running server with --url, or launch one with --model or --virtual-gpu. With none of
    them and no workload, it runs the demo. The default workloads are the paper's three mixes.

    Example: kvgauge validate --url http://127.0.0.1:8000 -w pd-1:1
    """
    given = dict(locals()) | {"url": url[0] if url else None}

    from harness.cli import recording, settings
    from workloads.spec import load_workload

    names = workload or PAPER_MIXES
    if suite or not (url or model or virtual_gpu or workload or gpus or vllm_bin):
        names = workload or MINI_MIXES
        demo = _DEMO | ({} if url or model else _DEMO_SERVER)
        given |= {name: given[name] or value for name, value in demo.items()}
    if not (url or model or given["virtual_gpu"]):
        raise InputError(
            "Name the server: --url for a running one, --model to launch one on this machine's "
            "GPUs, or --virtual-gpu a100-40gb to rehearse."
        )
    launch_only = (virtual_gpu, speed, vllm_bin, vllm_args, port, max_model_len)
    if url and any((*launch_only, gpu_memory_utilization, tensor_parallel_size)):
        raise InputError("--url is a server that is already running. Leave out the launch options.")
    if url and len(url) > 1:
        raise InputError("Give one --url. To validate several servers, run once for each.")
    session = settings.session("validate", given, [load_workload(name) for name in names])
    swept = {"first": 1, "all": len(names), "none": 0}[sweep]
    multiples = _multiples(loads)

    from harness.experiments.validate import Validation

    recording.record(session, Validation(duration, multiples, swept, sweep_duration), as_json)


def _multiples(text: str) -> tuple[float, ...]:
    try:
        loads = sorted({float(word) for word in text.split(",")})
    except ValueError:
        loads = []
    if not loads or not all(0.01 <= load <= 50 for load in loads):
        raise InputError("--loads takes multiples of μ from 0.01 to 50, as in 0.5,0.8,1.3,2.")
    return tuple(loads)
