"""Data that commit f0070d7 stored, by way of make_version_2.py, opens and works."""

import importlib
import pickle
import pkgutil
from pathlib import Path

import pytest

import softlane as sl

FOLDER = Path(__file__).with_name("version_2")
ROW = [[0, 1.5, -2]]


@pytest.fixture
def st(torch):  # noqa: ARG001 - it imports PyTorch
    return importlib.import_module("softlane.torch")


def step(library, layer, optimizer):
    optimizer.zero_grad()
    (layer(library.tensor(ROW)) ** 2).sum().backward()
    optimizer.step()


def assert_goes_on_as_pytorch(torch, layer, optimizer, **options):
    stock = torch.nn.Linear(3, 2)
    stock.load_state_dict({"weight": torch.ones(2, 3), "bias": torch.tensor([1.0, -9])})
    theirs = getattr(torch.optim, type(optimizer).__name__)(stock.parameters(), lr=0.25, **options)
    for _ in range(2):
        step(torch, stock, theirs)
    step(sl, layer, optimizer)
    found = {name: torch.from_dlpack(x) for name, x in layer.state_dict().items()}
    torch.testing.assert_close(found, dict(stock.state_dict()))


def test_a_nested_checkpoint(torch):
    checkpoint = sl.load(FOLDER / "checkpoint.safetensors")
    first, second = checkpoint["history"]
    assert (checkpoint["epoch"], first, second[7]) == (3, (0.5, None), "seven")
    assert second["best"].tolist() == [True, False]
    layer = sl.nn.Linear(3, 2)
    optimizer = sl.optim.Adam(layer.parameters())
    layer.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    assert_goes_on_as_pytorch(torch, layer, optimizer)


def test_pickles_of_optimizers(torch):
    pairs, scaler = pickle.loads((FOLDER / "optimizers.pickle").read_bytes())
    assert (list(pairs), scaler.get_scale()) == (["SGD", "Adam", "AdamW"], 32)
    for name, pair in pairs.items():
        assert_goes_on_as_pytorch(torch, *pair, **({"momentum": 0.5} if name == "SGD" else {}))


@pytest.mark.usefixtures("torch")
def test_pickles_of_functions_and_their_results():
    functions, (drawn, best) = pickle.loads((FOLDER / "functions.pickle").read_bytes())
    assert {"softlane:sample", "softlane.torch:gather_logprobs"} < set(functions)
    for name, function in functions.items():
        assert function is pkgutil.resolve_name(name), name
    assert (drawn.token, best.indices.tolist()) == (1, [1])


@pytest.mark.usefixtures("st")
def test_the_schemas_are_unchanged_and_the_programs_have_each_operator(torch):
    stored = (FOLDER / "schemas.txt").read_text().splitlines()
    names = [line.removeprefix("softlane::").partition("(")[0] for line in stored]
    assert [str(getattr(torch.ops.softlane, name).default._schema) for name in names] == stored
    graphs = [torch.export.load(path).graph for path in FOLDER.glob("*.pt2")]
    used = {str(node.target) for graph in graphs for node in graph.nodes}
    assert ({f"softlane.{name}.default" for name in names} - used, len(names)) == (set(), 17)


def capped(logits):
    return 5 * (logits / 5).tanh() / 2


def scores(logits, labels):
    log_p = capped(logits).log_softmax(1)
    return log_p[range(2), labels], -(log_p.exp() * log_p).sum(1), log_p.argmax(1) == labels


def divergence(student, teacher):
    return (teacher.softmax(1) * (teacher.log_softmax(1) - student.log_softmax(1))).sum(1).mean()


def assert_same_with_gradients(torch, found, expected, leaves, names):
    torch.testing.assert_close(found, expected)
    for name in names:
        firsts = (x[name][0] if isinstance(x[name], tuple) else x[name] for x in (found, expected))
        gradients = (torch.autograd.grad(y.sin().sum(), leaves, None, True) for y in firsts)
        torch.testing.assert_close(*gradients)


@pytest.mark.usefixtures("st")
def test_a_program_with_the_operators_on_logits(torch):
    x, y = torch.tensor([*ROW, [4, 0.25, 8]], requires_grad=True), torch.tensor([2, 0])
    teacher, visible = x.detach().flip(0), torch.ones(2, 3).tril() > 0
    p = (x / 2 + teacher).where(visible, -torch.inf).softmax(1)
    loss = torch.nn.functional.cross_entropy(capped(x), y, label_smoothing=0.25)
    distance = divergence(x / 2, teacher / 2)
    expected = {
        "softmax": p,
        "softmax_backward": torch.autograd.grad(p, x, x, True)[0],
        "logsumexp": (x / 2 + teacher).logsumexp(1),
        "loss": loss,
        "loss_backward": torch.autograd.grad(loss, x, None, True)[0],
        "token_logprobs": scores(x, y),
        "distillation": distance,
        "distillation_backward": torch.autograd.grad(distance, x, None, True)[0],
        "sample": x.argmax(1),
        "filter_logits": (x / 2).where(x > x.amin(1, keepdim=True), -torch.inf),
        "top_logprobs": tuple(x.log_softmax(1).topk(2)),
    }
    found = torch.export.load(FOLDER / "row_operators.pt2").module()(x, y, teacher)
    names = "softmax", "logsumexp", "loss", "token_logprobs", "distillation"
    assert_same_with_gradients(torch, found, expected, [x], names)


@pytest.mark.usefixtures("st")
def test_a_program_with_the_heads(torch, request):
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    module = torch.export.load(FOLDER / "head_operators.pt2").module()
    x, y = torch.tensor([*ROW, [4, 0.25, 8]], requires_grad=True), torch.tensor([2, 0])
    index, leaves = torch.tensor([[3, 1], [0, -1]]), [x, module.layer.weight, module.layer.bias]
    logits = torch.nn.functional.linear(*leaves)
    teacher = torch.nn.functional.linear(x, module.teacher.weight, module.teacher.bias).detach()
    gathered = capped(logits).log_softmax(1).gather(1, index.clamp(min=0)) * (index >= 0)
    scored = scores(logits, y)
    expected = {
        "loss": torch.nn.functional.cross_entropy(capped(logits), y, label_smoothing=0.25),
        "token_logprobs": scored,
        "means": capped(logits).mean(1),
        "token_logprobs_backward": torch.autograd.grad(scored[:2], leaves, [*x.T[1:]], True),
        "gather_logprobs": gathered,
        "gather_logprobs_backward": torch.autograd.grad(gathered, leaves, x[:, 1:], True),
        "distillation": divergence(capped(logits), teacher / 2),
        "sum_over_ranks": x,
    }
    names = "loss", "token_logprobs", "gather_logprobs", "distillation"
    assert_same_with_gradients(torch, module(x, y, index), expected, leaves, names)


def test_a_model_that_is_patched_for_sampling(torch, transformers, needs):
    needs("transformers", "5")
    model = torch.load(FOLDER / "sampling_model.pt", weights_only=False)
    stock = transformers.LlamaForCausalLM(model.config)
    stock.load_state_dict(model.state_dict())
    module, tokens = importlib.import_module("softlane.transformers"), torch.tensor([[1, 5, 2, 7]])
    before = module.call_counts().softlane
    options = {"do_sample": True, "top_k": 1, "max_new_tokens": 4}
    assert model.generate(tokens, **options).equal(stock.generate(tokens, **options))
    torch.testing.assert_close(model(tokens, labels=tokens).loss, stock(tokens, labels=tokens).loss)
    assert module.call_counts().softlane >= before + 2
