"""Builds the Python package with scikit-build-core, and with Zig where no other compiler does."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 - the hooks that stay as they are

_NEEDS_ZIG = not ({"CXX", "CMAKE_TOOLCHAIN_FILE"} & set(os.environ)) and (
    sys.platform == "win32" or not any(map(shutil.which, ("c++", "g++", "clang++")))
)
if _NEEDS_ZIG:
    os.environ["CMAKE_TOOLCHAIN_FILE"] = str(Path(__file__).resolve().with_name("zig.cmake"))
    # Visual Studio's generator would bring its own compiler.
    os.environ["CMAKE_GENERATOR"] = "Ninja"


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    """Returns the packages that this machine needs for the build."""
    others = build.get_requires_for_build_wheel(config_settings)
    return [*others, *(["ziglang~=0.17.1"] if _NEEDS_ZIG else [])]


get_requires_for_build_editable = get_requires_for_build_wheel
