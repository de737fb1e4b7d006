"""Checksums of a gate's data, in the format of `sha256sum`."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from analysis.run.manifest import save_json
from analysis.run.probe import PROBE
from analysis.run.profile import PROFILE
from analysis.run.schema import COLUMNS, MANIFEST, TOKEN_GAPS
from analysis.run.soak import LAPS, SOAK
from workloads.errors import InputError

SUMS = "SHA256SUMS"
# All that a verdict is read from. Logs and reports may come and go.
_DATA = {MANIFEST, TOKEN_GAPS, PROFILE, PROBE, SOAK, LAPS, *(f"{name}.csv" for name in COLUMNS)}


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.name in _DATA and path.is_file())


def read_sums(folder: Path) -> dict[str, str]:
    if not (folder / SUMS).is_file():
        return {}
    lines = os.fsdecode((folder / SUMS).read_bytes()).splitlines()
    return {line[66:]: line[:64] for line in lines if line}


def seal(folder: Path, part: str) -> None:
    """Add a file, or the data in a folder. What is already there keeps its checksum."""
    _add(folder, {str(p.relative_to(folder)): digest(p) for p in _files(folder, part)})


def save_sealed(folder: Path, name: str, record: object) -> None:
    """Two files cannot change at once, so the checksum goes first and `settle` does the rest."""
    save_json(draft := folder / f"{name}.next", record)
    _add(folder, {name: digest(draft)})
    settle(folder, name)


def settle(folder: Path, name: str) -> None:
    """Finish a `save_sealed` that was killed half-way."""
    if (draft := folder / f"{name}.next").exists() and digest(draft) == read_sums(folder).get(name):
        draft.replace(folder / name)


def _add(folder: Path, more: dict[str, str]) -> None:
    sums = read_sums(folder) | more
    draft = folder / f"{SUMS}.new"
    draft.write_bytes(os.fsencode("".join(f"{sums[name]}  {name}\n" for name in sorted(sums))))
    draft.replace(folder / SUMS)


def verify(folder: Path, parts: Sequence[str]) -> None:
    """Raises InputError unless these parts hold just what was sealed."""
    listed = {n: each for n, each in read_sums(folder).items() if n.split("/")[0] in parts}
    found = {str(p.relative_to(folder)): digest(p) for part in parts for p in _files(folder, part)}
    for name in sorted(listed.keys() | found.keys()):
        if listed.get(name) != found.get(name):
            fault = "is missing" if name not in found else "does not match its checksum"
            fault = fault if name in listed else f"has no checksum in {SUMS}"
            raise InputError(
                f"{folder / name} {fault}, so the evidence was changed after it was recorded. "
                "Restore a copy of the whole folder."
            )


def _files(folder: Path, part: str) -> list[Path]:
    return [folder / part] if (folder / part).is_file() else data_files(folder / part)
