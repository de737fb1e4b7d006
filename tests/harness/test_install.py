"""What `make setup-gpu` and a launch check on a node, with stand-ins for its programs."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from harness.servers import preflight, toolchain
from harness.servers.command import Command, LaunchSpec
from scripts import check_node

ROOT = Path(__file__).parents[2]
MAKE = shutil.which("make")


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder on PATH, as on a sound node. Tests change what it holds."""
    folder = tmp_path / "bin"
    write_program(folder / "nvidia-smi", "echo 580.65.06; echo 580.65.06")
    write_program(folder / "gcc", "")
    monkeypatch.setenv("PATH", str(folder))
    for name in ("CC", "CUDA_HOME", "CUDA_PATH", "VLLM_ENABLE_CUDA_COMPATIBILITY"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def check(programs, tmp_path, monkeypatch, capsys):
    """Runs the check. Returns its exit code and its output, unwrapped."""

    def run(*flags, glibc="2.35", python=None):
        monkeypatch.setattr(os, "confstr", lambda _: f"glibc {glibc}")
        monkeypatch.setattr(check_node.platform, "machine", lambda: "x86_64")
        if python:
            monkeypatch.setattr(check_node, "_THIS_PYTHON", python)
        monkeypatch.setattr(sys, "argv", ["check_node", str(tmp_path / "venv"), *flags])
        return check_node.main(), " ".join(capsys.readouterr().err.split())

    monkeypatch.setattr(check_node.ctypes, "CDLL", libcuda(12_020))
    return run


def libcuda(cuda_version):
    class Library:
        def __init__(self, name):
            assert name == "libcuda.so.1"

        def cuDriverGetVersion(self, pointer):
            pointer._obj.value = cuda_version
            return 0

    return Library


def test_a_sound_node_passes_without_a_word(check):
    assert check() == (0, "")


def test_every_problem_is_named_at_once_with_its_cure(check, programs, tmp_path):
    write_program(programs / "nvidia-smi", "echo 535.104.05; echo 'GPU is lost'; exit 15")
    write_program(programs / "python3.14", "echo 3.14")
    write_program(tmp_path / "venv/bin/python", "echo 3.10")
    (programs / "gcc").unlink()
    code, said = check(glibc="2.28", python="3.10")
    assert (code, said.count("Problem:")) == (1, 5)
    for words in ("PYTHON=python3.14", "rm -r", "glibc 2.31", "580 or later", "Install gcc"):
        assert words in said
    assert check("--force", glibc="2.28", python="3.10")[0] == 0


def test_a_venv_of_another_python_is_not_installed_into(check, tmp_path):
    write_program(tmp_path / "venv/bin/python", "echo 3.14")
    assert check(python="3.14") == (0, "")
    write_program(tmp_path / "venv/bin/python", "echo 3.13")
    code, said = check(python="3.14")
    assert (code, "was made with Python 3.13" in said) == (1, True)


def test_an_old_driver_will_do_with_cuda_compat_or_another_vllm(check, programs, monkeypatch):
    write_program(programs / "nvidia-smi", "echo 535.104.05")
    assert check()[0] == 1
    assert check("--no-cuda", glibc="2.28") == (0, "")
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "1")
        assert check() == (0, "")
    monkeypatch.setattr(check_node.ctypes, "CDLL", libcuda(13_000))
    assert check() == (0, "")


def test_a_login_node_is_only_warned(check, programs):
    for name in ("nvidia-smi", "gcc"):
        (programs / name).unlink()
    code, said = check()
    assert (code, said.count("Warning:"), "login node" in said) == (0, 2, True)


def test_glibc_2_28_will_do_where_pip_can_build_the_missing_wheel(check, programs):
    write_program(programs / "cargo", "")
    assert (check(glibc="2.28")[0], check(glibc="2.17")[0]) == (0, 1)


@pytest.mark.parametrize("module", [check_node, toolchain])
def test_the_check_is_written_for_the_oldest_python(module):
    tree = ast.parse(Path(module.__file__).read_text(), feature_version=(3, 4))
    imported = {
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    outside = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert outside <= {toolchain.__name__}


def test_the_python_that_it_accepts_is_that_of_kvgauge_and_its_vllm():
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    both = SpecifierSet(ours) & metadata.metadata("vllm")["Requires-Python"]
    (only,) = both.filter(f"3.{minor}" for minor in range(30))
    assert only == check_node._PYTHON == (ROOT / ".python-version").read_text().strip()


def test_the_real_compiler_finds_pythons_headers_or_says_that_they_are_missing(monkeypatch):
    monkeypatch.setenv("CC", "cc")
    monkeypatch.delenv("CPATH", raising=False)
    monkeypatch.setattr(toolchain.sysconfig, "get_paths", lambda _: {"include": "/nowhere"})
    (problem,) = toolchain.c_compiler_problems()
    assert problem.startswith("There is no Python.h in /nowhere")
    assert toolchain.c_compiler_problems(with_headers=False) == []


def test_a_launch_tries_the_compilers_with_vllms_own_python(programs, tmp_path, monkeypatch):
    packages, vllm = tmp_path / "packages", tmp_path / "env/vllm"
    (packages / "flashinfer/data/cccl/libcudacxx/include").mkdir(parents=True)
    for name in ("flashinfer/__init__.py", "triton.py"):
        (packages / name).touch()
    write_program(vllm.with_name("python"), f'echo A banner; exec {sys.executable} -S "$@"')
    monkeypatch.setattr(preflight, "_check_driver", lambda _: None)
    monkeypatch.setattr(preflight, "_check_memory", lambda *_: None)

    def problems(**variables):
        environment = {"PATH": str(programs), "PYTHONPATH": str(packages), **variables}
        launch = Command(str(vllm), [], environment, ["GPU-aaaa"])
        monkeypatch.setattr(preflight, "build_commands", lambda _: [launch])
        return list(preflight.problems(LaunchSpec()))

    write_program(programs / "nvcc", "")
    assert problems() == []
    mismatch = "CUDA compiler and CUDA toolkit headers are incompatible"
    write_program(programs / "nvcc", f"echo 'cuda_toolkit.h:41:8: error: {mismatch}'; exit 1")
    (problem,) = problems()
    assert (mismatch in problem, "vllm download-kernels" in problem) == (True, True)
    assert problems(VLLM_USE_FLASHINFER_SAMPLER="0") == []
    (packages / "flashinfer_jit_cache.py").touch()
    (programs / "gcc").unlink()
    (problem,) = problems()
    assert problem.startswith("There is no C compiler")


def test_make_installs_only_after_the_check_and_again_after_a_failed_install(tmp_path):
    venv, log = tmp_path / "venv", tmp_path / "log"
    # It stands in for Python, pip and kvgauge, and fails on whatever FAIL_ON names.
    stand_in = f'echo "$*" >> {log}; case "$*" in *"$FAIL_ON"*) exit 1;; esac'
    for name in ("python", "pip"):
        write_program(venv / "bin" / name, stand_in)

    def make_quick(fail_on="nothing", arguments=""):
        """Returns whether it succeeded, and what it ran."""
        log.write_text("")
        environment = {"PATH": os.defpath, "FAIL_ON": fail_on}
        command = [MAKE, "quick", f"VENV={venv}", f"ARGS={arguments}"]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True)
        steps = ("check_node", "--no-cuda", "[datasets,vllm]", "[datasets]", "validate quick")
        return result.returncode == 0, [step for step in steps if step in log.read_text()]

    assert make_quick("check_node") == (False, ["check_node"])
    own_vllm = make_quick("--quiet", "--vllm-bin /opt/vllm")
    assert own_vllm == (False, ["check_node", "--no-cuda", "[datasets]"])
    write_program(venv / "bin/kvgauge", stand_in)
    assert make_quick() == (True, ["check_node", "[datasets,vllm]", "validate quick"])
    assert make_quick() == (True, ["validate quick"])
