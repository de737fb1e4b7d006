"""What the studies share. A run that is already in results/study/ is not repeated."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

KVGAUGE = str(Path(sys.executable).with_name("kvgauge"))
RUNS, REFERENCE = Path("results/study"), Path("results/reference")

# Each a sentence of figures, and whether they meet their target.
Results = Iterator[tuple[str, bool]]


def kvgauge(*arguments: str) -> dict[str, Any]:
    output = subprocess.run([KVGAUGE, *arguments, "--json"], stdout=subprocess.PIPE).stdout
    return dict(json.loads(output)) if output else sys.exit(2)


def recorded(name: str, command: str) -> dict[str, Any]:
    saved = RUNS / f"{name}.json"
    if not saved.exists():
        saved.write_text(json.dumps(kvgauge(*shlex.split(command), "--out", str(RUNS / name))))
    return dict(json.loads(saved.read_text()))


def published(name: str, command: str) -> dict[str, Any]:
    recorded(name, command)
    shutil.rmtree(REFERENCE / name, ignore_errors=True)
    return kvgauge("report", str(RUNS / name), "--out", str(REFERENCE / name))


def against(flags: str, name: str, command: str) -> dict[str, Any]:
    """Record a command against a server of its own."""
    if (RUNS / f"{name}.json").exists():
        return recorded(name, command)
    with serving(flags) as url:
        return recorded(name, f"{command} --url {url}")


@contextlib.contextmanager
def serving(flags: str) -> Iterator[str]:
    command = [KVGAUGE, "serve", *flags.split(), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def agrees(row: dict[str, Any], limit: str, allowed: float) -> bool:
    named = row["limit"] == row["limit_predicted"] == limit
    return bool(row["verdict"] == "pass" and named and abs(row["gap"]) <= allowed)


def conclude(parts: Iterable[Results]) -> int:
    """Run the parts, print their results, and return 1 if a target was missed."""
    RUNS.mkdir(parents=True, exist_ok=True)
    results = [result for part in parts for result in part]
    for text, met in results:
        print(f"{'met' if met else 'MISSED':7}{text}")
    return 0 if all(met for _, met in results) else 1
