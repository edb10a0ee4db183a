"""Installs softlane as its users would, outside the checkout. `make test-package` builds first."""

import os
import re
import shutil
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


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a new environment, and every system program but the build tools."""
    home = tmp_path_factory.mktemp("home")
    run(sys.executable, "-m", "venv", home / "venv")
    (home / "tools").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in {"cmake", "cmake3", "ninja", "ninja-build", "make", "gmake"}:
            (home / "tools" / program.name).symlink_to(program)
    return home


def python_in(home, *arguments):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment["PATH"] = str(home / "tools")
    return run(home / "venv" / "bin" / "python", *arguments, cwd=home, env=environment)


@pytest.fixture(scope="module")
def wheel(home):
    """Built from the sdist with only a compiler, and tagged by auditwheel."""
    run(sys.executable, "-m", "build", "--sdist", "--outdir", home, ROOT)
    # For the time: the other builds compile all instruction sets, and optimise them fully.
    settings = (
        "CMAKE_CXX_FLAGS_RELEASE=-O0 -DSOFTLANE_QUICK_BUILD",
        "SOFTLANE_ISAS=portable",
        "SOFTLANE_KERNEL_OPTIMIZATION=-O0",
        "SOFTLANE_CUDA=OFF",
    )
    quicker = [f"--config-settings=cmake.define.{setting}" for setting in settings]
    python_in(home, "-m", "pip", "wheel", "--no-deps", *quicker, *home.glob("softlane-*.tar.gz"))
    run("auditwheel", "repair", "--wheel-dir", home, *home.glob("softlane-*.whl"))
    (repaired,) = home.glob("softlane-*manylinux*.whl")
    return repaired


def test_the_wheel_works_in_a_new_environment(home, wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"softlane/py.typed", "softlane/_native.pyi"} <= set(names)
    assert "softlane/libsoftlane_onnxruntime.so" in names
    assert all(name.startswith("softlane") for name in names)

    python_in(home, "-m", "pip", "install", wheel)
    code = "import softlane as sl; print(sl.softmax([1.0, 1.0]), sl.__file__)"
    product = "import softlane as sl; print(sl.ones(2, 3) @ sl.ones(3), sl.cuda.is_available())"
    assert python_in(home, "-c", product) == "tensor([3., 3.]) False\n"
    library = python_in(home, "-c", "import softlane.onnx as o; print(o.library_path())")
    assert not re.search(r"lib(python|onnxruntime)\S*\.so", run("ldd", library.strip()))
    assert python_in(home, "-c", code).startswith(f"[0.5 0.5] {home}")


def test_the_wheel_passes_the_tests_of_every_system(tmp_path, wheel):
    """Beside this environment's PyTorch and ONNX Runtime."""
    zipfile.ZipFile(wheel).extractall(tmp_path)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    found = run(sys.executable, "-c", "import softlane; print(softlane.__file__)", **options)
    assert found.startswith(str(tmp_path))
    run(sys.executable, "-m", "pytest", ROOT / "tests" / "installed", **options)


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [("linux", "x86_64", "manylinux_x86_64"), ("linux", "aarch64", "manylinux_aarch64"),
     ("macos", "arm64", "macosx_arm64"), ("windows", "AMD64", "win_amd64")],
)  # fmt: skip
def test_cibuildwheel_takes_the_settings(system, machine, expected):
    flags = "--print-build-identifiers", "--platform", system, "--archs", machine
    assert f"cp312-{expected}" in run(sys.executable, "-m", "cibuildwheel", *flags, cwd=ROOT)


@pytest.mark.parametrize(("first", "second"), [("softlane", "torch"), ("torch", "softlane")])
def test_the_wheel_and_pytorch_share_one_openmp_runtime(tmp_path, wheel, first, second):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    code = f"""
import {first}, {second}, softlane.torch
x = torch.randn(300, 1000)
torch.set_num_threads(2)
softlane.set_num_threads(2)
for softmax in (softlane.softmax, softlane.torch.softmax) * 20:
    torch.testing.assert_close(softmax(x, -1), x.softmax(-1))
print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}})
"""
    (runtime,) = run(sys.executable, "-c", code, cwd=tmp_path, timeout=120).split()
    assert f"/{first}/" in runtime
    assert runtime.startswith(str(tmp_path)) == (first == "softlane")


def test_the_documented_cmake_project_finds_the_package(tmp_path):
    page = (ROOT / "docs" / "cpp.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    (tmp_path / "CMakeLists.txt").write_text(blocks["cmake"])
    (tmp_path / "main.cpp").write_text(blocks["cpp"])
    run("cmake", "--install", BUILD, "--component", "cpp", "--prefix", tmp_path / "prefix")
    run("cmake", ".", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix", cwd=tmp_path)
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "app") == blocks["text"]


def test_the_c_examples_run_through_pkg_config(tmp_path):
    run("cmake", "--install", BUILD, "--component", "cpp", "--prefix", tmp_path)
    (description,) = tmp_path.rglob("softlane.pc")
    library = description.parents[1]
    flags = run("pkg-config", "--cflags", "--libs", description).split()
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{library}"]
    run("cc", ROOT / "examples" / "sample.c", *strict, *flags, "-o", tmp_path / "sample")
    assert re.fullmatch(r"(the (cat|dog) (sleeps|runs) \. ){4}\n", run(tmp_path / "sample"))
    run("cc", ROOT / "examples" / "decode.c", *strict, *flags, "-o", tmp_path / "decode")
    assert run(tmp_path / "decode") == "1 2 3 4 5 6 7 8 \n"
    exported = run("nm", "--dynamic", "--defined-only", library / "libsoftlane_c.so").split()[2::3]
    assert {name.split("_")[0] for name in exported} == {"softlane"}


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
        # QEMU 7.2 faults where the masked-off lanes of an AVX2 load touch an array's guard page,
        # and flushes float16 subnormals. Real CPUs do neither, and all tests run on this one.
        ("Haswell", "avx2", "Threads.*-Shapes.AnyDim*"),
    ],
)
def test_an_older_cpu_gets_kernels_that_it_can_run(cpu, isa, more_tests):
    if not shutil.which("qemu-x86_64") and os.environ.get("CI") != "true":
        pytest.skip("needs qemu-user")
    tests = f"--gtest_filter=Isa.*:Shapes.*:Values.*:{more_tests}"
    program = BUILD / "tests" / "cpp" / "softlane_tests"
    environment = os.environ | {"SOFTLANE_EXPECTED_ISA": isa}
    environment.pop("SOFTLANE_ISA", None)
    assert "PASSED" in run("qemu-x86_64", "-cpu", cpu, program, tests, env=environment)
