import re

import numpy as np
import pytest

import softlane as sl


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        ("x + x.T", RuntimeError, "add: the shapes are (2, 3) and (3, 2)"),
        ("x @ x", RuntimeError, "shapes (2, 3) and (2, 3) cannot be multiplied"),
        ("x @ x.T.double()", RuntimeError, "input has dtype float32 and other has dtype float64"),
        ("x[0].add_(x)", RuntimeError, "the result would have shape (2, 3)"),
        ("x.long().mul_(0.5)", RuntimeError, "which a tensor of int64 cannot hold"),
        ("x.half().fill_(1e6)", RuntimeError, "beyond the range of float16"),
        ("x.view(4, -1)", RuntimeError, "must hold the tensor's 6 elements"),
        ("x.T.view(6)", RuntimeError, "use reshape()"),
        ("x.view(2**62, 2**62, 0)", RuntimeError, "may have at most"),
        ("x.item()", RuntimeError, "has 6 elements"),
        ("bool(x)", RuntimeError, "has 6 elements"),
        ("x[2]", IndexError, "index 2 is out of bounds for dimension 0 with size 2"),
        ("x[:, [0, -4]]", IndexError, "index -4 is out of bounds for dimension 1"),
        ("x[0, 0, 0]", IndexError, "too many indices"),
        ("x[x]", IndexError, "must be int64 or bool"),
        ("x[x.T > 0]", IndexError, "a mask has shape (3, 2)"),
        ("x[0.5]", IndexError, "of type float"),
        ("x[2**70]", IndexError, "cannot fit"),
        ("x[::-1]", ValueError, "step is -1"),
        ("x.sum(2)", IndexError, "dim is 2"),
        ("x + [1]", TypeError, "unsupported operand"),
        ("x + 2**70", OverflowError, "too"),
        ("x.to('gpu')", RuntimeError, "must be 'cpu', 'cuda' or 'cuda:N'"),
        ("x.to('cuda:99')", RuntimeError, "cuda:99, but"),
        ("x.to(np.float32)", TypeError, "must be softlane's float16"),
        ("sl.tensor([[1, 2], [3]])", ValueError, "nested lists of equal lengths"),
        ("sl.tensor(['a'])", TypeError, "data is ['a']"),
        ("sl.tensor(2**63)", TypeError, "int64's range"),
        ("sl.tensor([1], requires_grad=True)", RuntimeError, "only floating ones"),
        ("sl.zeros(2, -1)", RuntimeError, "sizes must be 0 or more"),
        ("sl.zeros(2.5)", TypeError, "a size"),
        ("sl.zeros(2**40, 2**40)", RuntimeError, "may have at most"),
        ("sl.zeros(2**50, device=x.device)", MemoryError, f"could not allocate {2**52} bytes"),
        ("sl.zeros([1] * 65)", ValueError, "rank is above 64"),
        ("sl.arange(0, 5, -1)", RuntimeError, "must lead from the start to the end"),
        ("sl.arange(0, 5, 0)", RuntimeError, "must lead from the start to the end"),
        ("sl.randint(3, 3, (1,))", RuntimeError, "low must be less"),
        ("sl.randn(1, dtype=sl.long)", RuntimeError, "must be a floating one"),
        ("sl.from_numpy(np.zeros(1, np.int32))", TypeError, "has dtype int32"),
        ("sl.exp([1.0])", TypeError, "input is of type list, but must be a Tensor"),
        ("sl.cross_entropy(x, x[:, 0] > 0)", TypeError, "target has dtype bool"),
        ("sl.nn.Linear(4, 2)(x)", RuntimeError, "(2, 3) and weight has shape (2, 4)"),
        ("sl.nn.Linear(3, 2)(np.zeros(3))", TypeError, "input is of type numpy.ndarray"),
        ("sl.optim.SGD([], lr=1)", ValueError, "there are no parameters"),
        ("sl.optim.Adam([x], betas=(0.9, 1))", ValueError, "betas[1] is 1, but must be"),
        ("sl.autocast('cpu', sl.int64).__enter__()", TypeError, "must be float16 or bfloat16"),
        ("sl.einsum", AttributeError, "einsum"),
        ("sl.nn.Conv2d", AttributeError, "Conv2d"),
        ("x.cumsum", AttributeError, "cumsum"),
    ],
)  # fmt: skip
def test_a_bad_call_says_what_is_wrong_and_changes_nothing(device, call, kind, message):
    x = sl.arange(6.0, device=device).view(2, 3)
    with pytest.raises(kind, match=re.escape(message)):
        eval(call, {"x": x, "sl": sl, "np": np})
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]
