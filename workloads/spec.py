"""Read a WORKLOAD argument: a preset, a file, or the inline syntax."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from workloads import tables
from workloads.errors import InputError
from workloads.lengths import MAX_TOKENS, parse_lengths
from workloads.model import Drawn, Mix, Workload
from workloads.presets import LONGBENCH, PRESETS, RESTORE
from workloads.tables import Table
from workloads.traffic import Source, Synthetic

MAX_TURNS = 100
MAX_INLINE_CHARACTERS = 10_000
_FILE_NAME = re.compile(r"\.(toml|csv|tsv|txt|jsonl?|ndjson|gz|parquet)$", re.IGNORECASE)


def open_source(argument: str, folder: Path = Path(), **settings: object) -> Source:
    """Files are looked for from `folder`. `settings` are added to the argument's own."""
    if len(text := argument.strip()) > MAX_INLINE_CHARACTERS:
        raise InputError(
            f"The workload is over {MAX_INLINE_CHARACTERS:,} characters. Put it in a TOML file."
        )
    head, rest = text, ""
    if not os.path.exists(folder / text) and (found := re.search(r",\s*[\w-]+\s*=", text)):
        head, rest = text[: found.start()].strip(), text[found.start() :]
    path = folder / os.path.expanduser(head)
    if "=" in head and not os.path.exists(path):
        if settings:
            raise InputError("--window is for a trace file. Leave it out.")
        return Synthetic(_workload(text, [_inline(text)]))
    return _named(head, tables.inline(rest) | settings, folder)


def _named(head: str, settings: Table, folder: Path) -> Source:
    name, path = head.lower(), folder / os.path.expanduser(head)
    if phases := PRESETS.get(name):
        if settings:
            raise InputError(
                f"{name} takes no settings. To change it, write its lengths: {phases[0]}."
            )
        return Synthetic(_workload(name, [_inline(phase) for phase in phases]))
    if name == RESTORE:
        from workloads.restore import Restore

        return Restore.from_settings(settings)
    if name != LONGBENCH and not (_FILE_NAME.search(name) or (head and os.path.exists(path))):
        raise InputError(
            f"There is no workload {head!r}. Give a preset ({', '.join(PRESETS)}, {LONGBENCH}, "
            f"{RESTORE}), a TOML or trace file, or lengths such as prompt=10..1600,output=128."
        )
    if name.endswith(".toml") or (name != LONGBENCH and _looks_like_toml(path)):
        return _from_file(path, settings)

    from workloads.longbench.source import LongBench, holds_longbench
    from workloads.traces.source import open_trace

    if name == LONGBENCH:
        return LongBench.from_settings(settings, folder)
    if holds_longbench(path):
        return LongBench.from_settings(settings | {"file": head}, folder)
    return open_trace(path, settings)


def _looks_like_toml(path: Path) -> bool:
    if (_FILE_NAME.search(path.name) and path.suffix.lower() != ".txt") or not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return bool(re.search(rb"(?im)^\W*(prompt|source)\W*=", file.read(tables.MAX_FILE_BYTES)))


def _inline(text: str) -> Table:
    return {"class": [tables.inline(part) for part in text.split(";") if part.strip()]}


def _from_file(path: Path, settings: Table) -> Source:
    with tables.toml_file(path) as top:
        top |= settings
        if source := str(top.pop("source", "")):
            if source.lower().endswith(".toml") or _looks_like_toml(path.parent / source):
                raise InputError(f"source names a trace, {LONGBENCH} or {RESTORE}, not TOML.")
            return _named(source, top, path.parent)
        name = str(top.pop("name", path.stem))
        if "phase" not in top:
            return Synthetic(_workload(name, [top]))
        tables.allow(top, "phase")
        return Synthetic(_workload(name, tables.tables(top, "phase")))


def _proportions(parts: Sequence[Table], key: str) -> list[float]:
    """Take `key` out of each table, scaled to sum to 1. If none has it, they are equal."""
    if len({key in table for table in parts}) > 1:
        raise InputError(f"A {key} is missing. Give one everywhere, or nowhere for equal parts.")
    numbers = []
    for table in parts:
        value = table.pop(key, 1)
        try:
            numbers.append(float(str(value)))
        except ValueError:
            numbers.append(math.nan)
        if not 1e-12 <= numbers[-1] <= 1e12:
            raise InputError(f"The {key} {value!r} is not usable. Give a number above 0.")
    return [number / sum(numbers) for number in numbers]


def _workload(name: str, phases: Sequence[Table]) -> Workload:
    shares = _proportions(phases, "share")
    return Workload(name, tuple(map(_mix, phases, shares)))


def _mix(phase: Table, share: float) -> Mix:
    classes = [phase]
    if "class" in phase:
        tables.allow(phase, "class")
        classes = tables.tables(phase, "class")
    for table in classes:
        tables.allow(table, "prompt", "output", "weight", "prefix", "prefixes", "turns")
    return Mix(tuple(map(_request_class, classes, _proportions(classes, "weight"))), share)


def _request_class(table: Table, weight: float) -> Drawn:
    for key in ("prompt", "output"):
        if key not in table:
            raise InputError(f"The {key} length is missing. Add one, as in {key}=128.")
        parse_lengths(str(table[key]))
    if "prefixes" in table and "prefix" not in table:
        raise InputError("prefixes needs their length. Add one, as in prefix=1024.")
    each = Drawn(
        str(table["prompt"]).strip(),
        str(table["output"]).strip(),
        weight,
        tables.whole(table, "prefix", 0, MAX_TOKENS),
        tables.whole(table, "prefixes", 1, 1_000_000),
        tables.whole(table, "turns", 1, MAX_TURNS),
    )
    if each.turns > 1 and each.longest > MAX_TOKENS:
        raise InputError(
            f"A conversation may pass {MAX_TOKENS:,} tokens. Use fewer or shorter turns."
        )
    return each
