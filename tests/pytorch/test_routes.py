"""Every way to differentiate a call gives what PyTorch's eager route gives."""

import contextlib
import importlib
import random
import threading

import pytest

ROUTES = ["eager", "create_graph", "checkpoint", "hooks", "vmap", "compile"]


def value_and_gradient(torch, route, function, x):
    """`function` returns a scalar."""
    x = x.detach().clone().requires_grad_()
    if route == "vmap":
        gradient, value = torch.vmap(torch.func.grad_and_value(function))(x.detach()[None])
        return value[0], gradient[0]
    if route == "checkpoint":
        value = torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)
    elif route == "compile":
        torch.compiler.reset()
        value = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    else:
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
        with hooks if route == "hooks" else contextlib.nullcontext():
            value = function(x)
    return value, torch.autograd.grad(value, x, create_graph=route == "create_graph")[0]


def draw_loss(torch, draw):
    """Returns logits and the other arguments of a loss, for which PyTorch's results are finite."""
    rows, classes = draw.randint(2, 6), draw.choice([3, 17, 200])
    x = 3 * torch.randn(rows, classes)
    options = {"reduction": draw.choice(["mean", "sum", "none"])}
    kind = draw.choice([torch.int64, torch.uint8, torch.float32])
    if kind == torch.float32:
        target = torch.rand(rows, classes)
    else:
        # Class 156 is -100 as a byte.
        target = torch.tensor([draw.choice([1, 2, min(156, classes - 1)]) for _ in range(rows)])
        if kind == torch.int64 and draw.random() < 0.5:
            target[1] = -100
        target = target.to(kind)
    if draw.random() < 0.5:
        options["weight"] = torch.rand(classes) + 0.5
    # PyTorch's own smoothing does not work with bytes.
    if kind != torch.uint8 and draw.random() < 0.5:
        options["label_smoothing"] = 0.1
    elif kind != torch.float32:
        # No label is 0.
        x[:, 0] = draw.choice([-torch.inf, -1e30, 0])
        if "weight" in options and draw.random() < 0.5:
            options["weight"][0] = torch.inf
    return x, target, options


@pytest.mark.parametrize("route", ROUTES)
def test_a_loss_is_pytorchs_on_every_route(torch, st, front, place, route):
    draw = random.Random(ROUTES.index(route))
    cases = [draw_loss(torch, draw) for _ in range(4 if route == "compile" else 60)]

    def run(module, way, dtype, x, target, options):
        target = target.to(place, dtype if target.is_floating_point() else None)
        options = {k: v.to(place, dtype) if k == "weight" else v for k, v in options.items()}
        # Under a transform, PyTorch's own loss takes neither bytes nor an infinite weight.
        if way in ("vmap", "compile") and module is not st:
            target = target.long() if target.dtype == torch.uint8 else target
            options = {k: v.clamp(max=9) if k == "weight" else v for k, v in options.items()}

        def function(x):
            return module.cross_entropy(x * 1, target, **options).log1p().sum()

        return value_and_gradient(torch, way, function, x.to(place, dtype))

    found = [run(front, route, torch.float32, *case) for case in cases]
    st.disable()
    for case, results in zip(cases, found, strict=True):
        expected = run(torch.nn.functional, "eager", torch.float64, *case)
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def with_options(torch, st):
    """Pairs of a call with softlane's options, and the same in PyTorch's operations."""
    loss, labels = torch.nn.functional.cross_entropy, torch.tensor([1, -100, 4])
    mask, bias, weight = torch.arange(5) != 3, torch.randn(5), torch.randn(7, 5)
    by_row = torch.tensor([0.5, 1, 2])

    def capped(x):
        return 2 * (x / 2).tanh() / 0.7

    def scores(z):
        log_p = z.log_softmax(1)
        return (log_p[[0, 2], [1, 4]] - (log_p.exp() * log_p).sum(1)[[0, 2]]).sum()

    def weighted(x):
        rows = loss(capped(x), labels, reduction="none") + 0.1 * capped(x).logsumexp(1) ** 2
        return (rows * by_row)[[0, 2]].sum() / 2.5

    options = {"softcap": 2.0, "temperature": 0.7}
    return {
        "softmax": (
            lambda x: st.softmax(x, 1, scale=0.5, mask=mask, causal=True)[:, 0].square().sum(),
            lambda x: (
                (x / 2)
                .where(mask & torch.ones(3, 5, dtype=torch.bool).tril(), -torch.inf)
                .softmax(1)[:, 0]
                .square()
                .sum()
            ),
        ),
        "logsumexp": (
            lambda x: st.logsumexp(x, 0, scale=-2.0, bias=bias * x[0]).square().sum(),
            lambda x: (bias * x[0] - 2 * x).logsumexp(0).square().sum(),
        ),
        "cross_entropy": (
            lambda x: st.cross_entropy(
                x.T, labels, z_loss=0.1, sample_weight=by_row, dim=0, **options
            ),
            weighted,
        ),
        "token_logprobs": (
            lambda x: sum(st.token_logprobs(x, labels, **options)[:2]).sum(),
            lambda x: scores(capped(x)),
        ),
        "head": (
            lambda x: st.linear_cross_entropy(x, weight, labels, memory_budget=1, **options),
            lambda x: loss(capped(x @ weight.T), labels),
        ),
        "head's token_logprobs": (
            lambda x: sum(st.token_logprobs(x, labels, linear_weight=weight, **options)[:2]).sum(),
            lambda x: scores(capped(x @ weight.T)),
        ),
    }


OPERATORS = {
    "softmax": "scaled_softmax",
    "logsumexp": "scaled_logsumexp",
    "cross_entropy": "loss",
    "token_logprobs": "token_logprobs",
    "head": "linear_loss",
    "head's token_logprobs": "linear_scores",
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("route", ROUTES)
def test_the_options_hold_on_every_route(torch, st, route, name):
    (ours, theirs), x = with_options(torch, st)[name], torch.randn(3, 5)
    expected = value_and_gradient(torch, "eager", theirs, x)
    torch.testing.assert_close(value_and_gradient(torch, route, ours, x), expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_options_have_pytorchs_second_derivatives(torch, st, name):
    x = torch.randn(3, 5)
    found = [torch.autograd.functional.hessian(f, x) for f in with_options(torch, st)[name]]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_options_stay_softlanes_operators_under_compile(torch, st, name):
    aot_autograd = importlib.import_module("torch._dynamo.backends.common").aot_autograd
    graphs = []

    def keep(graph, _inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return graph

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=keep, bw_compiler=keep)
    function = torch.compile(with_options(torch, st)[name][0], backend=backend, fullgraph=True)
    function(torch.randn(3, 5, requires_grad=True)).backward()
    assert f"softlane.{OPERATORS[name]}.default" in graphs[0]
    assert not any("aten" in op and "softmax" in op for graph in graphs for op in graph)


@pytest.mark.parametrize("route", ["eager", "checkpoint"])
def test_the_logits_may_change_after_the_loss_under_enable(torch, st, route):
    def function(x):
        z = x * 1
        hard = torch.nn.functional.cross_entropy(z, torch.tensor([0]))
        z /= 2
        return hard + z.square().mean()

    with st.enable():
        _, gradient = value_and_gradient(torch, route, function, torch.tensor([[1.0, 2, 4]]))
    assert gradient[0].tolist() == pytest.approx([-0.791, 0.448, 1.510], abs=1e-3)


def test_a_byte_label_is_never_taken_for_the_ignored_one(torch, front, place):
    labels = torch.tensor([1, 156], dtype=torch.uint8, device=place)
    x = torch.zeros(2, 256, device=place)
    _, gradient = value_and_gradient(
        torch, "create_graph", lambda x: front.cross_entropy(x, labels), x
    )
    assert gradient[[0, 1], [1, 156]].tolist() == pytest.approx([-255 / 512] * 2)


def test_an_infinite_weight_of_an_absent_class_does_no_harm(torch, front, place):
    labels = torch.tensor([0, 1], device=place)
    weight, x = (
        1 / labels.bincount(minlength=3),
        torch.zeros(2, 3, device=place, requires_grad=True),
    )
    (gradient,) = torch.autograd.grad(front.cross_entropy(x, labels, weight), x, create_graph=True)
    assert gradient[0].tolist() == pytest.approx([-1 / 3, 1 / 6, 1 / 6])
    assert torch.autograd.grad(gradient.square().sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_head_skips_an_ignored_nan_when_its_gradient_has_a_graph(torch, st, is_checkpointed):
    hidden, labels = torch.randn(3, 4), torch.tensor([2, -100, 0])
    weight = torch.randn(5, 4, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(hidden @ weight.T, labels)
    hidden = hidden.index_fill(0, torch.tensor([1]), torch.nan)
    arguments = st.linear_cross_entropy, hidden, weight, labels
    loss = (
        torch.utils.checkpoint.checkpoint(*arguments, use_reentrant=False)
        if is_checkpointed
        else arguments[0](*arguments[1:])
    )
    found = torch.autograd.grad(loss, weight, create_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(expected, weight))


def test_a_checkpoint_may_be_counted_and_then_run_again_uncounted(torch, front, place):
    counter = importlib.import_module("torch.utils.flop_counter").FlopCounterMode(display=False)
    x = torch.zeros(1, 4, device=place, requires_grad=True)
    arguments = front.cross_entropy, x, torch.tensor([0], device=place)
    with counter:
        loss = torch.utils.checkpoint.checkpoint(*arguments, use_reentrant=False)
    assert torch.autograd.grad(loss, x)[0].tolist() == [[-0.75, 0.25, 0.25, 0.25]]


def test_a_smoothed_target_may_come_from_inference_mode(torch, st):
    with torch.inference_mode():
        target = torch.tensor([[1.0, 0]])
    x = torch.zeros(1, 2, requires_grad=True)
    with st.enable():
        torch.nn.functional.cross_entropy(x, target, label_smoothing=0.5).backward()
    assert x.grad.tolist() == [[-0.25, 0.25]]


@pytest.mark.parametrize("size", [6, 60000])
def test_gradients_have_pytorchs_strides_under_enable(torch, st, size):
    x, labels = torch.randn(4, size, 5, requires_grad=True), torch.randint(5, (4, size))

    def strides():
        z = x.transpose(1, 2)
        results = torch.nn.functional.cross_entropy(z, labels), z.softmax(1), z.logsumexp(1)
        return [(y.stride(), torch.autograd.grad(y.sum(), z)[0].stride()) for y in results]

    expected = strides()
    with st.enable():
        assert strides() == expected


def is_enabled(torch):
    return bool(torch.tensor([30.0, 0]).log_softmax(0)[0] < 0)


def test_blocks_may_end_in_any_order_and_in_any_thread(torch, st):
    first, second = st.enable(), st.enable()
    first.__exit__(None, None, None)
    assert is_enabled(torch)
    second.__exit__(None, None, None)
    assert not is_enabled(torch)

    def come_and_go():
        for _ in range(50):
            with st.enable():
                pass

    threads = [threading.Thread(target=come_and_go) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert not is_enabled(torch)


def test_enable_takes_logsumexp(torch, st):
    x = torch.tensor([0.0, -30], requires_grad=True)
    with st.enable():
        result = x.logsumexp(0)
        others = torch.arange(2).logsumexp(0), torch.zeros(0).logsumexp(0)
    assert result.item() == pytest.approx(9.357623e-14, rel=1e-6, abs=0)
    assert torch.autograd.grad(result, x)[0].tolist() == pytest.approx([1, 9.357623e-14], 1e-6, 0)
    assert [y.item() for y in others] == pytest.approx([1.3132617, -torch.inf])


@pytest.mark.parametrize("route", ROUTES)
def test_an_impossible_state_that_nothing_uses_gets_no_gradient(torch, st, route):
    x = torch.tensor([[-torch.inf, -torch.inf], [0, 0]])
    _, gradient = value_and_gradient(torch, route, lambda x: st.logsumexp(st.logsumexp(x, 1), 0), x)
    assert gradient.tolist() == [[0, 0], [0.5, 0.5]]
