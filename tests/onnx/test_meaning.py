"""Neither `convert` nor `register` changes what a model computes in stock ONNX Runtime."""

import importlib
import logging
import os
from collections import Counter

import numpy as np
import pytest

from softlane.onnx import convert

MODELS = int(os.environ.get("SOFTLANE_DRAWN_MODELS", "400"))
ONLY_A_FUNCTION_IMPORTS = """
    <ir_version: 8, opset_import: ["local": 1]>
    g (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = local.F(x) }
    <domain: "local", opset_import: ["": 13]>
    F(x) => (y) { y = Softmax(x) }
"""


def moved(onnx, model):
    return onnx.printer.to_text(model).count("= softlane.")


@pytest.mark.slow
def test_drawn_models_compute_what_they_did(onnx, ort, session_for, needs):
    needs("onnx", "1.16")
    draw_of = importlib.import_module("drawn_models").Draw
    plain = ort.SessionOptions()
    plain.log_severity_level, plain.intra_op_num_threads = 4, 1
    seen = Counter()
    for seed in range(MODELS):
        draw = draw_of(seed)
        model = draw.model()
        try:
            stock = ort.InferenceSession(model.SerializeToString(), plain)
        except Exception:  # Its errors share no other base.
            # It lacks some ops in some types, and cannot inline all that ONNX allows.
            convert(model)
            continue
        converted = convert(model)
        sessions = [
            session_for(converted, 1, onnx_domain=seed % 2 == 0 and moved(onnx, converted) > 0),
            session_for(model, 1),
        ]
        tolerance = 200 * np.finfo(draw.dtype).eps if draw.dtype != np.float16 else 4e-3
        for condition in (True, False):
            feeds = draw.feeds(condition)
            expected = stock.run(None, feeds)
            for session in sessions:
                for got, wanted in zip(session.run(None, feeds), expected, strict=True):
                    np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=str(seed))
        report = "".join(entry.value for entry in converted.metadata_props)
        seen.update(word for word in ("moved", "inlined", "left", "imported") if word in report)
        seen["ran"] += 1
    assert seen["ran"] > MODELS * 0.7, seen
    assert seen["moved"] > MODELS * 0.4, seen
    assert seen["inlined"] > MODELS * 0.2, seen
    assert min(seen["left"], seen["imported"]) > MODELS * 0.02, seen


def test_a_function_keeps_the_default_of_its_attribute(onnx, session_for):
    model = convert(
        onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 13, "local": 1]>
        g (float[2, 2] x) => (float[2, 2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 13]>
        F <a: int = 0> (x) => (y) { y = Softmax<axis: int = @a>(x) }""")
    )
    assert moved(onnx, model) == 1
    (y,) = session_for(model).run(None, {"x": np.float32([[0, 0], [1, 3]])})
    np.testing.assert_allclose(y, [[0.269, 0.047], [0.731, 0.953]], atol=5e-4)


def test_a_function_keeps_an_opset_that_the_model_does_not_import(onnx, session_for):
    model = onnx.parser.parse_model(ONLY_A_FUNCTION_IMPORTS)
    assert moved(onnx, convert(model)) == 1
    for session in (session_for(convert(model)), session_for(model)):
        (y,) = session.run(None, {"x": np.zeros((1, 2, 2), np.float32)})
        assert y.tolist() == [[[0.5, 0.5], [0.5, 0.5]]]


def test_a_masked_float16_softmax_is_left_and_reported(onnx, session_for, caplog):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        g (float16[3] x, float16[3] mask) => (float16[3] y, float16[3] alone)
        { z = Add(x, mask) y = Softmax(z) alone = Softmax(x) }""")
    with caplog.at_level(logging.WARNING, "softlane.onnx"):
        converted = convert(model)
    assert [node.domain for node in converted.graph.node] == ["", "", "softlane"]
    assert "Softmax left as it is, because float16" in caplog.text
    feeds = {"x": np.float16([-20, -19, -18]), "mask": np.full(3, -65504, np.float16)}
    for y in session_for(converted).run(None, feeds):
        np.testing.assert_allclose(y, [0.09, 0.245, 0.665], atol=1e-3)


@pytest.mark.parametrize(
    ("imports", "function", "reason"),
    [
        (
            '"": 13',
            '<domain: "local", opset_import: ["": 11]>',
            "Softmax differs between F's opset",
        ),
        ('"": 13, "ai.onnx": 11', '<domain: "local", opset_import: ["": 13]>', "two versions"),
        ('"": 13, "softlane": 2', '<domain: "local", opset_import: ["": 13]>', "another use"),
        ('"other": 1', '<domain: "local", opset_import: ["": 11]>', "at its latest and not at 11"),
    ],
)
def test_what_is_in_doubt_stays_and_says_why(onnx, imports, function, reason):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["local": 1, {imports}]>
        g (float[1, 2, 2] x) => (float[1, 2, 2] y) {{ y = local.F(x) }}
        {function} F(x) => (y) {{ y = Softmax(x) }}""")
    converted = convert(model)
    assert reason in converted.metadata_props.pop().value
    assert converted == model
