"""Resume from a folder's name alone, by the command that it records."""

import shlex
import sys
from pathlib import Path

import typer

from analysis.run.manifest import read_manifest
from analysis.run.schema import MANIFEST
from analysis.run.suite import SUITE_MANIFEST, read_suite
from harness.cli.settings import typed_options
from harness.experiments.progress import say
from workloads.errors import InputError

_HOW = {"resume", "out", "as_json", "dry_run"}


def recorded_arguments(context: typer.Context) -> list[str]:
    """Empty if the command line says for itself what to run."""
    typed = typed_options(context)
    if "suite" in typed and Path(typed["suite"]).is_dir() and "out" not in typed:
        typed["out"] = typed.pop("suite")
        if others := typed.keys() - _HOW:
            raise InputError(
                f"A folder is resumed as it was begun. Leave out --{min(others).replace('_', '-')}."
            )
    if typed.keys() - _HOW or "out" not in typed:
        return []
    folder = Path(typed["out"])
    if (folder / SUITE_MANIFEST).exists():
        command = read_suite(folder).command
    elif (folder / MANIFEST).exists():
        command = read_manifest(folder).command
    else:
        raise InputError(f"There is no run in {folder} to resume. Check the path.")
    if command[1:2] != ("validate",):
        raise InputError(f"{folder} is not from `kvgauge validate`, and cannot be resumed.")
    arguments = [word for word in command[2:] if word != "--json"] or ["demo"]
    say(f"Resuming: kvgauge validate {shlex.join(arguments)}")
    flags = ["--json"] * ("as_json" in typed) + ["--dry-run"] * ("dry_run" in typed)
    sys.argv[1:] = ["validate", *arguments, *flags]
    return [*arguments, *flags, "--resume", f"--out={folder}"]
