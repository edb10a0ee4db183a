"""The fused head on one process."""

import copy
import itertools

import pytest

TOKENS, FEATURES, CLASSES = (3, 11), 16, 75
# Room for a few tokens' logits.
BUDGET = 7 * 4 * CLASSES


def layer(torch, dtype, place="cpu", has_bias=True):
    shapes = (*TOKENS, FEATURES), (CLASSES, FEATURES), (CLASSES,)
    hidden, weight, bias = (torch.randn(shape).to(place, dtype) for shape in shapes)
    return [hidden, weight / 2, bias if has_bias else None]


def both_outcomes(st, torch, reference, inputs, labels, options, budget=BUDGET):
    def fused(hidden, weight, bias):
        own = {"linear_bias": bias, "memory_budget": budget}
        return st.linear_cross_entropy(hidden, weight, labels, **own, **options)

    def unfused(*inputs):
        return reference.loss(torch.nn.functional.linear(*inputs).movedim(-1, 1), labels, **options)

    return reference.outcome(fused, inputs), reference.outcome(unfused, inputs, wide=True)


def margin_for(torch, dtype, place):
    """On a GPU, half-precision logits and their gradients are rounded before the products."""
    eps = torch.finfo(dtype).eps
    return eps * (30 if dtype.itemsize > 2 else 8 if place == "cuda" else 1)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
def test_each_pair_of_options(st, torch, reference, place, dtype):
    dtype = getattr(torch, dtype)
    names = [*reference.OPTIONS, "bias", "all_count"]
    budgets = itertools.cycle([BUDGET, None])
    for own, reduction in itertools.product(reference.pairs(names), ["none", "sum", "mean"]):
        inputs = layer(torch, dtype, place, "bias" in own)
        options = reference.options_for(own, CLASSES, inputs[0]) | {"reduction": reduction}
        labels = reference.labels_for(TOKENS, CLASSES, options).to(place)
        labels = labels.clamp(min=4) if "all_count" in own else labels
        got, expected = both_outcomes(st, torch, reference, inputs, labels, options, next(budgets))
        assert [y.dtype for y in got[:3]] == [
            torch.promote_types(dtype, torch.float32),
            dtype,
            dtype,
        ]
        reference.assert_same(got, expected, margin_for(torch, dtype, place), (own, reduction))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_token_logprobs_from_hidden_states(st, torch, reference, place, dtype):
    dtype = getattr(torch, dtype)
    for own in reference.pairs(reference.TOKEN_OPTIONS):
        inputs = layer(torch, dtype, place)
        options = reference.options_for(own, CLASSES, inputs[0])
        labels = reference.labels_for(TOKENS, CLASSES, options).to(place)
        labels[0] = torch.nn.functional.linear(*inputs).argmax(-1)[0]

        def fused(hidden, weight, bias):
            head = {"linear_weight": weight, "linear_bias": bias, "memory_budget": BUDGET}
            return st.token_logprobs(hidden, labels, **head, **options)

        def unfused(*inputs):
            return reference.token_logprobs(torch.nn.functional.linear(*inputs), labels, **options)

        got, expected = reference.outcome(fused, inputs), reference.outcome(unfused, inputs, True)
        reference.assert_same(got, expected, margin_for(torch, dtype, place), own)


@pytest.fixture
def host_products(st, torch, monkeypatch):
    """Has the CPU use PyTorch's products, as one with a matrix unit does. Returns their sizes."""
    module, sizes = st.head._products, []
    monkeypatch.setattr(module, "CPU_DTYPES", (torch.float16, torch.bfloat16, torch.float32))
    for name in ("mm", "addmm"):

        def product(*operands, original=getattr(torch, name), **options):
            sizes.append(operands[-2].numel() * operands[-1].shape[1])
            return original(*operands, **options)

        monkeypatch.setattr(torch, name, product)
    return sizes


@pytest.mark.parametrize(
    ("reduction", "learners", "budget", "products"),
    [
        ("mean", (0, 1), BUDGET, 3),
        ("sum", (0,), BUDGET, 2),
        ("mean", (1,), BUDGET, 2),
        ("mean", (), BUDGET, 1),
        ("none", (0, 1), BUDGET, 4),
        ("none", (0, 1), None, 3),
        ("mean", (0, 1), None, 3),
    ],
)
def test_only_what_counts_is_multiplied(
    st, torch, host_products, reduction, learners, budget, products
):
    inputs = layer(torch, torch.float32, has_bias=False)[:2]
    for i in learners:
        inputs[i].requires_grad_()
    labels = torch.randint(CLASSES, TOKENS)
    labels[1] = -100
    loss = st.linear_cross_entropy(*inputs, labels, reduction=reduction, memory_budget=budget)
    if learners:
        loss.sum().backward()
    assert sum(host_products) == products * 22 * FEATURES * CLASSES


@pytest.mark.parametrize("budget", [BUDGET, None])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_pytorchs_products_serve_a_cpu_with_a_matrix_unit(
    st, torch, reference, host_products, dtype, budget
):
    dtype = getattr(torch, dtype)
    for reduction in ("mean", "none"):
        labels, options = reference.labels_for(TOKENS, CLASSES, {}), {"reduction": reduction}
        got, expected = both_outcomes(
            st, torch, reference, layer(torch, dtype), labels, options, budget
        )
        reference.assert_same(got, expected, margin_for(torch, dtype, "cuda"))
    assert host_products


@pytest.mark.usefixtures("torch")
def test_a_bad_choice_of_products_is_named(run_python):
    code = """
        try:
            import softlane.torch
        except ValueError as error:
            print(error)
    """
    assert "is 'mkl', but must be own or host" in run_python(code, SOFTLANE_PRODUCTS="mkl")


@pytest.mark.slow
@pytest.mark.parametrize("budget", [8 << 20, None])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "autocast"])
def test_the_contracts_bounds_hold_at_a_real_size(st, torch, reference, dtype, budget):
    own = getattr(torch, dtype, None) if dtype != "autocast" else torch.float32
    rounded = torch.bfloat16 if dtype == "autocast" else own
    inputs = [torch.randn(150, 576).to(own), (torch.randn(32003, 576) / 8).to(own)]
    labels = reference.labels_for((150,), 32003, {})
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        got = reference.outcome(
            lambda *x: st.linear_cross_entropy(*x, labels, memory_budget=budget), inputs
        )
    expected = reference.outcome(
        lambda x, weight: reference.loss(x @ weight.T, labels),
        [x.to(rounded) for x in inputs],
        wide=True,
    )
    bounds = 1e-5, *[1e-5 if dtype == "float32" else 4e-3] * 2
    for found, exact, bound in zip(got, expected, bounds, strict=True):
        assert (found - exact).norm() <= bound * exact.norm()


@pytest.mark.parametrize("products", ["own", "host"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_does_not_underflow(st, torch, reference, place, reduction, products, request):
    """Most of the logits' gradients are near 1e-7 before the norm, and 1e-9 after it."""
    if products == "host":
        request.getfixturevalue("host_products")
    hidden = (torch.randn(200, 8, device=place) / 4 + 1).requires_grad_()
    head = st.LinearCrossEntropyLoss(8, 500, bias=True, reduction=reduction, device=place)
    with torch.no_grad():
        head.linear.weight /= 4
        head.linear.bias[:2] = 15
    labels = torch.randint(2, (200,), device=place)
    exact = [x.half().double().detach().requires_grad_() for x in (hidden, *head.parameters())]
    reference.loss(torch.nn.functional.linear(*exact), labels).backward()

    optimizer = torch.optim.SGD(head.parameters())
    scaler = torch.amp.GradScaler(place)
    with torch.autocast(place, torch.float16):
        loss = head(hidden, labels).mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert loss.dtype == torch.float32
    for got, expected in zip(head.parameters(), exact[1:], strict=True):
        torch.testing.assert_close(got.grad[2:].double(), expected.grad[2:], rtol=5e-3, atol=0)


def test_a_mean_over_nothing_has_no_gradient(st, torch, place):
    hidden, weight, _ = layer(torch, torch.float32, place)
    labels = torch.full(TOKENS, -100, device=place)
    for rows, options in (
        (labels, {}),
        (labels[:0], {}),
        (labels + 100, {"weight": torch.zeros(CLASSES, device=place)}),
    ):
        leaves = hidden[: len(rows)].requires_grad_(), weight.requires_grad_()
        loss = st.linear_cross_entropy(*leaves, rows, **options)
        assert loss.isnan()
        assert not any(grad.any() for grad in torch.autograd.grad(loss, leaves))


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
@pytest.mark.parametrize("distills", [False, True])
def test_an_infinite_factor_leaves_ignored_tokens_no_gradient(
    st, torch, place, reduction, distills
):
    """Trainer divides by the number of labels, and truncation can leave a batch with none."""
    leaves = [x.requires_grad_() for x in layer(torch, torch.float32, place)]
    labels, options = torch.full(TOKENS, -100, device=place), {"reduction": reduction}

    def gradients():
        hidden, weight, options["linear_bias"] = leaves
        if distills:
            loss = st.linear_distillation_loss(
                hidden, weight, -hidden, weight, sample_weight=(labels >= 0).float(), **options
            )
        else:
            loss = st.linear_cross_entropy(hidden, weight, labels, **options)
        return torch.autograd.grad(loss.sum() / 0, leaves)

    assert not any(gradient.any() for gradient in gradients())
    labels[0] = 1
    assert not gradients()[0][1:].any()


@pytest.mark.parametrize("budget", [1, None])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_way_into_autograd(st, torch, reduction, budget):
    labels = torch.tensor([1, -100, 2])
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((3, 2), (5, 2), (5,))]

    def head(hidden, weight, bias):
        options = {"reduction": reduction, "z_loss": 0.1, "memory_budget": budget, "num_classes": 4}
        return st.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, **options)

    # gradcheck goes back through one graph many times.
    assert torch.autograd.gradcheck(head, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(head, inputs)
    expected = torch.autograd.grad(head(*inputs).sum(), inputs)
    assert not expected[1][4].any()
    torch.testing.assert_close(
        torch.func.grad(lambda *x: head(*x).sum(), (0, 1, 2))(*inputs), expected
    )
    for wrapped in (
        torch.compile(head, backend="aot_eager"),
        lambda *x: torch.utils.checkpoint.checkpoint(head, *x, use_reentrant=False),
    ):
        torch.testing.assert_close(torch.autograd.grad(wrapped(*inputs).sum(), inputs), expected)


def test_the_module_has_a_linear_layer(st, torch, reference):
    options = {"weight": torch.rand(9), "softcap": 3.0, "z_loss": 0.1, "temperature": 2.0}
    head = copy.deepcopy(st.LinearCrossEntropyLoss(4, 9, bias=True, **options)).double()
    assert list(head.state_dict()) == ["weight", "linear.weight", "linear.bias"]
    hidden, labels = torch.randn(6, 4).double(), torch.randint(9, (6,))
    torch.testing.assert_close(
        head(hidden, labels), reference.loss(head.linear(hidden), labels, **options)
    )
    assert head.to("meta")(hidden.to("meta"), labels.to("meta")).shape == ()


def test_bad_arguments_are_named(st, torch):
    hidden, weight, bias = layer(torch, torch.float32)
    labels = torch.zeros(TOKENS, dtype=torch.int64)
    bad = labels.index_put((torch.tensor(2), torch.tensor(7)), torch.tensor(CLASSES))
    for error, message, change in [
        (IndexError, r"target\[2, 7\] is 75, but there are 75 classes", {"target": bad}),
        (IndexError, r"target\[0, 0\] is -1, but", {"target": labels - 1}),
        (ValueError, r"target has shape \(3,\), but must be \(3, 11\)", {"target": labels[:, 0]}),
        (ValueError, r"shape \(16, 75\), but must be \(16, 16\)", {"linear_weight": weight.T}),
        (TypeError, "linear_weight has dtype float64", {"linear_weight": weight.double()}),
        (TypeError, "linear_weight is a NoneType", {"linear_weight": None}),
        (ValueError, r"linear_bias has shape \(74,\)", {"linear_bias": bias[1:]}),
        (ValueError, r"weight has shape \(74,\), but must be \(75,\)", {"weight": bias[1:]}),
        (RuntimeError, "target is on meta, but", {"target": labels.to("meta")}),
        (ValueError, "reduction is 'max'", {"reduction": "max"}),
        (ValueError, "label_smoothing is 2, but must be from 0 to 1", {"label_smoothing": 2}),
        (ValueError, "memory_budget is 0, but must be from 1", {"memory_budget": 0}),
        (ValueError, "num_classes is 76, but must be from 1 to the 75", {"num_classes": 76}),
        (TypeError, "group is a int", {"group": 2}),
    ]:
        with pytest.raises(error, match=message):
            st.linear_cross_entropy(
                **{"input": hidden, "linear_weight": weight, "target": labels} | change
            )


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_an_interrupt_or_a_lack_of_memory_leaves_the_head_usable(run_python):
    """Uninterrupted, the first call would take hours. The cap leaves no room for the second."""
    output = run_python("""
        import os, resource, signal
        import torch, softlane.torch as st
        hidden = torch.ones(1, 256).expand(10**7, 256)
        weight = torch.zeros(50000, 256, requires_grad=True)
        labels = torch.zeros(10**7, dtype=torch.int64)

        def size():
            return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

        def works():
            loss = st.linear_cross_entropy(hidden[:9], weight, labels[:9])
            return f"{loss:.3f}", torch.autograd.grad(loss, weight)[0][0, 0].round().item()

        works()
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sizes = []
        for _ in range(2):
            signal.setitimer(signal.ITIMER_REAL, 1)
            try:
                st.linear_cross_entropy(hidden, weight, labels)
            except KeyboardInterrupt:
                pass
            sizes.append(size())
        print(sizes[1] - sizes[0] < 100 << 20, weight.grad, *works())

        resource.setrlimit(resource.RLIMIT_AS, (size() + (1 << 30), -1))
        try:
            st.linear_cross_entropy(hidden[:10**5], weight, labels[:10**5], memory_budget=1 << 32)
        except MemoryError as error:
            print("memory" in str(error), *works())
    """)
    assert output.splitlines() == ["True None 10.820 -1.0", "True 10.820 -1.0"]


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_memory_is_flat_in_the_tokens(run_python):
    output = run_python(
        """
        import resource, torch, softlane.torch as st
        weight = torch.randn(20000, 32).bfloat16().requires_grad_()
        for tokens in (2000, 20000):
            hidden = torch.randn(tokens, 32).bfloat16().requires_grad_()
            labels = torch.zeros(tokens).long()
            st.linear_cross_entropy(hidden, weight, labels, memory_budget=64 << 20).backward()
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    """,
        SOFTLANE_CACHE_MB="0",
    )
    few, many = map(int, output.split())
    # The logits would have grown by 1,400 MiB. The hidden states and their gradients grow by 7.
    assert many - few < 30
