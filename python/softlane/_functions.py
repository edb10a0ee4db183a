"""The array functions. On softlane's tensors, autograd sees the forward ones without `out`."""

from typing import Any

# The functions rule it out first, as `isinstance` takes a tenth of a small call to say no.
from numpy import ndarray

from softlane import _native
from softlane._loss import LossConfig, TokenLogprobs
from softlane._native import Tensor
from softlane._tensor.creation import tensor
from softlane._types import Array, ArrayLike, Dims, DTypeLike, Reduction


def _class_dims(op: str, dim: Any, axis: Any, unset: int | None = -1) -> Any:
    if axis is not None and dim not in (None, unset):
        raise TypeError(f"{op}: dim and axis are both given, but are two names for one argument")
    return dim if axis is None else axis


def beside(x: Tensor, other: Any) -> Any:
    """Returns a list as a tensor on the device of `x`, and anything else as it is."""
    return tensor(other, device=x.device) if isinstance(other, list) else other


def softmax(
    x: ArrayLike,
    dim: Dims = -1,
    *,
    dtype: DTypeLike = None,
    out: ArrayLike | None = None,
    axis: Dims | None = None,
    scale: float | None = None,
    mask: ArrayLike | None = None,
    causal: bool = False,
) -> Array:
    """Returns `exp(x) / sum(exp(x))` along `dim`.

    With a mask or `causal`, a row in which nothing is left gives zeros.

    Args:
        x: The logits. Integers and booleans count as float64.
        dim: The dim of the classes, or several that count as one.
        dtype: The result's dtype. The default is that of `out`, or else of `x`.
        out: Where to put the result. It may be `x` itself.
        axis: Another name for `dim`.
        scale: A positive number that `x` is multiplied by.
        mask: Broadcasts to `x`. It is either True where an entry counts, or added after the scale.
        causal: Whether row i of each matrix in the last two dims sees only its first i + 1 entries.
    """
    is_plain = scale is None and mask is None and causal is False
    if out is None and type(x) is not ndarray and isinstance(x, Tensor):
        dim = _class_dims("softmax", dim, axis)
        if is_plain:
            return x.softmax(dim, dtype)
        return _native.tensor_softmax(x, dim, dtype, scale, beside(x, mask), causal)
    if is_plain:
        return _native.softmax(x, dim, axis, dtype, out)
    return _native.scaled_softmax(x, dim, axis, dtype, out, scale, mask, causal)


def log_softmax(
    x: ArrayLike,
    dim: Dims = -1,
    *,
    dtype: DTypeLike = None,
    out: ArrayLike | None = None,
    axis: Dims | None = None,
) -> Array:
    """Returns `x - log(sum(exp(x)))` along `dim`. The arguments are as for `softmax`.

    A dominant entry keeps its small result: logits (30, 0) give (-9.36e-14, -30).
    """
    if out is None and type(x) is not ndarray and isinstance(x, Tensor):
        return x.log_softmax(_class_dims("log_softmax", dim, axis), dtype)
    return _native.log_softmax(x, dim, axis, dtype, out)


def logsumexp(
    x: ArrayLike,
    dim: Dims = -1,
    keepdim: bool = False,
    *,
    axis: Dims | None = None,
    scale: float | None = None,
    bias: ArrayLike | None = None,
) -> Array:
    """Returns `log(sum(exp(x * scale + bias)))` along `dim`, without overflow or a temporary array.

    Args:
        x: The logits. Integers and booleans count as float64. The result has their dtype.
        dim: The dim or dims to reduce.
        keepdim: Whether they stay in the result, with size 1.
        axis: Another name for `dim`.
        scale: Any finite number.
        bias: Broadcasts to `x`.
    """
    if type(x) is not ndarray and isinstance(x, Tensor):
        dim = _class_dims("logsumexp", dim, axis)
        return _native.tensor_logsumexp(x, dim, bool(keepdim), scale, beside(x, bias))
    return _native.logsumexp(x, dim, axis, bool(keepdim), scale, bias)


def softmax_backward(
    grad: ArrayLike,
    output: ArrayLike,
    dim: Dims = -1,
    *,
    out: ArrayLike | None = None,
    axis: Dims | None = None,
) -> Array:
    """Returns the gradient of softmax's input, `output * (grad - sum(grad * output))`.

    Args:
        grad: The gradient of softmax's result.
        output: That result. The gradient returned has its kind, shape and dtype.
        dim: The dim that softmax was given.
        out: Where to put the gradient. It may be `grad` or `output` itself.
        axis: Another name for `dim`.
    """
    return _native.softmax_backward(grad, output, dim, axis, out)


def log_softmax_backward(
    grad: ArrayLike,
    output: ArrayLike,
    dim: Dims = -1,
    *,
    out: ArrayLike | None = None,
    axis: Dims | None = None,
) -> Array:
    """Returns the gradient of log-softmax's input, `grad - exp(output) * sum(grad)`.

    The arguments are those of `softmax_backward`, with `output` from `log_softmax`.
    """
    return _native.log_softmax_backward(grad, output, dim, axis, out)


def cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    sample_weight: ArrayLike | None = None,
    dim: int | None = None,
    dtype: DTypeLike = None,
    axis: int | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> Array:
    """Returns the cross-entropy between `softmax(logits)` and `target`.

    Args:
        logits: Scores for each class. Integers and booleans count as float64.
        target: Integer labels, shaped as `logits` without `dim`; or floating class probabilities,
            shaped as `logits`.
        weight: A weight for each class.
        ignore_index: Rows with this label add nothing to the loss or to the mean's divisor.
        reduction: "none" for each row's loss, "sum", or "mean". The mean divides by the sum of the
            rows' weights: class weight times sample weight for labels, and sample weight alone for
            probabilities.
        label_smoothing: The share of the target that is spread over all classes, from 0 to 1.
        sample_weight: A weight for each row, shaped as `logits` without `dim`.
        dim: The dim of the classes. The default is 1, or 0 for 1-D logits.
        dtype: The loss's dtype. The default is that of `logits`.
        axis: Another name for `dim`.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        temperature: The logits are divided by it, after the cap.
        z_loss: Each row's loss gains `z_loss * logsumexp(logits) ** 2`, times its label's weight.

    Raises:
        IndexError: A label is neither a class nor `ignore_index`. On a GPU it may be a later call
            that raises: see `softlane.cuda.check_errors`.
    """
    if axis is not None:
        dim = _class_dims("cross_entropy", dim, axis, None)
    # The fields of a LossConfig, which is slow to make for a small call.
    config = ignore_index, reduction, label_smoothing, dim, softcap, temperature, z_loss
    if type(logits) is not ndarray and isinstance(logits, Tensor):
        labels = beside(logits, target)
        return _native.tensor_cross_entropy(logits, labels, weight, sample_weight, config, dtype)
    return _native.cross_entropy(
        False, logits, target, weight, sample_weight, config, dtype, None, None
    )


def cross_entropy_with_grad(
    logits: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    sample_weight: ArrayLike | None = None,
    dim: int | None = None,
    dtype: DTypeLike = None,
    grad_output: ArrayLike | None = None,
    out: ArrayLike | None = None,
    axis: int | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> tuple[Array, Array]:
    """Returns the loss and its gradient with respect to `logits`, from one pass over them.

    Takes the arguments of `cross_entropy`, and:

    Args:
        grad_output: The gradient of the loss: a scalar, or under `reduction="none"` one value for
            each row. The default is 1.
        out: Where to put the gradient. If it is `logits` itself, the gradient takes no memory.
    """
    if axis is not None:
        dim = _class_dims("cross_entropy_with_grad", dim, axis, None)
    config = ignore_index, reduction, label_smoothing, dim, softcap, temperature, z_loss
    result: tuple[Array, Array] = _native.cross_entropy(
        True, logits, target, weight, sample_weight, config, dtype, grad_output, out
    )
    return result


def token_logprobs(
    logits: ArrayLike,
    target: ArrayLike,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    linear_weight: ArrayLike | None = None,
    linear_bias: ArrayLike | None = None,
    memory_budget: int | None = None,
    num_classes: int | None = None,
) -> TokenLogprobs:
    """Returns each label's log-probability, its row's entropy, and whether it is the row's argmax.

    The first two are float32, or float64 for such logits. An ignored token gets 0, 0 and False.
    The options are those of `cross_entropy`, and the last four those of `linear_cross_entropy`.

    Args:
        logits: Scores for each class, with the classes last. With `linear_weight`, these are the
            hidden states instead.
        target: An integer label for each row.
    """
    config = LossConfig(ignore_index, "none", dim=-1, softcap=softcap, temperature=temperature)
    if linear_weight is not None:
        head = (logits, linear_weight, linear_bias), (memory_budget, num_classes)
        if isinstance(logits, Tensor):
            return TokenLogprobs(
                *_native.tensor_linear_token_logprobs(*head, beside(logits, target), config)
            )
        return TokenLogprobs(*_native.linear_token_logprobs(*head, target, config))
    if linear_bias is not None or num_classes is not None:
        name = "num_classes" if linear_bias is None else "linear_bias"
        raise ValueError(f"token_logprobs: {name} is given, but linear_weight is not")
    if isinstance(logits, Tensor):
        return TokenLogprobs(*_native.tensor_token_logprobs(logits, beside(logits, target), config))
    return TokenLogprobs(*_native.token_logprobs(logits, target, config))
