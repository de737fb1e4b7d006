"""Which of a file's columns hold what. Where that is unclear, the user is asked."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workloads.errors import InputError
from workloads.tables import Table

SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

_COUNT = "(?:tokens?|toks|tokencount|length|len)"
_UNITS = {
    "s": "s|sec|secs|seconds?",
    "ms": "ms|msec|millis|milliseconds?",
    "us": "us|micros|microseconds?",
    "ns": "ns|nanos|nanoseconds?",
}
# Matched against a column's own name in lower case, without its spaces and punctuation.
_NAMES = {
    "prompt": rf"(?:num|n)?(?:prompt|input|context|request|prefill){_COUNT}|isl|tokensin",
    "output": rf"(?:num|n)?(?:output|completion|generated|response|decode){_COUNT}|osl|tokensout",
    "time": "(?:timestamp|time|datetime|date|ts|t|created(?:at)?|arrived(?:at)?|"
    rf"(?:arrival|start|request)(?:time|timestamp)?)(?:{'|'.join(_UNITS.values())}|utc)?",
    "hashes": "hashids",
    "status": "status|statuscode|httpstatus",
    "error": "error",
}
# These often hold text, so they count only when nothing else fits.
_BARE_NAMES = {"prompt": "prompt|input", "output": "output|completion"}


@dataclass(frozen=True)
class Layout:
    # The column for each role that the file has. A nested field's name is dotted.
    columns: dict[str, str]
    # Of times that are plain numbers; None if nothing says.
    unit: str | None
    hash_tokens: int | None
    # Several columns that could each be the time.
    rival_times: Sequence[str] = ()
    # Where commas do not separate cells they may be the decimal mark, and points group thousands.
    points_may_group: bool = False


def plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower().replace("µ", "u"))


def _matching(role: str, names: Iterable[str], settings: Table) -> list[str]:
    if wanted := settings.get(f"{role}_column"):
        return [name for name in names if plain(name) == plain(str(wanted))]
    own = [(name, plain(name.rpartition(".")[2])) for name in names]
    patterns = _NAMES[role], _BARE_NAMES.get(role, _NAMES[role])
    found = ([name for name, word in own if re.fullmatch(each, word)] for each in patterns)
    return next(filter(None, found), [])


def is_header(names: Sequence[str], settings: Table) -> bool:
    return all(_matching(role, names, settings) for role in ("prompt", "output"))


def find_layout(names: Sequence[str], settings: Table) -> Layout:
    found = {role: _matching(role, names, settings) for role in _NAMES}
    if str(settings.get("time_column", "")).lower() == "none":
        found["time"] = []
    elif "time_column" in settings and not found["time"]:
        raise _unclear("time", names, [])
    for role in ("prompt", "output"):
        if len(found[role]) != 1:
            raise _unclear(role, names, found[role])
    columns = {role: each[0] for role, each in found.items() if len(each) == 1}
    unit, hash_tokens = _published({plain(name) for name in names})
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", columns.get("time", "")).replace("µ", "u").lower()
    for name, spellings in _UNITS.items():
        if re.search(rf"[^a-z](?:{spellings})\W*$", words):
            unit = name
    return Layout(columns, unit, hash_tokens, found["time"] if len(found["time"]) > 1 else ())


def _published(names: set[str]) -> tuple[str | None, int | None]:
    """The time unit and the tokens for each hash, in formats that state them."""
    if {"timestamp", "inputlength", "outputlength", "hashids"} <= names:
        return ("s", 16) if "chatid" in names else ("ms", 512)  # Bailian, or Mooncake.
    burst_gpt = {"timestamp", "requesttokens", "responsetokens", "logtype"} <= names
    openai = any(name.endswith("usageprompttokens") for name in names) and any(
        name.endswith("created") for name in names
    )
    return ("s" if burst_gpt or openai else None), None


def _unclear(role: str, names: Sequence[str], rivals: Sequence[str]) -> InputError:
    what = "the time" if role == "time" else f"the {role}'s length in tokens"
    among = ", ".join(repr(name[:40]) for name in (rivals or names)[:20])
    return InputError(
        f"which column is {what}? {'It could be' if rivals else 'The columns are'} {among}. "
        f"Say which by adding ,{role}_column=NAME to the file's name."
    )
