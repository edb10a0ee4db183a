"""Times the calls that suit softlane least, under enable() or in the head, beside PyTorch."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

import softlane.torch as st
from benchmarks.drop_in import prepare
from benchmarks.timing import median_seconds

Call = Callable[[], Any]


def _logits(*shape: int, dtype: Any = torch.float32) -> Any:
    return torch.randn(shape, dtype=dtype).mul_(3).requires_grad_()


def _loss(x: Any, target: Any, weight: Any = None, create_graph: bool = False) -> Call:
    inputs = [t for t in (x, target) if t.requires_grad]
    return lambda: torch.autograd.grad(
        functional.cross_entropy(x, target, weight), inputs, create_graph=create_graph
    )[0]


def _head(tokens: int, features: int, classes: int, dtype: Any, learns: bool) -> dict[str, Call]:
    hidden, weight = (torch.randn(n, features, dtype=dtype) / 4 for n in (tokens, classes))
    inputs, labels = (hidden, weight.requires_grad_(learns)), torch.randint(classes, (tokens,))
    hidden.requires_grad_(learns)

    def result(loss: Any) -> Any:
        return torch.autograd.grad(loss, inputs)[0] if learns else loss.to(dtype)

    return {
        "pytorch": lambda: result(functional.cross_entropy(functional.linear(*inputs), labels)),
        "head": lambda: result(st.linear_cross_entropy(*inputs, labels)),
    }


def _under_enable() -> Iterator[tuple[str, Call]]:
    for shape in ((8, 2, 256, 256), (8, 4, 256, 256), (4, 50000)):
        labels, weight = torch.randint(shape[1], shape[:1] + shape[2:]), torch.rand(shape[1])
        yield f"class weights, {shape}", _loss(_logits(*shape), labels, weight)
    x, target = _logits(256, 1000), torch.rand(256, 1000).softmax(1)
    yield "create_graph", _loss(x, torch.randint(1000, (256,)), create_graph=True)
    yield "a float64 target", _loss(x, target.double())
    yield "a target that needs a gradient", _loss(x, target.clone().requires_grad_())
    half = _logits(256, 2000, dtype=torch.float16)
    strided = half.detach()[:, ::2]
    yield "float16 softmax of x[:, ::2]", lambda: strided.softmax(1)
    yield "float16 softmax(x).sum()", lambda: torch.autograd.grad(half.softmax(1).sum(), half)[0]


def _cases() -> Iterator[tuple[str, dict[str, Call]]]:
    for name, call in _under_enable():
        yield name, {"pytorch": call, "enable": call}
    for *sizes, dtype, learns in (
        (4, 512, 30000, torch.bfloat16, False),
        (4, 512, 30000, torch.float32, False),
        (64, 64, 100, torch.float32, False),
        (256, 64, 4000, torch.float32, False),
        (256, 64, 4000, torch.float32, True),
        (256, 512, 4000, torch.bfloat16, True),
    ):
        name = f"head, {sizes}, {str(dtype).removeprefix('torch.')}{', backward' * learns}"
        yield name, _head(sizes[0], sizes[1], sizes[2], dtype, learns)


def main() -> None:
    """Checks each result against PyTorch's, and prints softlane's time over PyTorch's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    flags = parser.parse_args()
    torch.manual_seed(0)
    for name, calls in _cases():
        if flags.only not in name:
            continue
        results = []
        for key, call in calls.items():
            prepare(key)
            results.append(call().detach().float())
        torch.testing.assert_close(*results, rtol=0.05, atol=2e-3)
        threads = torch.get_num_threads()
        theirs, ours = median_seconds(calls, flags.rounds, threads, prepare).values()
        print(f"{name:48}{theirs * 1e3:9.3f} ms in PyTorch, {ours / theirs:5.2f} times that")


if __name__ == "__main__":
    main()
