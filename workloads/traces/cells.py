"""Turn a trace's cells into token counts and times, however they are spelt."""

import contextlib
import re
import warnings
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from workloads.errors import InputError
from workloads.lengths import MAX_TOKENS, Floats
from workloads.traces.columns import Layout

_MISSING = r"(?i)^(|-|n/?a|#n/a|nan|nat|null|none|\\n)$"
_GROUPING = "[,.' \u00a0\u202f’]"
_GROUPED = rf"^[1-9]\d{{0,2}}({_GROUPING}\d{{3}})+$"
_NUMBER = rf"^[+-]?(\d|{_GROUPING})+([eE][+-]?\d+)?$"
_FAILED = r"(?i)^([45]\d\d|fail.*|error|timeout|timed.out|cancel.*|abort.*|rejected)$"


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)


def _present(cells: Any) -> Any:
    return pc.if_else(_matches(cells, _MISSING), None, cells)


def _floats(cells: Any) -> Floats:
    """Raises ArrowInvalid. A missing cell is NaN."""
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def token_counts(cells: Any, column: str) -> NDArray[np.int32]:
    """0 where there is none."""
    try:
        counts = _floats(cells.cast(pa.int64()) if pa.types.is_string(cells.type) else cells)
    except pa.ArrowInvalid:
        counts = _spelt_counts(_present(cells), column)
    except pa.ArrowNotImplementedError:
        raise _bad_count(cells[0], column) from None
    counts = np.nan_to_num(counts)
    if (odd := counts % 1 != 0).any():
        raise _bad_count(cells[int(odd.argmax())], column)
    return counts.clip(0, MAX_TOKENS + 1).astype(np.int32)


def _spelt_counts(cells: Any, column: str) -> Floats:
    # Counts are whole, so "1.234" is in thousands, and so is "2.000" unless all end that way.
    zeros = r"[.,]0+$" if pc.all(_matches(cells, r"[.,]0+$")).as_py() else r"[.,]00?$"
    bare = pc.replace_substring_regex(cells, zeros, "")
    bare = pc.if_else(_matches(bare, _GROUPED), pc.replace_substring_regex(bare, r"\D", ""), bare)
    odd = cells.filter(pc.invert(_matches(bare, r"^[+-]?\d+((\.\d+)?[eE]\+?\d+)?$")))
    if len(odd):
        raise _bad_count(odd[0], column)
    return _floats(bare)


def _bad_count(cell: Any, column: str) -> InputError:
    return InputError(
        f"{str(cell)[:40]!r} in the column {column!r} is not a count of tokens. Mend that row, or "
        "name the right columns by adding ,prompt_column=X,output_column=Y to the file's name."
    )


def failures(status: Any, error: Any) -> NDArray[np.bool_] | bool:
    """Either column may be None."""
    failed: Any = False
    if status is not None and not pa.types.is_nested(status.type):
        failed |= np.asarray(_matches(status.cast(pa.string()), _FAILED).fill_null(False))
    if error is not None and not pa.types.is_nested(error.type):
        error = _present(error.cast(pa.string()))
        failed |= ~np.asarray(_matches(error, "(?i)^(0|false|no)$").fill_null(True))
    elif error is not None:
        failed |= np.asarray(error.is_valid())
    return failed  # type: ignore[no-any-return]


class Clock:
    """Reads a time column batch by batch, in every way that fits, until the file decides."""

    def __init__(self, layout: Layout, date_order: str, decimal: str) -> None:
        self._column, self._points_may_group = layout.columns.get("time"), layout.points_may_group
        self._date_order, self._decimal = date_order, decimal
        self._readings: dict[str, list[Floats]] | None = None
        self._blank_before = 0
        self._example, self._problem = "", "it is empty"
        self.numeric = True

    def add(self, cells: Any) -> None:
        if pa.types.is_string(cells.type):
            cells = _present(cells)
        if self._readings is None:
            if cells.null_count == len(cells):
                self._blank_before += len(cells)
                return
            self._example = str(cells.drop_null()[0])[:40]
            blanks = np.full(self._blank_before, np.nan)
            self._readings = {way: [blanks] for way in self._ways(cells)}
        for way in list(self._readings):
            try:
                self._readings[way].append(_read(cells, way))
            except (ValueError, pa.ArrowNotImplementedError) as error:
                del self._readings[way]
                self._problem = str(error).splitlines()[0].split(". You might")[0][:200]

    def times(self) -> Floats:
        """In seconds, unless `numeric`. NaN where there is none."""
        readings = [np.concatenate(parts) for parts in (self._readings or {}).values()]
        if not readings:
            raise InputError(
                f"the column {self._column!r} is not all times ({self._problem}). "
                "Write numbers or dates like 2024-05-10 13:00:00, or add ,time_column=none to the "
                "file's name to use only the lengths."
            )
        first, *others = (times - np.nanmin(times) for times in readings)
        if any(not np.allclose(first, other, 0, 1e-3, equal_nan=True) for other in others):
            if self.numeric:
                raise InputError(
                    f"{self._example!r} in the column {self._column!r} and its like could be "
                    "decimals or thousands. Name the decimal mark by adding ,decimal=point or "
                    ",decimal=comma to the file's name."
                )
            raise InputError(
                f"in the column {self._column!r}, does the day or the month come first in "
                f"{self._example!r}? Add ,date_order=dmy or ,date_order=mdy to the file's name."
            )
        return first

    def _ways(self, cells: Any) -> list[str]:
        if not pa.types.is_string(cells.type):
            return ["number"]
        mostly_numbers = pc.mean(_matches(cells, _NUMBER)).as_py() > 0.5
        if mostly_numbers and not re.match(r"\d+\.\d+\.\d{4}", self._example):
            return [self._decimal] if self._decimal else self._decimal_marks(cells)
        self.numeric = False
        if re.match(r"\d{4}-\d\d-\d\d", self._example):
            return ["iso"]
        if re.match(r"\d+:\d\d", self._example):
            return ["clock"]
        ambiguous = re.match(r"\d\d?\D\d\d?\D", self._example)
        return [self._date_order] if self._date_order else ["mdy", "dmy"] if ambiguous else ["mdy"]

    def _decimal_marks(self, cells: Any) -> list[str]:
        if len(marked := cells.filter(_matches(cells, "[.,]"))):
            self._example = str(marked[0])[:40]
        grouped = self._points_may_group and pc.all(_matches(marked, _GROUPED)).as_py()
        with contextlib.suppress(pa.ArrowInvalid):
            if not grouped:
                _floats(cells)
                return ["number"]
        return ["point", "comma"]


def _read(cells: Any, way: str) -> Floats:
    """Raises ValueError if the cells are not all written this way."""
    if way == "number":
        return _floats(cells)
    if way in ("point", "comma"):
        mark = "." if way == "point" else ","
        grouping = _GROUPING.replace(mark, "")
        shape = rf"^(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)([{mark}]\d+)?$"
        for pattern in (_NUMBER, shape):
            if len(odd := cells.filter(pc.invert(_matches(cells, pattern)))):
                raise ValueError(f"{str(odd[0])[:40]!r} is not a number like the others")
        bare = pc.replace_substring_regex(cells, grouping, "")
        return _floats(pc.replace_substring(bare, ",", "."))
    if way == "iso":
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                return _floats(cells.cast(pa.timestamp("ns", zone)).cast(pa.int64())) / 1e9
    return _dates(cells, way)


def _dates(cells: Any, way: str) -> Floats:
    import pandas as pd

    # Fractions come and go within a file, so they are read apart from the rest.
    fraction = r"(:\d\d:\d\d)[.,](?P<digits>\d+)"
    text = pd.Series(cells, dtype="str")
    parts = ("0." + text.str.extract(fraction).digits.fillna("0")).astype(float)
    text = text.str.replace(fraction, r"\1", regex=True)
    if way == "clock":
        return np.asarray(pd.to_timedelta(text).dt.total_seconds() + parts)
    with warnings.catch_warnings(action="ignore"):
        example = next(iter(text.dropna()), "2000-01-01")
        form = pd.tseries.api.guess_datetime_format(example, dayfirst=way == "dmy")
        dates = pd.to_datetime(
            text, format="ISO8601" if way == "iso" else form, dayfirst=way == "dmy", utc=True
        )
    return np.asarray((dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds() + parts)
