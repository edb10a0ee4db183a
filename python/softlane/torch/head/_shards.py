"""Classes that are split over processes: DTensors, and the collectives that a head needs."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softlane import _native
from softlane.torch import _compat
from softlane.torch._library import operator


class Shards:
    """What the library calls back. Its arrays are DLPack capsules."""

    def __init__(self, name: str) -> None:
        self.group = _compat.process_group(name)
        self.size, self.rank = dist.get_world_size(self.group), dist.get_rank(self.group)

    def all_gather(self, own: Any, everyone: Any) -> None:
        """Stacks every process's array in `everyone`."""
        # A collective may hold on to its tensors, and these two are only lent.
        torch.from_dlpack(everyone).copy_(_all_gather(self.group, torch.from_dlpack(own).clone()))


def _all_gather(group: Any, own: Tensor) -> Tensor:
    everyone = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(everyone.unbind()), own, group)
    return everyone


@operator(lambda x, _group: torch.empty_like(x))
def sum_over_ranks(x: Tensor, group: str) -> Tensor:
    """Returns the sum of every process's tensor."""
    total = x.clone()
    dist.all_reduce(total, group=_compat.process_group(group))
    return total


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


class on_every_rank:
    """An error in its `with` block fails the group's other processes too, which would else wait."""

    def __init__(self, op: str, group: Any, device: torch.device) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"{op}: group is a {type(group).__name__}, but must be a ProcessGroup that this "
                "process belongs to, such as torch.distributed.group.WORLD"
            )
        self.group, self.device = group, device

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, _error: Any, _traceback: Any) -> None:
        if kind is not None and self.group is not None:
            size = _native.torch_shard_agreement_values
            _all_gather(self.group, torch.zeros(size, dtype=torch.int64, device=self.device))
