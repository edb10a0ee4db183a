"""The docs' code, the demo and the benchmark all run."""

import doctest
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in p.read_text()]


def run(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_print_what_the_page_says(page):
    text = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.slow
def test_the_demo_learns_the_digits():
    output = run("examples/digits.py")
    assert re.search(r"ISA: +(avx512|avx2|neon|portable)", output)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) >= 95


@pytest.mark.slow
def test_the_demo_is_closer_to_exact_than_scipy():
    row = re.search(r"^softmax .*", run("examples/beside_scipy.py"), re.MULTILINE)[0]
    own, scipy = map(float, re.findall(r"([\d.]+) ULP", row))
    assert own <= 4 < scipy


@pytest.mark.slow
def test_sinkhorns_plan_is_pots():
    output = run("examples/sinkhorn.py", "--points", "150", "--rounds", "1")
    assert float(re.search(r"differ by (\S+)", output)[1]) < 1e-12


@pytest.mark.usefixtures("torch", "jnp")
@pytest.mark.slow
def test_the_benchmark_checks_and_times_each_contender(tmp_path):
    peers = ["pytorch", "onnxruntime", "jax"]
    flags = ["--shapes", "3x50x2+1", "--rounds", "1", "--threads", "1", "--output", str(tmp_path)]
    assert "Geometric mean" in run("-m", "benchmarks", *flags, "--peers", "scipy", "copy", *peers)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert len(results) == 14
    for result in results:
        assert {"softlane", *peers} <= set(result["call"])
        assert result["ulp"]["softlane"] <= 8
    assert (tmp_path / "speedup.png").stat().st_size > 0


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_the_cpu_too(tmp_path):
    flags = ["--device", "cpu", "--shapes", "3x50x2", "--rounds", "1", "--compile-seconds", "0"]
    assert "Geometric mean" in run("-m", "benchmarks.gpu", *flags, "--output", tmp_path / "r.json")
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert len(results) == 38
    assert (results[0]["op"], results[0]["dtype"]) == ("loss", "bfloat16")
    for result in results:
        rivals = {"pytorch"} if result["op"] == "head" else {"pytorch", "copy"}
        assert set(result["seconds"]) == {"softlane", *rivals}


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_tensor_benchmark_times_each_case():
    output = run("-m", "benchmarks.tensors", "--size", "2000", "--rounds", "1", "--threads", "1")
    assert {"import", "training step, Adam", "x.argmax()"} <= set(
        re.findall(r"(?m)^(.+?) +[\d.]+ ms", output)
    )


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_drop_in_benchmark_times_each_case(tmp_path):
    flags = ["--shapes", "3x50x2", "--rounds", "1", "--threads", "1", "--memory-shape", "none"]
    assert "Geometric mean" in run(
        "-m", "benchmarks.drop_in", *flags, "--output", tmp_path / "r.json"
    )
    assert len(json.loads((tmp_path / "r.json").read_text())) == 14


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_benchmark_of_awkward_calls_checks_and_times_each():
    assert run("-m", "benchmarks.awkward", "--rounds", "1").count("times that") == 14


@pytest.mark.usefixtures("ort")
@pytest.mark.slow
def test_the_onnxruntime_benchmark_times_each_case():
    flags = ["--shapes", "3x50x2", "--loss-shapes", "--rounds", "1", "--threads", "1"]
    assert run("-m", "benchmarks.in_onnxruntime", *flags).count("Geometric mean") == 2


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_heads_benchmark_times_each_case():
    sizes = ["--head", "9", "4", "50", "--logits", "3", "50", "--attention", "2", "9"]
    assert (
        run("-m", "benchmarks.heads", *sizes, "--rounds", "1", "--no-memory").count("x pytorch")
        == 4
    )
    flags = ["--tokens", "1", "9", "--layer", "4", "50", "--rounds", "1"]
    assert len(re.findall(r"\d\.\d\d", run("-m", "benchmarks.head_sizes", *flags))) == 16
    flags = ["--head", "9", "4", "50", "--rounds", "1", "--model", ""]
    assert run("-m", "benchmarks.deferred", *flags).count("the time") == 2


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_search_for_errors_finds_none_beyond_the_bounds():
    output = run("-m", "benchmarks.worst_errors", "--elements", "3000", "--widths", "3", "100")
    errors = [float(error) for error in re.findall(r"softlane +(\S+)", output)]
    assert (len(errors), max(errors) <= 8) == (8, True)


@pytest.mark.usefixtures("torch", "transformers")
@pytest.mark.slow
def test_the_sampling_benchmark_checks_and_times_each_case():
    output = run("-m", "benchmarks.sampling", "--classes", "99", "--rows", "2", "--rounds", "1")
    assert (output.count("x transformers"), output.count("the slowest row")) == (4, 4)


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_distillation_benchmark_checks_and_times_each_case():
    flags = ["--logits", "3", "50", "--head", "9", "4", "50", "--no-compile", "--no-memory"]
    assert run("-m", "benchmarks.distillation", *flags, "--rounds", "1").count("x pytorch") == 3


@pytest.mark.usefixtures("trl", "pretrained")
@pytest.mark.slow
def test_the_decoding_benchmark_times_each_case():
    flags = ["--small", "--dtypes", "float32", "--tokens", "2", "--rounds", "1"]
    assert run("-m", "benchmarks.decoding", *flags).count(" ms ") == 10


@pytest.mark.usefixtures("trl")
@pytest.mark.slow
def test_each_whole_job_runs(tmp_path):
    output = run("-m", "benchmarks.jobs", "--small", "--rounds", "1", "--output", tmp_path)
    assert output.count("peak") == 26
    assert (tmp_path / "jobs.png").stat().st_size > 0


@pytest.mark.usefixtures("torch", "pretrained")
@pytest.mark.slow
def test_the_example_generates_with_and_without_softlane():
    output = run("examples/generate.py", "--batch", "2", "--steps", "3")
    assert len(re.findall(r"\d+ tokens/s: .Once upon a time", output)) == 2
