"""The ops inside ONNX Runtime: values, shapes and errors."""

import importlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from softlane.onnx import convert

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
LABELS = ["dense", "int32", "int64", "weighted"]


def training_model(onnx, model_of, feeds, converts=True, **attributes):
    """The loss and its gradient."""
    is_dense = feeds["label"].dtype.kind != "i"
    name = "SoftmaxCrossEntropy" if is_dense else "SparseSoftmaxCrossEntropy"
    rest = [key for key in ("label", "weight") if key in feeds]
    attributes["domain"] = "com.microsoft" if is_dense else ""
    nodes = [
        onnx.helper.make_node(name, ["logits", *rest], ["loss", "log_prob"], **attributes),
        onnx.helper.make_node(f"{name}Grad", ["dY", "log_prob", *rest], ["grad"], **attributes),
    ]
    model = model_of(nodes, feeds, ["loss", "log_prob", "grad"], opset=9)
    return convert(model) if converts else model


def training_feeds(shape, labels, dtype):
    rng = np.random.default_rng(0)
    feeds = {"logits": (rng.random(shape, np.float32) * 400 - 200), "dY": np.array(0.75)}
    if labels == "dense":
        feeds["label"] = rng.random(shape, np.float32) * (3 / shape[-1])
    if labels == "weighted":
        feeds["weight"] = rng.random(shape[:-1]) * (rng.random(shape[:-1]) > 0.2)
    feeds = {name: x.astype(dtype) for name, x in feeds.items()}
    if labels != "dense":
        feeds["label"] = rng.integers(
            shape[-1], size=shape[:-1], dtype=labels.replace("weighted", "int64")
        )
    return feeds


def assert_within(got, exact, size, units):
    info = ml_dtypes.finfo(got.dtype)
    assert got.shape == np.shape(exact)
    allowed = units * float(info.eps) * size + max(float(info.smallest_subnormal), 1e-32)
    assert np.all(abs(got.astype(np.float64) - exact) <= allowed)


def check_training_ops(feeds, results, reduction):
    """Against float64. The reference's own error sets the margin for that type."""
    loss, log_prob, grad = results
    assert loss.dtype == log_prob.dtype == grad.dtype == feeds["logits"].dtype
    units = {2: 1, 4: 4, 8: 64}[loss.dtype.itemsize]
    logits, label = feeds["logits"].astype(np.float64), feeds["label"].astype(np.float64)
    if label.shape != logits.shape:
        label = label[..., None] == np.arange(logits.shape[-1])
    weight = feeds.get("weight", np.ones(logits.shape[:-1])).astype(np.float64)[..., None]
    weight = weight / weight.sum() if reduction == "mean" else weight

    exact = scipy.special.log_softmax(logits, -1)
    # SciPy rounds a confident row's small log-sum away.
    assert_within(log_prob, exact, abs(exact) + (2 if units == 64 else 1e-8), units)
    exact_loss = -(weight * label * exact).sum()
    assert_within(loss, exact_loss, exact_loss, units)
    p = np.exp(log_prob.astype(np.float64))
    assert_within(grad, 0.75 * weight * (p - label), weight * (p + label), units)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_training_ops_match_float64(onnx, model_of, session_for, run, labels, dtype):
    for shape, reduction in itertools.product([(8, 2), (8, 20, 10), (7, 1024)], ["mean", "sum"]):
        feeds = training_feeds(shape, labels, dtype)
        session = session_for(training_model(onnx, model_of, feeds, reduction=reduction))
        check_training_ops(feeds, run(session, feeds), reduction)


@pytest.mark.parametrize(("labels", "reduction"), [("dense", "sum"), ("weighted", "mean")])
@pytest.mark.slow
def test_the_training_ops_match_at_berts_size(onnx, model_of, session_for, labels, reduction):
    feeds = training_feeds((2, 512, 30528), labels, np.float32)
    session = session_for(training_model(onnx, model_of, feeds, reduction=reduction))
    check_training_ops(feeds, session.run(None, feeds), reduction)


@pytest.mark.parametrize("labels", ["dense", "weighted"])
def test_the_training_ops_load_under_their_own_domains(onnx, model_of, session_for, labels):
    feeds = training_feeds((4, 5), labels, np.float32)
    model = training_model(onnx, model_of, feeds, converts=False)
    session = session_for(model, microsoft_domain=labels == "dense", onnx_domain=labels != "dense")
    check_training_ops(feeds, session.run(None, feeds), "mean")


@pytest.mark.parametrize("shape", [(4, 5), (0, 5)])
def test_a_norm_of_zero_gives_zeros(onnx, model_of, session_for, shape):
    feeds = training_feeds(shape, "weighted", np.float32)
    feeds["weight"][:] = 0
    feeds["logits"][:] = 3
    feeds["dY"] = feeds["dY"].reshape(1)
    loss, log_prob, grad = session_for(training_model(onnx, model_of, feeds)).run(None, feeds)
    assert (loss, grad.shape, grad.any()) == (0, shape, False)
    np.testing.assert_allclose(log_prob, np.full(shape, -np.log(5)), rtol=1e-6)


def test_an_overflowing_log_prob_gives_infinity(onnx, model_of, session_for):
    feeds = {"dY": np.array(1.0), "p": np.array([[1e4, 1e4, -1]]), "label": np.array([1])}
    node = onnx.helper.make_node("SparseSoftmaxCrossEntropyGrad", feeds, ["grad"])
    (grad,) = session_for(convert(model_of([node], feeds, ["grad"]))).run(None, feeds)
    assert np.isfinite(grad).tolist() == [[False, False, True]]


def test_the_standard_node_tests_pass(onnx, session_for):
    cases = importlib.import_module("onnx.backend.test.case.node")
    with np.errstate(all="ignore"):
        for file in Path(cases.__file__).parent.glob("*softmax*.py"):
            importlib.import_module(f"{cases.__name__}.{file.stem}")
    passed = set()
    for case in cases._NodeTestCases:
        if "expanded" in case.name:
            continue
        model = convert(case.model)
        onnx.checker.check_model(model)
        (node,) = model.graph.node
        assert node.domain.startswith("softlane")
        model.ir_version = min(model.ir_version, 8)
        ((inputs, expected),) = case.data_sets
        feeds = {x.name: value for x, value in zip(model.graph.input, inputs, strict=True)}
        for got, wanted in zip(session_for(model).run(None, feeds), expected, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), case.name
            np.testing.assert_allclose(got, wanted, case.rtol, case.atol, err_msg=case.name)
        passed.add((node.op_type, case.name))
    assert len(passed) >= 48
    assert {op for op, _ in passed} == {"Softmax", "LogSoftmax", "SoftmaxCrossEntropyLoss"}


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(
    ("opset", "axis", "classes"),
    [(13, None, 3), (13, 1, 1), (21, -2, 2), (12, None, (1, 2, 3)), (11, -2, (2, 3)), (7, 0, None)],
)
def test_the_opset_decides_the_classes(onnx, model_of, session_for, op, opset, axis, classes):
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32)}
    node = onnx.helper.make_node(op, ["x"], ["y"], axis=axis)
    (y,) = session_for(convert(model_of([node], feeds, ["y"], opset))).run(None, feeds)
    exact = scipy.special.log_softmax(feeds["x"].astype(np.float64), classes)
    np.testing.assert_allclose(y, np.exp(exact) if op == "Softmax" else exact, rtol=5e-7)


@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        ("a = Softmax(x)", [["N", 3, 5]]),
        ("a, b = SoftmaxCrossEntropyLoss(x, i)", [[], ["N", 3, 5]]),
        ('a = SoftmaxCrossEntropyLoss<reduction="none">(x, i)', [["N", 5]]),
        ("a, b = com.microsoft.SoftmaxCrossEntropy(x, x)", [[], ["N", 3, 5]]),
        ("a = com.microsoft.SoftmaxCrossEntropyGrad(d, x, x)", [["N", 3, 5]]),
        ("a, b = SparseSoftmaxCrossEntropy(x, j)", [[], ["N", 3, 5]]),
        ("a = SparseSoftmaxCrossEntropyGrad(d, x, j)", [["N", 3, 5]]),
    ],
)
def test_shapes_and_types_are_inferred(onnx, session_for, node, shapes):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]>
        g (double[N, 3, 5] x, int32[N, 5] i, int64[N, 3] j, double d) => () {{ {node} }}""")
    for name in model.graph.node[0].output:
        model.graph.output.add(name=name)
    outputs = session_for(convert(model)).get_outputs()
    assert [(y.shape, y.type) for y in outputs] == [(shape, "tensor(double)") for shape in shapes]


def test_a_log_prob_that_is_taken_away_is_an_error(onnx, model_of, session_for):
    model = training_model(onnx, model_of, training_feeds((2, 3), "int64", np.float32))
    del model.graph.node[1], model.graph.node[0].output[1], model.graph.output[1:]
    with pytest.raises(Exception, match="output size 1 not in range"):
        session_for(model)


@pytest.mark.parametrize(
    ("labels", "change", "message"),
    [
        (
            "int64",
            {"label": np.array([0, 3])},
            r"\[1\] is 3, but logits has 3 classes \(valid: 0..2\)",
        ),
        ("int64", {"label": np.array([-100, 0])}, r"\[0\] is -100"),
        ("int64", {"label": np.array([0, -(2**63)])}, r"\[1\] is -9223372036854775808"),
        ("int32", {"label": np.array([0, -1], np.int32)}, r"\[1\] is -1"),
        ("int64", {"label": np.array([0])}, r"label has shape \(1,\), but must be \(2,\)"),
        ("dense", {"label": np.ones((3, 2))}, r"label has shape \(3, 2\), but must be \(2, 3\)"),
        ("weighted", {"weight": np.ones(3)}, r"weight has shape \(3,\), but must be \(2,\)"),
        ("dense", {"dY": np.ones(2)}, r"SoftmaxCrossEntropyGrad: dY has shape \(2,\)"),
        ("dense", {"logits": np.ones(())}, "SoftmaxCrossEntropy: logits is 0-D"),
    ],
)
def test_a_bad_input_is_an_error_of_one_run(onnx, model_of, session_for, labels, change, message):
    feeds = training_feeds((2, 3), labels, np.float64)
    session = session_for(training_model(onnx, model_of, feeds))
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{message}"):
        session.run(None, feeds | change)
    check_training_ops(feeds, session.run(None, feeds), "mean")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Softmax", "x", {"axis": 2}, r"axis is 2, but input has shape \(2, 3\) \(valid: -2..1\)"),
        ("LogSoftmax", "x", {"axis": "1"}, "axis is a string, but must be an integer"),
        ("Softmax", "x", {"flatten": 2}, "flatten is 2, but must be 0 or 1"),
        ("SoftmaxCrossEntropyLoss", "xi", {}, r"\[1\] is -1, but \w+ has 3 classes"),
        ("SoftmaxCrossEntropyLoss", "xix", {}, r"weights has shape \(2, 3\), but must be \(3,\)"),
        ("SoftmaxCrossEntropyLoss", "xi", {"reduction": "max"}, "'max', but must be 'none', 'sum'"),
        ("SoftmaxCrossEntropyLoss", "xi", {"ignore_index": 1.0}, "ignore_index is a float"),
        ("SparseSoftmaxCrossEntropy", "xi", {"reduction": "none"}, "but must be 'sum' or 'mean'"),
        ("SparseSoftmaxCrossEntropy", "xi", {"reduction": 1}, "reduction is an integer"),
    ],
)
def test_a_bad_node_is_an_error(onnx, model_of, session_for, op, inputs, attributes, message):
    feeds = {"x": np.ones((2, 3)), "i": np.array([0, -1])}
    model = convert(model_of([onnx.helper.make_node(op, inputs, "y", **attributes)], feeds, "y"))
    with pytest.raises(Exception, match=message):
        session_for(model).run(None, feeds)


def test_threads_change_no_bit(onnx, model_of, session_for):
    feeds = training_feeds((3, 90001), "weighted", np.float32)
    model = training_model(onnx, model_of, feeds)
    alone = session_for(model, threads=1).run(None, feeds)
    check_training_ops(feeds, alone, "mean")
    session = session_for(model, threads=3)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: session.run(None, feeds), range(16)):
            assert all(map(np.array_equal, results, alone))
