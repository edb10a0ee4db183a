"""The derivative of the heads, for eager calls and for the operators.

There are three ways to the gradients, from the cheapest to the dearest:

- An eager call keeps its logits if they are few enough, and the backward pass starts from them.
- A sum or a mean finds its gradients in the forward pass, and the backward pass only scales them.
- Otherwise the backward pass makes the logits again, which is a fourth product.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane.torch import _compat, _reference
from softlane.torch._autograd import is_one_kernel, padded
from softlane.torch._library import flat, library, ops, packed
from softlane.torch._operators import result_like
from softlane.torch.head import _kernels
from softlane.torch.head._kernels import Upstream
from softlane.torch.head._layer import OPERANDS, Layer, Options
from softlane.torch.head._tasks import Divergence, Scores, Task

NOTHING = [False] * OPERANDS


def early_gradients(layer: Layer, task: Task, learners: Sequence[bool]) -> list[bool]:
    """Returns which gradients a forward pass finds, if it does not keep its logits."""
    return list(learners) if task.is_reduced() and layer.linear_weight is not None else NOTHING


def _save(ctx: Any, layer: Layer, task: Task, options: Options, early: Any, output: Any) -> int:
    """Returns how many of the output's tensors are the task's results."""
    count, tensors = len(output) - sum(early), task.tensors()
    ctx.mark_non_differentiable(*output[min(2 if isinstance(task, Scores) else 1, count) :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*layer[:OPERANDS], *tensors)
    ctx.dtype, ctx.task, ctx.options = (
        layer.dtype,
        task.with_tensors(*[None] * len(tensors)),
        options,
    )
    ctx.early, ctx.found, ctx.kept_logits = list(early), output[count:], None
    return count


def _scaled(gradient: Tensor, factor: Tensor, dtype: Any) -> Tensor:
    if not _compat.is_direct(gradient, factor):
        return _reference.scale_gradient(gradient.detach(), factor, dtype)
    result = gradient.detach() if dtype == gradient.dtype else result_like(gradient, dtype)
    _native.torch_scale_gradient(gradient, factor, result)
    return result


def _gradients(ctx: Any, needed: list[bool], grads: Any) -> list[Tensor | None]:
    saved, options = ctx.saved_tensors, ctx.options
    layer, task = (
        Layer._make((*saved[:OPERANDS], ctx.dtype)),
        ctx.task.with_tensors(*saved[OPERANDS:]),
    )
    upstream = Upstream(grads[0], grads[1] if isinstance(task, Scores) else None)
    given = [grad for grad in upstream if grad is not None]
    if not given:
        return []
    if not is_one_kernel() or any(map(_compat.is_batched, given)):
        if options.group is not None:
            raise RuntimeError(
                "softlane: with classes split over processes, a head's backward pass cannot be "
                "differentiated or batched"
            )

        def by_reference(*operands: Any) -> Any:
            return task.reference(Layer._make((*operands, ctx.dtype)), options.num_classes)

        return _reference.gradients(by_reference, saved[:OPERANDS], needed, upstream)

    if upstream.grad_output is None:
        upstream = Upstream(given[0].new_zeros(()), given[0])
    # This pass uses these up, so a graph that was retained has to find them again.
    found, kept_logits, ctx.found, ctx.kept_logits = ctx.found, ctx.kept_logits, (), None
    if found and needed == ctx.early:
        dtypes = zip(_kernels.gradient_types(layer, options, True), needed, strict=True)
        wanted = [dtype for dtype, is_on in dtypes if is_on]
        found = [_scaled(x, given[0], dtype) for x, dtype in zip(found, wanted, strict=True)]
    elif _compat.is_direct(*saved, *upstream):
        found = _kernels.run(layer, task, options, upstream, needed, kept_logits)
    else:
        found = _kernels.OPERATORS[type(task)](*flat(layer, task, options, upstream, needed))
    remaining = iter(found[len(found) - sum(needed) :])
    gradients = [next(remaining) if is_on else None for is_on in needed]
    if options.group is not None and layer.linear_weight is not None:
        for i in (Layer._fields.index("input"), Layer._fields.index("low_rank_input")):
            gradients[i] = ops.sum_over_ranks(gradients[i], options.group) if needed[i] else None
    return gradients


def _backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
    return padded(ctx, _gradients(ctx, list(ctx.needs_input_grad[:OPERANDS]), grads))


def _save_operator(kernel: Any, ctx: Any, inputs: Any, output: Any) -> None:
    layer, task, options, upstream, needed = packed(kernel, inputs)
    _save(ctx, layer, task, options, needed, output)
    if upstream.grad_output is not None:
        ctx.found = ()


for _task, _kernel in _kernels.KERNELS.items():
    torch.library.register_autograd(
        _kernels.OPERATORS[_task],
        _backward,
        setup_context=functools.partial(_save_operator, _kernel),
        lib=library,
    )


class SoftlaneHead(torch.autograd.Function):  # type: ignore[misc]
    """An eager call. Its arguments are a layer's operands, and then all else as one tuple."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        """Returns the task's results."""
        (op, layer, task, options), learners = arguments[OPERANDS], ctx.needs_input_grad[:OPERANDS]
        teacher = task.teacher if isinstance(task, Divergence) else None
        step, x = _kernels.pass_for(layer, options), layer.input
        kept_logits, early = None, NOTHING
        if size := _native.torch_kept_logits_bytes(op, layer, step, learners[1], teacher):
            kept_logits = _compat.cached(x.new_empty(size, dtype=torch.uint8), x)
        else:
            early = early_gradients(layer, task, learners)
        output = _kernels.run(layer, task, options, Upstream(), early, kept_logits)
        count = _save(ctx, layer, task, options, early, output)
        ctx.kept_logits = kept_logits
        return tuple(output[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        """Returns the gradients of the operands."""
        return _backward(ctx, grads)


apply_directly = _compat.direct_apply(SoftlaneHead)
