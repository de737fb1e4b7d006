"""`kvgauge validate SUITE`: plan it, check it, and run it."""

import os
from pathlib import Path
from typing import NoReturn

import typer

from analysis.run.suite import SUITE_MANIFEST, Suite
from harness.cli import experiments, folders, recording
from harness.cli.options import Given
from harness.cli.suite_file import Planned, read_suite_file
from harness.experiments.provenance import now
from harness.experiments.session import Session, is_complete
from harness.experiments.suite import check_resumable, conduct_suite
from harness.servers.command import LaunchSpec
from harness.telemetry.cuda_order import visible_uuids
from workloads.tables import within


def run_suite(argument: str, context: typer.Context, given: Given) -> NoReturn:
    file = read_suite_file(argument, context)
    folder = folders.folder(Path(argument).stem.lower(), given, SUITE_MANIFEST)
    sessions = [_session(planned, folder) for planned in file.runs]
    real = any(isinstance(s.server, LaunchSpec) and not s.server.virtual_gpu for s in sessions)
    suite = Suite(
        name=file.name,
        command=sessions[0].command,
        started=now(),
        published=file.published,
        gpu_uuids=tuple(sorted(visible_uuids(os.environ))) if real else (),
        runs=[planned.run for planned in file.runs],
    )
    if given["resume"]:
        check_resumable(suite, folder)
    left = {
        run.name: session
        for run, session in zip(suite.runs, sessions, strict=True)
        if not (given["resume"] and is_complete(session.folder))
    }
    recording.check(left, given)
    recording.record(
        conduct_suite(suite, sessions, folder, resume=given["resume"]), folder, folder, given
    )


def _session(planned: Planned, folder: Path) -> Session:
    given = planned.given | {"out": folder / planned.run.name, "resume": True}
    with within(planned.run.name):
        if planned.verb == "run":
            return experiments.run_session(given, planned.folder)
        return experiments.validation_session(given, planned.folder)
