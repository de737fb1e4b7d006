"""Options that several verbs share."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

# A verb's parameter names and their values. A verb may lack some of them.
Given = Mapping[str, Any]


def within(low: float, high: float) -> Callable[[float | None], float | None]:
    """A range check that, unlike typer's own, turns away nan."""

    def check(value: float | None) -> float | None:
        if value is not None and (math.isnan(value) or not low <= value <= high):
            raise typer.BadParameter(f"give a number from {low:g} to {high:,.10g}.")
        return value

    return check


def count(help: str, *names: str, most: int = 10**9) -> Any:
    return typer.Option(*names, help=help, metavar="N", callback=within(1, most))


def seconds(help: str) -> Any:
    return typer.Option(help=help, metavar="SECONDS", callback=within(0.01, 30 * 86_400))


def _ray_address(text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"auto|([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", text):
        raise typer.BadParameter("give the HOST:PORT that `ray start --head` printed, or auto.")
    return text


_AS_IN_VLLM = "As in `vllm serve`."
WORKLOAD_HELP = "A preset (pd-1:1), a TOML or trace file, or lengths (prompt=10..1600,output=128)."

Workload = Annotated[str, typer.Option("--workload", "-w", help=WORKLOAD_HELP)]
Urls = Annotated[
    list[str] | None, typer.Option(help="A running vLLM server; one for each replica.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the plan, its GPU time and any problems.")
]
Window = Annotated[
    str | None, typer.Option(metavar="START..END", help="Use only these seconds of a trace.")
]
LongBench = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Read longbench-v2 from this file instead of the hub."),
]
Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="For real text. Default: the served model's own."),
]
TokenizerOrModel = Annotated[
    str | None,
    typer.Option("--model", "--tokenizer", metavar="MODEL", help="Whose tokens to count text in."),
]
Rate = Annotated[float | None, typer.Option(callback=within(1e-4, 1e5), help="Requests a second.")]
Arrivals = Annotated[
    Literal["poisson", "constant", "gamma"] | None,
    typer.Option(help="How --rate is spaced. Default: poisson."),
]
Cv = Annotated[
    float | None,
    typer.Option(
        callback=within(0.01, 10),
        help="For gamma: the gaps' deviation over their mean; above 1 is bursty. Default: 2.",
    ),
]
Router = Annotated[
    Literal["round-robin", "least-outstanding"],
    typer.Option(help="How requests are spread over several URLs or replicas."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A new folder for the run. Default: in results/.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32, help="Fixes lengths and arrivals.")]
Endpoint = Annotated[Literal["completions", "chat"], typer.Option(help="Which API to send to.")]
Temperature = Annotated[float, typer.Option(callback=within(0, 2), help="Sent with each request.")]
Precision = Annotated[
    float | None,
    typer.Option(
        callback=within(1e-4, 0.5),
        help="Stop measuring μ when its interval is ± this share. Default: 0.01.",
    ),
]
StallTimeout = Annotated[float, seconds("Give up after this long with no token on any stream.")]
AllowBusy = Annotated[
    bool, typer.Option("--allow-busy", help="Saturate a server even if others may be using it.")
]
ApiKeyEnv = Annotated[
    str, typer.Option(metavar="NAME", help="The environment variable that holds the API key.")
]
Gpus = Annotated[
    str | None, typer.Option(help="The server's GPUs, as nvidia-smi's indices or UUIDs: 0,1.")
]

Workers = Annotated[
    int | None, count("Processes that share the load. Default: 1, or one a Ray node.", most=256)
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        callback=_ray_address,
        help="Send load from, and read GPUs on, this Ray cluster: HOST:PORT or auto.",
    ),
]

MaxNumSeqs = Annotated[int | None, count("vLLM's limit on running requests.")]
TokenBudget = Annotated[int | None, count("vLLM's limit on the tokens in a step.")]
BlockSize = Annotated[int | None, count("Tokens in a block of the KV cache.", most=65_536)]
Watermark = Annotated[
    float | None,
    typer.Option(
        callback=within(0, 0.9), help="The share of the cache that admission leaves free."
    ),
]
KvTokens = Annotated[int | None, count("M: the KV cache's size in tokens, for each engine.")]

ModelToLaunch = Annotated[
    str | None, typer.Option(help="The model to launch; with --url, the one to use.")
]
VirtualGpu = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Launch on a virtual card, such as a100-40gb or h100-80gb."),
]
Speed = Annotated[
    float | None,
    typer.Option(callback=within(0.01, 100), help="The virtual GPU's speed. Default: 1."),
]
VllmBin = Annotated[str | None, typer.Option(metavar="PATH", help="The `vllm` program to launch.")]
VllmArgs = Annotated[
    str, typer.Option(help="More flags for `vllm serve`, quoted as one.", show_default=False)
]
Port = Annotated[
    int, typer.Option(min=0, max=65_535, help="The launched server's port; 0 is any free one.")
]
MaxModelLen = Annotated[int | None, count(_AS_IN_VLLM)]
TensorParallelSize = Annotated[int | None, count(_AS_IN_VLLM, most=1024)]
DataParallelSize = Annotated[int | None, count("Passed to a launched vLLM.", most=1024)]
ApiServerCount = Annotated[int | None, count("Passed to a launched vLLM.", most=1024)]
Engines = Annotated[
    int | None, count("How many engines share the load. Default: as calibrated, or 1.", most=4096)
]
Replicas = Annotated[int | None, count("Launch this many servers, on GPUs of their own.", most=64)]
GpuMemoryUtilization = Annotated[
    float | None, typer.Option(callback=within(0.01, 1), help=_AS_IN_VLLM)
]

Catalogue = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Your own GPUs and prices, as TOML.")
]
CatalogueModel = Annotated[
    str | None, typer.Option(help="A hub name, a folder or a config.json; with --gpu, what runs.")
]
Dtype = Annotated[str | None, typer.Option(help=_AS_IN_VLLM)]
VllmVersion = Annotated[
    str | None, typer.Option(help="Whose memory rules and defaults to take. Default: 0.36.")
]
PrefixCaching = Annotated[
    bool | None,
    typer.Option("--enable-prefix-caching/--no-enable-prefix-caching", help=_AS_IN_VLLM),
]
