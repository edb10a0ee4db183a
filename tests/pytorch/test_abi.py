"""softlane declares PyTorch's C interfaces itself, and must agree with PyTorch's headers."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import nanobind
import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.slow
def test_the_declarations_are_pytorchs(torch):
    source, header = ((ROOT / f"bindings/python/torch_abi.{e}").read_text() for e in ("cpp", "h"))
    pairs = re.findall(r'find\(abi\.(\w+), "(\w+)"\)', source)
    pairs.append(("to_python", "torch_tensor_to_pyobject"))
    assert {own for own, _ in pairs} == {"check", *re.findall(r"Status \(\*(\w+)\)", header)}
    if torch.__version__ < "2.14":
        pairs.pop()
    folders = [ROOT / "bindings", ROOT / "include", Path(torch.__file__).parent / "include"]
    folders += [nanobind.include_dir(), sysconfig.get_path("include")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only"]
    command += [f"-I{folder}" for folder in folders]
    command += ["-DSOFTLANE_FUNCTIONS=" + " ".join(f"SAME_FUNCTION({a}, {b})" for a, b in pairs)]
    done = subprocess.run(
        [*command, Path(__file__).with_name("abi.cpp")], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
