"""Start vLLM, wait for it, and leave no process of it behind."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import psutil

from harness.servers.client import connect
from harness.servers.command import HOST, LaunchSpec, build_command
from harness.servers.startup_log import explain
from harness.servers.virtual.model import write_model
from workloads.errors import InputError

STARTUP_LIMIT_S = 20 * 60
_SHUTDOWN_LIMIT_S = 15
# Reading returns when kvgauge dies, even by SIGKILL, since that closes the pipe.
_GUARD = 'read _; kill -TERM "-$0"; sleep 5; kill -KILL "-$0"'


@dataclass(frozen=True)
class Launched:
    url: str
    command: tuple[str, ...]
    gpu_uuids: list[str]
    process: subprocess.Popen[bytes]

    def exposed_ports(self) -> list[int]:
        """Ports that vLLM opened beyond loopback for its own use; no flag of its prevents that."""
        ports = set()
        with contextlib.suppress(psutil.Error):
            leader = psutil.Process(self.process.pid)
            for process in (leader, *leader.children(recursive=True)):
                for each in process.net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN and each.laddr[0] not in (HOST, "::1"):
                        ports.add(each.laddr[1])
        return sorted(ports)


@contextlib.asynccontextmanager
async def launch(spec: LaunchSpec, log: Path) -> AsyncIterator[Launched]:
    command = build_command(spec)
    port = _free_port(spec.port)
    with contextlib.ExitStack() as stack:
        model = spec.model
        if model is None:
            model = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvgauge-model-"))
            write_model(Path(model))
        process = subprocess.Popen(
            [
                command.program,
                "serve",
                model,
                *command.arguments,
                "--host",
                HOST,
                "--port",
                str(port),
            ],
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("ab")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(process.pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.enter_context(guard)
        stack.callback(guard.kill)
        stack.callback(_stop, process)
        url = f"http://{HOST}:{port}"
        await _wait_until_ready(url, process, log)
        shown = ("vllm", "serve", spec.model or "VIRTUAL_MODEL", *command.arguments)
        yield Launched(url, shown, command.gpu_uuids, process)


def _free_port(wanted: int) -> int:
    """vLLM shares a port that is in use without a word, so it must be checked here."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, wanted))
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {wanted}: {error.strerror}. Choose another --port."
            ) from None
        return int(probe.getsockname()[1])


async def _wait_until_ready(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = monotonic() + STARTUP_LIMIT_S
    async with connect(url, "") as client:
        while await client.optional("/health") is None:
            if process.poll() is not None:
                cause = explain(log.read_text(errors="replace"))
                raise InputError(f"vLLM did not start. {cause} Its log is {log}.")
            if monotonic() > deadline:
                raise InputError(
                    f"vLLM was not ready after {STARTUP_LIMIT_S // 60} minutes. If {log} shows a "
                    "download, fetch the model first and run again."
                )
            await asyncio.sleep(0.25)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Not a coroutine, so that a second Ctrl-C cannot cut it short."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SHUTDOWN_LIMIT_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
