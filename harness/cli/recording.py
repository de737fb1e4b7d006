"""Record a run, then tell the user what it shows."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

import typer
import uvloop

from harness.experiments.bench import Bench
from harness.experiments.progress import say
from harness.experiments.session import Session, conduct


def record(
    session: Session, experiment: Callable[[Bench], Awaitable[None]], as_json: bool
) -> NoReturn:
    try:
        uvloop.run(conduct(session, experiment))
    except asyncio.CancelledError:
        say("Stopped before anything was measured.")
        raise typer.Exit(3) from None

    # Imported only now, so that pandas does not delay the first request.
    from harness.cli.conclusion import conclude

    report_in = session.folder if session.verb == "validate" else None
    raise typer.Exit(conclude(session.folder, report_in, as_json))
