"""Refuse, before any load is sent, what would give a wrong figure or hurt other users."""

import asyncio

from analysis.run.schema import Server
from harness.servers.fleet import Fleet
from workloads.errors import InputError
from workloads.model import Workload

_IDLE_CHECK_S = 1.0


def lengths(workload: Workload, max_model_len: int | None, kv_tokens: int | None) -> None:
    for name, limit in {"--max-model-len": max_model_len, "KV cache": kv_tokens}.items():
        if limit and workload.longest > limit:
            raise InputError(
                f"{workload.name} has requests of up to {workload.longest:,} tokens (prompt "
                f"plus output), but the server's {name} allows {limit:,}. Shorten the "
                "workload, or raise that limit."
            )


def template(workload: Workload, template_tokens: int) -> None:
    """Prompts shorter than the chat template are lengthened, which must not change the work."""
    shortest, mix = template_tokens + 1, workload.blended()
    added = mix.expect(lambda each: each.prompts.expect(lambda s: (shortest - s).clip(0)))
    if added > 0.01 * mix.moment(prompt=1):
        raise InputError(
            f"A chat prompt has at least {shortest} tokens with this model's template, and "
            f"{workload.name} asks for fewer. Lengthen its prompts, or use --endpoint completions."
        )


async def idle(fleet: Fleet, server: Server) -> None:
    if not server.has_metrics:
        raise InputError(
            f"{server.url} has no vLLM /metrics, so kvgauge cannot tell whether others are using "
            "it. Saturating it would stall their requests; add --allow-busy to go ahead."
        )
    _, before = await fleet.scrape()
    await asyncio.sleep(_IDLE_CHECK_S)
    _, after = await fleet.scrape()
    for first, last in zip(before, after, strict=False):
        moved = first.output_tokens != last.output_tokens
        if moved or any(row.running or row.waiting for row in (first, last)):
            raise InputError(
                f"{server.urls[server.replica_of(first.engine or 0)]} is serving other traffic, "
                "which saturating it would stall. Take it out of service, or add --allow-busy."
            )
