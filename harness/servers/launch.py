"""Start vLLM, wait for it, and leave no process of it behind."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import psutil

from harness.servers.client import connect
from harness.servers.command import HOST, LaunchSpec, build_commands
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
    log: Path

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def last_words(self) -> str:
        return f"{explain(self.log.read_text(errors='replace'))} Its log is {self.log}."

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
async def launch(spec: LaunchSpec, log: Path) -> AsyncIterator[list[Launched]]:
    """Every replica, started together. Each after the first has its number in its log's name."""
    commands = build_commands(spec)
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(_reserved(port)) for port in free_ports(spec)]
        model = stack.enter_context(model_of(spec))
        guards = stack.enter_context(contextlib.ExitStack())
        servers: list[Launched] = []
        stack.callback(_stop, servers)
        for index, (command, port) in enumerate(zip(commands, ports, strict=True)):
            own_log = log.with_stem(f"{log.stem}-{index}") if index else log
            address = "--host", HOST, "--port", str(port)
            with own_log.open("ab") as output:
                process = subprocess.Popen(
                    [command.program, "serve", model, *command.arguments, *address],
                    env=command.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            shown = ("vllm", "serve", spec.model or "VIRTUAL_MODEL", *command.arguments)
            url = f"http://{HOST}:{port}"
            servers.append(Launched(url, shown, command.gpu_uuids, process, own_log))
            guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, str(process.pid)],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            guards.enter_context(guard)
            guards.callback(guard.kill)
        await _wait_until_ready(servers)
        yield servers


@contextlib.contextmanager
def model_of(spec: LaunchSpec) -> Iterator[str]:
    """The hub name or folder to serve."""
    if spec.model:
        yield spec.model
        return
    with tempfile.TemporaryDirectory(prefix="kvgauge-model-") as folder:
        write_model(Path(folder))
        yield folder


def free_ports(spec: LaunchSpec) -> list[int]:
    """vLLM shares a port that is in use without a word, so it must be checked here."""
    ports = []
    with contextlib.ExitStack() as stack:
        for index in range(spec.replicas):
            probe, wanted = stack.enter_context(socket.socket()), spec.port and spec.port + index
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((HOST, wanted))
                probe.listen()
            except (OSError, OverflowError) as error:
                raise InputError(
                    f"Cannot listen on port {wanted}: {error.args[-1]}. Choose another --port."
                ) from None
            ports.append(int(probe.getsockname()[1]))
    return ports


@contextlib.contextmanager
def _reserved(port: int) -> Iterator[int]:
    """Two launches would both find a port free while their vLLMs start, and then share it."""
    with socket.socket(socket.AF_UNIX) as token:
        try:
            token.bind(f"\0kvgauge-port-{port}")  # A name that goes when its process does.
        except OSError:
            raise InputError(
                f"Another kvgauge is launching a server on port {port}. Choose another --port."
            ) from None
        yield port


async def _wait_until_ready(servers: Sequence[Launched]) -> None:
    deadline = monotonic() + STARTUP_LIMIT_S
    for server in servers:
        async with connect(server.url, "") as client:
            while await client.optional("/health") is None:
                if dead := next((each for each in servers if not each.alive), None):
                    raise InputError(f"vLLM did not start. {dead.last_words()}")
                if monotonic() > deadline:
                    raise InputError(
                        f"vLLM was not ready after {STARTUP_LIMIT_S // 60} minutes. If "
                        f"{server.log} shows a download, fetch the model first and run again."
                    )
                await asyncio.sleep(0.25)


def _stop(servers: Sequence[Launched]) -> None:
    """Not a coroutine, so that a second Ctrl-C cannot cut it short."""
    deadline = monotonic() + _SHUTDOWN_LIMIT_S
    for server in servers:
        server.process.terminate()
    for process in (server.process for server in servers):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - monotonic(), 0))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
