"""The first derivatives of the operators, from the kernels, and the choice of a call's route.

A call goes straight to the kernel if nothing watches, to the operator if something traces or
counts it, and to the reference under a transform or for tensors that the kernels do not take.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane.torch import _compat, _operators, _reference
from softlane.torch._arguments import is_strided, is_supported, reduced_shape
from softlane.torch._compat import is_direct
from softlane.torch._library import flat, library, ops, packed

_FAMILIES = {"loss": "loss", "token_logprobs": "loss", "distillation": "distillation"}


def is_one_kernel() -> bool:
    """Returns whether nothing will differentiate or transform this backward pass."""
    return not (torch.is_grad_enabled() or _compat.is_transformed())


def padded(ctx: Any, gradients: Any) -> tuple[Any, ...]:
    """Returns the gradients of the first inputs, and None for each of the others."""
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


class Op:
    """An op with its first derivative. Its arguments begin with `tensors` tensors or Nones."""

    def __init__(self, name: str, tensors: int, save: Any, backward: Any, check: Any) -> None:
        self.kernel = kernel = getattr(_operators, name)
        self.operator, self.reference = getattr(ops, name).default, getattr(_reference, name)
        self.tensors, self.check, self.backward = tensors, check, backward
        self.family = _FAMILIES.get(name, "softmax")
        torch.library.register_autograd(
            self.operator,
            backward,
            setup_context=lambda ctx, inputs, output: save(ctx, packed(kernel, inputs), output),
            lib=library,
        )

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = kernel(*inputs)
            save(ctx, inputs, output)
            # Autograd takes a microsecond for each result, and a loss's statistics are not wanted.
            return output[:1] if name == "loss" else output

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function = type(
            "Softlane" + name.title().replace("_", ""), (torch.autograd.Function,), members
        )
        self.apply_directly = _compat.direct_apply(function)

    def needs_reference(self, arguments: Any) -> bool:
        """Returns whether the kernel cannot serve this call."""
        others = (x is None or is_strided(x) for x in arguments[1 : self.tensors])
        return _compat.is_transformed() or not (
            is_supported(arguments[0], self.family) and all(others)
        )

    def by_reference(self, *arguments: Any) -> Any:
        """Checks the options, as no kernel will, and calls the reference."""
        if not torch.compiler.is_compiling():
            self.check(*arguments)
        return self.reference(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        """For logits that pass `is_supported`, and other tensors that pass `is_strided`."""
        tensors = arguments[: self.tensors]
        if torch.compiler.is_compiling():
            return self.operator(*flat(*arguments))
        if not is_direct(*tensors):
            if _compat.is_transformed():
                return self.by_reference(*arguments)
            return self.operator(*flat(*arguments))
        if torch.is_grad_enabled():
            for x in tensors:
                if x is not None and x.requires_grad:
                    return self.apply_directly(*arguments)
        return (_operators.loss_alone(*arguments),) if self is loss else self.kernel(*arguments)

    def checked(self, *arguments: Any) -> Any:
        """The same for any tensors."""
        return (self.by_reference if self.needs_reference(arguments) else self)(*arguments)


def _save_softmax(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, mask, ctx.dim, _, ctx.is_log, ctx.scale, _ = inputs
    ctx.dtype, ctx.mask_shape = x.dtype, None if mask is None else mask.shape
    ctx.save_for_backward(output)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (output,) = ctx.saved_tensors
    if is_one_kernel() and not ctx.needs_input_grad[1]:
        kernel = (_operators if is_direct(grad, output) else ops).scaled_softmax_backward
        return kernel(grad, output, ctx.dim, ctx.dtype, ctx.is_log, ctx.scale), *[None] * 6
    unscaled = _reference.softmax_backward(grad, output, ctx.dim, ctx.is_log)
    for_mask = unscaled.sum_to_size(ctx.mask_shape) if ctx.needs_input_grad[1] else None
    return _reference.scaled(unscaled, ctx.scale, None), for_mask, *[None] * 5


def _save_logsumexp(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, bias, ctx.dim, _, _, ctx.scale = inputs
    # A copy, so that the result may be changed in place.
    ctx.save_for_backward(x, bias, output.detach().clone())


def _logsumexp_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, bias, output = ctx.saved_tensors
    z = x if ctx.scale is None and bias is None else _reference.scaled(x, ctx.scale, bias)
    if not is_one_kernel():
        of_z = _reference.logsumexp_backward(grad, z, output, ctx.dim)
    else:
        shape, direct = reduced_shape(x, ctx.dim, True), is_direct(grad, z)
        dtype = torch.promote_types(z.dtype, output.dtype)
        of_z = softmax(z, None, ctx.dim, dtype, False, None, False)
        of_z = of_z.mul_(grad.reshape(shape)) if direct else of_z * grad.reshape(shape)
        is_empty = output == -math.inf
        # To look at the values would make a GPU wait.
        if not (direct and z.is_cpu) or is_empty.any():
            of_z = of_z.masked_fill((is_empty & (grad == 0)).reshape(shape), 0)
    for_bias = of_z.sum_to_size(bias.shape) if ctx.needs_input_grad[1] else None
    return of_z if ctx.scale is None else of_z * ctx.scale, for_bias, *[None] * 4


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """A kernel's result, whose derivatives come from the reference if they are ever asked for."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[[], Tensor], reference: Any, *inputs: Any) -> Tensor:
        ctx.reference = reference
        ctx.save_for_backward(*inputs)
        return kernel()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needed = ctx.needs_input_grad[2:]
        return None, None, *_reference.gradients(ctx.reference, ctx.saved_tensors, needed, [grad])


def _save_loss(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.dtype, ctx.config = inputs[4:]
    ctx.mark_non_differentiable(*output[1::2])
    ctx.set_materialize_grads(False)
    # A copy of the entropy, so that the result may be changed in place.
    entropy = output[2].detach().clone() if len(output) > 2 else None
    ctx.save_for_backward(*inputs[:4], output[1], entropy)


def _loss_backward(ctx: Any, grad: Tensor | None, *others: Any) -> tuple[Tensor | None, ...]:
    x, target, weight, sample_weight, statistics, entropy = saved = ctx.saved_tensors
    config, dtype, inputs = ctx.config, ctx.dtype, saved[:4]
    grad = statistics.new_zeros(()) if grad is None else grad
    entropy_grad = others[1] if len(others) > 1 else None
    arguments = x, target, weight, sample_weight, statistics, entropy, grad, entropy_grad, config
    needed, direct = ctx.needs_input_grad[:4], is_direct(grad, entropy_grad, *saved)
    if is_one_kernel() and not any(needed[1:]):
        found = (
            _operators.loss_backward(*arguments) if direct else ops.loss_backward(*flat(*arguments))
        )
        return padded(ctx, [found])

    def by_reference(*tensors: Any) -> list[Tensor | None]:
        op: Any = _reference.loss if entropy is None else _reference.token_logprobs
        shape = statistics.shape[:-1] if config.reduction == "none" else ()
        function = lambda *own: op(*own, dtype, config)  # noqa: E731
        return _reference.gradients(
            function, tensors[:4], needed, (tensors[4].expand(shape), tensors[5])
        )

    if not direct or any(needed[1:]):
        return padded(ctx, by_reference(*inputs, grad, entropy_grad))
    kernel = functools.partial(_operators.loss_backward, *arguments)
    return padded(ctx, [_Differentiable.apply(kernel, by_reference, *inputs, grad, entropy_grad)])


def _save_distillation(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.config = inputs[3]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], output[1])


def _distillation_backward(ctx: Any, grad: Tensor | None, *_others: Any) -> tuple[Any, ...]:
    (student, teacher, sample_weight, summary), config = ctx.saved_tensors, ctx.config
    if grad is None:
        return padded(ctx, [])
    if is_one_kernel() and not _compat.is_batched(grad):
        tensors = student, teacher, sample_weight, summary, grad
        if is_direct(*tensors):
            return padded(ctx, [_operators.distillation_backward(*tensors, config)])
        return padded(ctx, [ops.distillation_backward(*tensors, *config)])
    function = lambda x: _reference.distillation(x, teacher, sample_weight, config)  # noqa: E731
    return padded(ctx, _reference.gradients(function, [student], [True], [grad]))


softmax = Op(
    "scaled_softmax", 2, _save_softmax, _softmax_backward,
    lambda *arguments: _native.check_softmax_options(*arguments[-2:]),
)  # fmt: skip
logsumexp = Op(
    "scaled_logsumexp", 2, _save_logsumexp, _logsumexp_backward,
    lambda *arguments: _native.check_logsumexp_options(arguments[-1]),
)  # fmt: skip
loss = Op(
    "loss", 4, _save_loss, _loss_backward,
    lambda *arguments: _native.check_loss_options("cross_entropy", arguments[-1]),
)  # fmt: skip
token_logprobs = Op(
    "token_logprobs", 4, _save_loss, _loss_backward,
    lambda *arguments: _native.check_loss_options("token_logprobs", arguments[-1]),
)  # fmt: skip
distillation = Op(
    "distillation", 3, _save_distillation, _distillation_backward,
    lambda *arguments: _native.check_distillation_options("distillation_loss", arguments[-1]),
)  # fmt: skip
