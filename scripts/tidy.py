"""Runs clang-tidy on the source files of a configured build, side by side."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GCC_ONLY = (
    "-mmove",
    "-mstore",
    "-mmem",
    "-mno-avx256",
    "-fno-tree-",
    "-fsched",
    "-fno-sched",
    "-Wno-maybe",
)
# The kernels are one source. One file includes all of the SIMD layer, so it stands for the rest
# on all instruction sets but one.
MAIN_ISA = "-DSOFTLANE_ISA=portable"
PER_ISA_FILE = "transfer.cpp"
# The build compiles that file in a batch with others, so its flags are taken from this one.
FLAGS_FILE = "softmax_kernels.cpp"
OTHER_ELEMENTS = {"-DSOFTLANE_ELEMENT=double", "-DSOFTLANE_ELEMENT=Float16"}
COMPILER = os.environ.get("CXX", "c++")
CROSS_COMPILER = "aarch64-linux-gnu-g++"
NEON = (
    "--target=aarch64-linux-gnu",
    "-DSOFTLANE_ISA=neon",
    "-DSOFTLANE_ISA_BYTES=16",
    '-DSOFTLANE_ISA_HEADER="cpu/simd/neon.h"',
)


def commands(build: Path) -> list[list[str]]:
    """Returns the arguments of each run: a file, `--`, and the flags that it is compiled with."""
    runs = []
    listing = (build / "compile_commands.json").read_text()
    main_isa = min(re.findall(r"-DSOFTLANE_ISA=\w+", listing), key=lambda flag: flag != MAIN_ISA)
    for entry in json.loads(listing):
        source, words = Path(entry["file"]), shlex.split(entry["command"])
        flags = [word for word in words[1 : words.index("-o")] if not word.startswith(GCC_ONLY)]
        # The CUDA kernels are read as the tests compile them, and for two element types.
        if source.suffix == ".cu" and ("nvcc" in words[0] or set(flags) & OTHER_ELEMENTS):
            continue
        is_own = ROOT in source.parents and ".venv" not in source.parts
        is_repeat = "emulated" in entry["command"] and "tests" not in source.parts
        is_per_isa = any(flag.startswith("-DSOFTLANE_ISA=") for flag in flags)
        is_other_isa = is_per_isa and main_isa not in flags
        if not is_own or is_repeat or (is_other_isa and source.name != FLAGS_FILE):
            continue
        per_isa_file = str(source.with_name(PER_ISA_FILE))
        runs.append([per_isa_file if is_other_isa else str(source), "--", *flags])
        if source.name == FLAGS_FILE and not is_other_isa and shutil.which(CROSS_COMPILER):
            others = [flag for flag in flags if not flag.startswith("-DSOFTLANE_ISA")]
            runs.append([per_isa_file, "--", *others, *NEON])
    return runs


def covering(runs: list[list[str]], files: list[str]) -> list[list[str]]:
    """Returns, for each of the files that the build has, the first run that reads it."""
    wanted, chosen = {Path(file).resolve() for file in files}, []
    for source, _, *flags in runs:
        if wanted and NEON[0] not in flags:
            rule = subprocess.check_output([COMPILER, "-MM", *flags, source], text=True)
            if read := wanted & {Path(word).resolve() for word in rule.split()}:
                wanted -= read
                chosen.append([source, "--", *flags])
    return chosen


def tidy(arguments: list[str]) -> bool:
    """Returns whether a file is clean, and prints the findings if not."""
    done = subprocess.run(
        ["clang-tidy", "--quiet", *arguments], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        print(done.stdout, done.stderr)
    return done.returncode == 0


def main() -> None:
    """The arguments are the build folder, and the files to check if not all."""
    build, *files = sys.argv[1:]
    runs = commands(Path(build))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(tidy, covering(runs, files) if files else runs))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(not runs or not all(results))


if __name__ == "__main__":
    main()
