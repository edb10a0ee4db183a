"""Runs a PyTorch program with softlane's kernels."""

import argparse
import runpy
import sys
from pathlib import Path

from softlane.torch import call_counts, enable


def main() -> None:
    """Runs the script or module that the command line names, with the rest as its arguments."""
    parser = argparse.ArgumentParser(prog="python -m softlane.torch", description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="take CUDA tensors too")
    parser.add_argument("--counts", action="store_true", help="say how many calls each side took")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module")
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="script", help="and its arguments"
    )
    options = parser.parse_args()
    script = options.command[0]
    if not (options.is_module or Path(script).exists()):
        parser.error(f"the script is {script!r}, but there is no such file")
    sys.argv[:] = options.command
    enable(cuda=options.cuda)
    try:
        if options.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
    finally:
        if options.counts:
            print(call_counts(), file=sys.stderr)


if __name__ == "__main__":
    main()
