"""Deferred logits: a linear layer that leaves its product to the loss that follows it."""

import contextvars
import functools
from typing import Any, TypeVar

import torch
from torch import Tensor

from softlane.torch import _compat
from softlane.torch._arguments import FLOATS, is_supported
from softlane.torch.deferred import _origin, _tensor
from softlane.torch.deferred._origin import count_unfused, counts
from softlane.torch.deferred._tensor import open_node
from softlane.torch.head import autocast_type

__all__ = [
    "can_defer",
    "count_unfused",
    "counts",
    "decoding",
    "defer_logits",
    "habits_of",
    "open_node",
    "prepare_to_decode",
    "stop_deferring",
]

_Layer = TypeVar("_Layer")
# The layer whose next logits a DecodingHead is waiting for. It defers them, however few they are.
decoding: contextvars.ContextVar[Any] = contextvars.ContextVar("decoding", default=None)


def habits_of(layer: Any) -> dict[Any, Any]:
    """Returns what a layer remembers of its calls. Its "reason" says why the last was not fused."""
    habits: dict[Any, Any] = vars(layer).setdefault("_softlane_habits", {})
    return habits


def _product_type(x: Any, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """Returns None unless the head takes these operands, and PyTorch would not refuse them."""
    operands = [t for t in (x, weight, bias) if t is not None]
    if not (_compat.is_direct(*operands) and is_supported(x, "head")) or hasattr(weight, "ds_id"):
        return None
    dtype, classes = autocast_type(x) or x.dtype, len(weight)
    is_alike = all(
        t.dtype in FLOATS and (autocast_type(t) or t.dtype, t.device) == (dtype, x.device)
        for t in operands
    )
    fits = weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == (classes,))
    return dtype if is_alike and fits and x.ndim > 1 and x.numel() > 0 and classes > 1 else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_compiled() -> bool:
    """This runs while a graph is traced, and is no part of it."""
    count_unfused(_COMPILED, "its output layer is compiled; compile only the layers before it")
    return True


_COMPILED: dict[Any, Any] = {}


def _forward(self: Any, input: Tensor) -> Tensor:
    weight, bias = self.weight, self.bias
    if torch.compiler.is_compiling():
        if torch.is_grad_enabled() and not torch.compiler.is_exporting():
            _note_compiled()
        return torch.nn.functional.linear(input, weight, bias)
    habits = habits_of(self)
    # Logits that are no larger than the weight leave scoring little to gain, and decoding nothing.
    is_few = (
        not torch.is_grad_enabled()
        and isinstance(input, Tensor)
        and input.numel() <= self.in_features**2
    )
    is_decoding = decoding.get() is self
    defers = is_decoding or not (is_few or habits.get("is_off"))
    dtype = _product_type(input, weight, bias) if defers else None
    if dtype is None:
        habits["reason"] = (
            None if is_few else "its output layer's tensors are not plain ones in memory"
        )
        return torch.nn.functional.linear(input, weight, bias)
    habits["is_training"] = self.training
    # FSDP may free the weight as soon as its module returns.
    return _tensor.linear(
        input,
        weight.clone() if _compat.is_under_fsdp(self) else weight,
        bias,
        dtype,
        habits,
        is_decoding,
    )


@functools.cache
def _deferring_class(base: Any) -> Any:
    """Unlike a method that is set on a layer, a class serves its copies and replicas too."""

    def load(self: Any, *arguments: Any) -> Any:
        _origin.before_change(self.weight)
        return getattr(base, _compat.LOAD_STATE)(self, *arguments)

    members = {
        "forward": _forward,
        _compat.LOAD_STATE: load,
        "__reduce_ex__": lambda self, _protocol: (_new_layer, (base,), self.__getstate__()),
        "__module__": base.__module__,
        "_softlane_base": base,
    }
    return type(base.__name__, (base,), members)


def _new_layer(base: Any) -> Any:
    """Pickles of these layers name this function, in this module."""
    return object.__new__(_deferring_class(base))


def can_defer(layer: Any) -> bool:
    """Returns whether the layer is a Linear that computes as PyTorch's does."""
    return isinstance(layer, torch.nn.Linear) and type(layer).forward in (
        torch.nn.Linear.forward,
        _forward,
    )


def defer_logits(layer: _Layer) -> _Layer:
    """Makes an `nn.Linear` return logits that are not made yet, and returns the layer.

    They follow casts, views, scales, a bias and a soft cap. A cross-entropy on them runs as the
    fused head, and so does a `log_softmax` that is followed by `gather` or `nll_loss`. Any other
    use makes the real logits.
    """
    if not can_defer(layer):
        raise TypeError(
            f"defer_logits: layer is a {type(layer).__name__}, but must be an nn.Linear with "
            "PyTorch's own forward"
        )
    habits_of(layer).pop("is_off", None)
    if not hasattr(type(layer), "_softlane_base"):
        base: Any = type(layer)
        layer.__class__ = _deferring_class(base)
    return layer


def prepare_to_decode(layer: Any) -> None:
    """Makes a layer that `can_defer` heed `decoding`, and changes nothing else about it."""
    if not hasattr(type(layer), "_softlane_base"):
        habits_of(defer_logits(layer))["is_off"] = True


def stop_deferring(layer: Any) -> None:
    """Undoes `defer_logits`, and leaves any other module as it is."""
    if hasattr(type(layer), "_softlane_base"):
        # Others may have kept its method, or derived a class of their own from its class.
        vars(layer)["_softlane_habits"] = {"is_off": True}
        layer.__class__ = vars(type(layer)).get("_softlane_base", type(layer))
