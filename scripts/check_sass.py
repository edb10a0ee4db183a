"""Reads the machine code of the CUDA kernels in a build, and fails on what would make them slow."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Kernel:
    """One kernel for one architecture. Its instructions are (address, text)."""

    name: str
    architecture: int
    instructions: list[tuple[int, str]]

    def count(self, pattern: str, first: int = 0, last: int = sys.maxsize) -> int:
        """Returns how many instructions between two addresses match."""
        search = re.compile(pattern).search
        return sum(first <= at <= last and bool(search(text)) for at, text in self.instructions)

    def loops(self) -> Iterator[tuple[int, int]]:
        """Yields the first and last address of each loop."""
        for at, text in self.instructions:
            target = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
            if target and int(target[1], 16) < at:
                yield int(target[1], 16), at


def cuobjdump(*arguments: object) -> str:
    """Returns what the tool prints."""
    return subprocess.check_output(["cuobjdump", *map(str, arguments)], text=True)


def kernels_in(path: Path) -> Iterator[Kernel]:
    """Yields the kernels of an object file, for each architecture."""
    for code in cuobjdump("-sass", path).split("code for sm_")[1:]:
        for function in code.split("Function : ")[1:]:
            listed = re.findall(r"^\s+/\*([0-9a-f]+)\*/\s+([^;]*);", function, re.MULTILINE)
            yield Kernel(
                function.split(maxsplit=1)[0],
                int(re.split(r"\D", code, maxsplit=1)[0]),
                [(int(at, 16), text) for at, text in listed],
            )


def faults_of(kernel: Kernel) -> Iterator[str]:
    """Yields what is wrong with a kernel."""
    if kernel.count(r"\b(LDL|STL)\b"):
        yield "spills, or keeps an array in local memory"
    if kernel.count(r"\b(ATOM|RED)\w*\.\S*F(16|32|64)"):
        yield "has a floating-point atomic"
    if "InSharedMemory" in kernel.name:
        # The loop that fetches a row is a dozen instructions around one load.
        tight = [loop for loop in kernel.loops() if loop[1] - loop[0] < 32 * 16]
        if not any(kernel.count(r"\bLDGSTS\S*\.128", *loop) for loop in tight):
            yield "has no loop of 128-bit loads"
        if kernel.architecture >= 90 and not kernel.count(r"\bUCGABAR"):
            yield "has no code for clusters"
    elif "InRegisters" in kernel.name:
        # Not those in loops, which read tables of dims.
        wide = r"\bLDG\S*\.128"
        in_loops = {at for a, b in kernel.loops() if b - a < 96 * 16 for at in range(a, b + 1, 16)}
        if sum(at not in in_loops for at, text in kernel.instructions if re.search(wide, text)) < 4:
            yield "does not load its four packs 128 bits at a time"
    else:
        return
    if "LogSumExp" not in kernel.name and not kernel.count(r"\bSTG\S*\.128"):
        yield "has no 128-bit store"


def check(path: Path, every_card: bool) -> tuple[int, list[str]]:
    """Returns the number of kernels in an object file, and their faults."""
    kernels = list(kernels_in(path))
    faults = [f"sm_{k.architecture} {k.name} {fault}" for k in kernels for fault in faults_of(k)]
    architectures = {kernel.architecture for kernel in kernels}
    if every_card and not ({80, 90} <= architectures and max(architectures) >= 100):
        faults.append(f"{path} is for {sorted(architectures)}, not for 80, 90 and 100 or later")
    if every_card and "PTX file" not in cuobjdump("-lptx", path):
        faults.append(f"{path} has no PTX for later cards")
    return len(kernels), faults


def main() -> None:
    """Checks the build folder that is the one argument."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--one-card", action="store_true", help="accept any architectures")
    options = parser.parse_args()
    objects = sorted(options.build.glob("CMakeFiles/softlane*_cuda_*/**/*.cu.o"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda path: check(path, not options.one_card), objects))
    kernels = sum(count for count, _ in results)
    faults = [fault for _, found in results for fault in found]
    print(*faults, f"SASS: {kernels} kernels, {len(faults)} faults", sep="\n")
    sys.exit(kernels == 0 or bool(faults))


if __name__ == "__main__":
    main()
