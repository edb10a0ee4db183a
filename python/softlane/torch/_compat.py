"""Every private name of PyTorch's that softlane uses, so that a new release breaks one file."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from softlane import _native

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"softlane.torch needs PyTorch 2.11 or later, but found {torch.__version__}")
_native.torch_connect(torch._C.__file__, Tensor.__dlpack_c_exchange_api__)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
TENSOR_TYPES = (*_PLAIN_TYPES, FakeTensor)

has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
is_batched = torch._C._functorch.is_legacy_batchedtensor
legacy_reduction = torch.nn._reduction.legacy_get_string


def _find_storage_layout() -> bool:
    with torch.utils._python_dispatch._disable_current_modes():
        x = torch.empty(64, dtype=torch.float32, device="cpu")
        return _native.torch_find_storage_layout(x._cdata, x.untyped_storage()._cdata, x.data_ptr())


CAN_CACHE_RESULTS = _find_storage_layout()


def cached(result: Tensor, x: Tensor) -> Tensor:
    """Returns the new tensor `result`. If it is large, its memory is now from softlane's cache."""
    if result.nbytes >= _native.torch_cached_result_bytes:
        _native.torch_move_to_cache(result, result._cdata, x)
    return result


def is_forward_mode() -> bool:
    """Returns whether forward-mode autograd is at work."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


_native.torch_set_names(
    plain_types=_PLAIN_TYPES,
    watchers=(
        torch._C._len_torch_dispatch_stack,
        torch._C._are_functorch_transforms_active,
        torch._C._is_tracing,
        is_forward_mode,
    ),
    is_grad_enabled=torch.is_grad_enabled,
    is_autocast_enabled=torch._C._is_any_autocast_enabled,
    is_neg=Tensor.is_neg,
    get_requires_grad=Tensor.requires_grad.__get__,
)


def is_transformed() -> bool:
    """Returns whether that or torch.func is."""
    return torch._C._are_functorch_transforms_active() or is_forward_mode()


def is_functionalizing() -> bool:
    """Returns whether torch.func.functionalize is among the transforms."""
    functorch = torch._C._functorch
    layers = functorch.get_interpreter_stack() or ()
    return any(layer.key() == functorch.TransformType.Functionalize for layer in layers)


def is_direct(*tensors: Tensor | None) -> bool:
    """Returns whether the kernels can be called: nothing watches, and all is in memory."""
    if torch._C._len_torch_dispatch_stack() or is_transformed() or torch._C._is_tracing():
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TYPES
            or x.is_meta
            or not torch._C._has_storage(x)
            or x.is_neg()
            or x._is_zerotensor()
        ):
            return False
    return True


def direct_apply(function: Any) -> Any:
    """Returns an autograd Function's `apply` without the look for transforms, which is slow."""
    return super(torch.autograd.Function, function).apply


def process_group(name: str) -> Any:
    """Returns the group that has this `group_name`."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def destroy(library: Any) -> None:
    """Removes what a `torch.library.Library` has registered."""
    library._destroy()


def forget_kernels(name: str) -> None:
    """Tracing remembers which keys an operator of aten has kernels for, even once they are gone."""
    getattr(torch.ops.aten, name).default._dispatch_cache.clear()


def saved_tensor_hook() -> Any:
    """Returns the function that packs what autograd saves, as under checkpointing, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def version_of(x: Tensor) -> int:
    """Returns the number of changes in place that autograd has seen."""
    return 0 if x.is_inference() else int(x._version)


def tensor_without_data(kind: Any, like: Tensor, device: torch.device) -> Any:
    """Returns an instance of a subclass, with the shape, strides and dtype of `like`."""
    layout = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=device)


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Returns whether either version of FSDP gathers and frees the module's parameters."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


# Inside this, PyTorch's functions do not look for a subclass's `__torch_function__`.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# Unlike torch.compiler.disable, it does not import the compiler until the function is called.
never_compiled = torch._disable_dynamo
map_instances = torch.utils._pytree.tree_map_only
# What FSDP asks of a model's outputs.
get_base = Tensor._base.__get__
# The method of a module that `load_state_dict` calls.
LOAD_STATE = "_load_from_state_dict"
