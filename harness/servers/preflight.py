"""Check that this machine can run a server before any time is spent on it."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from harness.servers import toolchain
from harness.servers.command import Command, LaunchSpec, build_commands, flag_text
from harness.servers.launch import free_ports
from harness.servers.models import check_access
from harness.telemetry import nvml
from harness.telemetry.gpus import gpus_with
from harness.telemetry.torch_build import TorchBuild, python_of, torch_build
from workloads.errors import InputError

# vLLM takes about this share of a card unless it is told otherwise.
_USUAL_UTILIZATION = 0.9
# A server that was killed a moment ago takes some seconds to give its memory back.
_RELEASE_WAIT_S = 20


def problems(spec: LaunchSpec, *, check_gpus: bool = True) -> Iterator[str]:
    """What would stop the launch. Without `check_gpus`, only its ports and its model are tried."""
    if check_gpus:
        yield from _gpu_problems(spec)
    yield from _refusal(free_ports, spec)
    if spec.model:
        yield from _refusal(check_access, spec.model)


def _refusal[*Arguments](
    check: Callable[[*Arguments], object], *arguments: *Arguments
) -> Iterator[str]:
    try:
        check(*arguments)
    except InputError as error:
        yield str(error)


def _gpu_problems(spec: LaunchSpec) -> Iterator[str]:
    try:
        commands = build_commands(spec)
    except InputError as error:
        yield str(error)
        return
    if uuids := [uuid for command in commands for uuid in command.gpu_uuids]:
        yield from _refusal(_check_driver, commands[0])
        yield from _refusal(_check_memory, uuids, spec.arguments)
        yield from _compiler_problems(commands[0])


def _compiler_problems(command: Command) -> list[str]:
    if not (python := python_of(command.program)):
        return []
    asked = [python, toolchain.__file__]
    answer = subprocess.run(asked, env=command.environment, capture_output=True, text=True)
    marked = (line for line in answer.stdout.splitlines() if line.startswith(toolchain.MARK))
    return [line.removeprefix(toolchain.MARK) for line in marked]


def _check_driver(command: Command) -> None:
    """vLLM's own torch is asked, since a compatibility package can make an old driver do."""
    build = _torch_of(command.program)
    if build.version and not build.cuda:
        raise InputError(
            f"The torch beside {command.program} is a CPU build. Run `make setup-gpu` in a new "
            "checkout or with VENV=.venv-gpu, or give --vllm-bin."
        )
    if build.cuda and not build.finds_gpu and not toolchain.vllm_loads_cuda_compat():
        try:
            driver = gpus_with(command.gpu_uuids)[0].driver
        except nvml.NoGpu:
            driver = "that is installed"
        raise InputError(
            f"This vLLM is built for CUDA {build.cuda}, which the driver {driver} cannot run. "
            "Update the driver (docs/install.md), or give a vLLM built for an older CUDA with "
            "--vllm-bin."
        )


@cache
def _torch_of(program: str) -> TorchBuild:
    """Empty where there is nothing to ask. vLLM's own log will then say what is wrong."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if python := python_of(program):
            return torch_build(python, os.environ, start_cuda=True)
    return TorchBuild()


def _check_memory(uuids: Sequence[str], arguments: Sequence[str]) -> None:
    stated = flag_text(arguments, "--gpu-memory-utilization")
    try:
        wanted, gpus = _USUAL_UTILIZATION if stated is None else float(stated), gpus_with(uuids)
    except (ValueError, nvml.NoGpu):
        return  # vLLM will say what it makes of that.
    deadline = time.monotonic() + _RELEASE_WAIT_S
    for gpu in gpus:
        while (used := nvml.sample([gpu], 0)[0].memory_bytes) and gpu.memory_bytes:
            if used <= max(1 - wanted, 0.03) * gpu.memory_bytes:
                break
            if time.monotonic() > deadline:
                raise InputError(
                    f"{gpu.uuid} already has {used / 2**30:.1f} of its "
                    f"{gpu.memory_bytes / 2**30:.0f} GiB in use. Stop what `nvidia-smi` shows on "
                    "it, choose others with --gpus, or lower --gpu-memory-utilization."
                )
            time.sleep(1)
