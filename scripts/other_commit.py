"""Builds another commit beside this checkout, and compares the bits of their results.

  other_commit.py build COMMIT      prints the folder that holds that commit's Python package
  other_commit.py compare COMMIT    runs the contract's cases on both, and lists those that differ

Each side runs the cases of its own tests, and the cases that both have are compared. Set
SOFTLANE_ISA to compare another instruction set than the CPU's best.
"""

import argparse
import collections
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HASHER = ROOT / "tests/cpp/support/hash_results.cpp"
# The hasher takes the place of the first. The others are programs of their own.
NOT_LINKED = ("contract.cpp", "check_threads.cpp", HASHER.name)


def run(*command: str | Path) -> str:
    """Returns what a command prints, and ends this program if it fails."""
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{done.stdout[-4000:]}\nother_commit.py: {command[0]} has failed")
    return done.stdout


def check_out(commit: str) -> Path:
    """Returns a folder with the files of that commit."""
    name = run("git", "rev-parse", "--verify", f"{commit}^{{commit}}").strip()
    source = ROOT / "build" / "commits" / name[:12]
    if not source.exists():
        source.mkdir(parents=True)
        run("git", "archive", "--output", source / "files.tar", name)
        run("tar", "--extract", "--file", source / "files.tar", "--directory", source)
    return source


def build(source: Path, target: str) -> Path:
    """Builds a target without CUDA, and returns the build folder."""
    folder = source / "build" / "compared"
    print(f"Building {target} in {folder}", file=sys.stderr)
    options = ["-DSOFTLANE_CUDA=OFF", "-DSOFTLANE_BUILD_ONNXRUNTIME=OFF"]
    options += ["-DSOFTLANE_BUILD_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    run("cmake", "-S", source, "-B", folder, "-G", "Ninja", *options)
    run("cmake", "--build", folder, "--target", target)
    return folder


def build_package(source: Path) -> Path:
    """Returns a folder from which that source's `softlane` can be imported."""
    # With a domain of its own, the module can be loaded beside this checkout's.
    lists = source / "bindings/python/CMakeLists.txt"
    text = lists.read_text()
    if "NB_DOMAIN" not in text:
        lists.write_text(text.replace("_native NOMINSIZE", "_native NB_DOMAIN other NOMINSIZE"))
    folder = build(source, "_native")
    run("cmake", "--install", folder, "--component", "python", "--prefix", source / "python")
    return source / "python"


def hashes(source: Path) -> dict[str, set[str]]:
    """Returns the hashes of the results of each case, which is named with its inputs' hash."""
    folder = build(source, "softlane_ops")
    support = source / "tests/cpp/support"
    files = [file for file in support.glob("*.cpp") if file.name not in NOT_LINKED]
    includes = [f"-I{source / part}" for part in ("include", "src", "tests/cpp")]
    compiler, program = os.environ.get("CXX", "c++"), folder / "hash_results"
    library = folder / "libsoftlane_ops.a"
    run(
        compiler, "-std=c++20", "-O1", "-fopenmp", *includes, HASHER, *files, library, "-o", program
    )
    print(f"Running {program}", file=sys.stderr)
    found = collections.defaultdict(set)
    for line in run(program).splitlines():
        if line.startswith("hash "):
            _, digest, case = line.split(" ", 2)
            found[case].add(digest)
    return found


def main() -> None:
    """Exits with 1 if any result differs, or if there is nothing to compare."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("action", choices=["build", "compare"])
    parser.add_argument("commit")
    flags = parser.parse_args()
    other = check_out(flags.commit)
    if flags.action == "build":
        print(build_package(other))
        return
    theirs, ours = hashes(other), hashes(ROOT)
    common = [case for case in ours if case in theirs]
    different = [case for case in common if ours[case] != theirs[case]]
    for case in different[:20]:
        print("differs:", case)
    print(
        f"{len(common) - len(different)} of {len(common)} common cases have the same bits; "
        f"{len(ours) - len(common)} are only here, and {len(theirs) - len(common)} only there."
    )
    sys.exit(1 if different or not common else 0)


if __name__ == "__main__":
    main()
