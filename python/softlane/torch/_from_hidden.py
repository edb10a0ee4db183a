"""Autograd for a Scoring of the logits of a linear layer, which exist one chunk at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softlane.torch import _from_logits, _unfused
from softlane.torch._scoring import Scoring, inverse, reduced

Gradients = list[Tensor | None]

# The largest float16 gradient of a logit is put near this. That leaves a factor of 32 for a z-loss
# or an entropy, and probabilities down to 3e-8 their full precision.
_FLOAT16_PEAK = 2.0**11
# Matrix products work in tiles of up to this many rows.
_TILE_ROWS = 64


def operand_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """On a CPU, PyTorch has no product of half-precision matrices with a float32 result."""
    return torch.promote_types(dtype, torch.float32) if device.type == "cpu" else dtype


def _multiply(a: Tensor, b: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    wider = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    return torch.addmm(out, a, b, out=out, **wider) if adds else torch.mm(a, b, out=out, **wider)


class _Chunks:
    """One pass over the tokens that count, and the gradients that it adds up."""

    def __init__(self, inputs: Any, labels: Tensor, scoring: Scoring, dtype: torch.dtype) -> None:
        assert scoring.vocabulary is not None
        self.inputs, self.labels, self.scoring = inputs, labels, scoring
        self.hidden, weight, bias = inputs
        self.dtype = operand_type(dtype, labels.device)
        self.wide = torch.promote_types(dtype, torch.float32)
        self.classes = scoring.vocabulary.own
        self.weight = weight[: self.classes].to(dtype).to(self.dtype)
        self.bias = None if bias is None else bias[: self.classes].to(dtype).to(self.dtype)
        self.input_type = dtype

        self.kept = (labels != scoring.ignore_index).nonzero()[:, 0]
        rows = scoring.vocabulary.budget // (scoring.vocabulary.widest * self.dtype.itemsize)
        self.size = min(rows - rows % _TILE_ROWS or max(rows, 1), len(self.kept))
        self.gradients: Gradients = [None, None, None]
        self.is_started = False

    def __iter__(self) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Yields each chunk's rows, hidden states and logits. All logits lie in one buffer."""
        buffer = self.weight.new_empty(self.size, self.classes)
        for first in range(0, len(self.kept), max(self.size, 1)):
            rows: Any = slice(first, first + self.size)
            if len(self.kept) < len(self.labels):
                rows = self.kept[rows]
            hidden = self.hidden[rows].to(self.input_type).to(self.dtype)
            logits = buffer[: len(hidden)]
            if self.bias is None:
                torch.mm(hidden, self.weight.T, out=logits)
            else:
                torch.addmm(self.bias, hidden, self.weight.T, out=logits)
            yield rows, hidden, logits

    def gain(self, loss_grad: Tensor, entropy_grad: Tensor | None = None) -> Tensor:
        """Returns a power of two that keeps the logits' gradient within the range of its dtype."""
        one = loss_grad.new_ones((), dtype=self.wide)
        if self.dtype != torch.float16 or loss_grad.numel() == 0:
            return one
        peak = loss_grad.abs().max()
        if self.scoring.weight is not None:
            peak = peak * self.scoring.weight.abs().max().to(self.wide)
        if entropy_grad is not None:
            peak = peak + entropy_grad.abs().max()
        exponent = (_FLOAT16_PEAK * self.scoring.extras.temperature / peak).log2().floor()
        return exponent.clamp(-100, 100).exp2().to(self.wide)

    def start_gradients(self, needed: Any) -> None:
        """Makes room for the gradients that are needed."""
        self.gradients = [
            torch.empty(x.shape, dtype=self.wide, device=x.device) if is_on else None
            for x, is_on in zip(self.inputs, needed, strict=False)
        ]
        of_hidden, of_weight, of_bias = self.gradients
        if of_hidden is not None and len(self.kept) < len(self.labels):
            of_hidden.zero_()
        if of_weight is not None:
            of_weight[self.classes if len(self.kept) else 0 :].zero_()
        if of_bias is not None:
            of_bias.zero_()

    def add_gradients(self, rows: Any, hidden: Tensor, of_logits: Tensor) -> None:
        """Takes a chunk's gradient back through the linear layer."""
        of_hidden, of_weight, of_bias = self.gradients
        if of_hidden is not None and isinstance(rows, slice):
            _multiply(of_logits, self.weight, of_hidden[rows])
        elif of_hidden is not None:
            of_hidden[rows] = _multiply(of_logits, self.weight, of_hidden.new_empty(hidden.shape))
        if of_weight is not None:
            _multiply(of_logits.T, hidden, of_weight[: self.classes], adds=self.is_started)
        if of_bias is not None:
            of_bias[: self.classes] += of_logits.sum(0, dtype=self.wide)
        self.is_started = True


def _finished(gradients: Gradients, factor: Tensor | None, scoring: Scoring) -> Any:
    """Scales the gradients in place, and joins the processes' shares of the hidden states'."""
    if scoring.is_shared and gradients[0] is not None:
        assert scoring.vocabulary is not None
        dist.all_reduce(gradients[0], group=scoring.vocabulary.group)
    for gradient in gradients:
        if gradient is not None and factor is not None:
            gradient.mul_(factor)
    return *gradients, None, None, None, None


def _forward(chunks: _Chunks) -> tuple[Tensor, Tensor]:
    """Returns each token's loss and statistics."""
    scoring, labels = chunks.scoring, chunks.labels
    losses = labels.new_zeros(len(labels), dtype=chunks.wide)
    statistics = losses.new_zeros(len(labels), 4 if scoring.extras.entropy else 2)
    for rows, _, logits in chunks:
        losses[rows], statistics[rows] = scoring.forward(logits, labels[rows], chunks.wide)
    return losses, statistics


def unfused(inputs: Any, target: Tensor, scoring: Scoring, dtype: torch.dtype) -> Any:
    """Returns what the two Functions do, for a call without shards, from all logits at once."""
    dtype, given = operand_type(dtype, target.device), dtype
    with torch.autocast(target.device.type if not target.is_meta else "cpu", enabled=False):
        operands = (None if x is None else x.to(given).to(dtype) for x in inputs)
        return _from_logits.unfused(torch.nn.functional.linear(*operands), target, scoring)


def _unfused_gradients(ctx: Any, scoring: Scoring, grads: Any) -> Any:
    *inputs, labels = ctx.saved_tensors[:4]
    gradients = _unfused.gradients(
        lambda *inputs: unfused(inputs, labels, scoring, ctx.dtype),
        inputs,
        ctx.needs_input_grad,
        grads,
    )
    return *gradients, None, None, None, None


class PerToken(torch.autograd.Function):  # type: ignore[misc]
    """Results for each token. Their upstream gradients differ, so the logits are made twice."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Takes hidden states, weight, bias, labels, Scoring, the operands' dtype and "none"."""
        *inputs, labels, ctx.scoring, ctx.dtype, _ = arguments
        losses, statistics = _forward(_Chunks(inputs, labels, ctx.scoring, ctx.dtype))
        ctx.save_for_backward(*inputs, labels, statistics, ctx.scoring.weight)
        return _from_logits.results_of(ctx, losses, statistics, ctx.scoring)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Returns the gradients of the first three."""
        (*inputs, labels, statistics, _), scoring = ctx.saved_tensors, ctx.scoring
        loss_grad, entropy_grad = upstream = _from_logits.upstream_of(grads, statistics)
        if not _from_logits.is_one_kernel(upstream, scoring):
            return _unfused_gradients(ctx, scoring, upstream)
        chunks = _Chunks(inputs, labels, scoring, ctx.dtype)
        gain = chunks.gain(loss_grad, entropy_grad)
        chunks.start_gradients(ctx.needs_input_grad)
        for rows, hidden, logits in chunks:
            own = (
                loss_grad[rows] * gain,
                None if entropy_grad is None else entropy_grad[rows] * gain,
            )
            scoring.backward(logits, labels[rows], statistics[rows], own, logits)
            chunks.add_gradients(rows, hidden, logits)
        return _finished(
            chunks.gradients, 1 / gain if chunks.dtype == torch.float16 else None, scoring
        )


class Reduced(torch.autograd.Function):  # type: ignore[misc]
    """A sum or a mean. The forward pass finds the gradients but for one factor."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Takes what PerToken does, but with "sum" or "mean"."""
        *inputs, labels, ctx.scoring, ctx.dtype, ctx.reduction = arguments
        ctx.save_for_backward(*inputs, labels, ctx.scoring.weight)
        ctx.norm = ctx.scoring.norm(labels, ctx.reduction)
        losses = Reduced._run(ctx, inputs, labels)
        return (reduced(losses, ctx.norm).to(losses.dtype),)

    @staticmethod
    def _run(ctx: Any, inputs: Any, labels: Tensor) -> Tensor:
        chunks = _Chunks(inputs, labels, ctx.scoring, ctx.dtype)
        losses = labels.new_zeros(len(labels), dtype=chunks.wide)
        ctx.gain = chunks.gain(losses.new_ones(()))
        chunks.start_gradients(ctx.needs_input_grad)
        for rows, hidden, logits in chunks:
            losses[rows] = ctx.scoring.replace_by_gradient(logits, labels[rows], ctx.gain)
            chunks.add_gradients(rows, hidden, logits)
        ctx.gradients = chunks.gradients
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """Returns the gradients of the first three."""
        *inputs, labels, _ = ctx.saved_tensors
        if not _from_logits.is_one_kernel([grad], ctx.scoring):
            return _unfused_gradients(ctx, replace(ctx.scoring, reduction=ctx.reduction), [grad])
        # They are handed over without a copy, so a graph that was retained has to find them again.
        if ctx.gradients is None:
            Reduced._run(ctx, inputs, labels)
        gradients, ctx.gradients = ctx.gradients, None
        factor = (grad * inverse(ctx.norm) / ctx.gain).to(ctx.gain.dtype)
        return _finished(gradients, factor, ctx.scoring)
