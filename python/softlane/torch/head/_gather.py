"""The log-probabilities of K classes of each row, as an operator with its derivative.

The loss's kernels find each row's statistics and the dense part of its gradient. The K entries
themselves are few, and take PyTorch's operations.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softlane.torch import _autograd, _compat, _reference
from softlane.torch._arguments import compute_type
from softlane.torch._operators import library, operator, ops
from softlane.torch.head import _operators, _shards
from softlane.torch.head._operators import SCHEMA, Head, Pass


def reference(index: Tensor, *arguments: Any) -> Tensor:
    """Returns the same from all logits at once."""
    head = Head.of(arguments)
    logits = _operators.all_logits(head)
    rows = index.reshape(*logits.shape[:-1], index.shape[-1])
    return _reference.gather_logprobs(logits, rows, head.config).reshape(index.shape)


class _Picks:
    """Some rows' K classes, among those that this process holds."""

    def __init__(self, own: Pass, index: Tensor, logits: Tensor) -> None:
        self.places = index - own.vocabulary.first
        self.is_own = (self.places >= 0) & (self.places < logits.shape[-1])
        found = logits.new_zeros(index.shape)
        if logits.shape[-1]:
            found = logits.gather(-1, self.places.where(self.is_own, 0))
        cap, temperature = own.config.softcap, own.config.temperature
        # As the kernels round them, so that the largest logit is their maximum.
        self.logits, self.slope = found.to(own.wide) * (1 / temperature), 1 / temperature
        if cap is not None:
            tanh = (found.to(own.wide) * (1 / cap)).tanh()
            self.logits, self.slope = tanh * (cap / temperature), (1 - tanh * tanh) / temperature

    def logprobs(self, statistics: Tensor) -> Tensor:
        """Returns 0 for padding, and for the classes of other processes."""
        below_max = (self.logits - statistics[..., :1]).clamp(max=0)
        return (below_max - statistics[..., 1:].log1p()).where(self.is_own, 0)


def _empty_gathered(index: Tensor, *arguments: Any) -> list[Tensor]:
    head = Head.of(arguments)
    wide = compute_type(head.dtype)
    return [
        head.x.new_empty(index.shape, dtype=wide),
        head.x.new_empty((*head.target.shape, 2), dtype=wide),
        torch.empty(len(_shards.Vocabulary._fields), dtype=torch.int64, device="cpu"),
    ]


@operator(f"(Tensor index, {SCHEMA}) -> Tensor[]", _empty_gathered)
def gather_logprobs(index: Tensor, *arguments: Any) -> list[Tensor]:
    """Returns the log-probabilities, each row's statistics, and the Vocabulary."""
    head = Head.of(arguments)
    own = Pass(head, _operators.vocabulary_for(head, index, "index"))
    result, statistics, _ = (x.zero_() for x in _empty_gathered(index, *arguments))
    by_row = (*head.target.shape, index.shape[-1])

    def take_chunk(rows: Any, logits: Tensor) -> None:
        statistics[rows] = found = own.forward(rows, logits, None)["statistics"]
        picks = _Picks(own, index.reshape(by_row)[rows], logits)
        result.view(by_row)[rows] = picks.logprobs(found)

    if head.linear_weight is None:
        take_chunk(..., head.x[..., : own.vocabulary.own])
    else:
        own.run([False] * 3, take_chunk)
    if own.group is not None:
        dist.all_reduce(result, group=own.group)
    return [result, statistics, torch.tensor(own.vocabulary, device="cpu")]


@operator(
    f"(Tensor vocabulary, Tensor statistics, Tensor grad, Tensor index, {SCHEMA}) -> Tensor[]",
    lambda *arguments: _operators.empty_gradients(Head.of(arguments[4:])),
)
def gather_logprobs_backward(
    vocabulary: Tensor, statistics: Tensor, grad: Tensor, index: Tensor, *arguments: Any
) -> list[Tensor]:
    """Returns the gradients that `learns` names. That of the hidden states is this rank's share."""
    head = Head.of(arguments)
    own = Pass(head, _shards.Vocabulary(*vocabulary.tolist()))
    index = index.reshape(*head.target.shape, index.shape[-1]).contiguous()
    grad = grad.reshape(index.shape).where(index >= 0, 0)
    gain = own.gain(grad.abs().sum(-1))
    grad = grad * gain
    total = grad.sum(-1, keepdim=True)
    # A class that is named twice gets both gradients.
    first = torch.searchsorted(index.sort(-1).values, index)
    by_class = torch.zeros_like(grad).scatter_add_(-1, first, grad).gather(-1, first)

    def take_chunk(rows: Any, logits: Tensor, out: Tensor) -> None:
        picks = _Picks(own, index[rows], logits)
        logprobs, all_classes = picks.logprobs(statistics[rows]), total[rows]
        # This is by_class - p total, arranged so that neither end of p cancels.
        own_gradient = torch.where(
            logprobs > -1,
            (by_class[rows] - all_classes) - all_classes * logprobs.expm1(),
            by_class[rows] - all_classes * logprobs.exp(),
        )
        own.backward(rows, logits, (statistics[rows], None, -all_classes[..., 0], None), out)
        at = picks.is_own.nonzero(as_tuple=True)
        out[(*at[:-1], picks.places[at])] = (own_gradient * picks.slope)[at].to(out.dtype)

    return own.gradients(take_chunk, gain)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:7], output[1])
    ctx.options, ctx.vocabulary = inputs[7:], output[2]


def _backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
    index, *tensors, statistics = ctx.saved_tensors
    head, needed = Head.of((*tensors, *ctx.options)), list(ctx.needs_input_grad[1:4])
    unused = [None] * (len(ctx.options) + 3)
    if not _autograd.is_one_kernel() or _compat.is_batched(grads[0]):
        _operators.refuse_higher_derivative(head.op, head.group)
        found = _reference.gradients(
            lambda *layer: [reference(index, *layer, *tensors[3:], *ctx.options)],
            tensors[:3], needed, grads[:1],
        )  # fmt: skip
        return None, *found, *unused
    arguments = statistics, grads[0], index, *head[:11], needed, *head.config
    found = ops.gather_logprobs_backward(ctx.vocabulary, *arguments)
    group = None if head.linear_weight is None else head.group
    return None, *_operators.in_their_places(found, needed, group), *unused


torch.library.register_autograd(
    "softlane::gather_logprobs", _backward, setup_context=_save, lib=library
)
