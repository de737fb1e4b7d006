"""A Ray cluster that is already running. kvgauge never starts one."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from analysis.run.schema import Gpu, GpuRow
from harness.load.crew import Worker
from harness.load.job import Job, Order, Update
from harness.machines.node import Node
from harness.telemetry import sampler
from harness.telemetry.nvml import NoGpu
from workloads.errors import InputError

_START_LIMIT_S = 120
_CALL_LIMIT_S = 30
_PINGS = 12


@dataclass
class _Remote:
    name: str
    actor: Any
    gpus: list[Gpu] = field(default_factory=list)
    documents: set[Path] = field(default_factory=set)


async def clock_offset(clock: Callable[[], Awaitable[float]]) -> tuple[float, float]:
    """How far another clock is ahead of ours, and the most by which that may be wrong."""
    trips = []
    for _ in range(_PINGS):
        asked = monotonic()
        theirs = await clock()
        half_s = (monotonic() - asked) / 2
        trips.append((theirs - asked - half_s, half_s))
    return min(trips, key=lambda trip: trip[1])


@contextlib.contextmanager
def _losing(node: _Remote) -> Iterator[None]:
    try:
        yield
    except ChildProcessError as error:  # Ray raises a subclass, with a traceback for its text.
        raise ChildProcessError(f"{getattr(error, 'cause', error)} on {node.name}") from None
    except (RayError, TimeoutError):
        raise ChildProcessError(f"its node, {node.name}, stopped answering") from None


@dataclass(frozen=True)
class _RemoteWorker:
    node: _Remote
    job: Job
    clock_error_s: float

    def order(self, order: Order) -> None:
        self.node.actor.order.remote(self.job.shard.place, order)

    async def updates(self) -> AsyncIterator[Update]:
        with _losing(self.node):
            async for update in self.node.actor.work.remote(self.job):
                yield await update


@dataclass(frozen=True)
class Cluster:
    nodes: list[_Remote]
    workers: int

    @contextlib.asynccontextmanager
    async def hire(self, job: Job) -> AsyncIterator[Worker]:
        node = self.nodes[job.shard.place % len(self.nodes)]
        with _losing(node):
            if (documents := job.supply.documents) and documents.path not in node.documents:
                await node.actor.keep_documents.remote(documents.path, documents.path.read_bytes())
                node.documents.add(documents.path)
            async with asyncio.timeout(_CALL_LIMIT_S):
                ahead_s, error_s = await clock_offset(node.actor.clock.remote)
        yield _RemoteWorker(node, replace(job, origin=job.origin + ahead_s), error_s)

    async def find_gpus(self, urls: Sequence[str], names: str | None) -> list[Gpu]:
        wanted = (names or "").replace(",", " ").lower().split()
        if wanted:
            found = await self._gpus_serving(None)
            return [_named(found, name) for name in wanted]
        serving = [await self._gpus_serving(url) for url in urls]
        if not all(serving):
            raise NoGpu(
                f"no GPU of the Ray cluster is used by the process behind {urls[serving.index([])]}"
                ". If the server is in a container, name its GPUs' UUIDs with --gpus."
            )
        return [gpu for each in serving for gpu in each]

    async def _gpus_serving(self, url: str | None) -> list[Gpu]:
        found: list[Gpu] = []
        for node in self.nodes:
            if node.name == socket.gethostname() or not (url and _loopback(url)):
                with contextlib.suppress(RayError, TimeoutError):
                    own = await asyncio.wait_for(node.actor.gpus.remote(url), _CALL_LIMIT_S)
                    node.gpus += own
                    found += own
        return list(dict.fromkeys(found))

    async def sample(self, gpus: Sequence[Gpu], time_s: float) -> list[GpuRow]:
        async def read(node: _Remote) -> list[GpuRow]:
            if own := [gpu for gpu in gpus if gpu in node.gpus]:
                with contextlib.suppress(RayError, TimeoutError):
                    asking = node.actor.sample.remote(own, time_s)
                    return list(await asyncio.wait_for(asking, sampler.LIMIT_S + 1))
            return []

        readings = await asyncio.gather(*map(read, self.nodes))
        rows = {row.uuid: row for each in readings for row in each}
        return [rows.get(blank.uuid, blank) for blank in sampler.unread(gpus, time_s)]


def _named(gpus: Sequence[Gpu], name: str) -> Gpu:
    if len(matches := [gpu for gpu in gpus if gpu.uuid.lower().startswith(name)]) != 1:
        raise InputError(
            f"--gpus {name} does not name one GPU of the Ray cluster. Give UUIDs from "
            "`nvidia-smi -L`, since each node has its own indices."
        )
    return matches[0]


def _loopback(url: str) -> bool:
    try:
        address = ipaddress.ip_address(host := urlsplit(url).hostname or "")
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _connect(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        if address != "auto":  # Ray would try a dead address for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), 5).close()
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (OSError, ValueError, OverflowError, RuntimeError, RayError) as error:
        raise InputError(
            f"Cannot join the Ray cluster: {str(error).partition(chr(10))[0]}. Give --ray the "
            "HOST:PORT that `ray start --head` printed, or auto, on one of the cluster's nodes."
        ) from None


async def _start(node: dict[str, Any], stack: contextlib.ExitStack) -> _Remote:
    # It asks for no CPU, or it could wait for ever behind a vLLM that holds them all.
    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    actor = ray.remote(Node).options(num_cpus=0, scheduling_strategy=there).remote()
    stack.callback(ray.kill, actor)
    ours = metadata.version("kvgauge")
    try:
        name, version = await asyncio.wait_for(actor.identity.remote(), _START_LIMIT_S)
    except (RayError, TimeoutError):
        name, version = node["NodeManagerHostname"], None
    if version != ours:
        raise InputError(
            f"kvgauge {ours} did not start on the Ray node {name}. Install that version in the "
            "Python that runs Ray on every node."
        )
    return _Remote(name, actor)


@contextlib.asynccontextmanager
async def joined(address: str, workers: int | None, urls: Sequence[str]) -> AsyncIterator[Cluster]:
    with contextlib.ExitStack() as stack:
        # Ray prints the cluster's troubles to stdout, which is for results.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        # Off the main thread, it leaves our signal handlers alone.
        await asyncio.to_thread(_connect, address)
        stack.callback(ray.shutdown)
        here = ray.get_runtime_context().get_node_id()
        alive = sorted((n for n in ray.nodes() if n["Alive"]), key=lambda n: n["NodeID"] != here)
        nodes = list(await asyncio.gather(*(_start(node, stack) for node in alive)))
        others = [node.name for node in nodes[:workers] if node.name != socket.gethostname()]
        if others and any(map(_loopback, urls)):
            raise InputError(
                f"A worker on {others[0]} cannot reach a server on this machine's loopback. Give "
                "a --url that every node can reach, or leave out --ray."
            )
        yield Cluster(nodes, workers or len(nodes))
