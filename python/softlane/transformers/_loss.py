"""The forward pass of a model whose output layer defers its logits.

The model's own code computes its loss. This only keeps track of the layer, and counts.
"""

import functools
import inspect
import sys
import types
from typing import Any

import torch

from softlane.torch import deferred


def output_layers(model: Any) -> list[Any]:
    """Returns the Linears that make the logits. PEFT's wrappers have several."""
    head = model.get_output_embeddings()
    head = getattr(model, "lm_head", None) if head is None else head
    modules = head.modules() if isinstance(head, torch.nn.Module) else ()
    layers = [module for module in modules if deferred.can_defer(module)]
    classes = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == classes]


def is_on(model: Any) -> bool:
    """Others may have kept the patched `forward` of a model that is no longer patched."""
    return bool(getattr(model, "_softlane_choices", (None, False))[1])


def _counted_beside_trl(forward: Any) -> Any:
    """TRL's trainers set a `forward` on the model that passes its output layer by."""
    function = getattr(forward, "__func__", None)
    if function is None or "fused_lm_head" not in getattr(
        getattr(function, "__code__", None), "co_varnames", ()
    ):
        return forward

    @functools.wraps(function)
    def counted(self: Any, *arguments: Any, **options: Any) -> Any:
        is_enabled = "softlane.trl" in sys.modules and sys.modules["softlane.trl"].is_enabled()
        if (
            options.get("fused_lm_head")
            and is_on(self)
            and not (is_enabled or torch.compiler.is_compiling())
        ):
            reason = "TRL computes it without the model; call softlane.trl.enable()"
            deferred.count_unfused(deferred.habits_of(self), reason)
        return function(self, *arguments, **options)

    return types.MethodType(counted, forward.__self__)


def start(model: Any) -> None:
    """For a model that has just been given its class."""
    if "forward" in vars(model):
        model.forward = model.forward


def members_for(base: Any) -> dict[str, Any]:
    """Returns what a subclass of `base` needs."""
    signature = inspect.signature(base.forward)
    names = list(signature.parameters)[1:]

    @functools.wraps(base.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not is_on(self):
            return base.forward(self, *arguments, **options)
        # The layer may have been replaced or wrapped since the last call.
        layers = [deferred.defer_logits(layer) for layer in output_layers(self)]
        habits, before = (
            deferred.habits_of(layers[0] if layers else self),
            sum(deferred.counts.values()),
        )
        habits["reason"] = "its loss does not come from a Linear that is its output layer"
        output = base.forward(self, *arguments, **options)
        labels = options.get("labels", dict(zip(names, arguments, strict=False)).get("labels"))
        if labels is not None and sum(deferred.counts.values()) == before:
            deferred.count_unfused(habits, habits["reason"])
        return output

    # Accelerate takes mixed precision off by following __wrapped__, and would pass the patch too.
    vars(forward).pop("__wrapped__")
    vars(forward)["__signature__"] = signature

    def set_attribute(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, _counted_beside_trl(value) if name == "forward" else value)

    return {"forward": forward, "__setattr__": set_attribute}
