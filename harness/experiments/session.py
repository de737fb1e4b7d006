"""Get from the user's options to a bench: a server, checked, and a run folder to record in."""

import asyncio
import contextlib
import platform
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import Literal

import msgspec

from analysis.run.schema import Gpu, Run, Server, Settings
from analysis.run.writer import RunWriter, claimed
from harness.experiments.bench import Bench, Stopped
from harness.experiments.interrupts import Interrupts
from harness.experiments.progress import say
from harness.experiments.serving import started
from harness.load.job import Target
from harness.servers.client import Client, connect
from harness.servers.command import LaunchSpec, flag_value, stated_by
from harness.servers.discover import discover, make_target
from harness.servers.launch import Launched
from harness.telemetry.gpus import gpus_behind, gpus_with
from harness.telemetry.metrics import engine_rows
from harness.telemetry.nvml import NoGpu
from workloads.errors import InputError
from workloads.model import Workload

_IDLE_CHECK_S = 1.0


@dataclass(frozen=True, kw_only=True)
class Session:
    verb: Literal["run", "validate"]
    command: tuple[str, ...]
    folder: Path
    settings: Settings
    workloads: tuple[Workload, ...]
    # A URL, or what to launch.
    server: str | LaunchSpec
    model: str | None = None
    gpus: str | None = None
    api_key: str = field(default="", repr=False)
    # Fields of Capacity given as flags.
    stated: dict[str, int] = field(default_factory=dict)


async def conduct(session: Session, experiment: Callable[[Bench], Awaitable[None]]) -> None:
    """Run the experiment into the session's folder. If it stops early, the folder says why."""
    with claimed(session.folder), Interrupts() as interrupts:
        async with _open_bench(session, interrupts.seen) as bench:
            interrupts.be_gentle()
            with contextlib.suppress(Stopped):
                await experiment(bench)
                bench.run.complete = True
                bench.writer.save_manifest()


@contextlib.asynccontextmanager
async def _open_bench(session: Session, interrupted: asyncio.Event) -> AsyncIterator[Bench]:
    async with contextlib.AsyncExitStack() as stack:
        launched, stated = None, session.stated
        if isinstance(url := session.server, LaunchSpec):
            _check_lengths(
                session.workloads, flag_value(url.arguments, "--max-model-len"), url.kv_tokens
            )
            launched = await stack.enter_async_context(started(url, session.folder))
            url, stated = launched.url, stated_by(launched.command)
        client = await stack.enter_async_context(connect(url, session.api_key))
        server = await discover(client, None if launched else session.model, stated)
        if launched:
            server = msgspec.structs.replace(server, launch_command=launched.command)
        _check_lengths(session.workloads, server.max_model_len, server.capacity.kv_tokens)
        gpus, no_gpu_reason = _serving_gpus(session, server, launched)
        if session.settings.saturate and not launched and not session.settings.allow_busy:
            await _check_idle(client, server)
        target = await make_target(client, server, session.settings)
        _check_template(session.workloads, target)
        run = Run(
            verb=session.verb,
            command=session.command,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            versions={"kvgauge": metadata.version("kvgauge"), "python": platform.python_version()},
            settings=session.settings,
            workloads=session.workloads,
            server=server,
            template_tokens=target.template_tokens,
            gpus=tuple(gpus),
            no_gpu_reason=no_gpu_reason,
        )
        say(f"Measuring {server.model} at {server.url}, recording in {session.folder}")
        yield Bench(RunWriter(session.folder, run), client, target, monotonic(), interrupted)


def _serving_gpus(
    session: Session, server: Server, launched: Launched | None
) -> tuple[list[Gpu], str]:
    try:
        if server.virtual:
            raise NoGpu("a virtual GPU has no sensors.")
        if launched:
            return gpus_with(launched.gpu_uuids), ""
        return gpus_behind(server.url, session.gpus), ""
    except NoGpu as reason:
        return [], str(reason)


def _check_lengths(
    workloads: tuple[Workload, ...], max_model_len: int | None, kv_tokens: int | None
) -> None:
    limits = {"--max-model-len": max_model_len, "KV cache": kv_tokens}
    for workload in workloads:
        for name, limit in limits.items():
            if limit and workload.longest > limit:
                raise InputError(
                    f"{workload.name} has requests of up to {workload.longest:,} tokens (prompt "
                    f"plus output), but the server's {name} allows {limit:,}. Shorten the "
                    "workload, or raise that limit."
                )


def _check_template(workloads: tuple[Workload, ...], target: Target) -> None:
    """Prompts shorter than the chat template are lengthened, which must not change the work."""
    shortest = target.template_tokens + 1
    for workload in workloads:
        mix = workload.blended()
        added = mix.expect(lambda each: each.prompts.expect(lambda s: (shortest - s).clip(0)))
        if added > 0.01 * mix.moment(prompt=1):
            raise InputError(
                f"A chat prompt has at least {shortest} tokens with this model's template, and "
                f"{workload.name} asks for fewer. Lengthen its prompts, or use "
                "--endpoint completions."
            )


async def _check_idle(client: Client, server: Server) -> None:
    if not server.has_metrics:
        raise InputError(
            f"{server.url} has no vLLM /metrics, so kvgauge cannot tell whether others are using "
            "it. Saturating it would stall their requests; add --allow-busy to go ahead."
        )
    before = engine_rows(await client.metrics_page(), 0)
    await asyncio.sleep(_IDLE_CHECK_S)
    after = engine_rows(await client.metrics_page(), 0)
    moved = any(b.output_tokens != a.output_tokens for b, a in zip(before, after, strict=False))
    if moved or any(row.running or row.waiting for row in before + after):
        raise InputError(
            f"{server.url} is serving other traffic, which saturating it would stall. "
            "Take it out of service, or add --allow-busy."
        )
