"""The heads among the array functions, against PyTorch's unfused steps in float64."""

import numpy as np
import pytest

import softlane as sl

LABELS = np.array([[1, -100, 4], [0, 8, 8]])
WEIGHTS = np.array([[1, 2, 0], [0.5, 1, 1]])
OPTIONS = {"softcap": 3.0, "temperature": 0.5, "reduction": "sum"}


def layer(seed, features=4):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape) for shape in ((2, 3, features), (9, features), (9,))]


def unfused(torch, name, arrays):
    """Returns the results, and the gradients of twice the sum of those that have any."""
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    log_p = (6 * (torch.nn.functional.linear(*leaves) / 3).tanh()).log_softmax(-1)
    counts, labels = torch.tensor(LABELS >= 0), torch.tensor(LABELS).clamp(min=0)
    logprob = log_p.gather(-1, labels[..., None])[..., 0] * counts
    log_t = (2 * torch.nn.functional.linear(*map(torch.tensor, layer(1, 7)))).log_softmax(-1)
    results = {
        "loss": [-(logprob * torch.tensor(WEIGHTS)).sum()],
        "distillation": [((log_t.exp() * (log_t - log_p)).sum(-1) * torch.tensor(WEIGHTS)).sum()],
        "scores": [logprob, -(log_p.exp() * log_p).sum(-1) * counts],
    }[name]
    gradients = torch.autograd.grad(2 * sum(y.sum() for y in results), leaves)
    return [y.detach().numpy() for y in (*results, *gradients)]


def fused(name, arrays, convert, suffix="", **options):
    x, weight, options["linear_bias"] = arrays
    if name == "scores":
        options |= {"linear_weight": weight, "softcap": 3.0, "temperature": 0.5}
        return sl.token_logprobs(x, convert(LABELS), **options)[:2]
    options |= OPTIONS | {"sample_weight": convert(WEIGHTS)}
    if name == "loss":
        found = getattr(sl, f"linear_cross_entropy{suffix}")(x, weight, convert(LABELS), **options)
    else:
        *teacher, options["teacher_bias"] = map(convert, layer(1, 7))
        found = getattr(sl, f"linear_distillation_loss{suffix}")(x, weight, *teacher, **options)
    return found if suffix else [found]


def assert_all_close(found, expected):
    for own, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, exact, rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.parametrize("name", ["loss", "distillation", "scores"])
def test_on_arrays(torch, name):
    expected = unfused(torch, name, layer(0))
    assert_all_close(fused(name, layer(0), np.asarray), expected[:-3])
    if name != "scores":
        found = fused(name, layer(0), np.asarray, "_with_grad", grad_output=2, memory_budget=1)
        assert_all_close(found, expected)


@pytest.mark.parametrize("budget", [1, None])
@pytest.mark.parametrize("name", ["loss", "distillation", "scores"])
def test_on_tensors_through_a_graph_that_is_retained(torch, name, budget):
    leaves = [sl.tensor(x, requires_grad=True) for x in layer(0)]
    results = fused(name, leaves, sl.tensor, memory_budget=budget)
    total = sum(y.sum() for y in results)
    sl.autograd.grad(total * 5, leaves[:1], retain_graph=True)
    (total * 2).backward()
    found = [y.detach().numpy() for y in (*results, *(x.grad for x in leaves))]
    assert_all_close(found, unfused(torch, name, layer(0)))


def test_results_have_the_kind_and_the_dtypes_of_their_inputs(torch):
    x, weight = torch.ones(3, 2).bfloat16(), torch.ones(4, 2).bfloat16()
    loss, *gradients = sl.linear_cross_entropy_with_grad(x, weight, [0, 1, 2], num_classes=3)
    assert (loss.dtype, loss.item()) == (torch.float32, pytest.approx(np.log(3)))
    assert [getattr(g, "dtype", None) for g in gradients] == [x.dtype, x.dtype, None]


def test_autocast_rounds_the_operands_of_tensors():
    x, weight = sl.tensor([[1 + 2**-10]]), sl.tensor([[512.0], [0]])
    with sl.autocast("cpu", sl.bfloat16):
        assert sl.linear_cross_entropy(x, weight, [1]).item() == 512
    assert sl.linear_cross_entropy(x, weight, [1]).item() == 512.5


def test_bad_arguments_are_named():
    x, weight, bias = layer(0)
    with pytest.raises(IndexError, match=r"target\[1, 1\] is 8, but there are 8 classes"):
        sl.linear_cross_entropy(x, weight[:8], LABELS)
    with pytest.raises(TypeError, match="linear_bias has dtype float32, but must have the input's"):
        sl.linear_cross_entropy(x, weight, LABELS, linear_bias=bias.astype(np.float32))
    with pytest.raises(ValueError, match="linear_bias is given, but linear_weight is not"):
        sl.token_logprobs(x, LABELS, linear_bias=bias)
    with pytest.raises(TypeError, match=r"memory_budget is 1\.5, but must be an integer"):
        sl.linear_distillation_loss(x, weight, x, weight, memory_budget=1.5)
