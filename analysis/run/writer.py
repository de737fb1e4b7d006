"""Write a run folder as the run goes. Tables are only ever appended to."""

import contextlib
import csv
import fcntl
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from analysis.run.manifest import save_json, whole_lines
from analysis.run.schema import COLUMNS, MANIFEST, TOKEN_GAPS, RequestRow, Run
from workloads.errors import InputError

_LEFT_BY_A_START = re.compile(rf"vllm.*\.log|.*\.new|{TOKEN_GAPS}|({'|'.join(COLUMNS)})\.csv")


def as_cell(text: str) -> str:
    """One line that a spreadsheet shows as text rather than runs as a formula."""
    line = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


@contextlib.contextmanager
def claimed(folder: Path, manifest: str = MANIFEST, *, resume: bool = False) -> Iterator[None]:
    """Make a folder this run's own; of two runs aimed at it, one is refused.

    It must be empty, unless it holds a run to `resume`.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"Cannot write {folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{folder} is in use by a run that is still going. Choose another --out."
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        names = {path.name for path in folder.iterdir()}
        # A kill before anything was measured leaves only logs and empty tables.
        ours = manifest in names or all(_LEFT_BY_A_START.fullmatch(name) for name in names)
        if names and not (resume and ours):
            raise InputError(
                f"{folder} is already in use, and a run is never overwritten. Choose another --out."
            )
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                folder.rmdir()  # Succeeds only if nothing began.
    finally:
        os.close(handle)


class RunWriter:
    def __init__(self, folder: Path, run: Run) -> None:
        """Starts the tables, or goes on with those that are there."""
        self.folder, self.run = folder, run
        for table, columns in COLUMNS.items():
            with (folder / f"{table}.csv").open("a+b") as file:
                file.seek(0)
                if not file.truncate(len(whole_lines(file.read()))):
                    file.write(",".join(columns).encode() + b"\n")
        with (folder / "requests.csv").open(encoding="utf-8", newline="") as rows:
            chunks = sum(int(row["chunks"]) for row in csv.DictReader(rows))
        with (folder / TOKEN_GAPS).open("ab") as gaps:
            gaps.truncate(4 * chunks)
        self.save_manifest()

    def save_manifest(self) -> None:
        save_json(self.folder / MANIFEST, self.run)

    def append(self, table: str, stage: int, rows: Iterable[Sequence[object]]) -> None:
        with (self.folder / f"{table}.csv").open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows((stage, *row) for row in rows)

    def append_requests(self, stage: int, rows: Sequence[RequestRow], chunk_times: bytes) -> None:
        """`chunk_times` is every row's chunk arrival times, as doubles, one row after another.

        Those of a request whose chunks were not timed are all NaN, and so are its gaps.
        """
        times, chunks = np.frombuffer(chunk_times), np.array([row.chunks for row in rows])
        gaps, firsts = np.diff(times, prepend=0.0), (np.cumsum(chunks) - chunks)[chunks > 0]
        gaps[firsts] = 0 * times[firsts]
        # Gaps go first, so that a kill leaves no row without them.
        with (self.folder / TOKEN_GAPS).open("ab") as file:
            file.write(gaps.astype("<f4").tobytes())
        safe = (row._replace(error=as_cell(row.error)) if row.error else row for row in rows)
        self.append("requests", stage, safe)
