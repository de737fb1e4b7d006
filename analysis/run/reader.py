"""Open a run folder, finished or not."""

import io
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.run.schema import COLUMNS, FORMAT_VERSION, MANIFEST, TOKEN_GAPS, Run, Stage
from workloads.errors import InputError
from workloads.lengths import Floats

_TEXT_COLUMNS = {"status", "error", "uuid"}


@dataclass(frozen=True)
class StageData:
    """One stage's rows of each table. `gaps` is the whole run's; see `chunk_times`."""

    run: Run
    number: int
    requests: pd.DataFrame
    client: pd.DataFrame
    server: pd.DataFrame
    gpu: pd.DataFrame
    gaps: NDArray[np.float32]

    @property
    def stage(self) -> Stage:
        return self.run.stages[self.number]

    @property
    def scrapes(self) -> pd.DataFrame:
        """The server's rows, less those of failed scrapes."""
        return self.server.dropna(subset="engine")

    def token_gaps(self) -> NDArray[np.float32]:
        """Every gap between neighbouring chunks of one request."""
        if self.requests.empty:
            return self.gaps[:0]
        start = int(self.requests.gap_offset.iloc[0])
        gaps = self.gaps[start : start + int(self.requests.chunks.sum())]
        firsts = self.requests.gap_offset[self.requests.chunks > 0].to_numpy(dtype=int) - start
        return np.delete(gaps, firsts)

    def chunk_times(self, requests: pd.DataFrame) -> list[Floats]:
        """When each chunk of output arrived, for each of these requests that had any."""
        rows = requests.loc[requests.chunks > 0, ["first_token_s", "gap_offset", "chunks"]]
        return [
            first + np.cumsum(self.gaps[int(offset) : int(offset + chunks)], dtype=np.float64)
            for first, offset, chunks in rows.to_numpy()
        ]


@dataclass(frozen=True)
class Recording:
    run: Run
    stages: list[StageData]


def load_run(folder: Path) -> Recording:
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no {MANIFEST}. "
            "Give the folder that `kvgauge run` or `kvgauge validate` named."
        )
    try:
        run = _manifest(folder / MANIFEST)
        tables = {name: _table(folder, name) for name in COLUMNS}
        requests = tables["requests"]
        requests["gap_offset"] = requests.chunks.cumsum() - requests.chunks
        gaps = np.fromfile(folder / TOKEN_GAPS, dtype="<f4")
        if len(gaps) < requests.chunks.sum():
            raise ValueError(f"{TOKEN_GAPS} is cut short")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"The run in {folder} is damaged ({error}). Restore a copy.") from None
    stages = [
        StageData(run, n, gaps=gaps, **{name: t[t.stage == n] for name, t in tables.items()})
        for n in range(len(run.stages))
    ]
    return Recording(run, stages)


class _Version(msgspec.Struct):
    format_version: int


def _manifest(path: Path) -> Run:
    text = path.read_bytes()
    if (version := msgspec.json.decode(text, type=_Version).format_version) > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer kvgauge. Upgrade to read it.")
    return msgspec.json.decode(text, type=Run)


def _table(folder: Path, name: str) -> pd.DataFrame:
    text = (folder / f"{name}.csv").read_bytes()
    whole_lines = io.BytesIO(text[: text.rfind(b"\n") + 1])  # A kill can tear the last one.
    kinds = {column: "str" if column in _TEXT_COLUMNS else "float64" for column in COLUMNS[name]}
    return pd.read_csv(whole_lines, usecols=list(kinds), dtype=kinds)
