"""The one loop over chunks of tokens. It makes their logits, and takes their gradients back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from softlane.torch._arguments import compute_type
from softlane.torch.head._shards import Vocabulary

# Each chunk reads and writes all of the weight's gradient, which its products have to outweigh.
_BUDGETS = {"cpu": 128 << 20, "cuda": 1 << 30}
# Matrix products work in tiles of up to this many rows.
_TILE_ROWS = 64
# A weight of another dtype is converted in blocks of rows. For a few tokens a block should stay in
# L2, and for many it should make a large product. So its bytes go with the tokens, within limits.
_BLOCK_BYTES_PER_TOKEN = 64 << 10
_BLOCK_BYTES = (512 << 10, 16 << 20)


def default_budget(device: torch.device) -> int:
    """Returns the bytes of logits that a chunk may have."""
    return _BUDGETS.get(device.type, 1)


def gain_for(goal: float, peak: Tensor) -> Tensor:
    """Returns the largest power of two that keeps `peak` times it below `goal`."""
    return (goal / peak).log2().floor().clamp(-100, 100).exp2()


def operand_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """On a CPU, PyTorch has no product of half-precision matrices with a float32 result."""
    return compute_type(dtype) if device.type == "cpu" else dtype


def _multiply(a: Tensor, b: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    wider = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    return torch.addmm(out, a, b, out=out, **wider) if adds else torch.mm(a, b, out=out, **wider)


def _blocks(weight: Tensor, given: torch.dtype, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields rows of the weight, rounded to `given`, in the dtype of the hidden states `like`."""
    if given == like.dtype or weight.numel() == 0:
        yield slice(None), weight.to(like.dtype)
        return
    size = min(max(len(like) * _BLOCK_BYTES_PER_TOKEN, _BLOCK_BYTES[0]), _BLOCK_BYTES[1])
    rows = max(size // (weight.shape[1] * like.itemsize), 1)
    buffer = like.new_empty(min(rows, len(weight)), weight.shape[1])
    for i, block in enumerate(weight.split(rows)):
        room = buffer if len(block) == len(buffer) else buffer[: len(block)]
        yield slice(i * rows, i * rows + len(block)), room.copy_(block.to(given))


class Layer:
    """Hidden states, a weight and a bias or None, which are rounded to `dtype` as they are used."""

    def __init__(self, layer: Sequence[Any], dtype: torch.dtype, classes: int) -> None:
        self.all_hidden, weight, bias = layer
        self.dtype, self.operand = dtype, operand_type(dtype, weight.device)
        self.weight = weight[:classes].to(dtype) if dtype == self.operand else weight[:classes]
        self.bias = None if bias is None else bias[:classes].to(dtype).to(self.operand)
        self.hidden = self.buffer = weight.new_empty(0)

    def logits(self, rows: Any) -> Tensor:
        """Returns a chunk's logits, in the memory of the chunk before. The first is the largest."""
        self.hidden = hidden = self.all_hidden[rows].to(self.dtype).to(self.operand)
        if len(self.buffer) == 0:
            self.buffer = hidden.new_empty(len(hidden), len(self.weight))
        logits = self.buffer[: len(hidden)]
        for classes, block in _blocks(self.weight, self.dtype, hidden):
            if self.bias is None:
                torch.mm(hidden, block.T, out=logits[:, classes])
            else:
                torch.addmm(self.bias[classes], hidden, block.T, out=logits[:, classes])
        return logits


@torch.no_grad()  # type: ignore[untyped-decorator]
def for_each_chunk(
    layer: Sequence[Any],
    dtype: torch.dtype,
    counts: Tensor,
    vocabulary: Vocabulary,
    needed: Sequence[bool],
    loss_of_chunk: Callable[[Any, Tensor], None],
) -> list[Tensor | None]:
    """Calls `loss_of_chunk(rows, logits)` for the tokens that count, and returns the gradients.

    Args:
        layer: The hidden states, the weight, and the bias or None. They are rounded to `dtype`.
        needed: Which of those need a gradient. If any does, `loss_of_chunk` must replace the logits
            by their gradient.
    """
    operand, wide, own = operand_type(dtype, counts.device), compute_type(dtype), vocabulary.own
    kept = counts.nonzero()[:, 0]
    has_gaps = len(kept) < len(counts)
    size = vocabulary.budget // (vocabulary.widest * operand.itemsize)
    size = max(min(size - size % _TILE_ROWS or size, len(kept)), 1)

    of_hidden, of_weight, of_bias = gradients = [
        torch.empty(x.shape, dtype=wide, device=x.device) if is_on else None
        for x, is_on in zip(layer, needed, strict=True)
    ]
    if of_hidden is not None and has_gaps:
        of_hidden.zero_()
    if of_weight is not None:
        of_weight[own if len(kept) else 0 :].zero_()
    if of_bias is not None:
        of_bias.zero_()

    linear = Layer(layer, dtype, own)
    for first in range(0, len(kept), size):
        rows = kept[first : first + size] if has_gaps else slice(first, first + size)
        logits = linear.logits(rows)
        hidden = linear.hidden
        loss_of_chunk(rows, logits)
        if of_hidden is not None:
            total = of_hidden.new_empty(hidden.shape) if has_gaps else of_hidden[rows]
            for classes, block in _blocks(linear.weight, dtype, hidden):
                _multiply(logits[:, classes], block, total, adds=bool(classes.start))
            if has_gaps:
                of_hidden[rows] = total
        if of_weight is not None:
            _multiply(logits.T, hidden, of_weight[:own], adds=first > 0)
        if of_bias is not None:
            of_bias[:own] += logits.sum(0, dtype=wide)
    return gradients
