"""Softmax and cross-entropy with PyTorch's arguments, and after them softlane's own."""

from typing import Any

import torch
from torch import Tensor

from softlane._implicit import implicit_dim
from softlane.torch import _attention, _from_logits, _functions, _heads, _unfused
from softlane.torch._options import check_tensor, extras_for
from softlane.torch._scoring import Scoring
from softlane.torch._takes import loss_type, result_type, takes_loss
from softlane.torch._vocabulary import is_split


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """`torch.nn.functional.softmax`. The result keeps the input's order of dims in memory.

    With a mask or `causal`, a row in which nothing is left gives zeros.

    Args:
        scale: A positive number that the input is multiplied by.
        mask: Broadcasts to the input. Either True where an entry counts, or added after the scale.
        causal: Whether row i of each matrix in the last two dims sees only its first i + 1 entries.
    """
    if scale is None and mask is None and causal is False:
        return _functions.normalise("softmax", input, dim, _stacklevel, dtype)
    check_tensor("softmax", "input", input)
    if not isinstance(_stacklevel, int):
        dtype, _stacklevel = _stacklevel, 3
    if dim is None:
        dim = -1 if causal else implicit_dim("softmax", input.ndim, _stacklevel - 1)
    return _attention.softmax(input, dim, dtype or result_type(input), scale, mask, causal)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
    softcap: float | None = None,
    # Not 0.0 and 1.0, for which torch.compile(dynamic=True) would trace twice.
    z_loss: float = 0,
    temperature: float = 1,
    group: Any = None,
    num_classes: int | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, which saves only the logits and two values per row.

    Args:
        dtype: The loss's. `torch.float32` gives half-precision logits a loss in full precision,
            without a copy of them.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        z_loss: Each row's loss gains `z_loss * logsumexp(logits) ** 2`, times its label's weight.
        temperature: The logits are divided by it, after the cap.
        group: The process group over which the classes are split, in the order of its ranks. A
            DTensor that is split by its classes needs none.
        num_classes: How many of the classes are real, if the last ones are padding.
    """
    _functions.check_loss_type(dtype)
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    rest = ignore_index, reduction, label_smoothing
    is_sharded = type(input) is not Tensor and is_split(input) and not target.is_floating_point()
    if is_sharded or group is not None or num_classes is not None:
        (loss,) = _heads.Call(
            "cross_entropy", input, target, (softcap, z_loss, temperature), ignore_index, group,
            num_classes, weight=weight, reduction=reduction, smoothing=label_smoothing,
            class_dim=min(getattr(input, "ndim", 2) - 1, 1),
        ).run()  # fmt: skip
        return loss.to(dtype or result_type(input, on_cpu_too=True))
    if softcap is None and z_loss == 0 and temperature == 1:
        return _functions.cross_entropy(input, target, weight, *rest, dtype)

    extras = extras_for("cross_entropy", softcap, z_loss, temperature)
    check_tensor("cross_entropy", "input", input)
    check_tensor("cross_entropy", "target", target, input.device)
    own = result_type(input, on_cpu_too=True)
    if (
        _unfused.is_needed(input, target, weight)
        or target.requires_grad
        or not _functions.takes_options(*rest)
        or not takes_loss(input, target, weight, ignore_index, label_smoothing, dtype or own)
    ):
        loss = _unfused.cross_entropy(input, target, weight, *rest, extras)
        return loss.to(dtype or loss_type(own, target))
    scoring = Scoring(weight, ignore_index, float(label_smoothing), extras, None, reduction)
    return _from_logits.FromLogits.apply(input, target, scoring, dtype or loss_type(own, target))[0]
