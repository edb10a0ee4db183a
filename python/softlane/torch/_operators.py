"""The kernels as PyTorch operators, `torch.ops.softlane`, which compile, export and vmap can see.

Exported programs name these operators, so their schemas never change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softlane.torch import _kernels

library = torch.library.Library("softlane", "DEF")
ops = torch.ops.softlane

_LOSS = "Tensor x, Tensor target, Tensor? weight, int ignore_index, str reduction, float smoothing"
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _define(name: str, schema: str, fake: Callable[..., Any]) -> None:
    library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    for key in ("CPU", "CUDA"):
        library.impl(name, getattr(_kernels, name), key)
    torch.library.register_fake(f"softlane::{name}", fake, lib=library)


_define(
    "softmax",
    "(Tensor x, int[] dim, ScalarType dtype, bool is_log) -> Tensor",
    lambda x, _dim, dtype, _is_log: torch.empty_like(x, dtype=dtype),
)
_define(
    "softmax_backward",
    "(Tensor grad, Tensor output, int[] dim, ScalarType dtype, bool is_log) -> Tensor",
    lambda _grad, output, _dim, dtype, _is_log: torch.empty_like(output, dtype=dtype),
)
_define(
    "logsumexp",
    "(Tensor x, int[] dim, bool keepdim, ScalarType dtype) -> Tensor",
    lambda x, dim, keepdim, dtype: x.new_empty(
        _kernels.reduced_shape(x, dim, keepdim), dtype=dtype
    ),
)
_define(
    "cross_entropy",
    f"({_LOSS}, ScalarType dtype) -> (Tensor, Tensor)",
    lambda x, target, _weight, _ignored, reduction, _smoothing, dtype: _kernels.loss_results(
        x, target, reduction, dtype
    ),
)
_define(
    "cross_entropy_backward",
    f"(Tensor grad, Tensor statistics, {_LOSS}) -> Tensor",
    lambda _grad, _statistics, x, *_options: torch.empty_like(x),
)


def is_transformed() -> bool:
    """Returns whether torch.func or forward-mode autograd is at work."""
    return bool(
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_direct(*tensors: Tensor | None) -> bool:
    """Returns whether the kernels can be called: nothing watches, and all is in memory."""
    if torch._C._len_torch_dispatch_stack() or is_transformed() or torch._C._is_tracing():
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TYPES
            or x.is_meta
            or not torch._C._has_storage(x)
            or x.is_neg()
            or x._is_zerotensor()
        ):
            return False
    return True


def is_eager(*tensors: Tensor | None) -> bool:
    """The same, but a dispatch mode may watch, such as a counter of operations, if none traces."""
    keys = torch._C._TorchDispatchModeKey
    if any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)):
        return False
    with torch.utils._python_dispatch._disable_current_modes():
        return is_direct(*tensors)


def _batch_first(x: Tensor, batch_dim: int, dim: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Returns `x` with its batch dim first and at least one more, and `dim` counted to suit."""
    x = x.movedim(batch_dim, 0)
    return x if x.ndim > 1 else x.unsqueeze(1), [d + 1 if d >= 0 else d for d in dim]


def _vmap_softmax(
    _info: Any, in_dims: Any, x: Tensor, dim: Sequence[int], *options: Any
) -> tuple[Tensor, int]:
    result = ops.softmax(*_batch_first(x, in_dims[0], dim), *options)
    return result if x.ndim > 1 else result.squeeze(1), 0


def _vmap_logsumexp(
    _info: Any, in_dims: Any, x: Tensor, dim: Sequence[int], keepdim: bool, dtype: torch.dtype
) -> tuple[Tensor, int]:
    return ops.logsumexp(*_batch_first(x, in_dims[0], dim), keepdim and x.ndim > 1, dtype), 0


def _vmap_cross_entropy(
    info: Any, in_dims: Any, *arguments: Any
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    x, target, weight, ignore_index, reduction, smoothing, dtype = arguments
    size = info.batch_size
    x, target = (
        tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip((x, target), in_dims, strict=False)
    )
    if in_dims[2] is not None:
        # The kernel takes one set of class weights.
        each = zip(x, target, weight.unbind(in_dims[2]), strict=True)
        losses, statistics = zip(
            *(ops.cross_entropy(*own, *arguments[3:]) for own in each), strict=True
        )
        return (torch.stack(losses), torch.stack(statistics)), (0, 0)

    batch = (size, *_kernels.batch_shape(x.new_empty(x.shape[1:], device="meta")))
    is_dense = target.is_floating_point()
    rows = x.flatten(0, 1) if x.ndim > 2 else x
    labels = target.reshape(rows.shape if is_dense else _kernels.batch_shape(rows))
    wide = torch.promote_types(dtype, torch.float32)
    loss, statistics = ops.cross_entropy(
        rows, labels, weight, ignore_index, "none", smoothing, wide
    )
    loss = loss.reshape(batch)
    if reduction != "none":
        loss = loss.unsqueeze(-1).flatten(1)
        counts = torch.ones_like(loss) if is_dense else label_weights(labels, weight, ignore_index)
        loss = loss.sum(1) / (counts.reshape(loss.shape).sum(1) if reduction == "mean" else 1)
    return (loss.to(dtype), statistics.reshape(*batch, 2)), (0, 0)


def label_weights(labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Returns what each row counts for in a mean."""
    counts = labels != ignore_index
    if weight is None:
        return counts
    own = weight.gather(0, labels.long().where(counts, 0).flatten()).view_as(labels)
    return own.to(torch.promote_types(own.dtype, torch.float32)).where(counts, 0)


torch.library.register_vmap("softlane::softmax", _vmap_softmax, lib=library)
torch.library.register_vmap("softlane::logsumexp", _vmap_logsumexp, lib=library)
torch.library.register_vmap("softlane::cross_entropy", _vmap_cross_entropy, lib=library)
