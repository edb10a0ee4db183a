"""The fused head as an operator with its derivative. It is opaque to torch.compile.

Its logits come from a linear layer, or without a `linear_weight` are `x` itself with the classes
last. A sum or a mean finds its gradients in the forward pass, but for one factor. Results for each
token have upstream gradients that differ, so their backward pass makes the logits again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from softlane import _native
from softlane._loss import LossConfig
from softlane.torch import _autograd, _compat, _reference
from softlane.torch._arguments import compute_type
from softlane.torch._operators import (
    LOSS_CONFIG,
    TOKEN_RESULTS,
    empty_results,
    library,
    operator,
    ops,
    result_like,
)
from softlane.torch.head import _chunks, _shards

# The largest float16 gradient of a logit is put near this. That leaves a factor of 32 for a z-loss
# or an entropy, and probabilities down to 3e-8 their full precision.
_FLOAT16_PEAK = 2.0**11
_RESULTS = {"token_logprobs": TOKEN_RESULTS, "token_logprobs_and_means": (*TOKEN_RESULTS, "mean")}
SCHEMA = (
    "Tensor x, Tensor? linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    "Tensor? sample_weight, str op, ScalarType dtype, int budget, str? group, int? num_classes, "
    f"bool[] learns, {LOSS_CONFIG}"
)


class Head(NamedTuple):
    """The arguments of the operators. `dtype` is that of the linear layer's operands."""

    x: Tensor
    linear_weight: Any
    linear_bias: Any
    target: Tensor
    weight: Any
    sample_weight: Any
    op: str
    dtype: torch.dtype
    budget: int
    group: str | None
    num_classes: int | None
    learns: Any
    config: LossConfig

    @staticmethod
    def of(arguments: Any) -> "Head":
        """Collects an operator's arguments. Hidden states are a matrix, so their labels go flat."""
        head = Head._make((*arguments[:12], LossConfig(*arguments[12:])))
        return head if head.linear_weight is None else head._replace(target=head.target.flatten())

    @property
    def names(self) -> tuple[str, ...]:
        """The results for each token."""
        return _RESULTS.get(self.op, ("loss", "statistics"))

    @property
    def has_entropy(self) -> bool:
        """Whether the results are those of `token_logprobs`."""
        return self.op in _RESULTS

    @property
    def gradients_in_forward(self) -> list[bool]:
        """Which gradients the forward pass finds."""
        is_fused = self.linear_weight is not None and self.config.reduction != "none"
        return [is_fused and is_on for is_on in self.learns]


def linear(layer: Any, counts: Tensor, dtype: torch.dtype, num_classes: int | None) -> Tensor:
    """Returns all of a layer's logits at once. Tokens that do not count are taken as zeros."""
    (x, weight, bias), classes = layer, slice(num_classes)
    operand = _chunks.operand_type(dtype, x.device)
    own = x.where(counts.unsqueeze(-1), 0), weight[classes], None if bias is None else bias[classes]
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        return torch.nn.functional.linear(
            *(t if t is None else t.to(dtype).to(operand) for t in own)
        )


def all_logits(head: Head) -> Tensor:
    """Returns them at once, without their padding."""
    if head.linear_weight is None:
        return head.x[..., : head.num_classes]
    return linear(head[:3], head.target != head.config.ignore_index, head.dtype, head.num_classes)


def _mean_logits(logits: Tensor, config: LossConfig) -> Tensor:
    """Returns each row's mean after the cap and the temperature."""
    wide, cap = compute_type(logits.dtype), config.softcap
    if cap is None:
        return logits.mean(-1, dtype=wide) / config.temperature
    # A few rows at a time, for the memory.
    means = [(rows.to(wide) / cap).tanh_().mean(-1) for rows in logits.split(8)]
    return torch.cat(means) * (cap / config.temperature)


def reference(*arguments: Any) -> tuple[Tensor, ...]:
    """Returns the loss, or the results of `token_logprobs`, from all logits at once."""
    head = Head.of(arguments)
    op, logits = (
        _reference.token_logprobs if head.has_entropy else _reference.loss,
        all_logits(head),
    )
    results = op(logits, *head[3:6], compute_type(head.dtype), *head.config)
    return (
        (*results, _mean_logits(logits.detach(), head.config)) if "mean" in head.names else results
    )


class Pass:
    """One pass over the tokens, in the forward or the backward direction."""

    def __init__(self, head: Head, vocabulary: _shards.Vocabulary) -> None:
        self.head, self.vocabulary = head, vocabulary
        self.group = None if head.group is None else _compat.process_group(head.group)
        self.config = head.config._replace(reduction="none")
        self.wide = compute_type(head.dtype)
        self.shard = (vocabulary.first, vocabulary.classes, head.has_entropy)

    def tensors(self, rows: Any, logits: Tensor) -> tuple[Any, ...]:
        """Returns the first arguments of the kernels."""
        _, _, _, target, weight, by_row = self.head[:6]
        return logits, target[rows], weight, None if by_row is None else by_row[rows], self.config

    def forward(self, rows: Any, logits: Tensor, gain: Tensor | None) -> dict[str, Tensor]:
        """Returns a chunk's results. With a `gain` it replaces the logits by their gradient."""
        tensors, batch, op = self.tensors(rows, logits), logits.shape[:-1], self.head.op
        results = empty_results(batch, logits, self.wide, self.head.names[:4])
        if self.group is None:
            wanted = results if gain is None else results | {"grad": logits}
            _native.torch_loss_forward(op, *tensors, wanted, gain, None)
            if "mean" in self.head.names:
                results["mean"] = _mean_logits(logits, self.config)
            return results
        own = empty_results(batch, logits, self.wide, ["summary"])
        _native.torch_loss_forward(op, *tensors, own, None, self.shard)
        summaries = _shards.all_gather(self.group, own["summary"])
        _native.torch_merge_shards(summaries, self.config, results)
        if gain is not None:
            self.backward(rows, logits, (results["statistics"], None, gain, None), logits)
        return results

    def backward(self, rows: Any, logits: Tensor, saved: Any, out: Tensor) -> None:
        """`saved` has the chunk's statistics and entropy, and the two upstream gradients."""
        shard = None if self.group is None else self.shard
        _native.torch_loss_backward(*self.tensors(rows, logits), *saved, out, shard)

    def run(self, needed: Any, loss_of_chunk: Callable[[Any, Tensor], None]) -> list[Any]:
        """Runs the loop over chunks."""
        head = self.head
        counts = head.target != self.config.ignore_index
        return _chunks.for_each_chunk(
            head[:3], head.dtype, counts, self.vocabulary, needed, loss_of_chunk
        )

    def gradients(self, of_chunk: Callable[[Any, Tensor, Tensor], None], gain: Tensor) -> list[Any]:
        """Runs a backward pass. `of_chunk(rows, logits, out)` writes a gradient times `gain`."""
        head = self.head
        if head.linear_weight is None:
            result, real = result_like(head.x, head.x.dtype), self.vocabulary.own
            result[..., real:] = 0
            of_chunk(..., head.x[..., :real], result[..., :real])
            return [result]
        found = self.run(head.learns, lambda rows, logits: of_chunk(rows, logits, logits))
        return [g.div_(gain) if head.dtype == torch.float16 else g for g in found if g is not None]

    def gain(self, *grads: Tensor | None) -> Tensor:
        """Returns a power of two that keeps the logits' gradient within the range of its dtype."""
        head, one = self.head, self.head.x.new_ones((), dtype=self.wide)
        is_float16 = _chunks.operand_type(head.dtype, one.device) == torch.float16
        if not is_float16 or head.linear_weight is None or not len(head.target):
            return one
        counts = head.target != self.config.ignore_index
        sizes = (grad.abs().where(counts, 0).max() for grad in grads if grad is not None)
        peak = sum(sizes, 0 * one) if grads else one
        if head.weight is not None:
            peak = peak * head.weight.abs().max().to(self.wide)
        return _chunks.gain_for(_FLOAT16_PEAK * self.config.temperature, peak).to(self.wide)

    def norm(self) -> Tensor:
        """Returns what the sum of the losses is divided by, in float64."""
        if self.head.config.reduction != "mean":
            return self.head.x.new_ones((), dtype=torch.float64)
        weights = _reference.row_weights(*self.head[3:6], self.config.ignore_index)
        return weights.sum(dtype=torch.float64)


def inverse(norm: Tensor) -> Tensor:
    """Returns what a mean's gradient is multiplied by."""
    return norm.reciprocal().where(norm != 0, 0)


def vocabulary_for(head: Head, labels: Tensor, name: str) -> _shards.Vocabulary:
    """Checks the labels and the options on every process, and returns this one's classes."""
    is_layer = head.linear_weight is not None
    sizes = len(head.linear_weight) if is_layer else head.x.shape[-1], head.budget, head.num_classes
    numbers = [
        option if isinstance(option, str | None) else float(option) for option in head.config
    ]
    alike = (
        numbers,
        head.x.dtype,
        getattr(head.weight, "shape", None),
        is_layer and head.learns[0] and head.x.shape,
    )
    group = None if head.group is None else _compat.process_group(head.group)
    return _shards.validate_across_ranks(
        head.op, group, labels, head.config.ignore_index, sizes, alike, name
    )


def _empty_head(*arguments: Any) -> list[Tensor]:
    head = Head.of(arguments)
    x, wide = head.x, compute_type(head.dtype)
    results = list(empty_results(head.target.shape, x, wide, head.names).values())
    if head.config.reduction != "none":
        results[0] = x.new_empty((), dtype=wide)
    found = [t for t, is_on in zip(head[:3], head.gradients_in_forward, strict=True) if is_on]
    found = [t.new_empty(t.shape, dtype=wide) for t in found]
    vocabulary = torch.empty(len(_shards.Vocabulary._fields), dtype=torch.int64, device="cpu")
    return [*results, vocabulary, *found, *([x.new_empty((), dtype=wide)] if found else [])]


@operator(f"({SCHEMA}) -> Tensor[]", _empty_head)
def head_loss(*arguments: Any) -> list[Tensor]:
    """Returns the results, the Vocabulary, and any gradients with the factor that they lack."""
    head = Head.of(arguments)
    x, weight, needed = head.x, head.weight, head.gradients_in_forward
    is_layer = head.linear_weight is not None
    vocabulary = vocabulary_for(head, arguments[3], "target")
    if weight is not None and weight.shape != (vocabulary.classes,):
        raise ValueError(
            f"{head.op}: weight has shape {tuple(weight.shape)}, but must be "
            f"({vocabulary.classes},), one for each class"
        )
    own, found = Pass(head, vocabulary), []
    gain = own.gain() if any(needed) else None
    if is_layer:
        results = empty_results(head.target.shape, x, own.wide, head.names)
        for result in results.values():
            result.zero_()

        def loss_of_chunk(rows: Any, logits: Tensor) -> None:
            for name, values in own.forward(rows, logits, gain).items():
                results[name][rows] = values

        found = [gradient for gradient in own.run(needed, loss_of_chunk) if gradient is not None]
    else:
        results = own.forward(..., x[..., : vocabulary.own], None)
    if head.config.reduction != "none":
        norm, total = own.norm(), results["loss"].sum(dtype=torch.float64)
        results["loss"] = _reference.divided(total, norm).to(own.wide)
        found += [(inverse(norm) / gain).to(own.wide)] if found else []
    return [*results.values(), torch.tensor(vocabulary, device="cpu"), *found]


def empty_gradients(head: Head) -> list[Tensor]:
    """Returns tensors in the form of a backward pass's results."""
    if head.linear_weight is None:
        return [torch.empty_like(head.x)]
    wanted = [t for t, is_on in zip(head[:3], head.learns, strict=True) if is_on]
    return [t.new_empty(t.shape, dtype=compute_type(head.dtype)) for t in wanted]


@operator(
    "(Tensor vocabulary, Tensor statistics, Tensor? entropy, Tensor grad, Tensor? entropy_grad, "
    f"{SCHEMA}) -> Tensor[]",
    lambda *arguments: empty_gradients(Head.of(arguments[5:])),
)
def head_loss_backward(vocabulary: Tensor, *arguments: Any) -> list[Tensor]:
    """Returns the gradients that `learns` names. That of the hidden states is this rank's share."""
    (statistics, entropy, grad, entropy_grad), head = arguments[:4], Head.of(arguments[4:])
    own = Pass(head, _shards.Vocabulary(*vocabulary.tolist()))
    if head.config.reduction == "mean":
        factor = inverse(own.norm())
        grad = (grad * factor).where(factor != 0, 0)
    gain = own.gain(grad, entropy_grad)
    grads = [g if g is None else (g * gain).expand(head.target.shape) for g in (grad, entropy_grad)]

    def of_chunk(rows: Any, logits: Tensor, out: Tensor) -> None:
        saved = [t if t is None else t[rows] for t in (statistics, entropy, *grads)]
        own.backward(rows, logits, saved, out)

    return own.gradients(of_chunk, gain)


@operator("(Tensor x, str group) -> Tensor", lambda x, _group: torch.empty_like(x))
def sum_over_ranks(x: Tensor, group: str) -> Tensor:
    """Returns the sum of every process's tensor."""
    total = x.clone()
    dist.all_reduce(total, group=_compat.process_group(group))
    return total


def refuse_higher_derivative(op: str, group: str | None) -> None:
    """Raises if there is a group, of which the reference knows nothing."""
    if group is not None:
        raise RuntimeError(
            f"{op}: with classes split over processes, a backward pass cannot be "
            "differentiated or batched"
        )


def in_their_places(found: Any, needed: Any, group: str | None) -> list[Tensor | None]:
    """Returns a layer's three gradients or Nones, with the hidden states' summed over the group."""
    found = list(found)
    if group is not None and needed[0]:
        found[0] = ops.sum_over_ranks(found[0], group)
    return [found.pop(0) if is_on else None for is_on in needed]


def scaled(found: Any, needed: Any, factor: Tensor, counts: Tensor) -> list[Tensor]:
    """Multiplies a layer's gradients in place. What no token has added to stays 0, even for inf."""
    factors = factor.where(counts, 0).unsqueeze(-1), *[factor.where(counts.any(), 0)] * 2
    wanted = [own for own, is_on in zip(factors, needed, strict=True) if is_on]
    return [gradient.detach().mul_(own) for gradient, own in zip(found, wanted, strict=True)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    count = len(Head.of(inputs).names)
    entropy = output[2].detach().clone() if count > 2 else None
    ctx.mark_non_differentiable(output[1], *output[min(count, 3) :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:6], output[1], entropy)
    ctx.options, ctx.vocabulary, ctx.found = inputs[6:], output[count], output[count + 1 :]


def _backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
    *tensors, statistics, entropy = ctx.saved_tensors
    head, needed = Head.of((*tensors, *ctx.options)), list(ctx.needs_input_grad[:3])
    grad = statistics.new_zeros(()) if grads[0] is None else grads[0]
    entropy_grad, unused = None if entropy is None else grads[2], [None] * (len(ctx.options) + 3)
    if not _autograd.is_one_kernel() or _compat.is_batched(grad):
        refuse_higher_derivative(head.op, head.group)
        found = _reference.gradients(
            lambda *layer: reference(*layer, *tensors[3:], *ctx.options),
            tensors[:3], needed, [grads[0], entropy_grad],
        )  # fmt: skip
        return *found, *unused
    # They are handed over without a copy, so a graph that was retained has to find them again.
    found, ctx.found = ctx.found, ()
    if found and needed == head.gradients_in_forward:
        counts = (head.target != head.config.ignore_index) & (found[-1] != 0)
        found = scaled(found[:-1], needed, grad * found[-1], counts)
    else:
        arguments = statistics, entropy, grad, entropy_grad, *head[:11], needed, *head.config
        is_eager = _compat.is_eager(grad, entropy_grad, statistics, *tensors)
        kernel = head_loss_backward if is_eager else ops.head_loss_backward
        found = kernel(ctx.vocabulary, *arguments)
    group = None if head.linear_weight is None else head.group
    return *in_their_places(found, needed, group), *unused


torch.library.register_autograd("softlane::head_loss", _backward, setup_context=_save, lib=library)


class SoftlaneHead(torch.autograd.Function):  # type: ignore[misc]
    """The same without the operator, so that a dispatch mode sees the matrix products."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        """Returns the results for the tokens, and keeps the rest."""
        output = head_loss(*arguments)
        _save(ctx, arguments, output)
        return tuple(output[: len(Head.of(arguments).names)])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        """Returns the gradients of the first three arguments."""
        return _backward(ctx, grads)
