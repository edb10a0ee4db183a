"""A build uses nvcc where it can, and otherwise says why it does not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MAIN = """
#include <cstdio>
#include "cuda/runtime.h"
int main() { std::puts(softlane::cuda::availability().status.c_str()); }
"""


def run(*command, path=os.environ["PATH"]):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CUDA")}
    done = subprocess.run(
        list(map(str, command)),
        env=environment | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    return done.returncode, " ".join(done.stdout.split())


@pytest.fixture(scope="module")
def old_cmake(tmp_path_factory):
    """The folder of a CMake that, like Debian 12's, is just too old for the kernels."""
    target = tmp_path_factory.mktemp("old")
    status, output = run(
        sys.executable, "-m", "pip", "install", "--target", target, "cmake==3.25.0"
    )
    assert status == 0, output
    return target / "cmake" / "data" / "bin"


def configure(build, path, setting="AUTO"):
    ninja = f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}"
    flags = ["-GNinja", ninja, f"-DSOFTLANE_CUDA={setting}"]
    return run(shutil.which("cmake", path=path), "-S", ROOT, "-B", build, *flags, path=path)


def status_of(build):
    """What show_config() would print, from the one file that it comes from."""
    absent = "CMakeFiles/softlane_ops.dir/src/cuda/absent.cpp.o"
    (build / "main.cpp").write_text(MAIN)
    run("ninja", "-C", build, absent)
    includes = [f"-I{ROOT}/src", f"-I{ROOT}/include"]
    run("c++", "-std=c++20", *includes, build / "main.cpp", build / absent, "-o", build / "main")
    return run(build / "main")[1]


def expect_reason(build, path, reason, warns=True):
    status, output = configure(build, path)
    assert status == 0, output
    assert ("will build without CUDA: " + reason in output) == warns
    assert status_of(build).startswith("not built, because " + reason)
    status, output = configure(build, path, "ON")
    assert (status, "SOFTLANE_CUDA is ON, but " + reason in output) == (1, True)


def test_a_cmake_that_is_too_old_is_named(tmp_path, old_cmake):
    reason = "CMake was 3.25.0, but CUDA needs 3.25.2 or later"
    expect_reason(tmp_path, f"{old_cmake}:{os.environ['PATH']}", reason)


@pytest.mark.parametrize(
    ("release", "reason"),
    [("11.8", "nvcc was 11.8, but must be 12.0"), ("12.4", "nvcc could not compile")],
)
def test_an_nvcc_that_cannot_be_used_is_named(tmp_path, release, reason):
    (tmp_path / "nvcc").write_text(f'#!/bin/sh\necho "release {release}"\n[ "$1" = --version ]\n')
    (tmp_path / "nvcc").chmod(0o755)
    expect_reason(tmp_path / "build", f"{tmp_path}:{os.environ['PATH']}", reason)


def test_a_missing_nvcc_is_named_without_a_warning(tmp_path):
    folders = os.environ["PATH"].split(":")
    path = ":".join(folder for folder in folders if not shutil.which("nvcc", path=folder))
    expect_reason(tmp_path, path, "nvcc was not on the PATH", warns=False)


def test_pip_fetches_a_cmake_that_builds_device_code(tmp_path, old_cmake):
    # One small file of kernels stands for all.
    settings = (
        f"build-dir={tmp_path}/build",
        "build.targets=softlane_ops_cuda_small",
        "install.components=none",
    )
    flags = [f"--config-settings={setting}" for setting in settings]
    path = f"{old_cmake}:{Path(shutil.which('nvcc')).parent}:/usr/bin"
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path]
    status, output = run(*pip, *flags, ROOT, path=path)
    assert status == 0, output
    (kernels,) = (tmp_path / "build").rglob("small_kernels.cu.o")
    assert ".sm_90.cubin" in run("cuobjdump", "--list-elf", kernels)[1]
