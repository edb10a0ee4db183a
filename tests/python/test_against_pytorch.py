"""Shapes, options and values mean what they mean in PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose

import softlane as sl


def assert_matches(got, tensor):
    assert_allclose(got, tensor.detach().numpy(), rtol=1e-11, atol=1e-13, strict=True)


@st.composite
def strided_arrays(draw, min_dims=0, min_side=0):
    shape = draw(array_shapes(min_dims=min_dims, max_dims=4, min_side=min_side, max_side=9))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    steps = [draw(st.sampled_from([1, 1, 2, -1, 0])) for _ in shape]
    x = rng.normal(
        0, 3, [n * abs(step) if step else 1 for n, step in zip(shape, steps, strict=True)]
    )
    x = np.broadcast_to(x[tuple(slice(None, None, step or 1) for step in steps)], shape)
    return x.transpose(draw(st.permutations(range(len(shape)))))


def dims_of(x):
    return st.integers(-max(x.ndim, 1), max(x.ndim, 1) - 1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@given(x=strided_arrays(), data=st.data())
def test_forward_and_backward(torch, name, x, data):
    dim = data.draw(dims_of(x))
    leaf = torch.tensor(x.copy(), requires_grad=True)
    expected = getattr(torch, name)(leaf, dim)
    expected.backward(leaf.detach())
    output = getattr(sl, name)(x, dim)
    assert_matches(output, expected)
    assert_matches(getattr(sl, f"{name}_backward")(x, output, axis=dim), leaf.grad)


@given(x=strided_arrays(), keepdim=st.booleans(), data=st.data())
def test_logsumexp(torch, x, keepdim, data):
    dims = data.draw(st.lists(dims_of(x), min_size=1, unique_by=lambda d: d % max(x.ndim, 1)))
    assert_matches(sl.logsumexp(x, dims, keepdim), torch.tensor(x.copy()).logsumexp(dims, keepdim))


@given(
    x=strided_arrays(min_dims=1, min_side=1),
    dense=st.booleans(),
    weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.2, 1.0]),
    reduction=st.sampled_from(["none", "sum", "mean"]),
    ignore_index=st.sampled_from([-100, 0, 50]),
)
def test_cross_entropy(torch, x, dense, weighted, smoothing, reduction, ignore_index):
    rng = np.random.default_rng(x.size)
    dim = min(x.ndim - 1, 1)
    batch = x.shape[:dim] + x.shape[dim + 1 :]
    options = {"label_smoothing": smoothing, "reduction": reduction}
    if dense:
        target = rng.random(x.shape)
    else:
        target = np.where(
            rng.random(batch) < 0.2, ignore_index, rng.integers(x.shape[dim], size=batch)
        )
        options["ignore_index"] = ignore_index
    weight = rng.random(x.shape[dim]) if weighted else None
    upstream = rng.normal(size=batch if reduction == "none" else ())

    leaf = torch.tensor(x.copy(), requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        leaf, torch.tensor(target), torch.tensor(weight) if weighted else None, **options
    )
    expected.backward(torch.tensor(upstream))
    loss, grad = sl.cross_entropy_with_grad(x, target, weight, grad_output=upstream, **options)
    assert_matches(loss, expected)
    assert_matches(grad, leaf.grad)
    assert_matches(sl.cross_entropy(x, target, weight, **options), expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_every_label_counts_when_threads_share_them(torch, weighted):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(0, 3, (150_001, 2)), rng.integers(2, size=150_001)
    labels[100_000:-1:7] = -100
    weight = rng.random(2) if weighted else None
    leaf = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        leaf, torch.tensor(labels), torch.tensor(weight) if weighted else None
    )
    expected.backward(torch.tensor(0.3, dtype=torch.float64))
    before, losses = sl.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            sl.set_num_threads(threads)
            loss, grad = sl.cross_entropy_with_grad(x, labels, weight, grad_output=np.float64(0.3))
            assert_matches(loss, expected)
            assert_matches(grad, leaf.grad)
            losses.add(float(loss))
    finally:
        sl.set_num_threads(before)
    assert len(losses) == 1
    for row in (0, 75_000, 150_000):
        with pytest.raises(IndexError, match=rf"target\[{row}\] is 2"):
            sl.cross_entropy(x, np.where(np.arange(len(x)) == row, 2, labels), weight)


def test_the_classes_may_be_any_dim(torch):
    rng = np.random.default_rng(0)
    x, labels, weights = (
        rng.normal(size=(2, 5, 7)),
        rng.integers(7, size=(2, 5)),
        rng.random((2, 5)),
    )
    rows = torch.nn.functional.cross_entropy(
        torch.tensor(x).transpose(1, 2), torch.tensor(labels), reduction="none"
    )
    expected = (rows * torch.tensor(weights)).sum() / weights.sum()
    assert_matches(sl.cross_entropy(x, labels, dim=-1, sample_weight=weights), expected)


@pytest.mark.parametrize(
    ("logits", "target"),
    [
        (np.zeros((0, 3)), np.zeros(0, int)),
        (np.zeros((2, 0)), np.zeros((2, 0))),
        (np.zeros((2, 0)), np.full(2, -100)),
        (np.zeros((2, 3, 0)), np.zeros((2, 0), int)),
        (np.arange(3.0), np.array([1])),
        (np.array([[0, -np.inf], [np.inf, 0], [-np.inf, -np.inf]]), np.array([1, 0, 0])),
    ],
)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_empty_and_infinite_losses(torch, logits, target, reduction):
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(logits), torch.tensor(target), reduction=reduction
    )
    assert_matches(sl.cross_entropy(logits, target, reduction=reduction), expected)
