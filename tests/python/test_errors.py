"""Bad input raises the right type, with a message that says what to change, and writes nothing."""

import re

import numpy as np
import pytest

import softlane as sl

LABELS = np.array([0, 2])


def fused(x, target=LABELS, **options):
    return sl.cross_entropy_with_grad(x, target, out=x, **options)


BAD_CALLS = [
    (
        IndexError,
        "softmax: dim is 2, but x has shape (2, 3) (valid: -2..1)",
        lambda x: sl.softmax(x, 2, out=x),
    ),
    (IndexError, "logsumexp: dim is -3", lambda x: sl.logsumexp(x, (0, -3))),
    (IndexError, "must fit in 64 bits", lambda x: sl.softmax(x, 10**30)),
    (IndexError, "logits is 0-D", lambda _: sl.cross_entropy(1.0, 0)),
    (
        IndexError,
        "target[1] is 3, but logits has 3 classes (valid: 0..2, or ignore_index=-100)",
        lambda x: fused(x, [0, 3]),
    ),
    (ValueError, "target has shape (3,), but must be (2,)", lambda x: fused(x, [0, 1, 2])),
    (
        ValueError,
        "class probabilities need a floating dtype",
        lambda x: fused(x, np.eye(2, 3, dtype=int)),
    ),
    (ValueError, "weight has shape (2,), but must be (3,)", lambda x: fused(x, weight=[1, 2])),
    (
        ValueError,
        "reduction is 'avg', but must be 'none', 'sum' or 'mean'",
        lambda x: fused(x, reduction="avg"),
    ),
    (ValueError, "reduction is None", lambda x: fused(x, reduction=None)),
    (
        ValueError,
        "label_smoothing is -0.1, but must be from 0 to 1",
        lambda x: fused(x, label_smoothing=-0.1),
    ),
    (ValueError, "grad_output has shape (2,)", lambda x: fused(x, grad_output=[1, 1])),
    (ValueError, "out is read-only", lambda x: sl.softmax(x, out=np.broadcast_to(x, x.shape))),
    (ValueError, "out partly overlaps x", lambda x: sl.softmax(x, out=x[::-1])),
    (
        ValueError,
        "out partly overlaps logits",
        lambda x: sl.cross_entropy_with_grad(x[::-1], LABELS, out=x),
    ),
    (ValueError, "out has shape (3, 2), but must be (2, 3)", lambda x: sl.softmax(x + 1, out=x.T)),
    (ValueError, "grad has shape (3,)", lambda x: sl.softmax_backward(x[0], x)),
    (ValueError, "nested lists of equal lengths", lambda _: sl.softmax([[1, 2], [3]])),
    (
        ValueError,
        "b has shape (2,), but must broadcast",
        lambda x: sl.special.logsumexp(x, b=[1, 2]),
    ),
    (ValueError, "the count is 0, but must be from 1 to 1024", lambda _: sl.set_num_threads(0)),
    (TypeError, "the count is 1.5, but must be an integer", lambda _: sl.set_num_threads(1.5)),
    (TypeError, "softmax: x has dtype complex128", lambda x: sl.softmax(x * 1j)),
    (
        TypeError,
        f"x has dtype {np.dtype(np.longdouble)}",
        lambda x: sl.softmax(x.astype(np.longdouble)),
    ),
    (TypeError, "x is of type str", lambda _: sl.softmax("logits")),
    (TypeError, "x is of type NoneType", lambda _: sl.softmax(None)),
    (TypeError, "x is a masked array", lambda x: sl.softmax(np.ma.masked_less(x, 2))),
    (TypeError, "target has dtype bool", lambda x: fused(x, [True, False])),
    (TypeError, "dim is 1.0, but must be an integer", lambda x: sl.softmax(x, 1.0)),
    (TypeError, "dim is None, but must be an integer", lambda x: sl.softmax(x, None)),
    (TypeError, "pass only one", lambda x: sl.softmax(x, 0, axis=1)),
    (TypeError, "ignore_index is None", lambda x: fused(x, ignore_index=None)),
    (
        TypeError,
        "label_smoothing is 'a', but must be a number",
        lambda x: fused(x, label_smoothing="a"),
    ),
    (TypeError, "dtype is 'int32', but must be float16", lambda x: sl.softmax(x, dtype="int32")),
    (
        TypeError,
        "out has dtype float64, but must have dtype float32",
        lambda x: sl.softmax(x, dtype="f4", out=x),
    ),
    (TypeError, "out has dtype int64", lambda x: sl.softmax(x, out=x.astype(np.int64))),
    (TypeError, "out is of type list", lambda x: sl.softmax(x, out=x.tolist())),
    (
        MemoryError,
        f"softmax: could not allocate {2**58} bytes",
        lambda x: sl.softmax(np.broadcast_to(x[0, 0], (2**30, 2**25))),
    ),
]


@pytest.mark.parametrize(("kind", "message", "call"), BAD_CALLS, ids=[row[1] for row in BAD_CALLS])
def test_bad_input_is_refused(kind, message, call):
    x = np.arange(6.0).reshape(2, 3)
    with pytest.raises(kind, match=re.escape(message)):
        call(x)
    assert x.ravel().tolist() == [0, 1, 2, 3, 4, 5]
    assert sl.softmax([0.0, 0.0]).tolist() == [0.5, 0.5]


def test_unusable_tensors_are_refused(torch):
    with pytest.raises(
        RuntimeError, match=re.escape("x is on meta") + ".*" + re.escape(".to('cpu')")
    ):
        sl.softmax(torch.zeros(3, device="meta"))
    with pytest.raises(TypeError, match="must be dense"):
        sl.softmax(torch.eye(3).to_sparse())
    with pytest.raises(TypeError, match="x has dtype complex64"):
        sl.softmax(torch.zeros(3, dtype=torch.complex64))
    with pytest.raises(TypeError, match="must be an array of float16"):
        sl.softmax(torch.zeros(3, dtype=torch.float8_e5m2))
    with pytest.raises(ValueError, match="x has rank 65"):
        sl.softmax(torch.zeros([1] * 65))
    with pytest.raises(ValueError, match="its elements overlap"):
        sl.softmax(torch.zeros(3), out=torch.zeros(1).expand(3))
