"""Read and write run.json."""

import re
from pathlib import Path

import msgspec

from analysis.run.schema import FORMAT_VERSION, MANIFEST, Run
from workloads.errors import InputError


def check_version(
    path: Path, text: bytes | str, key: str = "format_version", newest: int = FORMAT_VERSION
) -> int:
    """Before a record is decoded, since a newer one may be laid out otherwise."""
    head = msgspec.json.decode(text, type=msgspec.defstruct("Head", [(key, int)]))
    if (version := int(getattr(head, key))) > newest:
        raise InputError(f"{path} has format {version}, from a newer kvgauge. Upgrade to read it.")
    return version


def whole_lines(text: bytes) -> bytes:
    """A kill, or a full disk, can tear the last one."""
    return text[: text.rfind(b"\n") + 1]


def read_manifest(folder: Path) -> Run:
    text = (folder / MANIFEST).read_bytes()
    try:
        version, fields = check_version(folder / MANIFEST, text), msgspec.json.decode(text)
        if version == 1:  # It had one kind of request class.
            for phase in (phase for each in fields["workloads"] for phase in each["phases"]):
                phase["classes"] = [each | {"type": "drawn"} for each in phase["classes"]]
        return msgspec.convert(fields, Run)
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise InputError(f"The run in {folder} is damaged ({error}). Restore a copy.") from None


def save_json(path: Path, record: object) -> None:
    """Whole or not at all."""
    text = msgspec.json.format(msgspec.json.encode(record))
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(re.sub(rb"\n +(?=\d)", b"", text) + b"\n")  # A list of numbers on one line.
    draft.replace(path)
