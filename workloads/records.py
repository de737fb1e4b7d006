"""Stream the objects of a JSON array or of JSON Lines, however large the file."""

import io
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson
import pyarrow as pa

from workloads.errors import InputError


def json_records(path: Path) -> Iterator[dict[str, Any]]:
    with io.BufferedReader(pa.input_stream(path)) as file:
        if file.peek().startswith(BOM_UTF8):
            file.read(len(BOM_UTF8))
        prefix = "item" if file.peek().lstrip().startswith(b"[") else ""
        try:
            for record in ijson.items(file, prefix, multiple_values=True, buf_size=1 << 20):
                yield record if isinstance(record, dict) else {}
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = str(error).splitlines()[0][:200]
            raise InputError(
                f"{path} is not whole JSON ({cause}). Fetch or save it again."
            ) from None
