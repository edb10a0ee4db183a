"""Times the distillation loss with its gradient beside PyTorch, and weighs both of its forms."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import softlane.torch as st
from benchmarks.heads import Calls, added_bytes, bare_products, compare, in_new_process


def usual_loss(student: Any, teacher: Any, beta: float) -> Any:
    """As distillation is written in PyTorch."""
    s, t = student.log_softmax(-1), teacher.log_softmax(-1)

    def divergence(p: Any, q: Any) -> Any:
        return functional.kl_div(q, p, reduction="batchmean", log_target=True)

    if beta == 0:
        return divergence(t, s)
    m = torch.logaddexp(t + math.log(beta), s + math.log(1 - beta))
    return beta * divergence(t, m) + (1 - beta) * divergence(s, m)


def loss_calls(rows: int, classes: int, beta: float, compiles: bool = False) -> Calls:
    """Each gives the student's gradient."""
    student = torch.randn(rows, classes).mul_(3).requires_grad_()
    teacher = torch.randn(rows, classes).add_(student.detach())
    losses: dict[str, Any] = {"softlane": st.distillation_loss, "pytorch": usual_loss}
    if compiles:
        losses["torch.compile"] = torch.compile(usual_loss, dynamic=False)

    def with_backward(loss: Any) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(loss(student, teacher, beta=beta), student)

    return {name: with_backward(loss) for name, loss in losses.items()}


def linear_calls(tokens: int, features: int, classes: int) -> Calls:
    """Each gives the gradients of the student's hidden states and weight."""
    hidden, others = torch.randn(tokens, features).requires_grad_(), torch.randn(tokens, features)
    weight, theirs = (torch.randn(classes, features).mul_(3 / math.sqrt(features)) for _ in "st")
    learners = hidden, weight.requires_grad_()
    return {
        "softlane": lambda: torch.autograd.grad(
            st.linear_distillation_loss(hidden, weight, others, theirs), learners
        ),
        "pytorch": lambda: torch.autograd.grad(
            usual_loss(hidden @ weight.T, others @ theirs.T, 0), learners
        ),
    }


def weigh(*sizes: int) -> int:
    """Returns `added_bytes` for the linear form, or with two sizes for Jensen-Shannon on logits."""
    calls_for: Any = linear_calls if len(sizes) == 3 else lambda r, c: loss_calls(r, c, 0.5)
    return added_bytes(calls_for, "softlane", *sizes)


def main() -> None:
    """Prints a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logits", type=int, nargs=2, default=[512, 151936], metavar="N")
    parser.add_argument("--head", type=int, nargs=3, default=[2048, 576, 49152], metavar="N")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--no-memory", action="store_true")
    flags = parser.parse_args()
    torch.manual_seed(0)
    rows, classes = flags.logits
    for name, beta in (("KL", 0), ("Jensen-Shannon", 0.5)):
        calls = loss_calls(rows, classes, beta, not flags.no_compile)
        compare(f"{name} {flags.logits}", calls, flags.rounds)
    products = bare_products(flags.head[0], flags.head[1], flags.head[2], models=2)
    compare(f"linear KL {flags.head}", linear_calls(*flags.head), flags.rounds, products=products)
    longer = [10 * flags.head[0], *flags.head[1:]]
    for sizes in [] if flags.no_memory else [flags.logits, flags.head, longer]:
        megabytes = in_new_process(weigh, *sizes) / 1e6
        print(f"Memory beyond inputs and gradients, {sizes}: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
