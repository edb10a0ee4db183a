"""scripts/gpu-check, on stand-ins for the programs that it calls."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "gpu-check"
CONTRACT = """
if [ "$1" = --list ]; then printf 'first\\nsecond\\n'; exit; fi
for name; do
  [ "$name$TROUBLE" = firstcrash ] && kill -SEGV $$
  echo "passed $name"
done
"""
PYTHON = """
case "$*$TROUBLE" in
  *benchmarks.gpu*hang) echo "one case"; sleep 60 ;;
  *benchmarks.gpu*) echo {} > "$OUT/gpu.json" ;;
esac
"""


@pytest.fixture
def check(tmp_path):
    programs = {
        "bin/cmake": '[ "$1$TROUBLE" != --buildcompile ]',
        "bin/nvidia-smi": "echo A card",
        "bin/compute-sanitizer": 'shift 6; exec "$@"',
        "bin/python3": PYTHON,
        "build/tests/cpp/support/check_contract": CONTRACT,
        "build/tests/cpp/support/check_cuda_provider": "",
    }
    for name, text in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def run(*stages, trouble=""):
        environment = {
            "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
            "BUILD": tmp_path / "build",
            "OUT": tmp_path / "out",
            "STEP_SECONDS": "5",
            "TROUBLE": trouble,
            "OMP_NUM_THREADS": "1",
        }
        done = subprocess.run([SCRIPT, *stages], env=environment, capture_output=True, check=False)
        files = {path.name: path.read_text() for path in (tmp_path / "out").glob("*")}
        verdicts = re.findall(r"(?m)^(.+?) +\d+ s ", files.get("summary.txt", ""))
        return done.returncode, verdicts, files

    return run


def test_all_stages_write_eight_files(check):
    status, verdicts, files = check(
        "quick", "build", "contract", "bench", "python", "sanitize", "onnx"
    )
    assert (status, set(verdicts), len(files)) == (0, {"passed"}, 8)
    assert files["summary.txt"].startswith("A card")


@pytest.mark.parametrize(
    ("trouble", "lost"),
    [
        ("compile", {0: "FAILED"}),
        ("crash", {2: "FAILED", 6: "FAILED"}),
        ("hang", {3: "TIMED OUT"}),
    ],
)
def test_the_quick_stage_goes_on_after_a_step_that_does_not_pass(check, trouble, lost):
    status, verdicts, files = check("quick", trouble=trouble)
    assert (status, verdicts) == (1, [lost.get(step, "passed") for step in range(8)])
    assert "passed second" in files["contract.log"]
    assert ("one case" in files["bench.log"]) == (trouble == "hang")


def test_the_quick_stages_limits_fit_its_deadline():
    text = SCRIPT.read_text()
    steps = re.findall(r"step \w+ (\d+)", re.search(r"(?s)stage_quick\(\) {.*?\n}", text)[0])
    compiling, deadline = (re.search(p, text)[1] for p in (r">= 16 \? (\d+)", r"& deadline=(\d+)"))
    assert len(steps) == 7
    assert int(compiling) + sum(map(int, steps)) <= int(deadline)


def test_an_unknown_stage_is_refused(check):
    assert check("fast") == (2, [], {})
