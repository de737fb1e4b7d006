"""Turn the options that verbs share into what the harness needs.

`given` maps a verb's parameter names to their values; a verb may lack some of them.
"""

import itertools
import secrets
import shlex
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from analysis.run.schema import Settings
from harness.experiments.session import Session
from harness.servers.client import base_url, read_api_key
from harness.servers.command import LaunchSpec
from workloads.errors import InputError
from workloads.model import Workload

Given = Mapping[str, Any]

_PASSED_TO_VLLM = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "max_model_len",
    "gpu_memory_utilization",
    "tensor_parallel_size",
)


def folder(verb: str, given: Given) -> Path:
    name = f"{verb}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    return Path(given["out"] or Path("results", name))


def launch_spec(given: Given) -> LaunchSpec:
    flags = [
        (f"--{key.replace('_', '-')}", str(given[key])) for key in _PASSED_TO_VLLM if given[key]
    ]
    try:
        extra = shlex.split(given["vllm_args"])
    except ValueError as error:
        raise InputError(f"Cannot read --vllm-args: {error}. Check its quotes.") from None
    return LaunchSpec(
        arguments=(*itertools.chain(*flags), *extra),
        **_set(given, "model", "virtual_gpu", "speed", "kv_tokens", "vllm_bin", "gpus", "port"),
    )


def session(
    verb: Literal["run", "validate"], given: Given, workloads: Sequence[Workload]
) -> Session:
    settings = _set(
        given, "seed", "endpoint", "temperature", "tolerance", "precision", "allow_busy"
    )
    return Session(
        verb=verb,
        command=_command_to_repeat(),
        folder=folder(verb, given),
        settings=Settings(
            stall_timeout_s=given["stall_timeout"], saturate=given.get("saturate", True), **settings
        ),
        workloads=tuple(workloads),
        server=launch_spec(given) if given["url"] is None else base_url(given["url"]),
        model=given["model"],
        gpus=given["gpus"],
        api_key=read_api_key(given["api_key_env"]),
        stated=_set(
            {**given, "token_budget": given["max_num_batched_tokens"]},
            *("max_num_seqs", "token_budget", "block_size", "kv_tokens"),
        ),
    )


def _set(given: Given, *names: str) -> dict[str, Any]:
    return {name: given[name] for name in names if given.get(name) is not None}


def _command_to_repeat() -> tuple[str, ...]:
    """This command line without --out, since a folder is never used twice."""
    pairs = itertools.pairwise(["", "kvgauge", *sys.argv[1:]])
    return tuple(word for before, word in pairs if "--out" not in (before, word.split("=")[0]))
