"""convert, the command line, and loading the library."""

import io
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import softlane.onnx
from softlane.onnx import convert

ROOT = Path(__file__).resolve().parents[2]
NESTED = """
    <ir_version: 8, opset_import: ["": 12, "local": 1]>
    g (float[2, 3, 4] x, bool c, int64[2, 4] i) => (float[2, 3, 4] y, float loss) {
        other, kept = SoftmaxCrossEntropyLoss(x, i)
        t = local.Twice<axis=2>(x)
        y = If(c) <
            then_branch = a () => (float[2, 3, 4] p) {
                p = If(c) <
                    then_branch = aa () => (float[2, 3, 4] q) { q = Softmax(t) },
                    else_branch = ab () => (float[2, 3, 4] r) { r = Neg(t) }> },
            else_branch = b () => (float[2, 3, 4] s) { s = Identity(kept) }>
        loss, unused = SoftmaxCrossEntropyLoss(x, i, "")
    }
    <domain: "local", opset_import: ["": 12]>
    Twice<axis>(u) => (w) { v = LogSoftmax<axis: int = @axis>(u) w = Add(v, v) }
"""


def command(*arguments):
    line = [sys.executable, "-m", "softlane.onnx", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


def test_subgraphs_and_functions_are_converted(onnx, ort, session_for, caplog, needs):
    needs("onnx", "1.16")
    model = onnx.parser.parse_model(NESTED)
    before = model.SerializeToString()
    with caplog.at_level(logging.INFO, "softlane.onnx"):
        converted = convert(model)
    assert model.SerializeToString() == before
    onnx.checker.check_model(converted)
    assert re.findall(r"= (\S*)Softmax", onnx.printer.to_text(converted)) == [
        "softlane.log_prob.",
        "softlane.Log",
        "softlane.",
        "softlane.",
    ]
    assert (
        caplog.messages
        == [converted.metadata_props[0].value]
        == [
            "LogSoftmax moved to the domain softlane: 1; Softmax moved to the domain softlane: 1; "
            "SoftmaxCrossEntropyLoss moved to the domain softlane: 1; "
            "SoftmaxCrossEntropyLoss moved to the domain softlane.log_prob: 1; "
            "functions inlined: 1; unused log_prob dropped: 1"
        ]
    )
    assert convert(converted) == converted

    rng = np.random.default_rng(0)
    feeds = {"x": rng.normal(size=(2, 3, 4)).astype(np.float32), "i": rng.integers(3, size=(2, 4))}
    stock = ort.InferenceSession(before)
    for condition in (True, False):
        feeds["c"] = np.array(condition)
        results = session_for(converted).run(None, feeds)
        for got, expected in zip(results, stock.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_transformer_keeps_its_predictions(onnx, ort, torch, session_for):
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True) for _ in range(2)]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(32, 7), torch.nn.LogSoftmax(-1))
    file = io.BytesIO()
    axes = {"x": {0: "batch"}}
    torch.onnx.export(
        network, torch.randn(2, 9, 32), file, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    converted = convert(onnx.load_from_string(file.getvalue()))
    assert sum(node.domain == "softlane" for node in converted.graph.node) == 3
    feeds = {"x": torch.randn(5, 9, 32).numpy()}
    (got,) = session_for(converted).run(None, feeds)
    (expected,) = ort.InferenceSession(file.getvalue()).run(None, feeds)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    assert np.array_equal(got.argmax(-1), expected.argmax(-1))


@pytest.fixture
def external_model(onnx, tmp_path):
    """Its weight and its Constant each have a file. It computes softmax(x + 3 * range)."""
    helper, values = onnx.helper, np.arange(300, dtype=np.float32) / 100
    nodes = [
        helper.make_node(
            "Constant", [], ["b"], value=onnx.numpy_helper.from_array(2 * values, "b")
        ),
        helper.make_node("Sum", ["x", "w", "b"], ["z"]),
        helper.make_node("Softmax", ["z"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [300]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [onnx.numpy_helper.from_array(values, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    path = tmp_path / "in" / "model.onnx"
    path.parent.mkdir()
    options = {"all_tensors_to_one_file": False, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    assert len(list(path.parent.iterdir())) == 3
    return path


@pytest.mark.slow
def test_the_command_carries_external_data(external_model, session_for, tmp_path):
    target = tmp_path / "out.onnx"
    assert command(external_model, target).stdout == "Softmax moved to the domain softlane: 1\n"
    external_model.parent.rename(tmp_path / "gone")
    assert command(target, target).stdout.startswith("Changed nothing")
    assert {file.name for file in tmp_path.iterdir()} == {"gone", "out.onnx", "out.onnx.data"}
    (y,) = session_for(target).run(None, {"x": np.zeros(300, np.float32)})
    np.testing.assert_allclose(y, scipy.special.softmax(0.03 * np.arange(300)), rtol=1e-5)


@pytest.mark.slow
def test_the_command_writes_nothing_after_a_fault(onnx, external_model, tmp_path):
    def refusal(source, target=tmp_path / "out.onnx"):
        done = command(source, target)
        assert done.returncode != 0
        assert "Traceback" not in done.stderr
        assert [file.name for file in tmp_path.iterdir()] == ["in"]
        return done.stderr

    weight = external_model.with_name("w")
    assert "No such file" in refusal(external_model.with_name("absent.onnx"))
    assert "is not an ONNX model" in refusal(weight)
    assert "must be a file in a folder that exists" in refusal(external_model, tmp_path / "a" / "b")
    assert "may be a file that" in refusal(external_model, weight)
    weight.write_bytes(b"short")
    assert "is 1200 bytes from byte 0, but 'w' has 5" in refusal(external_model)
    model = onnx.load(external_model, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../in/b"
    external_model.write_bytes(model.SerializeToString())
    assert "must be in the model's folder" in refusal(external_model)


def test_wrong_arguments_are_named(ort):
    with pytest.raises(TypeError, match=r"model is a str, but must be an onnx\.ModelProto"):
        convert("model.onnx")
    with pytest.raises(TypeError, match="options is a NoneType"):
        softlane.onnx.register(None)
    assert softlane.onnx.register(options := ort.SessionOptions()) is options


def test_registering_twice_leaves_other_models_as_they_were(onnx, ort):
    """This Softmax needs its opset, and ONNX Runtime fuses the last two into an op of its own."""
    options = softlane.onnx.register(softlane.onnx.register(ort.SessionOptions()))
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        g (float[2, 3] x, float[3, 1] w) => (float[2, 1] y)
        { p = Softmax<axis=0>(x) z = Gemm(p, w) y = Tanh(z) }""")
    session = ort.InferenceSession(model.SerializeToString(), options)
    (y,) = session.run(None, {"x": np.zeros((2, 3), np.float32), "w": np.ones((3, 1), np.float32)})
    np.testing.assert_allclose(y, np.tanh(1.5), rtol=1e-6)
    for domain in ("microsoft_domain", "onnx_domain"):
        with pytest.raises(ValueError, match=f"{domain} is True, but .* registered without it"):
            softlane.onnx.register(options, **{domain: True})


@pytest.fixture(scope="module")
def compile_with_headers():
    headers = Path(os.environ.get("ONNXRUNTIME_HEADERS", ROOT / "build/tools/include/onnxruntime"))
    if not headers.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{headers} is missing")
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-isystem", headers]
    return lambda *arguments: subprocess.run([*compiler, *arguments], check=True)


def test_the_declared_interface_is_the_real_one(compile_with_headers, tmp_path):
    declared = (ROOT / "bindings" / "onnxruntime" / "abi.h").read_text()
    names = re.findall(r"> (\w+)\{\d+\};", declared)
    assert len(names) == declared.count("inline constexpr Entry<") > 0
    entries = "-DSOFTLANE_ENTRIES=" + " ".join(f"SAME_ENTRY({name})" for name in names)
    source = Path(__file__).with_name("abi.cpp")
    compile_with_headers(entries, "-I", ROOT / "bindings", "-c", source, "-o", tmp_path / "abi.o")


def test_the_documented_program_loads_the_library(onnx, ort, compile_with_headers, tmp_path, needs):
    needs("onnxruntime", "1.20")  # Earlier wheels have no library to link.
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.DOTALL))
    (tmp_path / "main.cpp").write_text(blocks["cpp"])
    (runtime,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    compile_with_headers(tmp_path / "main.cpp", runtime, "-o", tmp_path / "app")
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        g (float[2] x) => (float[2] y) { y = Softmax(x) }""")
    onnx.save(convert(model), tmp_path / "fast.onnx")
    folders = f"{tmp_path}:{Path(softlane.onnx.library_path()).parent}"
    output = subprocess.check_output(["./app"], cwd=tmp_path, env={"LD_LIBRARY_PATH": folders})
    assert output.decode() == blocks["text"]
