"""Runs clang-tidy on every source file of a configured build, side by side."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GCC_ONLY = ("-mmove-max", "-mstore-max", "-mno-avx256", "-fno-tree-ter", "-Wno-maybe")
# The kernels are one source. One file includes all of the SIMD layer, so it stands for the rest
# on all instruction sets but one.
MAIN_ISA = "-DSOFTLANE_ISA=portable"
PER_ISA_FILE = "transfer.cpp"
OTHER_ELEMENTS = {"-DSOFTLANE_ELEMENT=double", "-DSOFTLANE_ELEMENT=Float16"}
NEON = (
    "--target=aarch64-linux-gnu",
    "-DSOFTLANE_ISA=neon",
    "-DSOFTLANE_ISA_BYTES=16",
    '-DSOFTLANE_ISA_HEADER="cpu/simd/neon.h"',
)


def commands(build: Path) -> list[list[str]]:
    """Returns the arguments of each run: a file, `--`, and the flags that it is compiled with."""
    runs = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, words = Path(entry["file"]), shlex.split(entry["command"])
        flags = [word for word in words[1 : words.index("-o")] if not word.startswith(GCC_ONLY)]
        # The CUDA kernels are read as the tests compile them, and for two element types.
        if source.suffix == ".cu" and ("nvcc" in words[0] or set(flags) & OTHER_ELEMENTS):
            continue
        is_own = ROOT in source.parents and ".venv" not in source.parts
        is_repeat = "emulated" in entry["command"] and "tests" not in source.parts
        is_per_isa = any(flag.startswith("-DSOFTLANE_ISA=") for flag in flags)
        is_other_isa = is_per_isa and MAIN_ISA not in flags
        if not is_own or is_repeat or (is_other_isa and source.name != PER_ISA_FILE):
            continue
        runs.append([str(source), "--", *flags])
        if source.name == PER_ISA_FILE and not is_other_isa:
            others = [flag for flag in flags if not flag.startswith("-DSOFTLANE_ISA")]
            runs.append([str(source), "--", *others, *NEON])
    return runs


def tidy(program: str, arguments: list[str]) -> bool:
    """Returns whether a file is clean, and prints the findings if not."""
    done = subprocess.run(
        [program, "--quiet", *arguments], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        print(done.stdout, done.stderr)
    return done.returncode == 0


def main() -> None:
    """The arguments are the clang-tidy to run, and the build folder."""
    program, build = sys.argv[1:]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(partial(tidy, program), commands(Path(build))))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(not results or not all(results))


if __name__ == "__main__":
    main()
