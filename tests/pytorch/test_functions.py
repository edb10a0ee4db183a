"""What PyTorch's users take for granted, through the functions and under enable()."""

import inspect
import io
import math
import pickle

import pytest

# PyTorch rounds this loss, of logits (30, 0) with label 0, to 0: it shows whose kernel has run.
CONFIDENT = math.log1p(math.exp(-30))


def loss_of(functions, x, labels):
    p = functions.softmax(x * 2, dim=1)
    return functions.cross_entropy(functions.log_softmax(x, dim=0) + p, labels, label_smoothing=0.1)


def inputs(torch, place, *shape):
    return torch.randn(shape, device=place), torch.randint(shape[-1], shape[:-1], device=place)


def test_the_signatures_are_pytorchs(torch, st):
    def parameters(function):
        return [
            (p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()
        ]

    for name in ("softmax", "log_softmax", "cross_entropy"):
        theirs = parameters(getattr(torch.nn.functional, name))
        assert parameters(getattr(st, name))[: len(theirs)] == theirs
    for name in ("Softmax", "LogSoftmax", "CrossEntropyLoss"):
        assert parameters(getattr(st, name)) == parameters(getattr(torch.nn, name))
        assert type(pickle.loads(pickle.dumps(getattr(st, name)()))) is getattr(st, name)
    with pytest.warns(UserWarning, match="Implicit dimension choice"):
        assert st.softmax(torch.zeros(2, 3, 4))[0, 0, 0] == 0.5


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_the_kernels_run_in_every_mode(torch, front, place, mode):
    x = torch.tensor([[30.0, 0]], device=place, requires_grad=True)
    with getattr(torch, mode)():
        loss = front.cross_entropy(x, torch.tensor([0], device=place))
        log_p = front.log_softmax(x, dim=1)
    assert [loss.item(), -log_p[0, 0].item()] == pytest.approx([CONFIDENT] * 2, 1e-6, 0)
    assert loss.requires_grad == log_p.requires_grad == (mode == "enable_grad")
    if loss.requires_grad:
        loss.backward(retain_graph=True)
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        assert [x.grad[0, 0].item(), grad[0, 0].item()] == pytest.approx([-CONFIDENT] * 2, 1e-6, 0)


def test_the_transforms_agree_with_pytorch(torch, st, front, place):
    x, labels = inputs(torch, place, 3, 4, 5)
    weights, func = torch.rand(3, 5, device=place), torch.func

    def results(functions):
        def loss(x):
            return loss_of(functions, x, labels[0])

        def weighted(x, target, weight):
            return functions.cross_entropy(x, target, weight, ignore_index=2)

        total = functions.logsumexp if functions is st else torch.logsumexp
        return [
            func.vmap(func.grad(lambda x, y: loss_of(functions, x, y)))(x, labels),
            func.jvp(loss, (x[0],), (x[1],)),
            func.hessian(loss)(x[0]),
            func.jacrev(lambda x: total(x, (0, 1)) * total(x, 1, True))(x[0]),
            func.vmap(weighted, (1, 1, None))(x, labels, weights[0]),
            func.vmap(weighted, (None, None, 0))(x[0], labels[0], weights),
            func.vmap(weighted, (0, 0, None))(x[0], x[1].abs().argmax(1).clamp(3), None),
            func.vmap(lambda x: functions.cross_entropy(x, x.exp(), reduction="sum"))(x),
            func.vmap(lambda x: functions.softmax(x, dim=0) + total(x, -1))(x[0, 0]),
            func.functionalize(loss)(x[0]),
        ]

    own = results(front)
    st.disable()
    torch.testing.assert_close(own, results(torch.nn.functional), equal_nan=True)


@pytest.mark.slow
def test_a_compiled_function_keeps_one_graph_for_all_shapes(torch, st, place):
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, y: loss_of(st, x, y) + st.logsumexp(x, 1).sum(),
        backend=backend,
        fullgraph=True,
        dynamic=True,
    )
    for shape in [(4, 6), (9, 31)]:
        x, labels = inputs(torch, place, *shape)
        x.requires_grad_()
        results = (
            compiled(x, labels),
            loss_of(torch.nn.functional, x, labels) + x.logsumexp(1).sum(),
        )
        torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, x)) for loss in results])
    assert [graph.code.count("ops.softlane") for graph in graphs] == [4]


@pytest.mark.slow
def test_inductor_runs_the_operators_and_keeps_its_fusions_under_enable(torch, st, place):
    x, labels = inputs(torch, place, 8, 16)
    expected = loss_of(torch.nn.functional, x, labels) + torch.nn.functional.cross_entropy(
        x, labels
    )
    torch.compiler.reset()
    st.enable(cuda=place == "cuda")
    compiled = torch.compile(
        lambda x: loss_of(torch.nn.functional, x, labels) + st.cross_entropy(x, labels),
        fullgraph=True,
    )
    before = st.call_counts()
    torch.testing.assert_close(compiled(x), expected)
    assert st.call_counts() == before


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_names_softlane_only_if_it_was_called(torch, st, front, place, strict):
    class Model(torch.nn.Module):
        def forward(self, x, labels):
            return loss_of(front, x, labels)

    rows = torch.export.Dim("rows", min=2)
    program = torch.export.export(
        Model(), inputs(torch, place, 4, 6), dynamic_shapes=({0: rows}, {0: rows}), strict=strict
    )
    assert ("ops.softlane" in program.graph_module.code) == (front is st)
    torch.export.save(program, file := io.BytesIO())
    others = inputs(torch, place, 7, 6)
    torch.testing.assert_close(torch.export.load(file).module()(*others), Model()(*others))


def test_meta_tensors_get_their_shapes(torch, st):
    x, labels = inputs(torch, "meta", 4, 6)
    (grad,) = torch.autograd.grad(
        loss_of(st, x.requires_grad_(), labels) + st.logsumexp(x, (0, 1)), x
    )
    assert (grad.shape, grad.is_meta) == ((4, 6), True)


@pytest.mark.parametrize("side", [4, 200])
def test_channels_last_is_kept(torch, st, place, side):
    x = (
        torch.randn(2, 5, side, side, device=place)
        .to(memory_format=torch.channels_last)
        .requires_grad_()
    )
    p = st.softmax(x, 1)
    (grad,) = torch.autograd.grad(st.cross_entropy(x, p.argmax(1)), x)
    assert p.stride() == grad.stride() == st.log_softmax(x, 3).stride() == x.stride()
    torch.testing.assert_close(p, x.softmax(1))


def test_autocast_gives_pytorchs_dtypes(torch, st, front, place):
    x, labels = inputs(torch, place, 4, 6)
    weight = torch.rand(6, device=place)

    def results(functions):
        with torch.autocast(place, torch.bfloat16):
            half = x @ torch.eye(6, device=place)
            return functions.softmax(half, dim=1), functions.cross_entropy(half, labels, weight)

    own = results(front)
    st.disable()
    for a, b in zip(own, results(torch.nn.functional), strict=True):
        torch.testing.assert_close(a, b, rtol=1e-2, atol=0)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_the_loss_saves_only_the_logits_and_two_values_per_row(torch, st, place, name):
    x, labels = inputs(torch, place, 64, 1000)
    x = x.to(getattr(torch, name)).requires_grad_()
    before, saved = x.detach().clone(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = st.cross_entropy(x, labels, dtype=torch.float32)
    loss.backward()
    assert sorted(t.numel() for t in saved) == [64, 128, 64000]
    assert x.data_ptr() in [t.data_ptr() for t in saved]
    assert torch.equal(x, before)
    exact = torch.nn.functional.cross_entropy(before.double(), labels)
    assert (loss.dtype, loss.item()) == (torch.float32, pytest.approx(exact.item(), 4 * 2**-23))


def test_logits_changed_before_backward_are_an_error(torch, st, place):
    x, labels = inputs(torch, place, 4, 6)
    logits = x.requires_grad_() * 1
    loss = st.cross_entropy(logits, labels)
    logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_unusual_tensors_give_pytorchs_results(torch, st, front):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(3, 4)
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    cases = [
        x.as_subclass(Tagged),
        torch._neg_view(x),
        x[:1].expand(3, 4),
        x[:0],
        torch._efficientzerotensor(3, 4),
    ]
    own = [front.softmax(case, dim=-1) for case in cases], front.softmax(nested, dim=-1).values()
    st.disable()
    assert type(own[0][0]) is Tagged
    torch.testing.assert_close(
        own, ([case.softmax(-1) for case in cases], nested.softmax(-1).values())
    )


@pytest.mark.parametrize(
    "call",
    [
        "softmax(x, 2)",
        "log_softmax(x, -3)",
        "softmax(x, 'a')",
        "softmax([1.0], 0)",
        "softmax(x.to_sparse(), 1)",
        "softmax(x.long(), 1)",
        "cross_entropy(x, y[:2])",
        "cross_entropy(x, y + 4)",
        "cross_entropy(x, y.int())",
        "cross_entropy(x, y.float())",
        "cross_entropy(x[0, 0], y[0])",
        "cross_entropy(x, y, x[0, :3])",
        "cross_entropy(x, y, x[0].double())",
        "cross_entropy(x, y, x[0].requires_grad_())",
        "cross_entropy(x, y, reduction='all')",
        "cross_entropy(x, y, label_smoothing=2.0)",
        "cross_entropy(x, x, ignore_index=1)",
        "cross_entropy(x, x.long())",
        "cross_entropy(x, [0, 1, 2])",
    ],
)
def test_bad_input_raises_the_type_that_pytorch_raises(torch, st, front, call):
    def raised(functions):
        with pytest.raises(
            (AttributeError, IndexError, RuntimeError, TypeError, ValueError)
        ) as error:
            eval(f"f.{call}", {"f": functions, "x": torch.rand(3, 4), "y": torch.tensor([0, 1, 2])})
        return error.type

    own = raised(front)
    st.disable()
    theirs = raised(torch.nn.functional)

    assert own is theirs
