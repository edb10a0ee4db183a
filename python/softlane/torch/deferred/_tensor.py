"""The tensor that has the shape, dtype and device of some logits, but no data."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softlane.torch import _compat, _reference
from softlane.torch.deferred._form import COMMUTATIVE, STEPS, Form, functions
from softlane.torch.deferred._losses import USES
from softlane.torch.deferred._node import Node
from softlane.torch.deferred._origin import Origin, WithValues
from softlane.torch.head import Layer

_QUESTIONS = frozenset([
    _compat.get_base,
    *functions(
        "shape dtype device ndim layout is_cpu is_cuda is_meta is_sparse is_nested is_quantized "
        "requires_grad grad_fn is_leaf itemsize nbytes size dim ndimension numel nelement stride "
        "storage_offset element_size is_contiguous is_floating_point is_complex get_device __len__"
    ),
])  # fmt: skip
# These take only the dtype and the device from the argument at this place.
_MODEL_PLACES = dict.fromkeys(functions("to type_as"), 1) | dict.fromkeys(
    functions("new_empty new_zeros new_ones new_full new_tensor"), 0
)
_CLONES = frozenset(functions("clone"))
_SIGNATURES = {use: inspect.signature(use) for use in {*STEPS.values(), *USES.values()}}


class _Unwatched(torch.autograd.Function):  # type: ignore[misc]
    """A deferred tensor's own history, for what takes it without asking, as a Function does."""

    @staticmethod
    def forward(ctx: Any, node: Node, *operands: Tensor | None) -> Tensor:
        form = node.form
        ctx.save_for_backward(*operands)
        ctx.form, ctx.dtype, ctx.versions = form[1:], form.layer.dtype, node.versions
        return _compat.tensor_without_data(Deferred, node.meta, form.layer.input.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if any(_compat.version_of(counter) != version for counter, version in ctx.versions):
            raise RuntimeError(
                "softlane: deferred logits were changed in place and also given to an autograd "
                "Function; give it logits.clone() instead"
            )

        def values(*operands: Any) -> list[Tensor]:
            form = Form(Layer._make((*operands, ctx.dtype)), *ctx.form)
            return [form.values().to(grad.dtype)]

        return None, *_reference.gradients(
            values, ctx.saved_tensors, ctx.needs_input_grad[1:], [grad]
        )


class Deferred(Tensor):  # type: ignore[misc]
    """Logits that are not made yet. See `softlane.torch.defer_logits`."""

    node: Node
    # Whether it was given a history of its own.
    has_history: bool

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch's own does not ask a subclass."""
        return _call(Tensor.as_subclass, (self, cls), {})

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd has seen this call already.
        with torch.overrides.enable_reentrant_dispatch(), _compat.as_plain_tensors():
            args, kwargs = _compat.map_instances(
                Deferred, lambda x: _read(x.node, function).detach(), (args, kwargs or {})
            )
        return function(*args, **kwargs)


_apply_unwatched = _compat.direct_apply(_Unwatched)


def _tensor_for(node: Node) -> Deferred:
    result: Deferred = _apply_unwatched(node, *node.form.layer[:-1])
    result.node, result.has_history = node, result.grad_fn is not None
    return result


@_compat.never_compiled  # type: ignore[untyped-decorator]
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    habits: Any,
    is_decoding: bool,
) -> Tensor:
    """Returns the deferred logits of a linear layer, whose products are in `dtype`."""
    # The weight alone is too large to copy.
    x, bias = x.clone(memory_format=torch.contiguous_format), None if bias is None else bias.clone()
    origin, form = (
        Origin(weight, habits, is_decoding),
        Form(Layer(x, weight, bias, dtype=dtype), x.ndim - 1, len(weight)),
    )
    meta = torch.empty((*x.shape[:-1], len(weight)), dtype=dtype, device="meta")
    call: Any = lambda: torch.nn.functional.linear(x, origin.old_weight(), bias), (), {}
    node = Node(form if torch.is_grad_enabled() else form.detached(), meta, (origin,), call)
    origin.make = weakref.WeakMethod(node.make)
    with _compat.as_plain_tensors():
        return _tensor_for(node)


def _is_own(x: Deferred) -> bool:
    """A Function that returns deferred logits gives them a history unknown to their Node."""
    history = x.grad_fn
    return (
        getattr(history, "versions", None) is x.node.versions
        if history is not None
        else not x.has_history
    )


def _read(node: Node, function: Any) -> Tensor:
    name = getattr(getattr(function, "__self__", function), "__name__", function)
    for origin in node.origins:
        origin.note_read(f"its logits go through {name}" if origin is node.origins[0] else None)
    return node.make()


def _real(x: Deferred, function: Any) -> Tensor:
    real = _read(x.node, function)
    if _is_own(x):
        return real
    with torch.enable_grad():
        return WithValues.apply(x, real.detach())


def _takes(handler: Callable[..., Any], arguments: Any, options: Any) -> bool:
    try:
        _SIGNATURES[handler].bind(None, None, None, *arguments, **options)
    except TypeError:
        return False
    return True


def _kept(argument: Any) -> Any:
    """Returns what a Node keeps of an argument, which the caller may change later."""
    if isinstance(argument, tuple | list):
        return type(argument)(map(_kept, argument))
    if isinstance(argument, Deferred):
        return argument.node
    return argument.clone() if isinstance(argument, Tensor) else argument


def _step(function: Any, x: Deferred, arguments: Any, options: Any) -> Tensor | None:
    node, step = x.node, STEPS[function]
    others = [other for other in arguments if isinstance(other, Deferred)]
    if not (_takes(step, arguments, options) and all(map(_is_open, others))):
        return None
    # A copy is asked for in order to be kept, and a step that drops the gradient in order to be
    # read. Both at once is what DDP does to each output, and `generate` copies for no such reason.
    is_copy = function in _CLONES or bool(options.get("copy"))
    drops_gradient = x.requires_grad and not torch.is_grad_enabled()
    if is_copy != drops_gradient and not (is_copy and node.origins[0].is_decoding):
        return None
    if function in _MODEL_PLACES:
        arguments = [
            _empty_like(other) if isinstance(other, Tensor) else other for other in arguments
        ]
    given = [(a.node.form, a.node.meta) if isinstance(a, Deferred) else a for a in arguments]
    found = step(node.form, node.meta, function, *given, **options)
    if found is None:
        return None
    form, meta = found
    if meta is node.meta:
        return x
    origins = tuple(dict.fromkeys(origin for own in (x, *others) for origin in own.node.origins))
    call = function, [node, *_kept(arguments)], options
    child = Node(form if torch.is_grad_enabled() else form.detached(), meta, origins, call)
    if any(parent.real is not None for parent in child.parents()):
        child.make()
    return _tensor_for(child)


def _fuse(function: Any, x: Deferred, arguments: Any, options: Any) -> Tensor | None:
    node, use = x.node, USES[function]
    if not _takes(use, arguments, options) or node.modes.hook is not _compat.saved_tensor_hook():
        return None
    fused = use(node.form, node.meta, node.found, *arguments, **options)
    if fused is None or (
        node.real is None and not all(origin.is_current() for origin in node.origins)
    ):
        return None
    if not node.origins[0].score() or node.real is not None:
        return function(node.make(), *arguments, **options)
    result = fused()
    node.pass_hooks_to(result)
    return result


def _is_open(x: Deferred) -> bool:
    """Returns whether its Form still describes it."""
    return _is_own(x) and not any(origin.is_read for origin in x.node.origins)


def open_node(x: Any) -> Node | None:
    """Returns the record of logits that are not made yet and whose weight is as it was, or None."""
    with _compat.as_plain_tensors():
        is_open = isinstance(x, Deferred) and x.node.real is None and _is_open(x)
    return x.node if is_open and all(origin.is_current() for origin in x.node.origins) else None


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(
        "torch.distributed.fsdp"
    )


def _refuse_lost_gradient(function: Any, args: Any, kwargs: Any) -> None:
    if function in (Tensor.retain_grad, Tensor.register_hook):
        wanted = args[:1]
    else:
        wanted = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    for x in wanted if isinstance(wanted, tuple | list) else [wanted]:
        if isinstance(x, Deferred) and x.requires_grad and x.node.origins[0].is_fused:
            raise RuntimeError(
                "softlane: these logits were deferred and their loss was fused, so they get no "
                "gradient from it. Ask for that before the loss, or do not defer them: "
                "patch(model, loss=False)"
            )


@_compat.never_compiled  # type: ignore[untyped-decorator]
def _call(function: Any, args: Any, kwargs: Any) -> Any:
    with _compat.as_plain_tensors():
        if function in COMMUTATIVE and len(args) == 2 and not isinstance(args[0], Deferred):
            x, arguments = args[1], args[:1]
        else:
            x, arguments = args[0] if args else None, args[1:]
        if isinstance(x, Deferred) and function in _QUESTIONS:
            return function(
                x.node.real if _is_own(x) and x.node.real is not None else x, *arguments, **kwargs
            )
        place = _MODEL_PLACES.get(function, len(args))
        is_model = place < len(args) and isinstance(args[place], Deferred)
        if is_model:
            args = *args[:place], _empty_like(args[place]), *args[place + 1 :]
        elif isinstance(x, Deferred) and _is_open(x) and _compat.is_direct():
            if function is Tensor.register_hook and _is_fsdps(*arguments):
                x.node.hooks.append(*arguments)
                return function(x if x.node.real is None else x.node.real, *arguments)
            take = _step if function in STEPS else _fuse if function in USES else None
            if take is not None and (result := take(function, x, arguments, kwargs)) is not None:
                return result
        if not is_model:
            _refuse_lost_gradient(function, args, kwargs)
            args, kwargs = _compat.map_instances(
                Deferred, lambda own: _real(own, function), (args, kwargs)
            )
    return function(*args, **kwargs)


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=x.dtype, device=x.device)
