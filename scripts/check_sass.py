"""Reads the machine code of the CUDA kernels in a build, and fails on what would make them slow."""

import argparse
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# The most instructions for a pack of eight halves in each kind of loop of a lean kernel: in its
# copy for plain calls, and in any other. They are a tenth over what CUDA 13.0 makes.
LONGEST_LOOPS = {"sum": (55, 70), "store": (69, 88), "mask": (73, 97), "cap": (218, 218)}


@dataclass
class Kernel:
    """One kernel for one architecture. Its instructions are (address, text)."""

    name: str
    architecture: int
    instructions: list[tuple[int, str]]

    @property
    def is_lean(self) -> bool:
        """Whether it is one of those in src/cuda/lean.h."""
        return "Lean" in self.name

    @property
    def is_fast_walk(self) -> bool:
        """Whether it is none of those with exact exponentials or several passes."""
        return not re.search("6SelectI|7DistillI|AccuracyE0", self.name)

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

    def shortest_trip(self, first: int, last: int, exponentials: int) -> int | None:
        """Returns the fewest instructions in a trip round a loop with so many exponentials."""
        # For each address, the shortest way there by the number of exponentials on it.
        ways: defaultdict[int, dict[int, int]] = defaultdict(dict, {first: {0: 0}})
        for at, text in self.instructions:
            if not first <= at <= last:
                continue
            branch = re.fullmatch(r"(@\S+ +)?BRA(\S*) (.*)0x([0-9a-f]+) *", text)
            is_jump = branch is not None and not any(branch.group(1, 2, 3))
            targets = [int(branch[4], 16)] if branch else []
            for target in targets if is_jump and at < last else [at + 16, *targets]:
                for seen, length in list(ways[at].items()):
                    now = seen + ("MUFU.EX2" in text)
                    ways[target][now] = min(ways[target].get(now, sys.maxsize), length + 1)
        return ways[last + 16].get(exponentials)

    def main_loops(self) -> Iterator[tuple[str, int]]:
        """Yields the kind and the length of each loop that works through a thread's packs."""
        for loop in self.loops():
            exponentials = self.count(r"\bMUFU\.EX2", *loop)
            if not self.count(r"\bLDS\S*\.128", *loop) or exponentials not in (0, 8):
                continue
            if self.count(r"\bSTS", *loop):
                kind = "cap" if exponentials else "mask"
            else:
                kind = "store" if self.count(r"\bSTG", *loop) else "sum"
            length = self.shortest_trip(*loop, exponentials)
            if length is not None and (exponentials or self.count(r"\bLDG\S*\.(64|128)", *loop)):
                yield kind, length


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


def loop_faults_of(kernel: Kernel) -> Iterator[str]:
    """Yields what is wrong with the main loops of a lean kernel for long rows."""
    lengths = defaultdict(list)
    for kind, length in kernel.main_loops():
        lengths[kind].append(length)
    # Softmax takes a mask and the losses a cap. A logsumexp takes neither.
    needed = {"mask" if "Softmax" in kernel.name else "cap"}
    needed -= {"cap"} if "LogSumExp" in kernel.name else set()
    needed |= set() if "Backward" in kernel.name else {"sum"}
    needed |= {"store"} if kernel.count(r"\bSTG\S*\.128") else set()
    for kind in sorted(needed - set(lengths)):
        yield f"has no {kind} loop that takes a pack at a time with the hardware's exponential"
    for kind, found in lengths.items():
        plain, other = LONGEST_LOOPS[kind]
        if min(found) > plain or max(found) > other:
            yield f"has {kind} loops of {found} instructions, but may have {plain} to {other}"


def faults_of(kernel: Kernel) -> Iterator[str]:
    """Yields what is wrong with a kernel."""
    if kernel.count(r"\b(LDL|STL)\b"):
        yield "spills, or keeps an array in local memory"
    if kernel.count(r"\b(ATOM|RED)\w*\.\S*F(16|32|64)"):
        yield "has a floating-point atomic"
    holds_rows = bool(re.search("6SelectI|7DistillI", kernel.name))
    if "InSharedMemory" in kernel.name or holds_rows:
        # The loop that fetches a row is a dozen instructions around one load.
        tight = [loop for loop in kernel.loops() if loop[1] - loop[0] < 32 * 16]
        if not any(kernel.count(r"\bLDGSTS\S*\.128", *loop) for loop in tight):
            yield "has no loop of 128-bit loads"
        # Only an op with a reduce step has shuffles, and only such an op has a use for a cluster.
        if kernel.architecture >= 90 and kernel.count("SHFL") and not kernel.count(r"\bSTAS"):
            yield "has no code for clusters"
        if kernel.count(r"\bMEMBAR\S*GPU"):
            yield "has a device-wide memory barrier"
        if kernel.is_lean and kernel.is_fast_walk:
            yield from loop_faults_of(kernel)
    elif "InRegisters" in kernel.name:
        # Not those in loops, which read tables of dims.
        wide = r"\bLDG\S*\.128"
        in_loops = {at for a, b in kernel.loops() if b - a < 96 * 16 for at in range(a, b + 1, 16)}
        if sum(at not in in_loops for at, text in kernel.instructions if re.search(wide, text)) < 4:
            yield "does not load its four packs 128 bits at a time"
    else:
        return
    # A Lean's second parameter says whether there is an output.
    has_output = not re.search(
        r"LogSumExp|LeanI\w+_Lb0E|LeanSample|LeanDistillationILb0", kernel.name
    )
    if has_output and not kernel.count(r"\bSTG\S*\.128"):
        yield "has no 128-bit store"


def check(path: Path, every_card: bool) -> tuple[int, list[str]]:
    """Returns the number of kernels in an object file, and their faults."""
    kernels = list(kernels_in(path))
    faults = [f"sm_{k.architecture} {k.name} {fault}" for k in kernels for fault in faults_of(k)]
    if "Float16" in str(path) and not any(kernel.is_lean for kernel in kernels):
        faults.append(f"{path} has no lean kernels")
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
