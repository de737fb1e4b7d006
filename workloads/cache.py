"""Keep what is slow to prepare, such as tokenised documents."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from workloads.errors import InputError

VARIABLE = "KVGAUGE_CACHE"


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder that `build` filled for this key. It appears whole or not at all."""
    root = Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("kvgauge")).absolute()
    folder = root / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    if folder.is_dir():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="unfinished-", dir=root)
    except OSError as error:
        raise InputError(
            f"Cannot write the cache {root}: {error.strerror}. Name another in {VARIABLE}."
        ) from None
    with scratch:
        draft = Path(scratch.name, kind)
        draft.mkdir()
        build(draft)
        with contextlib.suppress(OSError):  # Another process may have finished first.
            draft.rename(folder)
    return folder


def version_of(path: Path) -> list[tuple[str, int, int]]:
    """Changes whenever the file, or a file in the folder, does."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
