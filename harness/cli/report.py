from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's or suite's folder, finished or not.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write. Default: the run folder.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's report: HTML, Markdown, CSV and figures.

    Example: kvgauge report results/validate-20270101-120000-3fa9
    """
    from harness.cli.conclusion import conclude
    from workloads.errors import InputError

    if out and out.resolve() != folder.resolve() and out.exists() and any(out.iterdir()):
        raise InputError(
            f"{out} is not empty, and its files are not ours to replace. Choose another --out."
        )
    conclude(folder, out or folder, as_json)
