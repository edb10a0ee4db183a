"""Installs softlane as its users would, outside the checkout. `make test-package` builds first."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "release"


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_built_from_git_works_with_only_a_compiler(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    # Every system program but the build tools, which must come from the Python index.
    tools = tmp_path / "tools"
    tools.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in {"cmake", "cmake3", "ninja", "ninja-build", "make", "gmake"}:
            (tools / program.name).symlink_to(program)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"PATH": str(tools)}
    options = {"cwd": tmp_path, "env": environment}

    # For the time: the other builds compile all instruction sets, and optimise them fully.
    settings = "ISAS=portable", "KERNEL_OPTIMIZATION=-O1"
    quicker = [f"--config-settings=cmake.define.SOFTLANE_{setting}" for setting in settings]
    run(python, "-m", "pip", "wheel", "--no-deps", *quicker, f"git+file://{ROOT}", **options)
    (wheel,) = tmp_path.glob("softlane-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"softlane/py.typed", "softlane/_native.pyi"} <= set(names)
    assert "softlane/libsoftlane_onnxruntime.so" in names
    assert all(name.startswith("softlane") for name in names)

    run(python, "-m", "pip", "install", wheel, **options)
    code = "import softlane as sl; print(sl.softmax([1.0, 1.0]), sl.__file__)"
    product = "import softlane as sl; print(sl.ones(2, 3) @ sl.ones(3), sl.cuda.is_available())"
    assert run(python, "-c", product, **options) == "tensor([3., 3.]) False\n"
    library = run(python, "-c", "import softlane.onnx as o; print(o.library_path())", **options)
    assert not re.search("python|onnxruntime", run("ldd", library.strip()))
    assert run(python, "-c", code, **options).startswith(f"[0.5 0.5] {tmp_path}")


def test_the_documented_cmake_project_finds_the_package(tmp_path):
    page = (ROOT / "docs" / "cpp.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    (tmp_path / "CMakeLists.txt").write_text(blocks["cmake"])
    (tmp_path / "main.cpp").write_text(blocks["cpp"])
    run("cmake", "--install", BUILD, "--component", "cpp", "--prefix", tmp_path / "prefix")
    run("cmake", ".", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix", cwd=tmp_path)
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "app") == blocks["text"]


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_no_shared_function_is_compiled_for_a_wider_instruction_set(isa):
    """The linker keeps any one copy of an inline function, and might run it on an older CPU."""
    objects = list((BUILD / "CMakeFiles" / f"softlane_cpu_{isa}.dir").rglob("*.o"))
    lines = run("nm", "--defined-only", "--extern-only", *objects).splitlines()
    functions = [line.split()[2] for line in lines if re.match(r"\w+ [TW] ", line)]
    assert functions
    assert [name for name in functions if f"{len(isa)}{isa}" not in name] == []


@pytest.mark.parametrize(
    ("cpu", "isa", "more_tests"),
    [
        ("Nehalem", "portable", "*MixedTypes/*float32"),
        # QEMU 7.2 faults on the masked-off lanes of AVX2 loads and flushes float16 subnormals.
        # Real CPUs do neither, and the whole suite runs on this one.
        ("Haswell", "avx2", ""),
    ],
)
def test_an_older_cpu_gets_kernels_that_it_can_run(cpu, isa, more_tests):
    tests = f"--gtest_filter=Isa.*:Shapes.*:Values.*:{more_tests}"
    program = BUILD / "tests" / "cpp" / "softlane_tests"
    environment = os.environ | {"SOFTLANE_EXPECTED_ISA": isa}
    environment.pop("SOFTLANE_ISA", None)
    assert "PASSED" in run("qemu-x86_64", "-cpu", cpu, program, tests, env=environment)
