"""Turn the options that verbs share into what the harness needs."""

import itertools
import shlex
from collections.abc import Sequence
from typing import Any

import typer

from analysis.run.schema import Settings, Verb
from harness.cli.folders import command_to_repeat, folder
from harness.cli.options import Given
from harness.experiments.session import Experiment, Session
from harness.servers.client import base_url, read_api_key
from harness.servers.command import LaunchSpec
from workloads.errors import InputError
from workloads.traffic import Source

_PASSED_TO_VLLM = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "watermark",
    "max_model_len",
    "gpu_memory_utilization",
    "tensor_parallel_size",
    "data_parallel_size",
    "api_server_count",
)
# Those that mean nothing for a server that is already running.
LAUNCH_OPTIONS = (
    *("virtual_gpu", "speed", "vllm_bin", "vllm_args", "port", "replicas"),
    *_PASSED_TO_VLLM[4:],
)


def typed_options(context: typer.Context) -> dict[str, Any]:
    """Those on the command line, as against defaults."""
    return {
        name: value
        for name, value in context.params.items()
        if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }


def launch_spec(given: Given) -> LaunchSpec:
    flags = [
        (f"--{key.replace('_', '-')}", str(given[key])) for key in _PASSED_TO_VLLM if given.get(key)
    ]
    try:
        extra = shlex.split(given["vllm_args"])
    except ValueError as error:
        raise InputError(f"Cannot read --vllm-args: {error}. Check its quotes.") from None
    return LaunchSpec(
        arguments=(*itertools.chain(*flags), *extra),
        **_set(given, "model", "virtual_gpu", "speed", "kv_tokens", "vllm_bin", "gpus", "port"),
        replicas=given["replicas"] or 1,
    )


def session(
    verb: Verb,
    given: Given,
    sources: Sequence[Source],
    experiment: Experiment,
) -> Session:
    settings = _set(
        given, "seed", "endpoint", "temperature", "tolerance", "precision", "allow_busy", "router"
    )
    return Session(
        verb=verb,
        command=command_to_repeat(),
        folder=folder(verb, given),
        settings=Settings(
            stall_timeout_s=given["stall_timeout"], saturate=given.get("saturate", True), **settings
        ),
        sources=tuple(sources),
        experiment=experiment,
        server=_server(given),
        tokenizer=given.get("tokenizer"),
        resume=given.get("resume", False),
        ray=given.get("ray"),
        workers=given.get("workers"),
        model=given["model"],
        gpus=given["gpus"],
        api_key=read_api_key(given["api_key_env"]),
        stated=_set(
            {**given, "token_budget": given["max_num_batched_tokens"]},
            *("max_num_seqs", "token_budget", "block_size", "kv_tokens", "watermark"),
        ),
    )


def _server(given: Given) -> tuple[str, ...] | LaunchSpec:
    if not given["url"]:
        if not (given["model"] or given["virtual_gpu"]):
            raise InputError(
                "Name the server: --url for a running one, --model to launch one on this machine's "
                "GPUs, or --virtual-gpu a100-40gb to rehearse."
            )
        if given.get("ray"):
            raise InputError(
                "A launched server listens on this machine alone. With --ray, give a --url; to "
                "use more cores here, give only --workers."
            )
        return launch_spec(given)
    if any(given.get(name) for name in LAUNCH_OPTIONS):
        raise InputError("--url is a server that is already running. Leave out the launch options.")
    urls = tuple(map(base_url, given["url"]))
    if len(set(urls)) < len(urls):
        raise InputError("A --url is given twice. Give each replica once.")
    return urls


def _set(given: Given, *names: str) -> dict[str, Any]:
    return {name: given[name] for name in names if given.get(name) is not None}
