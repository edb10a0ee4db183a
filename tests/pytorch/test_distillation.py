"""distillation_loss, its linear form, and gather_logprobs, against float64 in PyTorch."""

import math

import numpy as np
import pytest

import softlane as sl

ROWS, FEATURES, CLASSES = 11, 8, 150
BUDGET = 3 * 8 * CLASSES


def layer_of(torch, features=FEATURES):
    return [torch.randn(ROWS, features), torch.randn(CLASSES, features), torch.randn(CLASSES)]


def moved(value, place):
    return value.to(place) if hasattr(value, "to") else value


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("beta", [0, 1])
def test_each_pair_of_options(st, torch, reference, place, reduction, beta):
    linear = torch.nn.functional.linear
    student, teacher = layer_of(torch), layer_of(torch, 5)
    hidden, weight, bias = (x.to(place) for x in teacher)
    for names in reference.pairs(list(reference.DISTILLATION_OPTIONS)):
        options = {"beta": beta, "reduction": reduction} | reference.distillation_options(
            names, ROWS
        )
        own = {name: moved(value, place) for name, value in options.items()}
        for inputs, found, expected in [
            (
                [linear(*student)],
                lambda x: st.distillation_loss(
                    x.to(place), linear(*teacher).to(place), **own
                ).cpu(),
                lambda x: reference.distillation(x, linear(*teacher), **options),
            ),
            (
                student,
                lambda x, w, b: st.linear_distillation_loss(
                    x.to(place),
                    w.to(place),
                    hidden,
                    weight,
                    linear_bias=b.to(place),
                    teacher_bias=bias,
                    memory_budget=BUDGET,
                    **own,
                ).cpu(),
                lambda *layer: reference.distillation(linear(*layer), linear(*teacher), **options),
            ),
        ]:
            exact = reference.outcome(expected, inputs, wide=True)
            reference.assert_same(reference.outcome(found, inputs), exact, 4e-6, options)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("lead", [8, 14, 20])
def test_a_confident_students_gradient_does_not_cancel(st, torch, reference, place, beta, lead):
    student, teacher = torch.randn(ROWS, CLASSES), torch.randn(ROWS, CLASSES)
    student[:, 7] += lead
    teacher[::2, 7] += lead + 4
    options = {"beta": beta, "reduction": "sum"}
    _, exact = reference.outcome(
        lambda x: reference.distillation(x, teacher, **options), [student], wide=True
    )
    _, found = reference.outcome(
        lambda x: st.distillation_loss(x.to(place), teacher.to(place), **options).cpu(), [student]
    )
    torch.testing.assert_close(found[:, 7].double(), exact[:, 7], rtol=4e-6, atol=0)


def test_each_side_has_a_scale_before_its_cap(st, torch, reference):
    (x, w, _), (hidden, weight, _) = layer_of(torch), layer_of(torch)
    caps = {"softcap": 2.0, "teacher_softcap": 5.0}
    found = st.linear_distillation_loss(x, w, hidden, weight, scale=0.3, teacher_scale=2, **caps)
    expected = reference.distillation((0.3 * x @ w.T).double(), 2 * hidden @ weight.T, **caps)
    reference.assert_same([found], [expected], 4e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gather_logprobs(st, torch, reference, place, dtype):
    linear, index = torch.nn.functional.linear, reference.index_for(ROWS, CLASSES)
    layer = [x.to(getattr(torch, dtype)) for x in layer_of(torch)]
    for names in reference.pairs(["softcap", "temperature"]):
        options = reference.options_for(names, CLASSES, layer[0])

        def found(x, w=None, b=None):
            own = {"linear_weight": moved(w, place), "linear_bias": moved(b, place), **options}
            return st.gather_logprobs(
                x.to(place), index.to(place), memory_budget=BUDGET, **own
            ).cpu()

        def expected(*given):
            return reference.gather_logprobs(
                linear(*given) if given[1:] else given[0], index, **options
            )

        for inputs in ([linear(*layer)], layer):
            exact = reference.outcome(expected, inputs, wide=True)
            margin = 4e-6 if dtype == "float32" else 2e-2
            reference.assert_same(reference.outcome(found, inputs), exact, margin, options)


def functions_of(st, torch, reference):
    hidden, weight, _ = (x.double() for x in layer_of(torch))
    teacher, index = hidden @ weight.T, reference.index_for(ROWS, CLASSES)
    return [
        (
            lambda x: st.distillation_loss(x @ weight.T, teacher, beta=0.4),
            lambda x: reference.distillation(x @ weight.T, teacher, beta=0.4),
        ),
        (
            lambda x: st.linear_distillation_loss(x, weight, hidden, weight, beta=1.0),
            lambda x: reference.distillation(x @ weight.T, teacher, beta=1),
        ),
        (
            lambda x: st.gather_logprobs(x, index, linear_weight=weight).sum(),
            lambda x: reference.gather_logprobs(x @ weight.T, index).sum(),
        ),
    ]


@pytest.mark.parametrize("route", ["compile", "second derivative", "torch.func"])
def test_other_routes(st, torch, reference, route):
    def gradient(function):
        x = torch.linspace(-1, 1, ROWS * FEATURES).double().view(ROWS, -1).requires_grad_()
        if route == "torch.func":
            return torch.func.grad(function)(x)
        if route == "compile":
            function = torch.compile(function, fullgraph=True, backend="aot_eager")
            return torch.autograd.grad(function(x), x)
        (first,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    for own, expected in functions_of(st, torch, reference):
        torch.testing.assert_close(gradient(own), gradient(expected))


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_special_values(beta):
    never, lowest = -math.inf, float(np.finfo(np.float32).min)
    student = [
        [0, never, 0],
        [0, 0, 0],
        [0, never, 1],
        [0, lowest, 1],
        [0, math.nan, 0],
        [never] * 3,
    ]
    teacher = [[0, 0, 0], [0, never, 0], [0, never, 1], [0, never, 1], [0, 0, 0], [0, 0, 0]]
    loss, grad = sl.distillation_loss_with_grad(
        np.float32(student), np.float32(teacher), beta=beta, reduction="none"
    )
    jensen_shannon = (math.log(6 / 5) + 2 / 3 * math.log(4 / 5) + math.log(2) / 3) / 2
    apart = {0: [math.inf, math.log(1.5)], 1: [math.log(1.5), math.inf], 0.5: [jensen_shannon] * 2}
    np.testing.assert_allclose(loss, [*apart[beta], 0, 0, math.nan, math.nan], rtol=1e-6)
    assert not grad[2:4].any()
    assert np.isnan(grad[4:]).all()


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_tiny_divergence_keeps_its_digits_at_any_offset(torch, reference, beta):
    torch.manual_seed(0)
    student = 3 * torch.randn(4, 50000)
    teacher = student + 1.5e-4 * torch.randn_like(student) - 40
    found = sl.distillation_loss(student, teacher, beta=beta, reduction="none")
    exact = reference.distillation(student.double(), teacher, beta=beta, reduction="none")
    assert exact.max() < 2e-8
    torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=0)


def test_bad_arguments(st, torch):
    x, w, _ = layer_of(torch)
    index = torch.zeros(ROWS, 2, dtype=torch.int64)
    for call, error, message in [
        (lambda: st.distillation_loss(x, w), ValueError, r"teacher has shape \(150, 8\)"),
        (lambda: st.distillation_loss(x, None), TypeError, "teacher is a NoneType"),
        (lambda: st.distillation_loss(x, x.long()), TypeError, "teacher has dtype"),
        (lambda: st.distillation_loss(x, x.to("meta")), RuntimeError, "teacher is on meta"),
        (lambda: st.distillation_loss(x, x, beta=2), ValueError, "beta is 2"),
        (lambda: sl.distillation_loss(x, x, teacher_softcap=0), ValueError, "teacher_softcap is 0"),
        (
            lambda: sl.distillation_loss(x, x, sample_weight=w),
            ValueError,
            "sample_weight has shape",
        ),
        (lambda: sl.distillation_loss(x[:, :0], x[:, :0]), ValueError, "at least one class"),
        (
            lambda: st.linear_distillation_loss(x, w, x, w[1:]),
            ValueError,
            "teacher_weight has shape",
        ),
        (
            lambda: st.linear_distillation_loss(x, w, x[1:], w),
            ValueError,
            "teacher_input has shape",
        ),
        (lambda: st.linear_distillation_loss(x, w, x, w, reduction="max"), ValueError, "reduction"),
        (
            lambda: st.gather_logprobs(x, index + 8),
            IndexError,
            r"index\[0, 0\] is 8, but there are 8",
        ),
        (lambda: st.gather_logprobs(x, index - 2), IndexError, r"index\[0, 0\] is -2"),
        (lambda: st.gather_logprobs(x, index[1:]), ValueError, "index has shape"),
        (lambda: st.gather_logprobs(x, x), TypeError, "index has dtype"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("dtype", ["bool", "int64"])
def test_a_mask_serves_as_the_weights_of_every_loss(st, torch, reference, dtype):
    student, teacher = layer_of(torch)[:2], layer_of(torch, 5)[:2]
    s, t = (torch.nn.functional.linear(*layer) for layer in (student, teacher))
    labels, counts = torch.randint(CLASSES, (ROWS,)), torch.arange(ROWS) % 3 > 0
    mask = counts.to(getattr(torch, dtype))
    divergence = reference.distillation(s[counts].double(), t[counts]).item()
    loss = reference.loss(s[counts].double(), labels[counts]).item()
    found = st.linear_distillation_loss(*student, *teacher, sample_weight=mask)
    assert found.item() == pytest.approx(divergence)
    found = st.cross_entropy(s, labels, sample_weight=mask, num_classes=CLASSES)
    assert found.item() == pytest.approx(loss)
    for library, of in ((st, torch.clone), (sl, torch.clone), (sl, np.asarray), (sl, sl.tensor)):
        found = library.distillation_loss(of(s), of(t), sample_weight=of(mask))
        assert found.item() == pytest.approx(divergence)
        found = library.cross_entropy(of(s), of(labels), sample_weight=of(mask))
        assert found.item() == pytest.approx(loss)


def test_weights_that_would_get_no_gradient_are_refused(st, torch):
    x, weights = torch.randn(3, 4), torch.ones(3, requires_grad=True)
    own, own_weights = sl.tensor(x), sl.ones(3, requires_grad=True)
    for call in (
        lambda: st.distillation_loss(x, x, sample_weight=weights),
        lambda: st.linear_distillation_loss(x, x, x, x, sample_weight=weights),
        lambda: sl.distillation_loss(own, own, sample_weight=own_weights),
    ):
        with pytest.raises((ValueError, RuntimeError), match="weight requires a gradient"):
            call()
