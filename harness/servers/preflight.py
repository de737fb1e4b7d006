"""Check that this machine can run a server before any time is spent on it."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from harness.servers.command import Command, LaunchSpec, build_commands, flag_text
from harness.servers.launch import free_ports
from harness.servers.models import check_access
from harness.telemetry import nvml
from harness.telemetry.gpus import gpus_with
from workloads.errors import InputError

# vLLM takes about this share of a card unless it is told otherwise.
_USUAL_UTILIZATION = 0.9
# A server that was killed a moment ago takes some seconds to give its memory back.
_RELEASE_WAIT_S = 20
_ASK_TORCH = "import torch; print(torch.version.cuda, torch.cuda.is_available())"


def problems(spec: LaunchSpec) -> Iterator[str]:
    checks: list[Callable[[], object]] = [partial(_check_gpus, spec), partial(free_ports, spec)]
    if spec.model:
        checks.append(partial(check_access, spec.model))
    for check in checks:
        try:
            check()
        except InputError as error:
            yield str(error)


def _check_gpus(spec: LaunchSpec) -> None:
    commands = build_commands(spec)
    if uuids := [uuid for command in commands for uuid in command.gpu_uuids]:
        _check_driver(commands[0])
        _check_memory(uuids, spec.arguments)


def _check_driver(command: Command) -> None:
    """vLLM's own torch is asked, since a compatibility package can make an old driver do."""
    answer = _ask_torch(Path(command.program).resolve().with_name("python"))
    if answer[:1] == ["None"]:
        raise InputError(
            f"The torch beside {command.program} is a CPU build. Run `make setup-gpu` in a new "
            "checkout or with VENV=.venv-gpu, or give --vllm-bin."
        )
    if answer[1:] == ["False"]:
        try:
            driver = gpus_with(command.gpu_uuids)[0].driver
        except nvml.NoGpu:
            driver = "that is installed"
        raise InputError(
            f"This vLLM is built for CUDA {answer[0]}, which the driver {driver} cannot run. "
            "Update the driver, or give a vLLM built for an older CUDA with --vllm-bin."
        )


@cache
def _ask_torch(python: Path) -> list[str]:
    """Empty where there is nothing to ask, as with a wrapper around a container."""
    if not python.exists():
        return []
    result = subprocess.run([python, "-P", "-c", _ASK_TORCH], capture_output=True, text=True)
    return result.stdout.split()[-2:]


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
