"""The differences from PyTorch that docs/accuracy.md lists: softlane's side and PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import softlane as sl

INF, NAN = np.inf, np.nan
LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.parametrize(
    ("logits", "target", "options", "ours", "theirs"),
    [
        ([[30, 0]], [0], {}, np.exp(-30), 0),
        ([[0, -INF]], [[1.0, 0.0]], {}, 0, NAN),
        ([[0, -INF]], [1], {"weight": [1.0, 0.0], "reduction": "sum"}, 0, NAN),
        ([[0, LOWEST, LOWEST]], [0], {"label_smoothing": 0.3}, -0.2 * LOWEST, INF),
        ([[]], [-100], {"label_smoothing": 0.3, "reduction": "sum"}, 0, NAN),
    ],
)
def test_losses(torch, logits, target, options, ours, theirs):
    x = np.array(logits, np.float32)
    assert_allclose(sl.cross_entropy(x, target, **options), ours, rtol=1e-6)
    tensors = {k: torch.tensor(v) if isinstance(v, list) else v for k, v in options.items()}
    loss = torch.nn.functional.cross_entropy(torch.tensor(x), torch.tensor(target), **tensors)
    assert_allclose(loss.item(), theirs)


@pytest.mark.parametrize(
    ("logits", "target", "weight"),
    [([[1.0, 2.0]], [0], [0.0, 1.0]), ([[NAN, NAN], [1.0, 2.0]], [-100, 0], [1.0, 1.0])],
)
def test_gradients_that_are_zero_and_not_nan(torch, logits, target, weight):
    assert sl.cross_entropy_with_grad(logits, target, weight)[1][0].tolist() == [0, 0]
    x = torch.tensor(logits, requires_grad=True)
    torch.nn.functional.cross_entropy(x, torch.tensor(target), torch.tensor(weight)).backward()
    assert x.grad[0].isnan().all()


def test_a_narrower_dtype_rounds_the_result_and_not_the_input(torch):
    x = np.array([4096, 4097], np.float32)
    assert_allclose(sl.softmax(x, dtype="float16")[0], 1 / (1 + np.e), rtol=1e-3)
    assert torch.tensor(x).softmax(0, dtype=torch.float16)[0] == 0.5
