"""The derivatives of the operators.

An ordinary backward pass is one kernel. One that is itself differentiated, or batched, is written
in PyTorch's operations on softlane's softmax.
"""

from typing import Any

import torch
from torch import Tensor

from softlane.torch import _kernels, _operators
from softlane.torch._operators import is_direct, is_transformed, label_weights, ops
from softlane.torch._takes import widened


def _is_one_kernel() -> bool:
    return not (torch.is_grad_enabled() or is_transformed())


def unfused_softmax_backward(grad: Tensor, output: Tensor, dim: Any, is_log: bool) -> Tensor:
    """Returns the gradient of the input of softmax or log-softmax, in float32 or wider."""
    grad, output = widened(grad), widened(output)
    if is_log:
        return grad - output.exp() * grad.sum(dim, keepdim=True)
    return output * (grad - (grad * output).sum(dim, keepdim=True))


class _Dims(list[int]):
    """vmap would take a plain list apart, and expect a tangent for each dim."""


class _Rule:
    """An operator's derivatives, and the three ways into autograd that are made from them."""

    name: str

    def __init__(self) -> None:
        self.kernel = getattr(_kernels, self.name)
        self.operator = getattr(ops, self.name).default
        torch.library.register_autograd(
            self.operator, self.backward, setup_context=self.save, lib=_operators.library
        )

        def save_for_both_modes(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.save_for_forward(*self.save(ctx, inputs, output))

        # torch.func needs the second kind, whose calls take several times as long to set up.
        direct = self._function(forward=self.forward_and_save)
        # For tensors that pass `is_direct`. It leaves out Function.apply's look for transforms.
        self.apply_directly = super(torch.autograd.Function, direct).apply  # type: ignore[misc]
        self._transformable = self._function(
            forward=lambda *inputs: self.operator(*inputs),
            setup_context=save_for_both_modes,
            jvp=self.jvp,
        )
        self._transformable.generate_vmap_rule = True

    def _function(self, **methods: Any) -> Any:
        members = {
            key: staticmethod(f) for key, f in (methods | {"backward": self.backward}).items()
        }
        return type(
            f"Softlane{type(self).__name__.lstrip('_')}", (torch.autograd.Function,), members
        )

    def forward_and_save(self, ctx: Any, *inputs: Any) -> Tensor:
        """Calls the kernel, and returns its first result."""
        output = self.kernel(*inputs)
        self.save(ctx, inputs, output)
        return output

    def apply(self, *inputs: Any) -> Any:
        """Calls the operator, whatever is watching."""
        if not is_transformed():
            return self.operator(*inputs)
        return self._transformable.apply(*(_Dims(x) if type(x) is list else x for x in inputs))

    def save(self, ctx: Any, inputs: Any, output: Any) -> tuple[Tensor | None, ...]:
        """Keeps what the derivatives need, and returns the tensors among that."""
        raise NotImplementedError

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        """Returns the gradient of each input."""
        raise NotImplementedError

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        """Returns the tangent of each output."""
        raise NotImplementedError


class _Softmax(_Rule):
    name = "softmax"

    def save(self, ctx: Any, inputs: Any, output: Any) -> tuple[Tensor | None, ...]:
        x, ctx.dim, _, ctx.is_log = inputs
        ctx.dtype = x.dtype
        ctx.save_for_backward(output)
        return (output,)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), (output,) = grads, ctx.saved_tensors
        if _is_one_kernel():
            kernel = _kernels.softmax_backward if is_direct(grad, output) else ops.softmax_backward
            return kernel(grad, output, ctx.dim, ctx.dtype, ctx.is_log), None, None, None
        result = unfused_softmax_backward(grad, output, ctx.dim, ctx.is_log)
        return result.to(ctx.dtype), None, None, None

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        (output,) = ctx.saved_tensors
        p = widened(output).exp() if ctx.is_log else widened(output)
        centred = tangents[0] - (p * tangents[0]).sum(ctx.dim, keepdim=True)
        return (centred if ctx.is_log else p * centred).to(output.dtype)


class _LogSumExp(_Rule):
    name = "logsumexp"

    def save(self, ctx: Any, inputs: Any, output: Any) -> tuple[Tensor | None, ...]:
        x, ctx.dim, ctx.keepdim, _ = inputs
        ctx.dtype = output.dtype
        ctx.save_for_backward(x)
        return (x,)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad = grads[0].reshape(_kernels.reduced_shape(x, ctx.dim, True))
        if _is_one_kernel() and is_direct(grad, x):
            result = _kernels.softmax(x, ctx.dim, ctx.dtype, False).mul_(grad)
        else:
            result = softmax.apply(x, ctx.dim, ctx.dtype, False) * grad
        return result.to(x.dtype), None, None, None

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        (x,) = ctx.saved_tensors
        p = softmax.apply(x, ctx.dim, widened(x).dtype, False)
        return (p * tangents[0]).sum(ctx.dim, keepdim=ctx.keepdim).to(ctx.dtype)


class _CrossEntropy(_Rule):
    name = "cross_entropy"

    def forward_and_save(self, ctx: Any, *inputs: Any) -> Tensor:
        loss, statistics = self.kernel(*inputs)
        ctx.options = inputs[3:6]
        ctx.save_for_backward(statistics, *inputs[:3])
        return loss

    def save(self, ctx: Any, inputs: Any, output: Any) -> tuple[Tensor | None, ...]:
        ctx.options, ctx.dtype = inputs[3:6], inputs[6]
        ctx.mark_non_differentiable(output[1])
        saved = (output[1], *inputs[:3])
        ctx.save_for_backward(*saved)
        return saved

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grad, saved = grads[0], ctx.saved_tensors
        _, x, target, _ = saved
        if _is_one_kernel() and not ctx.needs_input_grad[1]:
            kernel = (
                _kernels.cross_entropy_backward
                if is_direct(grad, *saved)
                else ops.cross_entropy_backward
            )
            return kernel(grad, *saved, *ctx.options), *[None] * 6
        by_logits, by_target, dim = self._slopes(ctx)
        grad = grad.unsqueeze(dim) if ctx.options[1] == "none" else grad
        for_target = (grad * by_target).to(target.dtype) if ctx.needs_input_grad[1] else None
        return (grad * by_logits).to(x.dtype), for_target, *[None] * 5

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        by_logits, by_target, dim = self._slopes(ctx)
        change = by_logits * tangents[0]
        if by_target is not None and tangents[1] is not None:
            change = change + by_target.where(tangents[1] != 0, 0) * tangents[1]
        return change.sum(dim if ctx.options[1] == "none" else None).to(ctx.dtype), None

    @staticmethod
    def _slopes(ctx: Any) -> tuple[Tensor, Tensor | None, int]:
        """Returns the loss's derivatives by the logits and by a dense target, and the class dim."""
        statistics, x, target, weight = ctx.saved_tensors
        ignore_index, reduction, smoothing = ctx.options
        dim, is_dense = _kernels.class_dim(x), target.is_floating_point()
        classes = x.shape[dim]
        along_classes = (classes, *[1] * (x.ndim - dim - 1))
        if is_dense:
            counts = x.new_ones(_kernels.batch_shape(x), dtype=torch.bool)
            norm = counts.sum()
        else:
            labels = target.reshape(_kernels.batch_shape(x))
            counts, norm = labels != ignore_index, label_weights(labels, weight, ignore_index).sum()
            target = labels.unsqueeze(dim) == torch.arange(classes, device=x.device).view(
                along_classes
            )
        scale = x.new_ones((), dtype=statistics.dtype)
        if reduction == "mean":
            counts, scale = counts & (norm != 0), scale / norm.where(norm != 0, 1)
        if weight is not None:
            scale = scale * weight.reshape(along_classes).to(scale.dtype)
        counts = counts.unsqueeze(dim)
        log_p = softmax.apply(x.where(counts, 0), [dim], statistics.dtype, True)
        mass = scale * ((1 - smoothing) * target.to(scale.dtype) + smoothing / max(classes, 1))
        # p M - m, arranged so that a confident row does not cancel.
        slope = log_p.exp() * (mass.sum(dim, keepdim=True) - mass) + mass * log_p.expm1()
        return slope.where(counts, 0), (smoothing - 1) * scale * log_p if is_dense else None, dim


softmax = _Softmax()
logsumexp = _LogSumExp()
cross_entropy = _CrossEntropy()
