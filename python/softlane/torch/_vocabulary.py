"""Which classes a process holds, and what it tells the others that hold the rest."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from softlane.torch import _kernels
from softlane.torch._options import check_integer


class Terms(NamedTuple):
    """What a process says of its call before the work starts."""

    has_failed: int = 1
    columns: int = 0
    # The rest must be the same everywhere, but for the bounds of the labels and the budget.
    budget: int = 0
    lowest: int = 0
    lowest_at: int = 0
    highest: int = -1
    highest_at: int = 0
    tokens: int = 0
    checksum: int = 0
    num_classes: int = 0
    options: int = 0


@dataclass(frozen=True)
class Vocabulary:
    """The classes, in the order of the processes. Padding is not counted."""

    group: Any
    rank: int
    bounds: tuple[int, ...]
    # The least memory that any process has for a chunk.
    budget: int

    @property
    def first(self) -> int:
        """This process's first class."""
        return self.bounds[self.rank]

    @property
    def own(self) -> int:
        """The number of this process's classes."""
        return self.bounds[self.rank + 1] - self.first

    @property
    def widest(self) -> int:
        """The most classes that a process has."""
        return max(end - start for start, end in itertools.pairwise(self.bounds))


def gather(group: Any, own: Tensor) -> Tensor:
    """Returns every process's tensor, along a new first dim."""
    everyone = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(everyone.unbind()), own.contiguous(), group)
    return everyone


def is_dtensor(x: Any) -> bool:
    """Does without importing DTensor's module, which is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def is_split(logits: Any) -> bool:
    """Returns whether these are a DTensor that is split by the classes of `cross_entropy`."""
    return is_dtensor(logits) and any(
        p.is_shard(_kernels.class_dim(logits)) for p in logits.placements
    )


def whole(x: Any) -> Any:
    """Returns all of a DTensor as a plain tensor, and anything else as it is."""
    return x.full_tensor() if is_dtensor(x) else x


def shard_of(op: str, name: str, x: Any, dim: int, group: Any) -> tuple[Any, Any]:
    """Returns this process's part of what may be a DTensor, and the group that has the others."""
    if not is_dtensor(x):
        return x, group
    split = [i for i, placement in enumerate(x.placements) if not placement.is_replicate()]
    if not split:
        return x.to_local(), group
    placement = x.placements[split[0]]
    if len(split) > 1 or type(placement).__name__ != "Shard" or placement.dim != dim % x.ndim:
        raise ValueError(
            f"{op}: {name} has the placements {x.placements}, but must be split by its classes, "
            f"Shard({dim % x.ndim}), along one dim of its mesh, and replicated along any other"
        )
    return x.to_local(), x.device_mesh.get_group(split[0])


def terms_for(
    op: str,
    columns: int,
    labels: Tensor,
    ignore_index: int,
    num_classes: Any,
    budget: int,
    options: int,
) -> Terms:
    """Describes a call whose labels are int64. It waits for a GPU."""
    classes = 0 if num_classes is None else check_integer(op, "num_classes", num_classes, 1)
    flat, summary = labels.flatten(), [0, 0, -1, 0, 0, 0]
    if len(flat):
        counts = flat != ignore_index
        places = torch.arange(1, len(flat) + 1, device=flat.device)
        lowest, highest = flat.where(counts, 0).min(0), flat.where(counts, -1).max(0)
        summary = torch.stack([*lowest, *highest, counts.sum(), (flat * places).sum()]).tolist()
    return Terms._make([0, columns, budget, *summary, classes, options])


def agree(
    op: str, group: Any, device: Any, shape: Any, describe: Callable[[], Terms]
) -> Vocabulary:
    """Has every process check its call with `describe`, and raises on all if any has a fault.

    `shape` is that of the labels.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{op}: group is a {type(group).__name__}, but must be a ProcessGroup that this "
            "process belongs to, such as torch.distributed.group.WORLD"
        )
    own = Terms()
    try:
        own = describe()
    finally:
        everyone = [own]
        if group is not None:
            everyone = [
                Terms(*row) for row in gather(group, torch.tensor(own, device=device)).tolist()
            ]
    for rank, terms in enumerate(everyone):
        if terms.has_failed:
            raise RuntimeError(f"{op}: rank {rank} of the group has refused its arguments")

    ends = list(itertools.accumulate((terms.columns for terms in everyone), initial=0))
    classes = everyone[0].num_classes or ends[-1]
    for rank, terms in enumerate(everyone):
        _check_labels(op, terms, classes, shape, "" if group is None else f" on rank {rank}")
    for rank, terms in enumerate(everyone):
        if terms[-4:] != everyone[0][-4:]:
            raise ValueError(
                f"{op}: rank {rank} has another target or other options than rank 0, but all ranks "
                "of the group must be given the same tokens, and need the input's gradient alike"
            )
    if not 0 < classes <= ends[-1]:
        raise ValueError(
            f"{op}: num_classes is {classes}, but must be from 1 to the {ends[-1]} that are there"
        )
    rank = 0 if group is None else dist.get_rank(group)
    bounds = tuple(min(end, classes) for end in ends)
    return Vocabulary(group, rank, bounds, min(terms.budget for terms in everyone))


def _check_labels(op: str, terms: Terms, classes: int, shape: Any, where: str) -> None:
    if terms.lowest >= 0 and terms.highest < classes:
        return
    label, at = terms[3:5] if terms.lowest < 0 else terms[5:7]
    index: list[int] = []
    for size in reversed(shape):
        at, place = divmod(at, max(size, 1))
        index.insert(0, place)
    raise IndexError(
        f"{op}: target{index or ''} is {label}{where}, but there are {classes} classes "
        f"(valid: 0..{classes - 1}, or ignore_index)"
    )
