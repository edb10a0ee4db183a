"""The loss heads of language models, and the choice of the way to run them."""

import zlib
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softlane.torch import _from_hidden, _from_logits, _kernels, _unfused
from softlane.torch._head_arguments import HeadArguments, autocast_type
from softlane.torch._operators import is_eager
from softlane.torch._options import (
    check_integer,
    check_shape,
    check_tensor,
)
from softlane.torch._scoring import Scoring, reduced
from softlane.torch._takes import takes_logits
from softlane.torch._vocabulary import Terms, agree, shard_of, terms_for, whole

# Each chunk reads and writes all of the weight's gradient, which its products have to outweigh.
_BUDGETS = {"cpu": 128 << 20, "cuda": 1 << 30}


class TokenLogprobs(NamedTuple):
    """What `token_logprobs` returns. Each has the shape of the target."""

    logprob: Tensor
    entropy: Tensor
    correct: Tensor


class Call(HeadArguments):
    """One call of a head."""

    def run(self) -> tuple[Tensor, ...]:
        """Returns the loss, and with_entropy also the entropies and the hits."""
        check_tensor(self.op, "input", self.input)
        self.target, self.weight = whole(self.target), whole(self.weight)
        if self.linear_weight is None:
            self.input, self.group = self._shard("input", self.input, self.class_dim)
        else:
            self.input = whole(self.input)
            self.linear_weight, self.group = self._shard("linear_weight", self.linear_weight, 0)
            self.linear_bias, _ = self._shard("linear_bias", self.linear_bias, 0)
        # Then the kernel checks the labels, and nothing waits for a GPU.
        is_whole = self.linear_weight is None and self.group is None and self.num_classes is None
        return self._on_logits(self.check()) if is_whole else self._run_eagerly()

    def _shard(self, name: str, x: Any, dim: int) -> tuple[Any, Any]:
        return shard_of(self.op, name, x, dim, self.group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_eagerly(self) -> tuple[Tensor, ...]:
        """How many chunks there are depends on the labels, which no compiled graph could."""
        x, layer = self.input, (self.linear_weight, self.linear_bias)
        tensors = [t for t in (self.target, self.weight, *layer) if isinstance(t, Tensor)]
        can_fuse = takes_logits(x) and is_eager(x, *tensors)
        scorings: list[Scoring] = []

        def describe() -> Terms:
            scoring = self.check()
            scorings.append(scoring)
            if not can_fuse and self.group is not None:
                raise TypeError(
                    f"{self.op}: with a group, all tensors must be plain ones in memory"
                )
            budget = (
                _BUDGETS.get(x.device.type, 1) if self.memory_budget is None else self.memory_budget
            )
            alike = (
                scoring.smoothing,
                scoring.extras,
                scoring.ignore_index,
                self.reduction,
                getattr(self.weight, "shape", None),
            )
            sends = layer[0] is not None and x.requires_grad and torch.is_grad_enabled()
            return terms_for(
                self.op,
                x.shape[self.class_dim] if layer[0] is None else len(layer[0]),
                self.target if can_fuse else torch.empty(0, dtype=torch.int64),
                scoring.ignore_index,
                self.num_classes,
                check_integer(self.op, "memory_budget", budget, 1),
                zlib.crc32(
                    repr((alike, sends, x.dtype, self.target.shape, sends and x.shape)).encode()
                ),
            )

        vocabulary = agree(
            self.op, self.group, x.device, getattr(self.target, "shape", ()), describe
        )
        if self.weight is not None:
            check_shape(
                self.op, "weight", self.weight, vocabulary.bounds[-1:], "one for each class"
            )
        scoring = replace(scorings[0], vocabulary=vocabulary)
        return self._on_logits(scoring) if layer[0] is None else self._on_hidden(scoring, can_fuse)

    def _on_logits(self, scoring: Scoring) -> tuple[Tensor, ...]:
        x = self.input.movedim(self.class_dim, _kernels.class_dim(self.input))
        if _unfused.is_needed(x, self.target, self.weight) and not scoring.is_shared:
            return _from_logits.unfused(x, self.target, replace(scoring, reduction=self.reduction))
        wide = torch.promote_types(x.dtype, torch.float32)
        results: tuple[Tensor, ...] = _from_logits.FromLogits.apply(x, self.target, scoring, wide)
        return self._reduce(results, scoring)

    def _on_hidden(self, scoring: Scoring, can_fuse: bool) -> tuple[Tensor, ...]:
        labels, dtype = self.target.flatten(), autocast_type(self.input)
        hidden = self.input.reshape(len(labels), self.input.shape[-1])
        inputs = hidden, self.linear_weight, self.linear_bias
        learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        if not can_fuse:
            results = _from_hidden.unfused(
                inputs, labels, replace(scoring, reduction=self.reduction), dtype
            )
        elif learns and self.reduction != "none":
            results = _from_hidden.Reduced.apply(*inputs, labels, scoring, dtype, self.reduction)
        else:
            results = self._reduce(
                _from_hidden.PerToken.apply(*inputs, labels, scoring, dtype, "none"), scoring
            )
        return tuple(x.view(self.target.shape) if self.reduction == "none" else x for x in results)

    def _reduce(self, results: tuple[Tensor, ...], scoring: Scoring) -> tuple[Tensor, ...]:
        if self.reduction == "none":
            return results
        (losses,) = results
        return (reduced(losses, scoring.norm(self.target, self.reduction)).to(losses.dtype),)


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
) -> Tensor:
    """The cross-entropy of `linear(input, linear_weight, linear_bias)`, without all of its logits.

    The loss is float32, or float64 for that input. The other options are those of `cross_entropy`.

    Args:
        input: Hidden states, with their features last.
        linear_weight: Classes by features. With `group`, or as a DTensor, this process's rows.
        target: An integer label for each hidden state.
        memory_budget: The most bytes of logits at a time, though one token's are always made. The
            default is 128 MiB on a CPU and 1 GiB on a GPU.
    """
    check_tensor("linear_cross_entropy", "linear_weight", linear_weight)
    return Call(
        "linear_cross_entropy", input, target, (softcap, z_loss, temperature), ignore_index, group,
        num_classes, linear_weight, linear_bias, memory_budget, weight, reduction, label_smoothing,
    ).run()[0]  # fmt: skip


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
    loss, entropy, correct = Call(
        "token_logprobs", logits, target, (softcap, 0.0, temperature), ignore_index, group,
        num_classes, linear_weight, linear_bias, memory_budget, with_entropy=True,
    ).run()  # fmt: skip
    return TokenLogprobs(0 - loss, entropy, correct)
