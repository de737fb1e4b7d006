"""A trace file as a workload."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from workloads import tables
from workloads.errors import InputError
from workloads.lengths import Floats
from workloads.model import Drawn, Listed, Mix, Origin, Workload
from workloads.traces.cells import Clock, failures, token_counts
from workloads.traces.columns import SECONDS_IN, Layout
from workloads.traces.files import head_of, read_batches
from workloads.traces.rows import Hashes, Rows
from workloads.traces.sharegpt import holds_sharegpt, read_sharegpt
from workloads.traffic import Room, Sketch, Source, Traffic

MAX_ROWS = 100_000_000
_SAMPLE = 16_384
_SETTINGS = (
    *("prompt_column", "output_column", "time_column"),
    *("time_unit", "date_order", "decimal", "window", "hash_tokens"),
)


@dataclass(frozen=True)
class Trace:
    path: Path
    # Every row, with no lengths where it failed. None for text, which needs a tokenizer first.
    rows: Rows | None
    # Set if the file has times that are not understood, which matters only when they are used.
    time_question: str = ""
    window_s: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        return self.path.name

    def need_times(self, use: str) -> None:
        if self.rows is None or self.rows.times_s is None:
            raise InputError(
                self.time_question
                or f"{self.path} has no times, which {use} needs. Name their column by adding "
                ",time_column=NAME to the file's name, or use it with --rate or --saturate."
            )

    def sketch(self) -> Source:
        chat = Workload(self.name, (Mix((Drawn("1..500", "1..500"),)),))
        return self if self.rows else Sketch(chat)

    def fit(self, room: Room) -> Traffic:
        rows = self.rows or read_sharegpt(self.path, room.tokenizer())
        total = len(rows)
        if self.window_s and rows.times_s is not None:
            rows = rows[slice(*np.searchsorted(rows.times_s, self.window_s))]
        served = (rows.prompts > 0) & (rows.outputs > 0)
        usable = served & (rows.prompts + rows.outputs <= room.tokens)
        origin = Origin(
            kind="trace",
            source=self.name,
            rows=total,
            used=int(usable.sum()),
            failed=int((~served).sum()),
            unfit=int(served.sum() - usable.sum()),
        )
        if not origin.used:
            raise InputError(
                f"There is nothing to send: {origin.describe()}. Check the columns, the window and "
                "the server's --max-model-len."
            )
        rows = rows if usable.all() else rows[usable]
        if rows.times_s is not None:
            span_s = round(float(rows.times_s[-1] - rows.times_s[0]), 6)
            origin = msgspec.structs.replace(origin, duration_s=span_s)
        prompts, outputs = (tuple(each.tolist()) for each in rows.sample(_SAMPLE))
        mix = Mix((Listed(prompts, outputs, reuse=rows.reuse()),))
        return Traffic(Workload(self.name, (mix,), origin), rows)


def open_trace(path: Path, settings: tables.Table) -> Trace:
    tables.allow(settings, *_SETTINGS)
    window_s = _window(str(settings["window"])) if "window" in settings else None
    if holds_sharegpt(head_of(path)):
        trace = Trace(path, None)
    else:
        try:
            trace = _read(path, settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path}: {str(error)[:300].rstrip('.')}. Mend that row.") from None
    if window_s:
        trace.need_times("a window")
    return replace(trace, window_s=window_s)


def _window(text: str) -> tuple[float, float]:
    number = r"\s*([0-9]{1,12}(?:\.[0-9]+)?)?\s*"
    if match := re.fullmatch(rf"{number}\.\.{number}", text):
        start_s, end_s = float(match[1] or 0), float(match[2] or math.inf)
        if start_s < end_s:
            return start_s, end_s
    raise InputError(f"Cannot read the window {text!r}. Give seconds into the trace: 600..1200.")


def _read(path: Path, settings: tables.Table) -> Trace:
    unit = tables.choice(settings, "time_unit", "", *SECONDS_IN)
    date_order = tables.choice(settings, "date_order", "", "dmy", "mdy")
    decimal = tables.choice(settings, "decimal", "", "point", "comma")
    layout, batches = read_batches(path, settings)
    clock = Clock(layout, date_order, decimal)
    prompts, outputs, hashes = [], [], []
    for batch in batches:
        prompts.append(token_counts(batch["prompt"], layout.columns["prompt"]))
        counts = token_counts(batch["output"], layout.columns["output"])
        outputs.append(counts * np.logical_not(failures(batch.get("status"), batch.get("error"))))
        if "time" in batch:
            clock.add(batch["time"])
        if "hashes" in batch:
            hashes.append(batch["hashes"])
        if sum(map(len, prompts)) > MAX_ROWS:
            raise InputError(f"it has over {MAX_ROWS:,} rows. Split it.")
    if not sum(map(len, prompts)):
        raise InputError("it has no rows below its header.")
    rows = Rows(np.concatenate(prompts), np.concatenate(outputs))
    del prompts, outputs
    if hashes:
        size = tables.whole(settings, "hash_tokens", layout.hash_tokens or 0, 1 << 20)
        rows = replace(rows, hashes=_hashes(pa.chunked_array(hashes), rows, size))
    try:
        times_s = _seconds(clock, layout, unit or layout.unit)
    except InputError as question:
        return Trace(path, rows, f"{path}: {question}")
    return Trace(path, rows if times_s is None else _in_order(rows, times_s))


def _seconds(clock: Clock, layout: Layout, unit: str | None) -> Floats | None:
    if layout.rival_times:
        raise InputError(
            f"which column is the time? It could be {', '.join(map(repr, layout.rival_times))}. "
            "Say which by adding ,time_column=NAME to the file's name."
        )
    if "time" not in layout.columns:
        return None
    times = clock.times()
    if not clock.numeric:
        return times
    if not unit:
        raise InputError(
            f"what unit is the column {layout.columns['time']!r} in? It spans "
            f"{np.nanmax(times):,.10g}. Add ,time_unit=s (or ms, us, ns) to the file's name."
        )
    return times * SECONDS_IN[unit]


def _in_order(rows: Rows, times_s: Floats) -> Rows:
    """A row with no time counts as failed."""
    if (unknown := ~np.isfinite(times_s)).any():
        rows.outputs[unknown], times_s[unknown] = 0, 0
    rows = replace(rows, times_s=times_s)
    return rows if (times_s[1:] >= times_s[:-1]).all() else rows[np.argsort(times_s, kind="stable")]


def _hashes(lists: Any, rows: Rows, size: int) -> Hashes:
    if pa.types.is_string(lists.type):  # As a CSV holds them: "[0, 1, 2]".
        bare = pc.utf8_trim(lists, "[] ")
        bare = pc.if_else(pc.equal(bare, ""), None, bare)
        lists = pc.split_pattern_regex(bare, r"[,;\s]+")
    counts = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    hashed = (counts > 0) & (rows.prompts > 0)
    if not size or (np.abs(rows.prompts / size - counts)[hashed] > 1.5).sum() > hashed.sum() / 2:
        raise InputError(
            "how many tokens does each of hash_ids stand for? There is one for every "
            f"{rows.prompts[hashed].sum() / max(counts.sum(), 1):,.0f} tokens. Add "
            ",hash_tokens=N to the file's name (Mooncake has 512, and Bailian 16)."
        )
    names = pc.list_flatten(lists)
    if not pa.types.is_integer(names.type):
        names = names.combine_chunks().dictionary_encode().indices.cast(pa.int64())
    return Hashes(size, names.fill_null(-1).to_numpy(), np.cumsum(counts) - counts, counts)
