"""Autograd's guards, modules, optimizers and mixed precision."""

import copy
import pickle
import re
import threading

import numpy as np
import pytest

import softlane as sl
import softlane.nn.functional as F
from softlane import nn


def network(lib):
    return lib.nn.Sequential(
        lib.nn.Linear(4, 6), lib.nn.ReLU(), lib.nn.Linear(6, 3), lib.nn.LogSoftmax(1)
    )


def assert_close(own, theirs, tolerance=1e-5):
    np.testing.assert_allclose(
        own.detach().cpu().double(), theirs.detach().double(), tolerance, tolerance
    )


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("w.add_(1)", "a leaf that requires a gradient cannot"),
        ("w[0].zero_()", "a view of a leaf"),
        ("w[[0]] = 1", "a view of a leaf"),
        ("w.normal_()", "a leaf"),
        ("y = w.exp(); y.T[0].mul_(2); y.sum().backward()", "ExpBackward0 needs has been modified"),
        ("y = w * x; x.detach()[0] += 1; y.sum().backward()", "MulBackward0 needs"),
        ("y = w @ x; sl.softmax(x, out=x); y.sum().backward()", "MmBackward0 needs"),
        ("y = w * w; w.detach().sub_(1); y.sum().backward()", "has been modified"),
        ("y = w.log().sum(); w.sum().backward(); sl.optim.Adam([w]).step(); y.backward()",
         "has been modified"),
        ("y = w.exp().sum(); y.backward(); y.backward()", "retain_graph=True"),
        ("y = w + 1; sl.no_grad()(lambda: y[0])().mul_(2)", "taken under no_grad"),
        ("x.sum().backward()", "does not require a gradient"),
        ("w.exp().backward()", "must have one element"),
        ("F.cross_entropy(x, x, w[0])", "a weight requires a gradient"),
    ],
)  # fmt: skip
def test_what_would_give_a_wrong_gradient_is_an_error(device, program, message):
    w, x = sl.ones(2, 2, device=device, requires_grad=True), sl.ones(2, 2, device=device)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        exec(program, {"w": w, "x": x, "sl": sl, "F": F})


def test_grad_finds_any_input_and_changes_no_leaf(device):
    x = sl.tensor([1.0, 2.0], device=device, requires_grad=True)
    unused = sl.ones(1, requires_grad=True)
    y = (x * 3).view(2, 1)
    dx, dy, none = sl.autograd.grad((y * y).sum(), [x, y, unused], allow_unused=True)
    assert (dx.tolist(), dy.tolist(), none, x.grad) == ([18, 36], [[6], [12]], None, None)
    with pytest.raises(RuntimeError, match=re.escape("inputs[0] was not used")):
        sl.autograd.grad(x.sum(), unused)


def test_a_gradient_shares_no_memory(device):
    a, b = (sl.zeros(2, device=device, requires_grad=True) for _ in range(2))
    upstream = sl.ones(2, device=device)
    for _ in range(2):
        (a + b).backward(upstream)
    assert (a.grad.tolist(), b.grad.tolist(), upstream.tolist()) == ([2, 2], [2, 2], [1, 1])


def test_no_grad_belongs_to_one_thread_and_ends_with_an_error():
    seen = []
    with pytest.raises(KeyError), sl.no_grad():  # noqa: PT012
        other = threading.Thread(target=lambda: seen.append(sl.is_grad_enabled()))
        other.start()
        other.join()
        seen.append(sl.is_grad_enabled())
        raise KeyError

    @sl.no_grad
    def modes():
        yield sl.is_grad_enabled()

    assert [*seen, *[(inside, sl.is_grad_enabled()) for inside in modes()]] == [
        True,
        False,
        (False, True),
    ]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_loss_has_pytorchs_gradients_for_logits_and_probabilities(torch, device, reduction):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3, 4, 2)), rng.random((3, 4, 2)), rng.random(4)
    grads = []
    for lib, where in [(sl, device), (torch, "cpu")]:
        x, target, weight = (lib.tensor(v, device=where, requires_grad=v.ndim > 1) for v in values)
        loss = lib.nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=0.2)(x, target)
        grads.append(lib.autograd.grad((loss * loss).sum(), [x, target]))
    for own, theirs in zip(*grads, strict=True):
        assert_close(own, theirs, 1e-12)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ],
)
def test_an_optimizer_takes_pytorchs_steps(torch, device, name, options):
    sl.manual_seed(0)
    own, theirs = network(sl), network(torch)
    theirs.load_state_dict({k: torch.from_dlpack(v) for k, v in own.state_dict().items()})
    for lib, model, where in [(sl, own, device), (torch, theirs, "cpu")]:
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
        optimizer = getattr(lib.optim, name)(groups, **options)
        model.to(where)
        x = lib.tensor(np.sin(np.arange(20, dtype=np.float32)).reshape(5, 4), device=where)
        for step in range(8):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            lib.nn.functional.cross_entropy(
                model(x), lib.tensor([0, 1, 2, 1, 0], device=where)
            ).backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
    for a, b in zip(own.parameters(), theirs.parameters(), strict=True):
        assert_close(a, b)


def test_a_module_lists_and_prints_its_parts_as_pytorch_does(torch):
    def build(lib):
        class Tied(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.body = network(lib)
                self.scale = lib.nn.Parameter(lib.ones(2))
                self.again = lib.nn.Linear(6, 3, bias=False)
                self.again.weight = self.body[2].weight
                self.loss = lib.nn.CrossEntropyLoss(lib.ones(3))

        return Tied().eval().to(lib.float64)

    own, theirs = build(sl), build(torch)
    assert repr(own) == repr(theirs)
    assert repr(own.scale) == repr(theirs.scale).replace("torch", "softlane")
    assert list(dict(own.named_parameters())) == list(dict(theirs.named_parameters()))
    assert list(own.state_dict()) == list(theirs.state_dict())
    assert {x.dtype for x in own.state_dict().values()} == {sl.float64}
    assert (own.body[1].training, own.train().body[1].training) == (False, True)
    with pytest.raises(TypeError, match="'scale' is a Parameter"):
        own.scale = sl.ones(2)


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 4), (2, 3, 4, 5)])
def test_softmax_without_a_dim_warns_and_chooses_as_pytorch_does(torch, shape):
    x = sl.randn(shape)
    with pytest.warns(UserWarning, match="Implicit dimension choice for softmax") as warned:
        own, theirs = nn.Softmax()(x), torch.nn.Softmax()(torch.from_dlpack(x))
    assert (str(warned[0].message), warned[0].filename) == (str(warned[1].message), __file__)
    assert_close(own, theirs)


def test_a_bad_state_dict_changes_nothing(device):
    model = network(sl).to(device)
    before = copy.deepcopy(model.state_dict())
    zeros = {name: sl.zeros(x.shape) for name, x in before.items()}
    for state, message in [
        (
            zeros | {"2.bias": sl.zeros(4)},
            "'2.bias' has shape (4,), but the module's has shape (3,)",
        ),
        (zeros | {"extra": sl.zeros(1)}, "missing: [], unexpected: ['extra']"),
        ({"0.bias": sl.zeros(6)}, "missing: ['0.weight', '2.weight', '2.bias']"),
    ]:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            model.load_state_dict(state)
    assert all(x.tolist() == before[name].tolist() for name, x in model.state_dict().items())
    assert model.load_state_dict(
        {"0.bias": sl.zeros(6), "x": sl.zeros(1)}, strict=False
    ).unexpected_keys == ["x"]
    assert model[0].bias.tolist() == [0] * 6


def test_a_view_is_left_behind_when_its_parameter_moves(device):
    layer = nn.Linear(3, 2, device=device)
    row = layer.weight[1]
    layer.to(sl.float64).weight.data.fill_(2)
    assert (row.zero_().tolist(), layer.weight.tolist()) == ([0] * 3, [[2] * 3] * 2)


def test_a_copy_of_a_model_is_its_own(device):
    model, x = network(sl).to(device), sl.ones(1, 4, device=device)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone(x).tolist() == model(x).tolist()
        assert all(type(p) is nn.Parameter and p.requires_grad for p in clone.parameters())
        clone[2].bias.data.fill_(9)
        assert 9 not in model[2].bias


@pytest.mark.parametrize("half", [sl.float16, sl.bfloat16])
def test_autocast_runs_products_in_half_and_the_softmax_family_in_float32(device, half):
    layer, x = nn.Linear(4, 3, device=device), sl.randn(5, 4, device=device)
    kind = sl.device(device).type
    with sl.amp.autocast(kind, half):
        logits = layer(x)
        loss = F.cross_entropy(logits, sl.zeros(5, dtype=sl.long, device=device))
        family = [loss, logits.softmax(1), sl.log_softmax(logits), logits.logsumexp(1)]
        assert (x.double() @ x.double().T).dtype is sl.float64
        with sl.autocast(kind, enabled=False):
            assert layer(x).dtype is sl.float32
    assert (logits.dtype, layer(x).dtype) == (half, sl.float32)
    assert {result.dtype for result in family} == {sl.float32}
    loss.backward()
    exact = sl.autograd.grad(
        F.cross_entropy(layer(x), sl.tensor([0] * 5, device=device)), layer.weight
    )
    assert_close(layer.weight.grad, exact[0].cpu(), 0.03)


def test_the_scaler_follows_pytorchs_through_overflows(torch, device):
    histories = []
    for lib, where in [(sl, device), (torch, "cpu")]:
        w = lib.ones(2, device=where, requires_grad=True)
        optimizer = lib.optim.SGD([w], lr=0.5)
        scaler = lib.amp.GradScaler(lib.device(where).type, 8.0, growth_interval=2)
        histories.append([])
        for factor in (1, np.inf, 2, 1, 1, np.nan, np.nan, 3):
            optimizer.zero_grad()
            scaler.scale((w * factor).sum()).backward()
            if factor == 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            histories[-1].append((scaler.get_scale(), w.tolist()))
    assert histories[0] == histories[1]


def test_assigning_to_data_shares_memory_as_in_pytorch(torch):
    def swaps(lib):
        weight = lib.nn.Parameter(lib.ones(2))
        backup, other = weight.data, lib.zeros(2)
        weight.data = other
        other += 5
        yield weight.tolist(), backup.tolist()
        weight.data = backup
        loss = (weight * weight).sum()
        weight.data -= 3
        loss.backward()
        yield weight.tolist(), backup.tolist(), weight.grad.tolist()
        weight.grad, weight.data = None, lib.arange(6).double().view(2, 3)
        (weight * weight).sum().backward()
        yield weight.grad.tolist(), weight.dtype == lib.float64, weight.is_leaf
        with pytest.raises(RuntimeError, match="floating"):
            weight.data = lib.arange(3)
        loss = (weight * weight).sum()
        weight.data = weight.data
        with lib.no_grad():
            weight += 1
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()

    assert list(swaps(sl)) == list(swaps(torch))


def test_data_of_another_shape_is_refused_by_an_older_graph():
    weight = nn.Parameter(sl.ones(2))
    loss = weight.sum()
    weight.data = sl.ones(3)
    with pytest.raises(RuntimeError, match=r"was given data of shape \(3,\)"):
        loss.backward()


def test_a_run_with_dropout_resumes_from_the_generators_state(tmp_path):
    def draws():
        return F.dropout(sl.ones(99)).tolist(), sl.randn(3).tolist()

    draws()
    sl.save({"generator": sl.get_rng_state()}, tmp_path / "checkpoint")
    unbroken = draws()
    assert draws() != unbroken
    sl.set_rng_state(sl.load(tmp_path / "checkpoint")["generator"])
    assert draws() == unbroken
    with pytest.raises(ValueError, match="must be the two int64 values"):
        sl.set_rng_state(sl.zeros(2))
