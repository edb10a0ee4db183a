"""The calls that the GPU benchmark times, each as softlane's and as PyTorch's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import softlane as sl
import softlane.torch as st
from benchmarks.cases import OPS
from benchmarks.contenders.with_pytorch import function_for

Function = Callable[..., Any]
Arguments = tuple[Any, ...]

SCALE, TEMPERATURE, SOFTCAP, Z_LOSS, SMOOTHING = 0.125, 0.7, 30.0, 1e-4, 0.1
TOP_K, TOP_P = 50, 0.9
# A head's hidden states have this width, or as many as it has classes if that is less.
HIDDEN = 2048


@dataclass(frozen=True)
class Job:
    """Two functions of the same arguments, which give the same result."""

    own: Function
    eager: Function
    # From float32 logits and a dtype.
    draw: Callable[[Any, Any], Arguments]
    # The arrays of the logits' size that softlane's kernels move. None: products set the pace.
    passes: int | None
    # Whether the result that counts is the gradient of the first argument, by autograd.
    own_needs_autograd: bool = False
    eager_needs_autograd: bool = False
    # Whether the classes are the last dim, and there is one row for each token.
    is_for_tokens: bool = False
    # What is checked in the place of a result that is random.
    check: "Job | None" = None

    def bytes_moved(self, arguments: Arguments) -> int | None:
        """Returns the memory traffic of softlane's kernels."""
        return None if self.passes is None else self.passes * int(arguments[0].nbytes)


def bind(function: Function, arguments: Arguments, needs_autograd: bool) -> Callable[[], Any]:
    """Returns a call that gives the function's result, or its first argument's gradient."""
    if not needs_autograd:
        return lambda: function(*arguments)
    # A head's weight is trained too.
    is_head = len(arguments) == 3
    leaves = [x.detach().requires_grad_() for x in arguments[: 2 if is_head else 1]]
    return lambda: torch.autograd.grad(function(*leaves, *arguments[len(leaves) :]), leaves)[0]


def _logits(x: Any, dtype: Any) -> Arguments:
    return (x.to(dtype),)


def _labelled(x: Any, dtype: Any) -> Arguments:
    return x.to(dtype), torch.randint(x.shape[1], x.shape[:1] + x.shape[2:], device=x.device)


def _with_target(x: Any, dtype: Any) -> Arguments:
    return x.to(dtype), torch.randn_like(x).softmax(1).to(dtype)


def _with_mask(x: Any, dtype: Any) -> Arguments:
    """One row of a mask, as padding gives."""
    mask = torch.arange(x.shape[1], device=x.device) % 10 != 9
    return x.to(dtype), mask.view(-1, *[1] * (x.ndim - 2))


def _with_teacher(x: Any, dtype: Any) -> Arguments:
    return x.to(dtype), (x + torch.randn_like(x)).to(dtype)


def _head(x: Any, dtype: Any) -> Arguments:
    tokens, classes = x.shape[:2]
    width = min(HIDDEN, classes)
    hidden, weight = (torch.randn(n, width, device=x.device) for n in (tokens, classes))
    labels = torch.randint(classes, (tokens,), device=x.device)
    return hidden.to(dtype), (weight / math.sqrt(width)).to(dtype), labels


def _array_function(op: str) -> Job:
    """One kernel, through the array functions."""
    eager = function_for(op)
    if op.startswith("cross_entropy"):
        return Job(
            lambda x, target: sl.cross_entropy_with_grad(x, target, dtype=torch.float32)[1],
            eager,
            _labelled if op.endswith("index") else _with_target,
            OPS[op],
            eager_needs_autograd=True,
        )
    own = getattr(sl, op)
    if not op.endswith("_backward"):
        return Job(lambda x: own(x, 1), lambda x: eager(x, 1), _logits, OPS[op])
    forward = getattr(torch, op.removesuffix("_backward"))
    return Job(
        lambda grad, output: own(grad, output, 1),
        lambda grad, output: eager(grad, output, 1, grad.dtype),
        lambda x, dtype: (torch.randn_like(x, dtype=dtype), forward(x, 1).to(dtype)),
        OPS[op],
    )


def _training_loss(eager: Function, **options: Any) -> Job:
    """The forward pass reads the logits, and the backward pass reads them and writes a gradient."""
    return Job(lambda x, y: st.cross_entropy(x, y, **options), eager, _labelled, 3, True, True)


def _with_z_loss(x: Any, labels: Any) -> Any:
    return functional.cross_entropy(x, labels) + Z_LOSS * x.logsumexp(1).square().mean()


def _eager_kl(student: Any, teacher: Any) -> Any:
    dtype = torch.promote_types(student.dtype, torch.float32)
    log_s, log_t = (x.log_softmax(1, dtype) for x in (student, teacher))
    return functional.kl_div(log_s, log_t, reduction="batchmean", log_target=True)


def _eager_filter(x: Any, top_k: int = 0, top_p: float = 1.0) -> Any:
    """As transformers does it, but with equal logits kept together."""
    z = x.to(torch.promote_types(x.dtype, torch.float32)) / TEMPERATURE
    if top_k:
        return z.masked_fill(z < z.topk(min(top_k, z.shape[1])).values[:, -1:], -math.inf)
    ordered = z.sort().values
    dropped = (ordered.softmax(1).cumsum(1) <= 1 - top_p).sum(1, keepdim=True)
    return z.masked_fill(z < ordered.gather(1, dropped), -math.inf)


def _sampling(**filters: Any) -> Job:
    def eager(x: Any) -> Any:
        # What torch.multinomial does, without its wait for the host.
        p = _eager_filter(x, **filters).softmax(1)
        return (p / torch.empty_like(p).exponential_()).argmax(1)

    def own(x: Any) -> Any:
        return st.sample(x, temperature=TEMPERATURE, seed=0, **filters)

    def exact_logprob(x: Any) -> Any:
        # The filters work on the values, and these are the same in any dtype that holds them.
        token = own(x.float()).token
        return _eager_filter(x, **filters).log_softmax(1).gather(1, token[:, None])[:, 0]

    check = Job(lambda x: own(x).logprob, exact_logprob, _logits, 1)
    return Job(own, eager, _logits, 1, is_for_tokens=True, check=check)


JOBS = {
    "loss": _training_loss(functional.cross_entropy),
    "loss_forward": Job(st.cross_entropy, functional.cross_entropy, _labelled, 1),
    "loss_temperature": _training_loss(
        lambda x, y: functional.cross_entropy(x / TEMPERATURE, y), temperature=TEMPERATURE
    ),
    "loss_softcap": _training_loss(
        lambda x, y: functional.cross_entropy(SOFTCAP * (x / SOFTCAP).tanh(), y), softcap=SOFTCAP
    ),
    "loss_z": _training_loss(_with_z_loss, z_loss=Z_LOSS),
    "loss_smoothing": _training_loss(
        lambda x, y: functional.cross_entropy(x, y, label_smoothing=SMOOTHING),
        label_smoothing=SMOOTHING,
    ),
    "softmax_scale": Job(
        lambda x: st.softmax(x, 1, scale=SCALE), lambda x: (x * SCALE).softmax(1), _logits, 2
    ),
    "softmax_mask": Job(
        lambda x, mask: st.softmax(x, 1, scale=SCALE, mask=mask),
        lambda x, mask: (x * SCALE).masked_fill(~mask, -math.inf).softmax(1),
        _with_mask,
        2,
    ),
    "head": Job(
        st.linear_cross_entropy,
        lambda hidden, weight, y: functional.cross_entropy(functional.linear(hidden, weight), y),
        _head,
        None,
        True,
        True,
        is_for_tokens=True,
    ),
    "distillation": Job(st.distillation_loss, _eager_kl, _with_teacher, 5, True, True, True),
    "sample_top_k": _sampling(top_k=TOP_K),
    "sample_top_p": _sampling(top_p=TOP_P),
    **{op: _array_function(op) for op in OPS},
}
