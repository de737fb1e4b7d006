"""Check that this machine can install kvgauge and vLLM and run them, before anything is installed.

`make setup-gpu` runs this as `python3 -m scripts.check_node VENV`. It names every problem with its
cure. It must work on any Python 3, with the standard library alone.
"""

import argparse
import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec

from harness.servers.toolchain import c_compiler_problems, vllm_loads_cuda_compat

# These follow from the vLLM that pyproject.toml pins. docs/install.md says how.
_PYTHON = "3.14"
_GLIBC_FOR_KVGAUGE = (2, 28)
_GLIBC_FOR_VLLM = {"x86_64": (2, 31), "aarch64": (2, 34)}
_DRIVER, _CUDA = 580, 13

_THIS_PYTHON = "{}.{}".format(*sys.version_info)
_OWN_VLLM = "use a vLLM that is installed elsewhere: make setup-gpu ARGS='--vllm-bin PATH'"
_ANSWER_LIMIT_S = 60


def python_problems() -> "list[str]":
    if _THIS_PYTHON == _PYTHON:
        return []
    if _python_version("python" + _PYTHON) == _PYTHON:
        cure = "Run make with PYTHON=python{}.".format(_PYTHON)
    else:
        cure = "Install it, from your distribution or with uv or conda, and give make PYTHON=PATH."
    message = "{} is Python {}, and kvgauge with its vLLM needs {}. {}"
    return [message.format(sys.executable, _THIS_PYTHON, _PYTHON, cure)]


def venv_problems(venv: str) -> "list[str]":
    """`python -m venv` keeps a bin/python that is already there, whichever Python that is."""
    python = os.path.join(venv, "bin", "python")
    problems = []
    if os.path.lexists(python):
        version = _python_version(python)
        if version != _PYTHON:
            maker = "Python " + version if version else "a Python that no longer runs"
            message = "{0} was made with {1}. Remove it (`rm -r {0}`), or name another with VENV=."
            problems.append(message.format(venv, maker))
    has_pip = os.path.exists(os.path.join(venv, "bin", "pip"))
    if _THIS_PYTHON == _PYTHON and not has_pip and not find_spec("ensurepip"):
        message = "This Python cannot make a venv. Run `apt install python{}-venv`."
        problems.append(message.format(_THIS_PYTHON))
    return problems


def glibc_problems(with_vllm: bool) -> "list[str]":
    try:
        text = os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (OSError, ValueError):
        text = ""
    version = tuple(int(number) for number in re.findall(r"\d+", text)[:2])
    needed = _GLIBC_FOR_KVGAUGE
    if with_vllm:
        needed = _GLIBC_FOR_VLLM.get(platform.machine(), needed)
    if version >= needed:
        return []
    cures = ["Use a newer system or a container"]
    if version >= _GLIBC_FOR_KVGAUGE:
        cures.append(_OWN_VLLM)
        # There only llguidance lacks a wheel, and pip builds it if it finds Rust.
        if platform.machine() == "x86_64":
            if shutil.which("cargo"):
                return []
            cures.insert(1, "install Rust's cargo so that pip can build llguidance")
    message = "This system has {}, and some of the wheels need glibc {}.{} or later. {}."
    return [message.format(text or "no glibc", needed[0], needed[1], "; or ".join(cures))]


def driver_version() -> str:
    """Empty if no GPU answers, as on a cluster's login node."""
    listing = _output(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"])
    match = re.search(r"^\d+(\.\d+)+", listing, re.MULTILINE)
    return match.group() if match else ""


def driver_problems(driver: str) -> "list[str]":
    if int(driver.split(".")[0]) >= _DRIVER or _has_forward_compatibility():
        return []
    message = (
        "The NVIDIA driver is {0}, and this vLLM is built for CUDA {1}, which needs {2} or later. "
        "Update the driver; or put NVIDIA's cuda-compat package for CUDA {1} on LD_LIBRARY_PATH; "
        "or {3}."
    )
    return [message.format(driver, _CUDA, _DRIVER, _OWN_VLLM)]


def _has_forward_compatibility() -> bool:
    """NVIDIA's cuda-compat package puts a newer libcuda over an old kernel driver."""
    if vllm_loads_cuda_compat():
        return True
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return False
    return not failed and version.value >= 1000 * _CUDA


def _python_version(python: str) -> str:
    """Empty if it does not run."""
    answer = _output([python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]).strip()
    return answer if re.fullmatch(r"\d+\.\d+", answer) else ""


def _output(command: "list[str]") -> str:
    """Even of a command that fails, as nvidia-smi may when one GPU of several is lost."""
    try:
        output = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=_ANSWER_LIMIT_S
        )
    except subprocess.CalledProcessError as failure:
        output = failure.output
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return output.decode(errors="replace")


def _show(label: str, message: str) -> None:
    text = "{}: {}".format(label, message)
    lines = textwrap.wrap(
        text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    print("\n".join(lines), file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", help="the folder that is to be installed into")
    parser.add_argument("--no-cuda", action="store_true", help="no vLLM for GPUs is to go in it")
    parser.add_argument("--force", action="store_true", help="name the problems, but succeed")
    arguments = parser.parse_args()
    problems = python_problems() + venv_problems(arguments.venv)
    problems += glibc_problems(with_vllm=not arguments.no_cuda)
    if not arguments.no_cuda:
        # The headers of a Python that is to be replaced do not matter.
        compiler_problems = c_compiler_problems(with_headers=_THIS_PYTHON == _PYTHON)
        driver = driver_version()
        if driver:
            problems += driver_problems(driver) + compiler_problems
        else:
            no_gpu = (
                "nvidia-smi shows no GPU here. That is fine on a login node. The node that runs "
                "vLLM needs NVIDIA's driver, {} or later.".format(_DRIVER)
            )
            for warning in [no_gpu] + compiler_problems:
                _show("Warning", warning)
    for problem in problems:
        _show("Problem", problem)
    if problems and not arguments.force:
        print("Nothing was installed. To try anyway, run make with FORCE=1.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
