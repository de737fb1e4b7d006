"""Run `kvgauge gpu-check` from a checkout, with whichever Python has the machine's torch.

`make gpu-check` runs this. It needs no network and installs nothing into that Python: the few
packages that it may lack are taken from a folder of wheels, for this run only.
"""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec

# By the name that each is imported under.
_NEEDED = {
    "jinja2": "jinja2",
    "matplotlib": "matplotlib",
    "msgspec": "msgspec",
    "numba": "numba",
    "numpy": "numpy",
    "pandas": "pandas",
    "psutil": "psutil",
    "pynvml": "nvidia-ml-py",
    "rich": "rich",
    "scipy": "scipy",
    "typer": "typer",
}
_OLDEST_PYTHON = (3, 12)


def main(wheels: str, arguments: "list[str]") -> int:
    if sys.version_info < _OLDEST_PYTHON or not find_spec("torch"):
        return _refuse(
            f"{sys.executable} is not Python 3.12 or later with torch. Give make one that is, as "
            "in PYTHON=/opt/venv/bin/python."
        )
    missing = [package for module, package in _NEEDED.items() if not find_spec(module)]
    with tempfile.TemporaryDirectory(prefix="kvgauge-") as scratch:
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-index",
            "--no-warn-conflicts",
        ]
        install = [*pip, "--find-links", wheels, "--target", scratch, *missing]
        if missing and (not os.path.isdir(wheels) or subprocess.call(install)):
            return _refuse(
                f"{sys.executable} lacks {', '.join(missing)}. Install them; or, without a "
                "network, run this on another Linux machine, and bring the folder along:\n"
                f"  pip download --only-binary=:all: --python-version {sys.version_info[0]}."
                f"{sys.version_info[1]} -d {wheels} {' '.join(missing)}"
            )
        # They go last on the path, so that they replace no package that torch was built with.
        start = (
            f"import sys; sys.path.append({scratch!r}); from harness.cli.main import main; main()"
        )
        return subprocess.call([sys.executable, "-c", start, "gpu-check", *arguments])


def _refuse(message: str) -> int:
    print(f"Error: {message}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
