"""When, and by what, a record was made."""

import platform
from datetime import UTC, datetime
from importlib import metadata


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    return {"kvgauge": metadata.version("kvgauge"), "python": platform.python_version()}
