"""Settings as users write them, in TOML or as key=value pairs."""

import contextlib
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from workloads.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_TABLES = 100
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,120}\Z"

Table = dict[str, Any]


@contextlib.contextmanager
def toml_file(path: Path) -> Iterator[Table]:
    """An InputError raised while it is in use gets the file's name."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a file of settings.")
        top = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Ranges need quotes, as in prompt = "10..1600".'
        ) from None
    try:
        yield table(top.items())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def inline(text: str) -> Table:
    fields = [field.partition("=") for field in re.split(r",(?![^()]*\))", text.strip(" ,"))]
    return table((key, value.strip()) for key, _, value in fields if key or value)


def table(pairs: Iterable[tuple[str, Any]]) -> Table:
    found: Table = {}
    for key, value in pairs:
        if (name := key.strip().lower().replace("-", "_")) in found:
            raise InputError(f"{name!r} is given twice. Keep one, or separate classes with ';'.")
        found[name] = value
    return found


def tables(parent: Table, key: str) -> list[Table]:
    found = parent.get(key)
    if not (isinstance(found, list) and found and all(isinstance(t, dict) for t in found)):
        raise InputError(f"Write each {key} as a [[{key}]] table, and give at least one.")
    if len(found) > MAX_TABLES:
        raise InputError(f"There are over {MAX_TABLES} [[{key}]] tables. Merge some.")
    return [table(each.items()) for each in found]


def named(parent: Table, key: str) -> dict[str, Table]:
    """Takes the [[key]] tables out of their parent. Their names may be those of folders."""
    found: dict[str, Table] = {}
    for each in tables(parent, key):
        name = str(each.pop("name", f"{key}-{len(found) + 1}"))
        if not re.match(NAME_PATTERN, name) or len(name) > 50 or name in found:
            raise InputError(
                f"The {key} name {name!r} is not usable. Give each its own, of up to 50 letters, "
                "digits, - and _."
            )
        found[name] = each
    del parent[key]
    return found


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In {place}: {error}") from None


def listed(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]


def typed[S: msgspec.Struct](settings: Table, kind: type[S], doc: str) -> S:
    allow(settings, *kind.__struct_fields__)
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        problem = str(error).replace("$.", "").replace("`", "").replace(" - at ", " for ")
        raise InputError(f"{problem}. {doc} lists the keys and their units.") from None


def allow(settings: Table, *keys: str) -> None:
    if unknown := sorted(settings.keys() - set(keys)):
        raise InputError(f"Unexpected key {unknown[0]!r}: here you can use {', '.join(keys)}.")


def whole(settings: Table, key: str, default: int, most: int) -> int:
    if key not in settings:
        return default
    text = str(settings[key]).replace("_", "")
    if not (re.fullmatch("[0-9]{1,12}", text) and 1 <= int(text) <= most):
        raise InputError(
            f"{key}={settings[key]} is not usable. Give a whole number, 1 to {most:,}."
        )
    return int(text)


def choice(settings: Table, key: str, *choices: str) -> str:
    """The first choice is the default."""
    if (value := str(settings.get(key, choices[0])).lower()) not in choices:
        names = ", ".join(filter(None, choices))
        raise InputError(f"{key}={settings[key]} is not usable. Choose from {names}.")
    return value
