"""The functions, with PyTorch's arguments and after them softlane's own.

A call with none of softlane's options goes to PyTorch's function if the kernels do not take it,
and so gets PyTorch's result or PyTorch's error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from softlane import _native
from softlane._implicit import implicit_dim
from softlane._loss import LossConfig, TokenLogprobs
from softlane.torch import _autograd, _compat, _small, head
from softlane.torch._arguments import (
    FLOATS,
    FLOATS_TEXT,
    as_weights,
    check_constant,
    check_floating,
    check_tensors,
    class_dim,
    compute_type,
    is_pytorchs_loss,
    is_strided,
    is_supported,
    result_type,
)

_REDUCTIONS = {name: number for number, name in enumerate(_small.REDUCTIONS)}


def _is_dim(dim: object, x: Tensor) -> bool:
    return type(dim) is int and -max(x.ndim, 1) <= dim < max(x.ndim, 1)


def _check_dtype(op: str, dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"{op}: dtype is {dtype}, but must be {FLOATS_TEXT}")


def _plain_softmax(name: str, x: Tensor, dim: int | None, stacklevel: Any, dtype: Any) -> Tensor:
    # torch.softmax has the dtype where the function in torch.nn.functional has _stacklevel.
    if not isinstance(stacklevel, int):
        dtype, stacklevel = stacklevel, 3
    if dim is None and isinstance(x, Tensor):
        dim = implicit_dim(name, x.ndim, stacklevel)
    # A wider dtype needs no copy, as the kernel converts what it loads.
    if dtype in FLOATS and is_strided(x):
        x = x if x.dtype in FLOATS and x.dtype.itemsize < dtype.itemsize else x.to(dtype)
    if not (is_supported(x) and _is_dim(dim, x) and (dtype is None or dtype in FLOATS)):
        return getattr(functional, name)(x, dim, dtype=dtype)
    is_log = name == "log_softmax"
    return _autograd.softmax(x, None, [dim], dtype or result_type(x), is_log, None, False)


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
        if dtype is None and type(_stacklevel) is int and not is_dynamo_compiling():
            result = _native.torch_small_softmax(input, dim, False)
            if result is not None:
                return _small.softmax(input, (dim, False)) if result is True else result
        return _plain_softmax("softmax", input, dim, _stacklevel, dtype)
    check_tensors("softmax", input=input, mask=mask)
    if not isinstance(_stacklevel, int):
        dtype, _stacklevel = _stacklevel, 3
    check_floating("softmax", input=input)
    _check_dtype("softmax", dtype)
    if dim is None:
        dim = -1 if causal else implicit_dim("softmax", input.ndim, _stacklevel - 1)
    dtype = dtype or result_type(input)
    return _autograd.softmax.checked(input, mask, [dim], dtype, False, scale, causal)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`. The result keeps the input's order of dims in memory."""
    if dtype is None and type(_stacklevel) is int and not is_dynamo_compiling():
        result = _native.torch_small_softmax(input, dim, True)
        if result is not None:
            return _small.softmax(input, (dim, True)) if result is True else result
    return _plain_softmax("log_softmax", input, dim, _stacklevel, dtype)


def logsumexp(
    input: Tensor,
    dim: int | Sequence[int],
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`torch.logsumexp`, of `input * scale + bias` and without a tensor for that sum.

    Args:
        scale: Any finite number.
        bias: Broadcasts to the input. The result has the input's dtype.
    """
    if out is scale is bias is None and not is_dynamo_compiling():
        result = _native.torch_small_logsumexp(input, dim, keepdim)
        if result is not None:
            return _small.logsumexp(input, (dim, keepdim)) if result is True else result
    dims: list[Any] = list(dim) if isinstance(dim, list | tuple) else [dim]
    if scale is not None or bias is not None:
        check_tensors("logsumexp", input=input, bias=bias)
        check_floating("logsumexp", input=input)
        if out is not None:
            raise TypeError("logsumexp: out is given, but must be None with a scale or a bias")
        return _autograd.logsumexp.checked(input, bias, dims, keepdim, result_type(input), scale)
    if out is not None or not (
        is_supported(input)
        and type(keepdim) is bool
        and all(_is_dim(d, input) for d in dims)
        and 0 < len(dims) == len({d % max(input.ndim, 1) for d in dims})
    ):
        return torch.logsumexp(input, dim, keepdim, out=out)
    return _autograd.logsumexp(input, None, dims, keepdim, result_type(input), None)


def _loss_task(
    op: str, target: Any, weight: Any, sample_weight: Any, config: LossConfig
) -> head.Loss:
    if weight is not None or sample_weight is not None:
        check_constant(op, weight=weight, sample_weight=sample_weight)
    return head.Loss(head.whole(target), head.whole(weight), head.whole(sample_weight), config)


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
    sample_weight: Tensor | None = None,
    dim: int | None = None,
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
        sample_weight: A weight for each row. It also counts in the divisor of a mean.
        dim: The dim of the classes. The default is 1, or 0 for 1-D logits.
    """
    is_plain = softcap is sample_weight is dim is None and z_loss == 0 and temperature == 1
    if (
        is_plain
        and size_average is reduce is dtype is group is num_classes is None
        and type(reduction) is str
        and not is_dynamo_compiling()
    ):
        options = _REDUCTIONS.get(reduction), ignore_index, label_smoothing
        loss = _native.torch_small_loss(input, target, weight, options, False)
        if loss is not None:
            return _small.loss(input, (target, weight, options, False)) if loss is True else loss
    op = "cross_entropy"
    if sample_weight is not None:
        sample_weight = as_weights(sample_weight)
    _check_dtype(op, dtype)
    if size_average is not None or reduce is not None:
        reduction = _compat.legacy_reduction(size_average, reduce)
    config = LossConfig(ignore_index, reduction, label_smoothing, dim, softcap, temperature, z_loss)
    is_split = type(input) is not Tensor and head.is_split(input, target, dim)
    if is_split or group is not None or num_classes is not None:
        check_tensors(op, input=input)
        layer, group = head.local_logits(op, input, class_dim(input) if dim is None else dim, group)
        task = _loss_task(op, target, weight, sample_weight, config._replace(dim=-1))
        (loss,) = head.run(op, layer, task, group, None, num_classes)
        return loss.to(dtype or result_type(input, on_cpu_too=True))

    if is_plain:
        own = result_type(input, on_cpu_too=True) if is_strided(input) else None
        if not (
            reduction in ("none", "mean", "sum")
            and isinstance(ignore_index, int)
            and isinstance(label_smoothing, float | int)
            and is_pytorchs_loss(input, target, weight, ignore_index, label_smoothing, dtype or own)
        ):
            if dtype is not None:
                input, weight = (t if t is None else t.to(dtype) for t in (input, weight))
            loss = functional.cross_entropy(
                input, target, weight, None, ignore_index, None, reduction, label_smoothing
            )
            return loss if dtype is None else loss.to(dtype)
        run: Any = _autograd.loss
    else:
        check_tensors(op, input=input, target=target, weight=weight, sample_weight=sample_weight)
        check_tensors(op, target=target)  # It may not be None.
        check_floating(op, input=input)
        own, run = result_type(input, on_cpu_too=True), _autograd.loss.checked
    if dtype is None:
        dtype = torch.promote_types(own, target.dtype) if target.is_floating_point() else own
    return run(input, target, weight, sample_weight, dtype, config)[0]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    group: Any = None,
    num_classes: int | None = None,
    options: Any = None,
) -> Tensor:
    """The cross-entropy of `linear(input, linear_weight, linear_bias)`, without all of its logits.

    The loss is float32, or float64 for that input. The other options are those of `cross_entropy`.

    Args:
        input: Hidden states, with their features last.
        linear_weight: Classes by features. With `group`, or as a DTensor, this process's rows.
            With further dims between those two, each has a loss of its own, as in PyTorch.
        target: An integer label for each hidden state, or probabilities in the logits' shape.
            Probabilities, and a weight of further dims, make all logits at once.
        memory_budget: The most bytes of logits at a time, though one token's are always made. The
            default is 128 MiB on a CPU and 1 GiB on a GPU.
        options: PyTorch's `LinearCrossEntropyOptions`. A `batch_chunk_size` stands for a memory
            budget. The other fields change nothing, as sums are always float32 or wider.
    """
    op = "linear_cross_entropy"
    if not (isinstance(input, Tensor) and isinstance(linear_weight, Tensor)):
        check_tensors(op, linear_weight=linear_weight)
        check_tensors(op, input=input)
    ignored = -100 if ignore_index is None else ignore_index
    if options is not None and not hasattr(options, "batch_chunk_size"):
        raise TypeError(
            f"{op}: options is a {type(options).__name__}, but must be LinearCrossEntropyOptions"
        )
    is_floating = isinstance(target, Tensor) and target.is_floating_point()
    is_dense = is_floating and target.shape == (*input.shape[:-1], *linear_weight.shape[:-1])
    if (is_dense or linear_weight.ndim > 2) and group is num_classes is None:
        logits = head.logits_at_once(op, input, linear_weight, linear_bias)
        if is_dense and ignored >= 0:
            raise ValueError(f"{op}: ignore_index is {ignored}, but probabilities can have none")
        return cross_entropy(
            logits, target, weight, None, ignored, None, reduction, label_smoothing,
            dtype=compute_type(logits.dtype), softcap=softcap, z_loss=z_loss,
            temperature=temperature, dim=input.ndim - 1,
        )  # fmt: skip
    if (
        memory_budget is None
        and options is not None
        and options.batch_chunk_size
        and linear_weight.ndim
    ):
        memory_budget = max(options.batch_chunk_size * len(linear_weight) * input.itemsize, 1)
    config = LossConfig(ignored, reduction, label_smoothing, -1, softcap, temperature, z_loss)
    layer, group = head.local_layer(op, input, linear_weight, linear_bias, group)
    task = _loss_task(op, target, weight, None, config)
    return head.run(op, layer, task, group, memory_budget, num_classes)[0]


def token_logprobs(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    linear_weight: Tensor | None = None,
    linear_bias: Tensor | None = None,
    memory_budget: int | None = None,
    group: Any = None,
    num_classes: int | None = None,
) -> TokenLogprobs:
    """Each label's log-probability, its row's entropy, and whether it is the row's argmax.

    The first two have gradients, and are float32, or float64 for that input. An ignored token gets
    0, 0 and False. The options are those of `linear_cross_entropy`.

    Args:
        logits: With their classes last. With `linear_weight`, these are the hidden states instead.
        target: An integer label for each row.
    """
    op, ignored = "token_logprobs", -100 if ignore_index is None else ignore_index
    config = LossConfig(ignored, "none", 0.0, -1, softcap, temperature, 0.0)
    if head.is_dtensor(logits) or any(
        option is not None for option in (linear_weight, linear_bias, group, num_classes)
    ):
        layer, group = head.local_layer(op, logits, linear_weight, linear_bias, group)
        task = head.Scores(head.whole(target), config)
        return TokenLogprobs(*head.run(op, layer, task, group, memory_budget, num_classes))
    target = head.whole(target)
    head.check_labels(op, logits, target, -1)
    dtype = compute_type(logits.dtype)
    results = _autograd.token_logprobs.checked(logits, target, None, None, dtype, config)
    return TokenLogprobs(results[0], *results[-2:])
