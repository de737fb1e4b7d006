"""Write a run folder as the run goes. Tables are only ever appended to."""

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from analysis.run.schema import COLUMNS, MANIFEST, TOKEN_GAPS, RequestRow, Run
from workloads.errors import InputError


def as_cell(text: str) -> str:
    """One line that a spreadsheet shows as text rather than runs as a formula."""
    line = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make an empty folder this run's own; of two runs aimed at it, one is refused."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        (folder / TOKEN_GAPS).touch(exist_ok=False)
    except FileExistsError:
        raise InputError(
            f"{folder} is already in use, and a run is never overwritten. Choose another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write {folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield
    finally:
        if not (folder / MANIFEST).exists():  # No run began; keep only a server's log.
            (folder / TOKEN_GAPS).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                folder.rmdir()


class RunWriter:
    def __init__(self, folder: Path, run: Run) -> None:
        self.folder, self.run = folder, run
        for table, columns in COLUMNS.items():
            (folder / f"{table}.csv").write_text(",".join(columns) + "\n")
        (folder / TOKEN_GAPS).touch()
        self.save_manifest()

    def save_manifest(self) -> None:
        draft = self.folder / f"{MANIFEST}.new"
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self.run)) + b"\n")
        draft.replace(self.folder / MANIFEST)

    def append(self, table: str, stage: int, rows: Iterable[Sequence[object]]) -> None:
        with (self.folder / f"{table}.csv").open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows((stage, *row) for row in rows)

    def append_requests(self, stage: int, rows: Sequence[RequestRow], chunk_times: bytes) -> None:
        """`chunk_times` is every row's chunk arrival times, as doubles, one row after another."""
        gaps = np.diff(np.frombuffer(chunk_times), prepend=0.0)
        chunks = np.array([row.chunks for row in rows])
        gaps[(np.cumsum(chunks) - chunks)[chunks > 0]] = 0
        # Gaps go first, so that a kill leaves no row without them.
        with (self.folder / TOKEN_GAPS).open("ab") as file:
            file.write(gaps.astype("<f4").tobytes())
        safe = (row._replace(error=as_cell(row.error)) if row.error else row for row in rows)
        self.append("requests", stage, safe)
