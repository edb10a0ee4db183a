"""Seeded random shapes, strides, dtypes and options through each front end, against float64.

SOFTLANE_RANDOM_CASES sets how many each gets. `make test-sanitize` runs them under sanitizers.
"""

import importlib
import os

import numpy as np
import pytest
import scipy.special

import softlane as sl
import softlane.onnx

CASES = int(os.environ.get("SOFTLANE_RANDOM_CASES", "300"))


class Draw:
    """Logits with their classes in dim 1, in any strides, and a loss's other arguments."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        shape = [int(9 ** rng.random()) for _ in range(rng.integers(2, 5))]
        shape[1] = int(rng.choice([300, 20000], p=[0.99, 0.01]) ** rng.random())
        dtype = rng.choice([np.float32, np.float64, np.float16])
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 2], len(shape))
        memory = rng.normal(0, 3, (shape * steps)[order]).astype(dtype).transpose(order.argsort())
        self.x = memory[tuple(slice(None, None, step) for step in steps)]
        self.labels = rng.integers(-1, shape[1], shape[:1] + shape[2:])
        self.weight = rng.uniform(0.1, 2, shape[1]).astype(dtype) if rng.random() < 0.5 else None
        self.reduction = str(rng.choice(["none", "sum", "mean"]))
        self.smoothing = float(rng.choice([0, 0.2]))
        self.dim = int(rng.integers(-len(shape), len(shape)))

    def options(self):
        return {"ignore_index": -1, "reduction": self.reduction, "label_smoothing": self.smoothing}

    def expected(self):
        """The log-softmax, the loss, and the gradient of its sum."""
        x = np.moveaxis(self.x.astype(np.float64), 1, -1)
        weight = np.ones(x.shape[-1]) if self.weight is None else self.weight.astype(np.float64)
        hit = weight * (self.labels[..., None] == np.arange(x.shape[-1]))
        smooth = self.smoothing * weight / x.shape[-1] * (self.labels[..., None] >= 0)
        mass = (1 - self.smoothing) * hit + smooth
        mass /= hit.sum() or 1 if self.reduction == "mean" else 1
        log_p = scipy.special.log_softmax(x, -1)
        loss = -(mass * log_p).sum(-1 if self.reduction == "none" else None)
        loss = np.nan if self.reduction == "mean" and not hit.any() else loss
        grad = np.moveaxis(np.exp(log_p) * mass.sum(-1, keepdims=True) - mass, -1, 1)
        return scipy.special.log_softmax(self.x.astype(np.float64), self.dim), loss, grad


def on_arrays(draw, _fixture):
    loss = sl.cross_entropy_with_grad(draw.x, draw.labels, draw.weight, **draw.options())
    return sl.log_softmax(draw.x, draw.dim), *loss


def with_autograd(library, functions, draw):
    x = library.from_dlpack(draw.x).requires_grad_()
    others = (None if y is None else library.from_dlpack(y) for y in (draw.labels, draw.weight))
    loss = functions.cross_entropy(x, *others, **draw.options())
    loss.sum().backward()
    return [y.detach().numpy() for y in (functions.log_softmax(x, draw.dim), loss, x.grad)]


def on_tensors(draw, _fixture):
    return with_autograd(sl, sl.nn.functional, draw)


def in_pytorch(draw, fixture):
    return with_autograd(fixture("torch"), importlib.import_module("softlane.torch"), draw)


def under_enable(draw, fixture):
    torch = fixture("torch")
    with importlib.import_module("softlane.torch").enable():
        return with_autograd(torch, torch.nn.functional, draw)


def in_onnxruntime(draw, fixture):
    helper, ort = fixture("onnx").helper, fixture("ort")
    draw.smoothing = 0
    feeds = {"x": draw.x, "labels": draw.labels} | (
        {} if draw.weight is None else {"w": draw.weight}
    )
    options = {"ignore_index": -1, "reduction": draw.reduction}
    graph = helper.make_graph(
        [
            helper.make_node("LogSoftmax", ["x"], ["y"], axis=draw.dim),
            helper.make_node("SoftmaxCrossEntropyLoss", feeds, ["loss"], **options),
        ],
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in ("y", "loss")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    settings = softlane.onnx.register(ort.SessionOptions())
    settings.intra_op_num_threads = 1
    converted = softlane.onnx.convert(model).SerializeToString()
    return ort.InferenceSession(converted, settings).run(None, feeds)


@pytest.mark.parametrize("front", [on_arrays, on_tensors, in_pytorch, under_enable, in_onnxruntime])
def test_random_cases(front, request):
    # A session takes far longer to make than to run.
    for seed in range(CASES // 10 if front is in_onnxruntime else CASES):
        draw = Draw(seed)
        results = front(draw, request.getfixturevalue)
        margin = np.finfo(draw.x.dtype).eps * {2: 1, 4: 8, 8: 64}[draw.x.itemsize]
        for got, exact in zip(results, draw.expected(), strict=False):
            assert (got.dtype, got.shape) == (draw.x.dtype, np.shape(exact)), seed
            np.testing.assert_allclose(got, exact, margin, margin, err_msg=f"seed {seed}")
