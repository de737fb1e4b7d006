"""What the verbs that record a run share: before it, and after it."""

import asyncio
import itertools
import shlex
import sys
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path

import typer
import uvloop

from harness.experiments.bench import Bench
from harness.experiments.progress import say
from harness.experiments.session import Session, conduct
from workloads.errors import InputError

INCONCLUSIVE = 3


def new_folder(verb: str) -> Path:
    stem = f"{verb}-{datetime.now():%Y%m%d-%H%M%S}"
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := Path("results", name)).exists())


def command_to_repeat() -> tuple[str, ...]:
    """This command line without --out, since a folder is never used twice."""
    words = ["kvgauge", *sys.argv[1:]]
    pairs = itertools.pairwise(["", *words])
    return tuple(word for before, word in pairs if "--out" not in (before, word.split("=")[0]))


def vllm_arguments(extra: str, **flags: object) -> tuple[str, ...]:
    given = {f"--{name.replace('_', '-')}": value for name, value in flags.items() if value}
    try:
        return (*(str(word) for pair in given.items() for word in pair), *shlex.split(extra))
    except ValueError as error:
        raise InputError(f"Cannot read --vllm-args: {error}. Check its quotes.") from None


def known(**fields: int | None) -> dict[str, int]:
    return {name: value for name, value in fields.items() if value}


def record(session: Session, experiment: Callable[[Bench], Awaitable[None]]) -> None:
    try:
        uvloop.run(conduct(session, experiment))
    except asyncio.CancelledError:
        say("Stopped before anything was measured.")
        raise typer.Exit(INCONCLUSIVE) from None
