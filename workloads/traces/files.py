"""Read a trace file's columns, a batch of rows at a time."""

import contextlib
import csv
import io
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from workloads.errors import InputError
from workloads.tables import Table
from workloads.traces.columns import Layout, find_layout, is_header

# An array for each role in the layout.
Batch = dict[str, Any]

MAX_ARRAY_BYTES = 256 << 20
_BLOCK_BYTES = 8 << 20
_HEAD_BYTES = 1 << 20
_TITLE_LINES = 50
_DEPTH = 4
# A row that begins with one of these is a spreadsheet's footer.
_SUMMARIES = [
    spelt + ending
    for word in ("total", "totals", "grand total", "sum", "average", "mean")
    for spelt in (word, word.upper(), word.title())
    for ending in ("", ":")
]


def head_of(path: Path) -> bytes:
    """A file's first bytes, decompressed if its name says so."""
    try:
        with pa.input_stream(path) as stream:
            return bytes(stream.read(_HEAD_BYTES)).removeprefix(BOM_UTF8)
    except OSError as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error
        raise InputError(f"Cannot read {path}: {cause}. Check the path.") from None


def read_batches(path: Path, settings: Table) -> tuple[Layout, Iterator[Batch]]:
    """The batches raise pyarrow's errors."""
    head = head_of(path)
    if b"\0" in head or head.startswith((b"PK", b"PAR1")):
        raise InputError("it is not UTF-8 text. Save it as CSV or JSON Lines, in UTF-8.")
    if not head.strip():
        raise InputError("it is empty.")
    if head.lstrip().startswith(b"["):
        return _json_array(path, settings)
    if any(line.lstrip().startswith(b"{") for line in head.splitlines()[:3]):
        return _json_lines(path, head, settings)
    return _delimited(path, head, settings)


def _delimited(path: Path, head: bytes, settings: Table) -> tuple[Layout, Iterator[Batch]]:
    lines = [line.decode(errors="replace") for line in head.splitlines()[:_TITLE_LINES]]
    splits = [
        (number, separator, next(csv.reader([line[:100_000]], delimiter=separator)))
        for number, line in enumerate(lines)
        for separator in ",;\t|"
    ]
    widest = max(splits, key=lambda split: len(split[2]))
    number, separator, names = next((s for s in splits if is_header(s[2], settings)), widest)
    layout = replace(find_layout(names, settings), points_may_group=separator != ",")
    wanted = {role: str(names.index(name)) for role, name in layout.columns.items()}
    read = list(dict.fromkeys(["0", *wanted.values()]))
    # Below the header, a row with no digit holds units.
    has_units = not any(map(str.isdigit, "".join(lines[number + 1 :][:1]) or "0"))

    def ragged(row: Any) -> str:
        return "error" if row.text.strip(f" {separator}") and row.text[0] != "#" else "skip"

    def batches() -> Iterator[Batch]:
        reader = pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(
                skip_rows=number + 1 + has_units,
                column_names=[str(place) for place in range(len(names))],
                block_size=_BLOCK_BYTES,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=ragged
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=read,
                column_types={"0": pa.binary()} | dict.fromkeys(wanted.values(), pa.string()),
            ),
        )
        for batch in reader:
            cells = {role: pc.utf8_trim_whitespace(batch[name]) for role, name in wanted.items()}
            blank = pc.equal(pc.binary_join_element_wise(*cells.values(), ""), "")
            # Files that were joined end to end repeat their header.
            header = pc.equal(cells["prompt"], layout.columns["prompt"].strip())
            footer = pc.is_in(batch["0"], pa.array(_SUMMARIES, batch["0"].type))
            keep = pc.invert(pc.or_(pc.or_(blank, header), footer))
            yield {role: column.filter(keep) for role, column in cells.items()}

    return layout, batches()


def _json_lines(path: Path, head: bytes, settings: Table) -> tuple[Layout, Iterator[Batch]]:
    records = []
    for line in head.splitlines():
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            records.append(msgspec.json.decode(line, type=dict))
    if not records:
        raise InputError("no line is a JSON object. Put one request on each line.")
    layout, schema = _fields(records, settings)

    def batches() -> Iterator[Batch]:
        with io.BufferedReader(pa.input_stream(path)) as file:
            line = 1
            while block := file.read(_BLOCK_BYTES) + file.readline():
                yield _picked(_json_block(block.removeprefix(BOM_UTF8), schema, line), layout)
                line += block.count(b"\n")

    return layout, batches()


def _json_block(block: bytes, schema: Any, first_line: int) -> Any:
    def parse(text: bytes) -> Any:
        return pyarrow.json.read_json(
            io.BytesIO(text),
            pyarrow.json.ReadOptions(block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )

    def fails_by(index: int) -> bool:
        with contextlib.suppress(pa.ArrowInvalid):
            parse(b"{}\n" + b"".join(lines[: index + 1]))
            return False
        return True

    try:
        return parse(block)
    except pa.ArrowInvalid:
        lines = block.splitlines(keepends=True)
        index = bisect_left(range(len(lines) - 1), True, key=fails_by)
        raise InputError(
            f"line {first_line + index:,} is not a whole JSON object with fields like the others': "
            f"{lines[index].decode(errors='replace').strip()[:80]!r}. Mend or remove it."
        ) from None


def _json_array(path: Path, settings: Table) -> tuple[Layout, Iterator[Batch]]:
    with pa.input_stream(path) as stream:
        text = stream.read(MAX_ARRAY_BYTES + 1)
    if len(text) > MAX_ARRAY_BYTES:
        raise InputError("it is one JSON array of over 256 MiB. Save it as JSON Lines.")
    try:
        records = msgspec.json.decode(text.removeprefix(BOM_UTF8), type=list[dict[str, Any]])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"it is not a JSON array of requests ({error}).") from None
    layout, schema = _fields(records, settings)
    return layout, (_picked(pa.Table.from_pylist(each, schema), layout) for each in [records])


def _fields(records: Iterable[dict[str, Any]], settings: Table) -> tuple[Layout, Any]:
    """The layout, and a schema of only the fields that it uses."""
    examples: dict[str, tuple[tuple[str, ...], object]] = {}

    def visit(record: dict[str, Any], parents: tuple[str, ...]) -> None:
        for key, value in record.items():
            if isinstance(value, dict) and key != "error":
                if len(parents) < _DEPTH:
                    visit(value, (*parents, key))
            elif value is not None:
                examples.setdefault(".".join((*parents, key)), ((*parents, key), value))

    for record in islice(records, 10_000):
        visit(record, ())
    layout = find_layout(list(examples), settings)
    tree: dict[str, Any] = {}
    for name in layout.columns.values():
        (*parents, key), value = examples[name]
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        first = value[0] if isinstance(value, list) and value else 0
        item = {str: pa.string(), float: pa.float64()}.get(type(first), pa.int64())
        kinds = {str: pa.string(), bool: pa.bool_(), list: pa.list_(item), dict: {}}
        branch[key] = kinds.get(type(value), pa.float64())

    def struct(branch: dict[str, Any]) -> Any:
        return pa.struct({k: struct(v) if isinstance(v, dict) else v for k, v in branch.items()})

    return layout, pa.schema(struct(tree))


def _picked(table: Any, layout: Layout) -> Batch:
    columns: dict[str, Any] = {}
    for _ in range(_DEPTH + 1):
        columns |= dict(zip(table.column_names, table.columns, strict=True))
        table = table.flatten()
    return {role: columns[name].combine_chunks() for role, name in layout.columns.items()}
