"""Read a WORKLOAD argument: a preset, a TOML file or the inline syntax."""

import math
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from workloads.errors import InputError
from workloads.lengths import parse_lengths
from workloads.model import Mix, RequestClass, Workload
from workloads.presets import PRESETS

MAX_FILE_BYTES = 1 << 20
MAX_CLASSES = 100

Table = dict[str, Any]


def load_workload(argument: str) -> Workload:
    text = argument.strip()
    if phases := PRESETS.get(text.lower()):
        return _workload(text.lower(), [_inline(phase) for phase in phases])
    if text.lower().endswith(".toml") or os.path.isfile(text):
        return _from_file(Path(text))
    if "=" in text:
        return _workload(text, [_inline(text)])
    raise InputError(
        f"There is no workload {text!r}. Give a preset ({', '.join(PRESETS)}), a TOML file, "
        "or lengths such as prompt=10..1600,output=128."
    )


def _inline(text: str) -> Table:
    classes = []
    for part in filter(str.strip, text.split(";")):
        fields = [field.partition("=") for field in re.split(r",(?![^()]*\))", part.strip(" ,"))]
        classes.append(_table((key, value) for key, _, value in fields))
    return {"class": classes}


def _from_file(path: Path) -> Workload:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError("it is over 1 MiB, too large for a workload file.")
        top = _table(tomllib.loads(path.read_text(encoding="utf-8-sig")).items())
        name = str(top.pop("name", path.stem))
        if "phase" not in top:
            return _workload(name, [top])
        _allow(top, "phase")
        return _workload(name, _tables(top, "phase"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Ranges need quotes, as in prompt = "10..1600".'
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _table(pairs: Iterable[tuple[str, Any]]) -> Table:
    table: Table = {}
    for key, value in pairs:
        if (name := key.strip().lower()) in table:
            raise InputError(f"{name!r} is given twice. Keep one, or separate classes with ';'.")
        table[name] = value
    return table


def _tables(parent: Table, key: str) -> list[Table]:
    tables = parent[key]
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise InputError(f"Write each {key} as a [[{key}]] table with a prompt and an output.")
    if len(tables) > MAX_CLASSES:
        raise InputError(f"There are over {MAX_CLASSES} [[{key}]] tables. Merge some.")
    return [_table(table.items()) for table in tables]


def _allow(table: Table, *keys: str) -> None:
    if unknown := sorted(table.keys() - set(keys)):
        raise InputError(f"Unexpected key {unknown[0]!r}: here you can use {', '.join(keys)}.")


def _proportions(tables: Sequence[Table], key: str) -> list[float]:
    """Take `key` out of each table, scaled to sum to 1. If none has it, they are equal."""
    if len({key in table for table in tables}) > 1:
        raise InputError(f"A {key} is missing. Give one everywhere, or nowhere for equal parts.")
    numbers = []
    for table in tables:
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
        _allow(phase, "class")
        classes = _tables(phase, "class")
    for table in classes:
        _allow(table, "prompt", "output", "weight")
    return Mix(tuple(map(_request_class, classes, _proportions(classes, "weight"))), share)


def _request_class(table: Table, weight: float) -> RequestClass:
    for key in ("prompt", "output"):
        if key not in table:
            raise InputError(f"The {key} length is missing. Add one, as in {key}=128.")
        parse_lengths(str(table[key]))
    return RequestClass(str(table["prompt"]).strip(), str(table["output"]).strip(), weight)
