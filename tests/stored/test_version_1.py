"""Data that commit ff91660 stored, by way of make_version_1.py, opens and works."""

import importlib
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import softlane as sl
import softlane.onnx

FOLDER = Path(__file__).with_name("version_1")
X, Y = np.float32([[0, 1.5, -2], [4, 0.25, 8]]), np.array([2, 0])
FLOATS = dict.fromkeys(("float16", "bfloat16", "float32", "float64"), X)
TENSORS = FLOATS | {"int64": X.astype(int), "bool": X != 0}


def assert_whole(tensors):
    found = {name: (x.dtype, x.tolist()) for name, x in tensors.items()}
    assert found == {name: (getattr(sl, name), x.tolist()) for name, x in TENSORS.items()}


@pytest.fixture
def slt(request):
    request.getfixturevalue("torch")
    return importlib.import_module("softlane.torch")


def test_safetensors():
    assert_whole(sl.load(FOLDER / "tensors.safetensors"))


def test_pickles_of_tensors_and_modules(torch):
    tensors, network, loss = pickle.loads((FOLDER / "tensors.pickle").read_bytes())
    assert_whole(tensors)
    x, labels = torch.tensor(X / 8), [1, 0]
    logits = (x @ torch.tensor(X).T + torch.tensor([1, -9])).relu().softmax(1).log_softmax(1)
    expected = torch.nn.functional.cross_entropy(
        logits, torch.tensor(labels), torch.tensor([1.0, 3]), label_smoothing=0.25
    )
    found = loss(network(sl.tensor(x)), sl.tensor(labels))
    assert (found.item(), found.requires_grad) == (pytest.approx(expected.item()), True)


@pytest.mark.usefixtures("torch")
def test_pickles_of_functions_that_a_module_may_hold():
    functions = pickle.loads((FOLDER / "functions.pickle").read_bytes())
    assert {"softlane:zeros", "softlane.torch:cross_entropy"} < set(functions)
    for name, function in functions.items():
        assert function is pkgutil.resolve_name(name), name


def test_pickles_of_pytorch_modules(torch, slt):
    softmax, log_softmax, loss, head, scores, counts = torch.load(
        FOLDER / "modules.pt", weights_only=False
    )
    x, y, stock = torch.tensor(X), torch.tensor(Y), torch.nn.functional.cross_entropy
    torch.testing.assert_close(
        (softmax(x), log_softmax(x), loss(x, y), head(x, y), scores.logprob),
        (
            x.softmax(1),
            x.log_softmax(0),
            stock(x, y, label_smoothing=0.25),
            stock(head.linear(x) / 2, y),
            -stock(x, y, reduction="none"),
        ),
    )
    assert (type(scores), type(counts), counts) == (slt.TokenLogprobs, slt.CallCounts, (0, 0))


@pytest.mark.usefixtures("slt")
def test_the_schemas_are_unchanged(torch):
    stored = (FOLDER / "schemas.txt").read_text().splitlines()
    names = [line.removeprefix("softlane::").partition("(")[0] for line in stored]
    assert [str(getattr(torch.ops.softlane, name).default._schema) for name in names] == stored
    assert len(stored) == 5


@pytest.mark.usefixtures("slt")
def test_an_exported_program(torch):
    program = torch.export.load(FOLDER / "operators.pt2")
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    p, loss = x.softmax(1), torch.nn.functional.cross_entropy(x, y, label_smoothing=0.25)
    gradients = (torch.autograd.grad(p, x, x, True)[0], torch.autograd.grad(loss, x)[0])
    expected = p, x.log_softmax(1), x.logsumexp(1), loss, *gradients
    found = program.module()(x, y)
    torch.testing.assert_close(found, expected)
    by_x = (
        torch.autograd.grad(sum(r[0].sum() for r in results[:3]), x)
        for results in (found, expected)
    )
    torch.testing.assert_close(*by_x)
    torch.testing.assert_close(torch.autograd.grad(found[3], x)[0], gradients[1])


def test_a_patched_model(torch, needs):
    needs("transformers", "5")
    model = torch.load(FOLDER / "patched_model.pt", weights_only=False)
    tokens = torch.tensor([[1, 5, 2, 7]])
    expected = torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:])
    output = model(tokens, labels=tokens)
    assert output.loss.item() == pytest.approx(expected.item())
    assert output.logits.node.real is None


def test_an_onnx_model(onnx, ort):
    model = onnx.load(FOLDER / "ops.onnx")
    assert {node.domain for node in model.graph.node} == {"softlane", "softlane.log_prob"}
    options = softlane.onnx.register(ort.SessionOptions())
    session = ort.InferenceSession(model.SerializeToString(), options)
    q = np.eye(3, dtype=np.float32)[Y]
    log_p = X - np.log(np.exp(X.astype(float)).sum(1, keepdims=True))
    loss, grad = -(q * log_p).sum() / 2, (np.exp(log_p) - q) / 2
    results = session.run(None, {"x": X, "y": Y, "q": q, "one": np.ones((), np.float32)})
    expected = np.exp(log_p), log_p, *[loss] * 6, log_p, grad, grad
    for found, wanted in zip(results, expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-5)
