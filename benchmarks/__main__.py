"""Runs the benchmark, prints its table, and writes JSON and a chart."""

import argparse
import itertools
import json
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import cases, contenders, measure, report

QUICK_SHAPES = ("4x10", "65536x10", "256x1000", "24576x128", "1x128256", "8x21x128x128")
QUICK_PEERS = ("commit", "pytorch", "onnxruntime", "onednn", "xnnpack", "copy")
# Unless --inputs is given, the masked, spread and offset inputs run on attention's ops and shapes.
ATTENTION_OPS = ("softmax", "log_softmax")
ATTENTION_SHAPES = ("800x128", "30x4096", "24576x128", "12288x1024")
# What holds PyTorch and oneDNN to the instruction set that SOFTLANE_ISA=avx2 holds softlane to.
HELD_TO_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def _shape(text: str) -> str:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)+(\+\d+)?", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a shape such as 256x1000 or 9x50+14")
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number, 1 or more")
    return int(text)


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer shapes and peers, in float32")
    parser.add_argument("--ops", nargs="+", choices=cases.OPS, default=list(cases.OPS))
    parser.add_argument("--shapes", nargs="*", type=_shape, help="the classes are dim 1")
    parser.add_argument("--seed", type=int, help="adds 30 shapes drawn from it")
    parser.add_argument("--dtypes", nargs="+", choices=cases.DTYPES)
    parser.add_argument("--inputs", nargs="+", choices=cases.INPUTS)
    parser.add_argument("--peers", nargs="*", choices=contenders.NAMES[1:])
    parser.add_argument("--threads", nargs="+", type=_count, help="default: 1 and all")
    parser.add_argument("--rounds", type=_count, default=15)
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    flags = parser.parse_args()
    if flags.shapes is None:
        flags.shapes = QUICK_SHAPES if flags.quick else cases.SHAPES
    if flags.seed is not None:
        flags.shapes = [*flags.shapes, *cases.drawn_shapes(flags.seed)]
    if not flags.shapes:
        parser.error("--shapes is empty, but must have a shape unless --seed is given")
    flags.dtypes = flags.dtypes or (["float32"] if flags.quick else cases.USUAL_DTYPES)
    if flags.peers is None:
        flags.peers = QUICK_PEERS if flags.quick else contenders.NAMES[1:]
    return flags


def _cases(flags: argparse.Namespace, threads: int) -> list[cases.Case]:
    chosen = []
    for op, shape, dtype in itertools.product(flags.ops, flags.shapes, flags.dtypes):
        is_attention = op in ATTENTION_OPS and shape in ATTENTION_SHAPES
        for inputs in flags.inputs or (cases.INPUTS if is_attention else ["normal"]):
            chosen.append(cases.Case.of(op, shape, dtype, inputs, threads))
    return chosen


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _set_up_environment() -> None:
    """For the measuring processes, which inherit it."""
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    if os.environ.get("SOFTLANE_ISA") == "avx2":
        os.environ.update(HELD_TO_AVX2)
    # A oneDNN from conda-forge needs its own C++ runtime, and NumPy would load the system's first.
    runtime = Path(os.environ.get("ONEDNN_LIBRARY", "")).parent / "libstdc++.so.6"
    if runtime.is_absolute() and runtime.exists():
        os.environ["LD_PRELOAD"] = str(runtime)


def main() -> None:
    """Runs each number of threads in a process of its own, as thread pools cannot be resized."""
    # Not at the top, where the measuring processes would load OpenMP before they are set up.
    from softlane import _native  # noqa: PLC0415

    flags = _parse_flags()
    _set_up_environment()
    machine = f"{_cpu_name()}, {_native.isa()}"
    flags.output.mkdir(parents=True, exist_ok=True)
    results: list[measure.Result] = []

    for threads in flags.threads or sorted({1, _native.get_num_threads()}):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            versions = process.submit(measure.start, ["softlane", *flags.peers], threads).result()
            todo = _cases(flags, threads)
            print(f"\n{machine}, {threads} thread(s), median of {flags.rounds} rounds")
            print("; ".join(f"{name} {version}" for name, version in versions.items()))
            print("\n".join(" " * 8 + line for line in report.HEADER.splitlines()))
            for done, case in enumerate(todo, 1):
                results.append(process.submit(measure.measure, case, flags.rounds).result())
                print(f"{f'{done}/{len(todo)}':8}{report.row(results[-1])}", flush=True)
                record = {"machine": machine, "versions": versions, "rounds": flags.rounds}
                text = json.dumps(record | {"results": [r.to_json() for r in results]}, indent=1)
                (flags.output / "results.json").write_text(text)

    from benchmarks import chart  # noqa: PLC0415

    print(f"\n{report.summary(results)}")
    chart.draw(results, machine, flags.output / "speedup.png")
    print(f"Wrote results.json and speedup.png to {flags.output}")


if __name__ == "__main__":
    main()
