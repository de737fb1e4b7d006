"""Get from the user's options to a bench: a server, checked, and a run folder to record in."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import util
from pathlib import Path
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from analysis.run.manifest import read_manifest
from analysis.run.schema import MANIFEST, Capacity, Gpu, Run, Server, Settings, Verb
from analysis.run.writer import RunWriter, claimed
from harness.experiments import checks
from harness.experiments.bench import Bench, Stopped
from harness.experiments.interrupts import Interrupts
from harness.experiments.progress import activity, say
from harness.experiments.provenance import now, versions
from harness.experiments.serving import SERVER_LOG, started
from harness.machines.local import Machines, ThisMachine
from harness.servers.client import connect
from harness.servers.command import LaunchSpec, stated_by
from harness.servers.discover import discover, make_target, model_source, tokens_of
from harness.servers.fleet import Fleet
from harness.servers.launch import Launched
from harness.servers.tokenizer import SAMPLE, ModelTokenizer
from harness.telemetry.gpus import gpus_with
from harness.telemetry.nvml import NoGpu
from workloads.errors import InputError
from workloads.lengths import MAX_TOKENS
from workloads.model import Workload
from workloads.traffic import Room, Source, Traffic


class Experiment(Protocol):
    async def __call__(self, bench: Bench) -> None: ...

    def expected_s(self, workloads: Sequence[Workload], capacity: Capacity, step_s: float) -> float:
        """Roughly how long it will keep the server busy."""


@dataclass(frozen=True, kw_only=True)
class Session:
    verb: Verb
    command: tuple[str, ...]
    folder: Path
    settings: Settings
    sources: tuple[Source, ...]
    experiment: Experiment
    # URLs, or what to launch.
    server: tuple[str, ...] | LaunchSpec
    model: str | None = None
    tokenizer: str | None = None
    gpus: str | None = None
    api_key: str = field(default="", repr=False)
    # Fields of Capacity given as flags.
    stated: dict[str, float] = field(default_factory=dict)
    resume: bool = False
    # A Ray cluster's address, and how many load workers to use.
    ray: str | None = None
    workers: int | None = None
    # See Bench.
    earlier: tuple[Path, ...] = ()

    def fit(
        self, max_model_len: int | None, kv_tokens: int | None, model: str, sample: list[int]
    ) -> list[Traffic]:
        """`sample` is the server's tokens for SAMPLE, or empty if they are not known."""

        @cache
        def tokenizer() -> ModelTokenizer:
            ours = ModelTokenizer(name := self.tokenizer or model)
            if sample and sample != ours.sample_tokens():
                raise InputError(
                    f"The tokenizer of {name} is not the one that the server uses. Name that one "
                    "with --tokenizer."
                )
            return ours

        room = Room(
            tokens=min(max_model_len or MAX_TOKENS, kv_tokens or MAX_TOKENS),
            kv_tokens=kv_tokens,
            chat=self.settings.endpoint == "chat",
            tokenizer=tokenizer,
        )
        traffic = []
        for source in self.sources:
            with activity(f"Preparing {source.name}", quiet_under_s=1):
                traffic.append(source.fit(room))
            checks.lengths(traffic[-1].workload, max_model_len, kv_tokens)
        return traffic


async def conduct(session: Session) -> None:
    """Run the experiment into the session's folder. If it stops early, the folder says why."""
    with claimed(session.folder, resume=session.resume), Interrupts() as interrupts:
        if not is_complete(session.folder):
            async with servers_of(session, session.folder / SERVER_LOG) as launched:
                await record(session, launched, interrupts)


def is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and read_manifest(folder).complete


def servers_of(
    session: Session, log: Path
) -> contextlib.AbstractAsyncContextManager[list[Launched]]:
    if isinstance(session.server, LaunchSpec):
        return started(session.server, log)
    return contextlib.nullcontext([])


async def record(session: Session, launched: Sequence[Launched], interrupts: Interrupts) -> None:
    async with _open_bench(session, launched, interrupts.seen) as bench:
        with interrupts.gently(), contextlib.suppress(Stopped):
            await session.experiment(bench)
            bench.run.complete = True
            bench.writer.save_manifest()


@contextlib.asynccontextmanager
async def reach(
    session: Session, launched: Sequence[Launched] = ()
) -> AsyncIterator[tuple[Fleet, Server, list[Traffic]]]:
    urls = session.server if isinstance(session.server, tuple) else [s.url for s in launched]
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(url, session.api_key)) for url in urls]
        if launched:
            server = await discover(clients, None, stated_by(launched[0].command))
            server = replace(server, launch_command=launched[0].command)
        else:
            server = await discover(clients, session.model, session.stated)
        model, sample = await model_source(clients[0]), await tokens_of(clients[0], server, SAMPLE)
        traffic = session.fit(server.max_model_len, server.capacity.kv_tokens, model, sample)
        fleet = Fleet(clients)
        if session.settings.saturate and not launched and not session.settings.allow_busy:
            await checks.idle(fleet, server)
        yield fleet, server, traffic


@contextlib.asynccontextmanager
async def _open_bench(
    session: Session, launched: Sequence[Launched], interrupted: asyncio.Event
) -> AsyncIterator[Bench]:
    async with (
        reach(session, launched) as (fleet, server, traffic),
        _machines(session, server) as machines,
    ):
        gpus, no_gpu_reason = await _serving_gpus(session, server, launched, machines)
        target = await make_target(fleet.clients[0], server, session.settings)
        workloads = tuple(each.workload for each in traffic)
        for workload in workloads:
            checks.template(workload, target.template_tokens)
            if workload.origin:
                say(f"Using {workload.origin.describe()}.")
        run = Run(
            verb=session.verb,
            command=session.command,
            started=now(),
            versions=versions(),
            settings=session.settings,
            workloads=workloads,
            server=server,
            template_tokens=target.template_tokens,
            gpus=tuple(gpus),
            no_gpu_reason=no_gpu_reason,
        )
        elapsed_s = 0.0
        if (session.folder / MANIFEST).exists():
            from harness.experiments.resume import resumed

            run, elapsed_s = resumed(session.folder, run)
        doing = "Watching" if session.verb == "watch" else "Measuring"
        say(f"{doing} {server.model} at {', '.join(server.urls)}, recording in {session.folder}")
        writer, origin = RunWriter(session.folder, run), monotonic() - elapsed_s
        yield Bench(writer, fleet, target, machines, traffic, origin, interrupted, session.earlier)


def _machines(session: Session, server: Server) -> contextlib.AbstractAsyncContextManager[Machines]:
    if not session.ray:
        return contextlib.nullcontext(ThisMachine(session.workers or 1))
    if not util.find_spec("ray"):
        raise InputError("--ray needs Ray. Install kvgauge with its extra: kvgauge[ray].")
    from harness.machines.cluster import joined

    return joined(session.ray, session.workers, server.urls)


async def _serving_gpus(
    session: Session, server: Server, launched: Sequence[Launched], machines: Machines
) -> tuple[list[Gpu], str]:
    try:
        if server.virtual:
            raise NoGpu("a virtual GPU has no sensors.")
        if launched:
            return gpus_with([uuid for each in launched for uuid in each.gpu_uuids]), ""
        return list(dict.fromkeys(await machines.find_gpus(server.urls, session.gpus))), ""
    except NoGpu as reason:
        return [], str(reason)
