"""The forward pass of a model that has the fused loss head.

The model's own `forward` still runs. When it has labels, its output layer is shown no tokens, and
its loss is one that takes the hidden states that the layer would have had. A causal model gets that
loss as its `loss_function`. Others call PyTorch's cross-entropy themselves, on empty logits of a
class that hands the call over.
"""

import functools
import inspect
import sys
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from softlane._loss import LossConfig
from softlane.torch import _compat
from softlane.torch.head import Loss, run
from softlane.transformers import _layer
from softlane.transformers._counts import count_fused, count_unfused


class _Running(threading.local):
    call: Any = None


running = _Running()


class Smoothing(NamedTuple):
    """A loss that Trainer would compute from the logits. The model returns it in their place."""

    labels: Tensor
    epsilon: float
    ignore_index: int
    shifts: bool
    divisor: Any


class Watched(Tensor):  # type: ignore[misc]
    """Logits whose cross-entropy is that of the running call."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.cross_entropy:
            return running.call.cross_entropy(*args, **kwargs)
        return super().__torch_function__(function, types, args, kwargs)


def _shifted(labels: Tensor, ignore_index: int) -> Tensor:
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)


class _Call:
    """One forward pass with labels."""

    def __init__(self, model: Any, head: Any) -> None:
        self.model, self.head = model, head
        self.hidden: Any = None

    def fused(
        self, labels: Tensor, divisor: Any = None, weight: Any = None, **options: Any
    ) -> Tensor:
        """Returns the loss. With a `divisor`, that is the sum divided by it."""
        layer = _layer.operands(self.model, self.hidden.flatten(0, -2))
        options |= _layer.logit_options(self.model)
        if divisor is not None:
            options["reduction"] = "sum"
        task = Loss(
            labels.flatten().to(layer.input.device), weight, None, LossConfig(dim=-1, **options)
        )
        (loss,) = run("linear_cross_entropy", layer, task)
        count_fused()
        return loss if divisor is None else loss / torch.as_tensor(divisor, device=loss.device)

    def causal_loss(
        self,
        logits: Tensor,  # noqa: ARG002 - these two are passed by name
        labels: Tensor,
        vocab_size: int | None = None,  # noqa: ARG002
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_others: Any,
    ) -> Tensor:
        """Stands in for ForCausalLMLoss."""
        targets = _shifted(labels, ignore_index) if shift_labels is None else shift_labels
        return self.fused(targets, num_items_in_batch, ignore_index=ignore_index)

    def cross_entropy(self, _logits: Tensor, target: Tensor, **options: Any) -> Tensor:
        """Stands in for PyTorch's, which passes all of its options by name."""
        names = "weight", "ignore_index", "reduction", "label_smoothing"
        return self.fused(target, **{name: options[name] for name in names})

    def smoothed(self, asked: Smoothing) -> Tensor:
        """Stands in for Trainer's LabelSmoother."""
        labels = _shifted(asked.labels, asked.ignore_index) if asked.shifts else asked.labels
        return self.fused(
            labels, asked.divisor, ignore_index=asked.ignore_index, label_smoothing=asked.epsilon
        )


def _withhold_tokens(head: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    call = running.call
    if call is None or call.head is not head:
        return None
    call.hidden, none = arguments[0], arguments[0][..., :0, :]
    is_watched = getattr(call.model, "_softlane_watches", False)
    return (none.as_subclass(Watched) if is_watched else none,)


def obstacle(model: Any) -> str | None:
    """Returns why the output layer or the loss cannot be replaced as they are now, if so."""
    if found := _layer.obstacle(model.get_output_embeddings(), _withhold_tokens):
        return found
    if getattr(model, "_loss_function", ForCausalLMLoss) is not ForCausalLMLoss:
        return "its loss is not that of a causal language model"
    return None


def _caller_needs_logits(options: dict[str, Any]) -> str | None:
    """PEFT's CPT passes labels, but leaves no mark on the model or in the arguments."""
    if options.get("inputs_embeds") is None or torch.compiler.is_compiling():
        return None
    frame = inspect.currentframe() if "peft" in sys.modules else None
    while frame is not None and frame.f_code.co_name != "_cpt_forward":
        frame = frame.f_back
    return None if frame is None else "PEFT's CPT computes a loss of its own from the logits"


def _with_logits(output: Any, value: Tensor | None) -> Any:
    """Puts `value` in the place of the empty logits. Every other field keeps its place."""
    if isinstance(output, tuple):
        is_logits = [isinstance(x, Tensor) and x.ndim > 1 and x.shape[-2] == 0 for x in output]
        at = is_logits.index(True)
        return (*output[:at], value, *output[at + 1 :])
    output["logits"] = value
    return output


def members_for(base: Any) -> dict[str, Any]:
    """Returns what a subclass of `base` needs for the fused head."""
    signature = inspect.signature(base.forward)
    position = list(signature.parameters).index("labels") - 1

    @functools.wraps(base.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        labels = arguments[position] if len(arguments) > position else options.get("labels")
        # Trainer's: a Smoothing, or the reason why it needs the logits.
        request = getattr(self, "_softlane_request", None)
        if labels is None and not isinstance(request, Smoothing):
            return base.forward(self, *arguments, **options)
        needs_logits = request if isinstance(request, str) else _caller_needs_logits(options)
        if reason := needs_logits or obstacle(self):
            count_unfused(self, "loss", reason)
            return base.forward(self, *arguments, **options)
        head = self.get_output_embeddings()
        if not _compat.forward_pre_hooks(head):
            head.register_forward_pre_hook(_withhold_tokens)
        outer, call = running.call, _Call(self, head)
        running.call = call
        try:
            output = base.forward(self, *arguments, **options)
        finally:
            running.call = outer
        is_smoothed = labels is None and isinstance(request, Smoothing)
        return _with_logits(output, call.smoothed(request) if is_smoothed else None)  # type: ignore[arg-type]

    # Accelerate takes mixed precision off by following __wrapped__, and would pass the patch too.
    vars(forward).pop("__wrapped__")
    vars(forward)["__signature__"] = signature

    def loss_function(self: Any) -> Any:
        call = running.call
        if call is None or call.model is not self or getattr(self, "_softlane_watches", False):
            return base.loss_function.fget(self)
        return call.causal_loss

    return {"forward": forward, "loss_function": base.loss_function.getter(loss_function)}


def remove_from(model: Any) -> None:
    """Takes off all that the fused head has left on the model."""
    for module in model.modules():
        for key, hook in list(_compat.forward_pre_hooks(module).items()):
            if hook is _withhold_tokens:
                del _compat.forward_pre_hooks(module)[key]
    for name in ("_softlane_watches", "_softlane_warnings"):
        vars(model).pop(name, None)
    # Accelerate sets the patched method on the model itself when it unwraps it.
    own = getattr(vars(model).get("forward"), "__func__", None)
    if getattr(own, "__globals__", None) is globals():
        del model.forward
