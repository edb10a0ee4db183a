"""The output layer of a call of `generate`, as a DecodingHead.

The layer defers its logits, so the model's own code decides their bias, scale and cap. The int8
copy lasts from one call to the next. Each call checks it against the whole weight before any use.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from softlane.torch import _compat, deferred
from softlane.torch.decoding import LayerHead
from softlane.transformers._loss import output_layers

# A smaller layer takes about as long as deferring its logits does.
LEAST_WEIGHTS = 1 << 22
# With more rows, memory no longer bounds the product.
_MOST_ROWS = 16
# The steps that a call has to have taken, and to have left, before it checks a copy or makes one.
# Those cost about one and three steps of the layer, which a short call would not win back.
_STEPS_TO_CHECK, _STEPS_TO_MAKE = (1, 3), (4, 8)

# For each layer, its head and what that was made for. A call takes them out while it runs.
_heads: "weakref.WeakKeyDictionary[Any, tuple[Any, LayerHead]]" = weakref.WeakKeyDictionary()


def forget(module: Any) -> None:
    """Frees the int8 copy of a layer's weight, if it has one."""
    _heads.pop(module, None)


def layer_to_screen(model: Any, rows: int) -> Any:
    """Returns the model's output layer if screening can pay there, and otherwise None."""
    layers = output_layers(model)
    if len(layers) != 1 or rows > _MOST_ROWS or _compat.is_under_fsdp(layers[0]):
        return None
    weight = layers[0].weight
    suits = weight.is_cpu and weight.dtype != torch.float64 and weight.numel() >= LEAST_WEIGHTS
    return layers[0] if suits else None


def _is_rounded_alike(node: Any) -> bool:
    """Returns whether each step on the logits is in the layer's dtype, as a head's are."""
    dtype = node.form.layer.dtype
    while parents := node.parents():
        is_step = node.form[3:] != parents[0].form[3:]
        if node.meta.dtype != dtype and (is_step or node.meta.dtype != torch.float32):
            return False
        node = parents[0]
    return True


class Decoder:
    """For one call, as a context. `max_length` bounds its sequences."""

    def __init__(self, model: Any, layer: Any, max_length: int | None) -> None:
        self.habits, self.layer, self.max_length = deferred.habits_of(model), layer, max_length
        self.steps, self.is_waiting, self.has_given_up = 0, False, False
        # What the head has been checked against in this call. The weight is kept, as it reads that.
        self.seen: Any = None
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None

    def __enter__(self) -> "Decoder":
        deferred.prepare_to_decode(self.layer)
        self.kept, self.token = _heads.pop(self.layer, None), deferred.decoding.set(None)
        return self

    def __exit__(self, *error: object) -> None:
        deferred.decoding.reset(self.token)
        if self.kept is not None:
            _heads[self.layer] = self.kept

    def end_step(self, length: int) -> None:
        """Decides on the next step, after one that has brought the sequences to this length."""
        self.steps += 1
        taken, left = _STEPS_TO_MAKE if self.kept is None else _STEPS_TO_CHECK
        pays = self.steps >= taken and (self.max_length is None or self.max_length - length >= left)
        self.is_waiting = (self.is_waiting or pays) and not self.has_given_up
        deferred.decoding.set(self.layer if self.is_waiting else None)

    def head_for(self, scores: Tensor) -> tuple[LayerHead, Tensor] | None:
        """Returns the head and the hidden states that give these scores, or None."""
        if not self.is_waiting:
            return None
        node = deferred.open_node(scores)
        if node is not None and self._can_follow(node):
            return self._current_head(node.form), node.form.layer.input
        self.has_given_up = True
        reason = "its logits are more than a linear layer's with one scale and one cap"
        deferred.count_unfused(self.habits, reason, "output layer in decoding")
        return None

    def _can_follow(self, node: Any) -> bool:
        form, bias = node.form, node.form.layer.linear_bias
        is_plain = form.factor is form.layer.low_rank_input is None and form.dim == 1
        keeps_bias = self.seen is None or (
            bias is self.bias if bias is None or self.bias is None else bias.equal(self.bias)
        )
        return is_plain and keeps_bias and _is_rounded_alike(node)

    def _current_head(self, form: Any) -> LayerHead:
        layer = form.layer
        weight = layer.linear_weight.detach()[: form.classes]
        settings = form.scale * (form.cap or 1), form.cap, layer.dtype
        purpose = weight.shape, settings
        seen = purpose, weight.data_ptr(), weight.stride(), weight.dtype, _compat.version_of(weight)
        if seen != self.seen:
            bias = None if layer.linear_bias is None else layer.linear_bias[: form.classes]
            if self.kept is not None and self.kept[0] == purpose:
                self.kept[1].update(weight, bias)
            else:
                self.kept = None
                self.kept = purpose, LayerHead(weight, bias, *settings)
            self.seen, self.weight, self.bias = seen, weight, layer.linear_bias
        assert self.kept is not None
        return self.kept[1]
