"""The heads, unfused and in float64, in PyTorch's own operations; and their cases."""

import itertools

import torch
from torch.nn import functional

OPTIONS = {
    "weight": lambda classes: torch.linspace(0, 2, classes),
    "label_smoothing": lambda _: 0.1,
    "ignore_index": lambda _: 3,
    "softcap": lambda _: 4.0,
    "z_loss": lambda _: 0.05,
    "temperature": lambda _: 0.7,
}
TOKEN_OPTIONS = ("ignore_index", "softcap", "temperature")


def pairs(names):
    """None of the options, each, each pair, and all."""
    return [own for size in (0, 1, 2, len(names)) for own in itertools.combinations(names, size)]


def options_for(names, classes, like):
    options = {name: OPTIONS[name](classes) for name in names if name in OPTIONS}
    return {key: x.to(like) if key == "weight" else x for key, x in options.items()}


def labels_for(shape, classes, options):
    labels = torch.randint(classes, shape)
    labels[torch.rand(shape) < 0.25] = options.get("ignore_index", -100)
    return labels


def seen(logits, softcap=None, temperature=1.0):
    return (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature


def loss(logits, target, *, softcap=None, temperature=1.0, z_loss=0.0, reduction="mean", **options):
    """The classes are dim 1."""
    z, weight = seen(logits, softcap, temperature), options.pop("weight", None)
    weight = torch.ones(z.shape[1]).to(z) if weight is None else weight.to(z)
    losses = functional.cross_entropy(z, target, weight, reduction="none", **options)
    counts = torch.ones_like(losses)
    if not target.is_floating_point():
        counts = weight[target.clamp(min=0)] * (target != options.get("ignore_index", -100))
    losses = losses + z_loss * counts * z.logsumexp(1) ** 2
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


def token_logprobs(logits, target, ignore_index=-100, **options):
    log_p, counts = seen(logits, **options).log_softmax(-1), target != ignore_index
    own = log_p.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.clamp(min=-1e9)).sum(-1)
    return own.where(counts, 0), entropy * counts, (log_p.argmax(-1) == target) & counts


def outcome(function, inputs, wide=False):
    """The results, and the inputs' gradients for upstream gradients that depend only on shapes."""
    leaves = [
        x if x is None else (x.double() if wide else x).detach().requires_grad_() for x in inputs
    ]
    results = function(*leaves)
    results = list(results) if isinstance(results, tuple) else [results]
    real = [y for y in results if y.is_floating_point()]
    grads = [
        (torch.arange(y.numel()) + i + 0.5).cos().bfloat16().view(y.shape).to(y)
        for i, y in enumerate(real)
    ]
    return results + list(torch.autograd.grad(real, [x for x in leaves if x is not None], grads))


def assert_same(got, expected, margin, note=""):
    """Each within `margin` of its largest finite value, or of the least normal float16."""
    for i, (own, exact) in enumerate(zip(got, expected, strict=True)):
        exact = exact.detach().double()  # noqa: PLW2901
        size = float(exact.nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0
        size = max(size, 2**-14) if own.dtype == torch.float16 else size
        torch.testing.assert_close(
            own.detach().double(), exact, rtol=0, atol=margin * size, equal_nan=True,
            msg=lambda text, i=i: f"result {i} of {note}: {text}",
        )  # fmt: skip


DISTILLATION_OPTIONS = {
    "beta": 0.3,
    "temperature": 0.7,
    "softcap": 4.0,
    "teacher_softcap": 3.0,
    "sample_weight": None,
}


def distillation_options(names, rows):
    options = {name: DISTILLATION_OPTIONS[name] for name in names}
    if "sample_weight" in options:
        options["sample_weight"] = (torch.arange(rows) % 3 / 2).flip(0)
    return options


def distillation(student, teacher, *, beta=0, temperature=1.0, reduction="mean", **options):
    s = seen(student, options.get("softcap"), temperature).log_softmax(-1)
    t = seen(teacher.to(s), options.get("teacher_softcap"), temperature).log_softmax(-1)

    def kl(p, q):
        return functional.kl_div(q, p, reduction="none", log_target=True).sum(-1)

    m = (beta * t.exp() + (1 - beta) * s.exp()).log()
    losses = {0: kl(t, s), 1: kl(s, t)}.get(beta, beta * kl(t, m) + (1 - beta) * kl(s, m))
    weights = options.get("sample_weight", torch.ones(losses.shape)).to(s)
    losses = losses * weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def index_for(rows, classes):
    """With padding, a class that is named twice, and a row of nothing but padding."""
    index = torch.randint(classes, (rows, 5))
    index[::2, 3], index[1] = -1, -1
    index[2, 0] = index[2, 1]
    return index


def gather_logprobs(logits, index, **options):
    return seen(logits, **options).log_softmax(-1).gather(-1, index.clamp(min=0)) * (index >= 0)
