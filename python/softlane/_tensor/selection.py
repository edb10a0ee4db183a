"""The largest elements and random choices, through the kernels for sampling."""

import math
import sys

from softlane._native import Tensor
from softlane._sampling import sample, top_logprobs
from softlane._tensor import kinds
from softlane._tensor.composed import gather, stack, where, wrap_dim
from softlane._tensor.creation import rand, randint, zeros
from softlane._tensor.kinds import DTYPES, DeviceLike, DTypeError, ShapeError, checked


def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,  # noqa: ARG001 - the result always is
) -> kinds.TopK:
    """Returns the `k` largest elements along a dim, in order, and their indices.

    NaN counts as the largest. Among equals the lower index comes first. Integers are compared as
    float64, so those beyond 2**53 may tie with their neighbours.
    """
    if checked("topk", "input", input).dtype is DTYPES["bool"]:
        raise DTypeError("topk: input has dtype bool, but must have a number's")
    dim = wrap_dim("topk", dim, input.ndim)
    source = input if input.ndim else input.reshape(1)
    if not 0 <= k <= source.shape[dim]:
        raise ShapeError(f"topk: k is {k}, but must be from 0 to {source.shape[dim]}")
    keys = source.detach().double().transpose(dim, -1)
    if keys.numel() == 0:
        indices = zeros((*keys.shape[:-1], k), dtype=DTYPES["int64"], device=keys.device)
    else:
        # The kernel takes only finite numbers.
        limit = math.nextafter(sys.float_info.max, 0)
        keys = where(keys == keys, keys.clamp(-limit, limit), sys.float_info.max)  # noqa: PLR0124
        indices = top_logprobs(keys if largest else -keys, k).indices
    indices = indices.transpose(dim, -1).contiguous() if input.ndim else indices.reshape(())
    return kinds.TopK(gather(input, dim, indices), indices)


def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Draws indices from each row, in proportion to its weights. It waits for a GPU."""
    op = "multinomial"
    if not checked(op, "input", input).dtype.is_floating_point:
        raise DTypeError(f"{op}: input has dtype {input.dtype}, but must be floating")
    if input.ndim not in (1, 2) or input.shape[-1] == 0:
        raise ShapeError(
            f"{op}: input has shape {tuple(input.shape)}, but must be one row or several"
        )
    if not 0 < num_samples <= (math.inf if replacement else input.shape[-1]):
        raise ShapeError(
            f"{op}: num_samples is {num_samples}, but must be 1 or more, and without replacement "
            f"at most {input.shape[-1]}"
        )
    logits = input.detach().double().log()
    if (~(logits.logsumexp(-1).abs() < math.inf)).sum().item():
        raise RuntimeError(
            f"{op}: input has a row with NaN, an infinity, a negative weight or only zeros, but "
            "each must hold finite weights with a positive sum"
        )
    if replacement or num_samples == 1:
        seed = int(randint(0, 2**63 - 1, ()).item())
        return stack([sample(logits, seed=seed, offset=i).token for i in range(num_samples)], -1)
    # The order in which exponential clocks of these rates ring is that of draws in turn.
    clocks = -rand(logits.shape, dtype=logits.dtype, device=logits.device).log()
    return topk(logits - clocks.log(), num_samples).indices


def randperm(
    n: int,
    *,
    dtype: kinds.dtype | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the integers from 0 to `n` - 1 in a random order."""
    if n < 0:
        raise ShapeError(f"randperm: n is {n}, but must be 0 or more")
    order = topk(rand(n, dtype=DTYPES["float64"], device=device), n).indices
    return order.to(dtype).requires_grad_(requires_grad)


for _function in (multinomial, topk):
    setattr(Tensor, _function.__name__, _function)
