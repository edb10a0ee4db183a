"""Each row's loss, entropy and gradient, from logits that may be one shard of the classes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from softlane import _native
from softlane.torch import _kernels
from softlane.torch._operators import label_weights
from softlane.torch._options import Extras
from softlane.torch._vocabulary import Vocabulary, gather


@dataclass(frozen=True)
class Scoring:
    """A call's options. The logits' classes are dim 1, or dim 0 if there is no other.

    The *statistics* of a row are its maximum and its rest. With `extras.entropy` they go on with
    its entropy and whether its label is its argmax.
    """

    weight: Tensor | None
    ignore_index: int
    smoothing: float
    extras: Extras
    # Only a call without shards can have a dense target, or its kernel reduce the loss.
    vocabulary: Vocabulary | None = None
    reduction: str = "none"

    @property
    def is_shared(self) -> bool:
        """Whether other processes take part."""
        return self.vocabulary is not None and self.vocabulary.group is not None

    def forward(self, x: Tensor, target: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the loss and the statistics."""
        loss, statistics = _kernels.loss_results(
            x, target, self.reduction, dtype, 4 if self.extras.entropy else 2
        )
        if not self.is_shared:
            self._run(self.extras, x, target, statistics, loss, None, None)
            return loss, statistics
        if x.shape[_kernels.class_dim(x)] > 0:
            self._run(self.extras._replace(z_loss=0.0), x, target, statistics, loss, None, None)
        else:
            statistics.fill_(-math.inf)
        loss, merged = self._merge(torch.cat([loss[..., None], statistics], -1), target)
        return loss.to(dtype), merged.to(statistics.dtype)

    def backward(
        self,
        x: Tensor,
        target: Tensor,
        statistics: Tensor,
        grads: tuple[Tensor, Tensor | None],
        out: Tensor,
    ) -> None:
        """Writes the logits' gradient, from the loss's and the entropy's. `out` may be `x`."""
        loss_grad, entropy_grad = grads
        if entropy_grad is None:
            statistics = statistics[..., :2]
        else:
            statistics = torch.cat(
                [statistics[..., :3], entropy_grad[..., None].to(statistics)], -1
            )
        if out.numel() > 0:
            extras = self.extras._replace(entropy=entropy_grad is not None)
            self._run(extras, x, target, statistics, None, loss_grad, out)

    def replace_by_gradient(self, x: Tensor, target: Tensor, loss_grad: Tensor) -> Tensor:
        """Returns the rows' losses, in the dtype of `loss_grad`."""
        if self.is_shared:
            loss, statistics = self.forward(x, target, loss_grad.dtype)
            self.backward(x, target, statistics, (loss_grad, None), x)
        else:
            loss = loss_grad.new_empty(target.shape)
            self._run(self.extras, x, target, None, loss, loss_grad, x)
        return loss

    def _run(self, extras: Extras, x: Tensor, target: Tensor, *arrays: Tensor | None) -> None:
        if self.vocabulary is not None:
            first, classes = self.vocabulary.first, self.vocabulary.bounds[-1]
            extras = extras._replace(first_class=first, all_classes=classes)
        options = self.weight, self.ignore_index, self.reduction, self.smoothing
        _native.torch_loss_pass(x, target, *options, *arrays, extras)

    def _merge(self, own: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Joins each shard's loss and statistics, in float64.

        A class's probability is that within its shard times the shard's share of the whole. So the
        loss is the sum of the shards' losses, and of what their masses lose by those shares.
        """
        assert self.vocabulary is not None
        loss, top, rest, *more = gather(self.vocabulary.group, own).double().unbind(-1)
        is_empty, row_max = top == -math.inf, top.amax(0)
        sizes = ((top - row_max) + rest.log1p()).masked_fill(is_empty, -math.inf)
        log_share = _kernels.softmax(sizes, [0], torch.float64, True)
        log_sum = _kernels.logsumexp(sizes, [0], False, torch.float64)

        bounds = torch.tensor(self.vocabulary.bounds, device=own.device)
        starts, ends = (x.view(-1, *[1] * labels.ndim) for x in (bounds[:-1], bounds[1:]))
        holds_label = (starts <= labels) & (labels < ends)
        row_weight = label_weights(labels, self.weight, self.ignore_index).double()
        mass = (1 - self.smoothing) * row_weight * holds_label
        if self.smoothing:
            shard_weight = (ends - starts).double()
            if self.weight is not None:
                running = torch.nn.functional.pad(self.weight.double().cumsum(0), (1, 0))
                shard_weight = running[ends] - running[starts]
            mass = mass + self.smoothing / self.vocabulary.bounds[-1] * shard_weight
        total = (loss.masked_fill(is_empty, 0) - (mass * log_share).where(mass != 0, 0)).sum(0)
        if self.extras.z_loss:
            total += self.extras.z_loss * row_weight * (row_max + log_sum).square()

        statistics = [row_max, log_sum.expm1()]
        if more:
            entropy, is_argmax = more
            terms = log_share.exp() * (entropy - log_share)
            statistics.append(terms.where(log_share != -math.inf, 0).sum(0))
            statistics.append(is_argmax.where(holds_label, 0).gather(0, top.argmax(0)[None])[0])
        counts = labels != self.ignore_index
        return total.where(counts, 0), torch.stack(statistics, -1).where(counts[..., None], 0)

    def norm(self, labels: Tensor, reduction: str) -> Tensor:
        """Returns what the sum of the losses is divided by, in float64."""
        if reduction == "sum":
            return labels.new_ones((), dtype=torch.float64)
        return label_weights(labels, self.weight, self.ignore_index).sum(dtype=torch.float64)


def inverse(norm: Tensor) -> Tensor:
    """Returns what a gradient is multiplied by. Where nothing counts, it is 0."""
    return norm.reciprocal().where(norm != 0, 0)


def reduced(losses: Tensor, norm: Tensor) -> Tensor:
    """Returns the sum of the losses over the norm, in float64, and NaN for a norm of 0."""
    return losses.sum(dtype=torch.float64) * inverse(norm) + norm.new_zeros(()).where(
        norm != 0, math.nan
    )
