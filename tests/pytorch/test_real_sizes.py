"""Options on inputs of 1 to 16 MiB, which take the plans that prefetch, stream and split rows."""

import math
import random

import pytest

pytestmark = pytest.mark.slow
DTYPES = ("float32", "float32", "bfloat16", "float16", "float64")


def drawn_logits(torch, draw, has_inner):
    """The classes are dim 1. They may lie side by side, apart, or farthest apart in memory."""
    dtype = getattr(torch, draw.choice(DTYPES))
    count = int(2 ** draw.uniform(20, 24)) // dtype.itemsize
    classes = min(draw.choice([5, 100, 1000, 32000, 50257, 262144]), count)
    inner = [draw.choice([2, 3, 40])] if has_inner and classes <= 1000 else []
    shape = [count // classes // math.prod(inner), classes, *inner]
    layout = draw.choice(["dense", "dense", "padded", "strided", "transposed"])
    shape[1] = {"padded": classes + 3, "strided": 2 * classes}.get(layout, classes)
    x = torch.randn(shape, dtype=dtype)
    return {
        "padded": lambda: x[:, 3:],
        "strided": lambda: x[:, ::2],
        "transposed": lambda: x.transpose(0, 1).contiguous().transpose(0, 1),
    }.get(layout, lambda: x)()


def drawn_call(st, torch, reference, draw, op, x):
    """Returns softlane's function of the logits, and the reference's."""
    classes, batch = x.shape[1], (len(x), *x.shape[2:])
    names = [name for name in reference.OPTIONS if draw.random() < 0.4]
    if op != "cross_entropy":
        names = [name for name in names if name in ("softcap", "temperature")]
    options = reference.options_for(names, classes, x)
    labels = reference.labels_for(batch, classes, options)
    labels.view(-1)[0] = classes - 1
    if op == "cross_entropy":
        options["reduction"] = "none" if x.dtype == torch.float16 else draw.choice(["none", "mean"])
        dtype = torch.float64 if draw.random() < 0.25 else None
        return (
            lambda x: st.cross_entropy(x, labels, dtype=dtype, **options),
            lambda x: reference.loss(x, labels, **options),
        )
    if op in ("softmax", "logsumexp"):
        scale = 0.7 if options else None
        return (
            lambda x: getattr(st, op)(x, 1, scale=scale),
            lambda x: getattr(torch, op)(x * (scale or 1), 1),
        )
    if op == "log_softmax":
        return lambda x: st.log_softmax(x, 1), lambda x: x.log_softmax(1)
    second = {
        "token_logprobs": lambda: labels,
        "gather_logprobs": lambda: torch.randint(-1, classes, (len(x), 4)),
        "distillation_loss": lambda: torch.randn_like(x),
    }[op]()
    options |= {"reduction": "none"} if op == "distillation_loss" else {}
    return (
        lambda x: getattr(st, op)(x, second, **options),
        lambda x: getattr(reference, op.removesuffix("_loss"))(x, second, **options),
    )


@pytest.mark.parametrize(
    ("op", "cases"),
    [
        ("cross_entropy", 24),
        *((op, 6) for op in ("softmax", "log_softmax", "logsumexp")),
        *((op, 6) for op in ("token_logprobs", "gather_logprobs", "distillation_loss")),
    ],
)
def test_drawn_calls_equal_float64(st, torch, reference, op, cases):
    draw = random.Random(op)
    for case in range(cases):
        x = drawn_logits(
            torch, draw, draw.random() < 0.4 and "probs" not in op and "loss" not in op
        )
        own, exact = drawn_call(st, torch, reference, draw, op, x)
        got, expected = reference.outcome(own, [x]), reference.outcome(exact, [x], wide=True)
        margin = torch.finfo(x.dtype).eps * (64 if x.itemsize > 2 else 4)
        reference.assert_same(got, expected, margin, (case, x.shape, x.stride(), x.dtype))


@pytest.mark.parametrize("option", [{"temperature": 0.5}, {"softcap": 30.0}])
def test_a_gradient_with_an_option_on_a_real_vocabulary(st, torch, reference, option):
    x, labels = torch.randn(16, 50257), torch.randint(50257, (16,))
    got = reference.outcome(lambda x: st.cross_entropy(x, labels, **option), [x])
    expected = reference.outcome(lambda x: reference.loss(x, labels, **option), [x], wide=True)
    reference.assert_same(got, expected, 1e-6)


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize(
    ("isa", "shape", "dtype"), [("", (4000, 100, 2), "float32"), ("portable", (64, 32000), "half")]
)
def test_pytorchs_loss_on_logits_that_pass_through_buffers(run_python, isa, shape, dtype):
    code = f"""
        import torch, softlane.torch
        x = torch.randn({shape}).to(torch.{dtype}).requires_grad_()
        labels = torch.randint(100, x[:, 0].shape)
        def gradient(logits):
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
            return torch.autograd.grad(loss, x, torch.ones_like(loss))
        expected = gradient(x.double())
        with softlane.torch.enable():
            torch.testing.assert_close(gradient(x), expected)"""
    run_python(code, SOFTLANE_ISA=isa)
