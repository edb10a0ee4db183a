"""`defer_logits`, against the same layer as PyTorch has it."""

import contextlib
import copy
import importlib
import io
import random
import weakref

import pytest

BATCH, FEATURES, CLASSES = (3, 4), 2, 7
pytestmark = pytest.mark.filterwarnings("ignore:softlane cannot fuse")


@pytest.fixture
def made(st, torch, monkeypatch):  # noqa: ARG001 - it imports softlane.torch
    """A list that gains an entry whenever a deferring layer's real logits are made."""
    origin, calls = importlib.import_module("softlane.torch.deferred._origin").Origin, []

    def old_weight(self, original=origin.old_weight):
        calls.append(torch.is_grad_enabled())
        return original(self)

    monkeypatch.setattr(origin, "old_weight", old_weight)
    return calls


def layers(st, torch, dtype=None):
    stock = torch.nn.Linear(FEATURES, CLASSES, dtype=dtype)
    return stock, st.defer_logits(copy.deepcopy(stock))


def inputs(torch, dtype=None):
    labels = torch.randint(CLASSES, BATCH)
    return torch.randn(*BATCH, FEATURES, dtype=dtype), labels


def names_for(torch, labels):
    functional = torch.nn.functional
    smoother = importlib.import_module("transformers.trainer_pt_utils").LabelSmoother(0.2)
    return {
        "torch": torch, "F": functional, "y": labels, "flat": labels.flatten(), "smooth": smoother,
        "masked": labels.where(labels > 1, -100), "bias": torch.linspace(-1, 1, CLASSES),
        "CE": functional.cross_entropy,
    }  # fmt: skip


def outcome(torch, layer, x, function):
    x = x.detach().requires_grad_()
    result = function(layer(x))
    upstream = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, [x, *layer.parameters()], upstream)


FUSED = [
    "CE(z.view(-1, 7), flat)",
    "CE(z.transpose(1, 2), masked, reduction='none')",
    "torch.nn.CrossEntropyLoss(bias + 1, label_smoothing=0.1)(z.permute(0, 2, 1), masked)",
    "CE(z.float()[..., :-1, :].contiguous().flatten(0, 1), y[:, 1:].flatten())",
    "CE(z[y > 1], y[y > 1])",
    "CE(z[..., :5].reshape(-1, 5), flat % 5)",
    "CE((torch.tanh(0.5 * (bias + z) / 3) * 3).double().movedim(-1, 1), y)",
    "CE((z * 2 + bias[None]).to(y.device, z.dtype)[0], y[0].to(z.device))",
    "F.nll_loss(F.log_softmax(z, -1).view(-1, 7), masked.flatten())",
    "z.log_softmax(2).gather(-1, y[..., None]).squeeze(-1)",
    "torch.gather(-torch.log_softmax(z.mT, dim=1), 1, torch.stack([y, y, y.flip(0)], 1))",
    "smooth([z], masked, True)",
    "smooth([(z + bias) * 0.5], masked)",
]


@pytest.mark.usefixtures("transformers")
@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("code", FUSED)
def test_a_loss_is_fused(st, torch, made, code, is_enabled):
    (stock, layer), (x, labels) = layers(st, torch), inputs(torch)
    function = eval(f"lambda z: {code}", names_for(torch, labels))
    expected = outcome(torch, stock, x, function)
    with st.enable() if is_enabled else contextlib.nullcontext():
        torch.testing.assert_close(outcome(torch, layer, x, function), expected)
        with torch.inference_mode():
            torch.testing.assert_close(function(layer(x)), expected[0])
    assert made == []


# Each makes a new tensor of `a` and `b`, which are earlier ones, or changes one.
STEPS = [
    "a.view(-1, 7)", "a.reshape(2, -1, 7)", "a.view(-1)", "a.flatten(0, 1)", "a.unsqueeze(1)",
    "a.squeeze()", "a.transpose(1, -1)", "a.transpose(0, 1)", "a.mT", "a.contiguous()", "a.clone()",
    "a[1:]", "a[..., 1:, :]", "a[0]", "a[:, -1]", "a[..., :6]", "a[..., 1:]", "a[None]", "a[y > 2]",
    "a[y[0] % 3]", "a.float()", "a.double()", "a.to(b)", "a * 2", "0.5 * a", "a / 3", "a * -1",
    "-a", "a.tanh()", "a + bias", "bias + a", "a + b", "a + 1", "a - b", "a * b",
    "a.log_softmax(-1)",
    "a.log_softmax(0)", "a.detach()", "a.softmax(-1)", "a.sum(-1, keepdim=True)", "a.mul_(2)",
    "a.add_(b)", "a.tanh_()", "a.__setitem__(0, 0.5)", "a.transpose_(0, 1)", "bias.mul_(2)",
    "CE(a.flatten(0, -2), flat[: a[..., 0].numel()] % 6)",
    "CE(a.reshape(-1, 7), flat[: a.numel() // 7], reduction='none')",
    "CE(a.transpose(1, -1), masked)", "CE(a, y)", "CE(a.reshape(-1, 7), flat + 3)",
    "F.nll_loss(a.reshape(-1, 7), flat)", "a.log_softmax(-1).gather(-1, y[..., None])",
    "a.gather(-1, y[..., None])", "a.gather(-1, y[..., None] - 1)", "smooth([a], masked)",
]  # fmt: skip


def run_chain(torch, layer, x, labels, seed):
    """Returns what each step showed or raised, all values, and the gradients of their sum."""
    draw, names = random.Random(seed), names_for(torch, labels)
    x = x.detach().requires_grad_()
    tensors, trace = [layer(x)], []
    for _ in range(draw.randint(1, 7)):
        step, a, b = draw.choice(STEPS), draw.choice(tensors[-2:]), draw.choice(tensors)
        try:
            with torch.set_grad_enabled(draw.random() < 0.93):
                result = eval(step, names, {"a": a, "b": b})
        except (IndexError, RuntimeError, ValueError) as error:
            trace.append((step, type(error)))
            continue
        if result is not None and result is not names["bias"]:
            trace.append((step, result.shape, result.dtype, result.requires_grad))
            tensors.append(result)
    values = [tensors[-1], *draw.sample(tensors, min(len(tensors), draw.randint(0, 2)))]
    try:
        total = sum(y.sin().sum() for y in values)
    except RuntimeError as error:
        return [*trace, type(error)], None, None
    try:
        gradients = torch.autograd.grad(total, [x, *layer.parameters()])
    except RuntimeError:
        gradients = None
    return trace, [y.detach() for y in values], gradients


@pytest.mark.usefixtures("transformers")
@pytest.mark.slow
def test_random_chains_give_the_same_values_gradients_and_errors(st, torch):
    module = importlib.import_module("softlane.torch.deferred")
    before = module.counts["softlane"]
    for seed in range(4000):
        torch.manual_seed(seed)
        (stock, layer), (x, labels) = layers(st, torch), inputs(torch)
        expected, found = (run_chain(torch, own, x, labels, seed) for own in (stock, layer))
        assert found[0] == expected[0], seed
        # PyTorch refuses a gradient whose saved tensors have changed. A fused loss saves others.
        count = 2 if expected[2] is None else 3
        torch.testing.assert_close(
            found[1:count], expected[1:count], rtol=1e-3, atol=1e-3, equal_nan=True,
            msg=lambda text: f"{seed}, {expected[0]}: {text}",
        )  # fmt: skip
    assert module.counts["softlane"] - before > 400


def step_of(torch, layer, x, labels):
    logits = layer(x)
    torch.nn.functional.cross_entropy(logits.mT, labels).backward()
    return logits


def test_logits_that_are_read_after_their_loss_are_not_paid_for_twice(st, torch, made):
    (_, layer), (x, labels) = layers(st, torch), inputs(torch)
    counts, fused = importlib.import_module("softlane.torch.deferred").counts, []
    for reads in (True, True, True, False, False, False):
        before = counts["softlane"]
        logits = step_of(torch, layer, x, labels).float()
        fused.append(counts["softlane"] - before)
        if reads:
            logits.argmax(-1)
    assert (fused, len(made)) == ([1, 0, 0, 0, 1, 1], 4)


@pytest.mark.parametrize("reads_at", [(0, 1, 2), (0, 3), (2,)])
def test_a_read_after_the_optimizers_step(st, torch, reads_at):
    (stock, layer), (x, labels) = layers(st, torch), inputs(torch)
    optimizers = [torch.optim.SGD(own.parameters(), 1) for own in (stock, layer)]
    for step in range(4):
        logits = [step_of(torch, own, x, labels) for own in (stock, layer)]
        for optimizer in reversed(optimizers):
            optimizer.step()
        if step in reads_at and reads_at[0] == 0:
            torch.testing.assert_close(logits[1] + 0, logits[0])
        elif step in reads_at:
            with pytest.raises(RuntimeError, match=r"Call \.detach\(\) on them before"):
                logits[1].argmax(-1)


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [
        ("layer.weight.data += 1", True),
        ("layer.weight.data[5] = 0", True),
        ("layer.weight.data[:, 1] = 0", True),
        ("torch.nn.init.zeros_(layer.weight)", True),
        ("layer.weight.untyped_storage().resize_(0)", True),
        ("layer.weight.data = torch.ones(7, 2)", False),
        ("layer.double()", False),
        ("layer.bias.data += 1; x += 1", False),
        ("layer.load_state_dict(torch.nn.Linear(2, 7).state_dict())", False),
        ("layer(x).sum().backward(); torch.optim.SGD(layer.parameters()).step()", False),
    ],
)
@pytest.mark.parametrize("use", ["z + 0", "F.cross_entropy(z.mT, y)"])
def test_a_use_after_a_change_is_right_or_refused(st, torch, change, is_refused, use):
    (stock, layer), (x, labels) = layers(st, torch), inputs(torch)
    function = eval(f"lambda z: {use}", {"F": torch.nn.functional, "y": labels})
    expected, logits = function(stock(x)), layer(x)
    exec(change, {"layer": layer, "torch": torch, "x": x})
    if is_refused:
        with pytest.raises(RuntimeError, match="weight has been changed or freed"):
            function(logits)
    else:
        torch.testing.assert_close(function(logits), expected)


def test_logits_are_made_in_the_modes_of_their_call(st, torch):
    (stock, layer), (x, _) = layers(st, torch), inputs(torch)
    modes = (
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
    )
    for first, second in ((a, b) for a in modes for b in modes):
        with first():
            expected, logits = stock(x) * 2, layer(x) * 2
        with second():
            logits.sum()
        assert (logits.dtype, logits.requires_grad) == (expected.dtype, expected.requires_grad)
        assert logits.equal(expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "autocast"])
def test_results_have_pytorchs_dtypes(st, torch, made, dtype):
    own = None if dtype == "autocast" else getattr(torch, dtype)
    (stock, layer), (x, labels) = layers(st, torch, own), inputs(torch, own)
    for function in (
        lambda z: torch.nn.functional.cross_entropy(z.mT, labels),
        lambda z: z.log_softmax(-1).gather(-1, labels[..., None]),
    ):
        with torch.autocast("cpu", enabled=own is None):
            found = [outcome(torch, each, x, function) for each in (layer, stock)]
        torch.testing.assert_close(*found, rtol=0.03, atol=0.05)
    assert made == []


def test_what_takes_the_logits_without_asking_gets_them(st, torch):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z * z

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, z, copies: z.clone() if copies else z)
        backward = staticmethod(lambda _, grad: (-grad, None))

    (stock, layer), (x, labels) = layers(st, torch), inputs(torch)
    loss = lambda z: torch.nn.functional.cross_entropy(z.mT, labels)  # noqa: E731
    for function in (
        lambda z: Square.apply((z / 2).tanh().log_softmax(-1).mT),
        lambda z: loss(Reversed.apply(z, True)),
        lambda z: loss(Reversed.apply(z, False)),
        lambda z: torch.asarray(z, copy=True, requires_grad=False) * z,
        lambda z: z.as_subclass(torch.Tensor) * 2,
        lambda z: torch.cat([z, z]) + torch.tensor(z.tolist()).sum() + len(repr(z)),
        lambda z: (
            st.cross_entropy(z.mT, labels, softcap=2.0) + st.token_logprobs(z, labels).entropy
        ),
        lambda z: torch.vmap(lambda scale: loss(z * scale))(torch.ones(2)),
    ):
        torch.testing.assert_close(*(outcome(torch, own, x, function) for own in (layer, stock)))
    logits = layer(x)
    logits.mul_(2)
    with pytest.raises(RuntimeError, match=r"give it logits\.clone\(\) instead"):
        Square.apply(logits).sum().backward()


def test_the_gradient_of_the_logits_is_right_or_refused(st, torch):
    (stock, layer), (x, labels) = layers(st, torch), inputs(torch)
    found = []
    for own in (stock, layer):
        logits = own(x)
        logits.retain_grad()
        torch.nn.functional.cross_entropy(logits.mT, labels).backward()
        found.append(logits.grad)
    torch.testing.assert_close(*found)
    logits = layer(x)
    loss = torch.nn.functional.cross_entropy(logits.mT, labels)
    for ask in (logits.retain_grad, lambda: torch.autograd.grad(loss, logits, allow_unused=True)):
        with pytest.raises(RuntimeError, match="they get no gradient from it"):
            ask()


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("part", ["layer", "loss", "both"])
def test_a_checkpoint_around_any_part(st, torch, part, is_reentrant):
    (stock, layer), (x, labels) = layers(st, torch), inputs(torch)

    def run(name, function, argument):
        if name != part:
            return function(argument)
        return torch.utils.checkpoint.checkpoint(function, argument, use_reentrant=is_reentrant)

    def loss(z):
        return torch.nn.functional.cross_entropy(z.mT, labels)

    for own in (stock, layer):
        run(
            "both", lambda h: run("loss", loss, run("layer", own, h)), x.requires_grad_()
        ).backward()
    torch.testing.assert_close(layer.weight.grad, stock.weight.grad)


def test_made_logits_are_freed_with_their_last_tensor(st, torch):
    (_, layer), (x, _) = layers(st, torch), inputs(torch)
    first = layer(x)
    second = first * 2
    real = weakref.ref(first.add_(0))
    del first
    assert real() is None
    real = weakref.ref(second.add_(0))
    del second
    assert real() is None


def test_copies_defer_too_and_other_layers_are_refused(st, torch, made):
    (stock, layer), (x, labels) = layers(st, torch), inputs(torch)
    step_of(torch, layer, x, labels)
    torch.save(layer, file := io.BytesIO())
    for own in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        step_of(torch, own, x, labels)
        assert (repr(own), made) == (repr(stock), [])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(torch.ones(3, 5))
    with pytest.raises(TypeError, match=r"layer is a ReLU, but must be an nn\.Linear"):
        st.defer_logits(torch.nn.ReLU())


@pytest.mark.slow
def test_compiled_code_may_hold_the_layer_or_the_loss(st, torch):
    (stock, layer), (x, labels) = layers(st, torch), inputs(torch)
    loss = lambda z: torch.nn.functional.cross_entropy(z.mT, labels)  # noqa: E731
    expected = outcome(torch, stock, x, loss)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outcome(torch, compiled, x, loss), expected)
    compiled = torch.compile(loss, backend="aot_eager")
    torch.testing.assert_close(outcome(torch, layer, x, compiled), expected)
