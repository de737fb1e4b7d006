"""Open a run folder, finished or not."""

import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.run.manifest import read_manifest, whole_lines
from analysis.run.profile import PROFILE, Profile, read_profile
from analysis.run.schema import (
    COLUMNS,
    MANIFEST,
    TOKEN_GAPS,
    Capacity,
    Run,
    Stage,
    column_kinds,
    tokens_per_chunk,
)
from workloads.errors import InputError
from workloads.lengths import Floats
from workloads.model import Mix

_MOST_CHUNKS = 2_000_000
_ADDED_IN_2 = {
    "requests": {"replica": 0.0, "repeated_tokens": 0.0},
    "server": {"external_hits": np.nan},
}


@dataclass(frozen=True)
class StageData:
    """One stage's rows of each table. `gaps` is the whole run's; see `chunk_times`."""

    run: Run
    number: int
    requests: pd.DataFrame
    client: pd.DataFrame
    server: pd.DataFrame
    gpu: pd.DataFrame
    histogram: pd.DataFrame
    gaps: NDArray[np.float32]

    @property
    def stage(self) -> Stage:
        return self.run.stages[self.number]

    @property
    def capacity(self) -> Capacity:
        return self.run.capacity_of(self.stage)

    @cached_property
    def mix(self) -> Mix:
        mix = self.run.mix_of(self.stage)
        if not self.run.is_natural(self.stage):
            return mix
        # Long answers are the likelier to be cut off, so take only those begun before any was.
        own = self.requests[self.requests.request >= self.stage.cohort]
        ok = own[own.status == "ok"]
        early = ok[~(ok.first_token_s > own.first_token_s[own.status == "cancelled"].min())]
        return mix.answered((ok if early.empty else early).output_tokens.tolist())

    @property
    def scrapes(self) -> pd.DataFrame:
        """The server's rows for the engines that were loaded, less those of failed scrapes."""
        scrapes = self.server.dropna(subset="engine")
        only = self.stage.engine
        return scrapes if only is None else scrapes[scrapes.engine == only]

    @cached_property
    def cut_off_s(self) -> float:
        """When the requests left at the stage's end were cancelled, or NaN if there were none."""
        return float(self.requests.end_s[self.requests.status == "cancelled"].min())

    @cached_property
    def streamed(self) -> pd.DataFrame:
        """The requests that got any output."""
        return self.requests[self.requests.chunks > 0]

    @cached_property
    def tokens_per_chunk(self) -> float:
        """More than 1 with --stream-interval or speculative decoding."""
        ok = self.requests[(self.requests.status == "ok") & (self.requests.chunks > 1)]
        return tokens_per_chunk(ok.output_tokens.sum(), ok.chunks.sum(), len(ok))

    def latest_timed(self) -> tuple[pd.DataFrame, NDArray[np.float32]]:
        """The requests whose chunks were timed, and their gaps in turn, each beginning with 0.

        Of a long stage it gives only the last, so that memory does not grow with the run.
        """
        streamed = self.streamed
        most = max(_MOST_CHUNKS * self.stage.load.timed_one_in, streamed.chunks.max())
        rows = streamed[streamed.chunks[::-1].cumsum()[::-1] <= most]
        start = int(rows.gap_offset.iloc[0]) if len(rows) else 0
        gaps = np.asarray(self.gaps[start : start + int(rows.chunks.sum())])
        timed = gaps[rows.gap_offset.to_numpy(dtype=int) - start] == 0
        return rows[timed], gaps[~np.isnan(gaps)]

    def token_gaps(self) -> NDArray[np.float32]:
        """The gaps between neighbouring chunks of those requests."""
        rows, gaps = self.latest_timed()
        return np.delete(gaps, (rows.chunks.cumsum() - rows.chunks).to_numpy(dtype=int))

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
    profile: Profile | None = None


def load_run(folder: Path) -> Recording:
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no {MANIFEST}. "
            "Give the folder that `kvgauge run` or `kvgauge validate` named."
        )
    try:
        run = read_manifest(folder)
        tables = {name: _table(folder, name, run.format_version) for name in COLUMNS}
        requests = tables["requests"]
        requests["gap_offset"] = requests.chunks.cumsum() - requests.chunks
        # Mapped, since hours of them are large and most findings need none.
        count = (folder / TOKEN_GAPS).stat().st_size // 4
        gaps = (
            np.memmap(folder / TOKEN_GAPS, "<f4", "r", shape=count) if count else np.empty(0, "<f4")
        )
        if len(gaps) < requests.chunks.sum():
            raise ValueError(f"{TOKEN_GAPS} is cut short")
    except (OSError, ValueError) as error:
        raise InputError(f"The run in {folder} is damaged ({error}). Restore a copy.") from None
    stages = [
        StageData(run, n, gaps=gaps, **{name: t[t.stage == n] for name, t in tables.items()})
        for n in range(len(run.stages))
    ]
    return Recording(run, stages, read_profile(folder) if (folder / PROFILE).exists() else None)


def _table(folder: Path, name: str, version: int) -> pd.DataFrame:
    path, kinds = folder / f"{name}.csv", column_kinds(name)
    if name == "histogram" and version < 4:
        return pd.DataFrame(columns=list(kinds)).astype(kinds)
    table = pd.read_csv(io.BytesIO(whole_lines(path.read_bytes())), dtype=kinds)
    if version == 1:
        table = table.assign(**_ADDED_IN_2.get(name, {}))
    if missing := kinds.keys() - set(table.columns):
        raise ValueError(f"{name}.csv has no column {min(missing)}")
    return table
