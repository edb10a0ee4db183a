"""Which classes a process holds, and what it tells the others that hold the rest."""

import itertools
import sys
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class RankSummary(NamedTuple):
    """What a process says of its call before the work starts."""

    has_failed: int = 1
    columns: int = 0
    budget: int = 0
    # The first of the lowest and of the highest labels, and their places.
    lowest: int = 0
    lowest_at: int = 0
    highest: int = -1
    highest_at: int = 0
    # A checksum of the labels and the options, which must be the same everywhere.
    checksum: int = 0


class Vocabulary(NamedTuple):
    """This process's classes among all. Padding is not counted."""

    first: int
    own: int
    classes: int
    # The most classes that a process has, and the least memory that one has for a chunk.
    widest: int
    budget: int


def all_gather(group: Any, own: Tensor) -> Tensor:
    """Returns every process's tensor, along a new first dim."""
    everyone = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(everyone.unbind()), own.contiguous(), group)
    return everyone


def is_dtensor(x: Any) -> bool:
    """Does without importing DTensor's module, which is slow."""
    module = None if type(x) is Tensor else sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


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


def refuse(group: Any, device: Any) -> None:
    """Tells the others, which wait in `validate_across_ranks`, that this process has failed."""
    all_gather(group, torch.tensor(RankSummary(), device=device))


def validate_across_ranks(
    op: str,
    group: Any,
    labels: Tensor,
    ignore_index: int,
    sizes: Any,
    alike: Any,
    name: str = "target",
) -> Vocabulary:
    """Raises on every process if any has a bad label, or other tokens or options.

    `sizes` are this process's columns, its budget, and `num_classes` or None. `alike` holds what
    must be the same on all processes. It reads the labels, and so waits for a GPU.
    """
    (columns, budget, num_classes), flat, found = sizes, labels.flatten(), [0, 0, -1, 0]
    if len(flat):
        counts = flat != ignore_index
        found = torch.stack(
            [*flat.where(counts, 0).min(0), *flat.where(counts, -1).max(0)]
        ).tolist()
    everyone = [RankSummary(0, columns, budget, *found)]
    if group is not None:
        tokens = (flat * torch.arange(1, len(flat) + 1, device=flat.device)).sum().item()
        checksum = zlib.crc32(repr((tokens, labels.shape, num_classes, alike)).encode())
        own = torch.tensor(everyone[0]._replace(checksum=checksum), device=flat.device)
        everyone = [RankSummary(*row) for row in all_gather(group, own).tolist()]
    for rank, other in enumerate(everyone):
        if other.has_failed:
            raise RuntimeError(f"{op}: rank {rank} of the group has refused its arguments")

    ends = list(itertools.accumulate((other.columns for other in everyone), initial=0))
    classes = num_classes or ends[-1]
    for rank, other in enumerate(everyone):
        if other.lowest < 0 or other.highest >= classes:
            label, at = other[3:5] if other.lowest < 0 else other[5:7]
            at = min(at, max(len(flat) - 1, 0))
            index = [int(i) for i in torch.unravel_index(torch.tensor(at), labels.shape)]
            raise IndexError(
                f"{op}: {name}{index or ''} is {label}{'' if group is None else f' on rank {rank}'}"
                f", but there are {classes} classes (valid: 0..{classes - 1}, or "
                f"{'ignore_index' if name == 'target' else ignore_index})"
            )
    for rank, other in enumerate(everyone):
        if other.checksum != everyone[0].checksum:
            raise ValueError(
                f"{op}: rank {rank} has another target or other options than rank 0, but all ranks "
                "of the group must be given the same tokens, and need the input's gradient alike"
            )
    if not 0 < classes <= ends[-1]:
        raise ValueError(
            f"{op}: num_classes is {classes}, but must be from 1 to the {ends[-1]} that are there"
        )
    bounds = [min(end, classes) for end in ends]
    widths = [end - start for start, end in itertools.pairwise(bounds)]
    rank, budget = 0 if group is None else dist.get_rank(group), min(x.budget for x in everyone)
    return Vocabulary(bounds[rank], widths[rank], classes, max(widths), budget)
