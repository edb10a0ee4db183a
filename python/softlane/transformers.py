"""Gives a Hugging Face causal language model the fused loss head.

The model's own `forward` still runs. When it has labels, its output layer is shown no tokens, and
its `loss_function` is one that takes the hidden states that the layer would have had.
"""

import functools
import inspect
import threading
import warnings
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from softlane.torch import linear_cross_entropy

__all__ = ["patch"]

_Model = TypeVar("_Model")
_running = threading.local()


@dataclass
class _Call:
    """One forward pass with labels."""

    model: Any
    head: Any
    hidden: Tensor | None = None

    def loss(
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
        assert self.hidden is not None
        if shift_labels is None:
            shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        loss = linear_cross_entropy(
            self.hidden.flatten(0, -2),
            self.head.weight,
            shift_labels.flatten().to(self.hidden.device),
            linear_bias=self.head.bias,
            reduction="mean" if num_items_in_batch is None else "sum",
            ignore_index=ignore_index,
            **_logit_options(self.model),
        )
        if num_items_in_batch is None:
            return loss
        return loss / torch.as_tensor(num_items_in_batch, device=loss.device)


def _withhold_tokens(head: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    call = getattr(_running, "call", None)
    if call is None or call.head is not head:
        return None
    call.hidden = arguments[0]
    return (arguments[0][..., :0, :],)


def _logit_options(model: Any) -> dict[str, Any]:
    """Returns what the configuration says happens to the logits. `_probe` holds the model to it."""
    config = model.config.get_text_config()
    divisor, factor = (getattr(config, key, None) or 1 for key in ("logits_scaling", "logit_scale"))
    cap = getattr(config, "final_logit_softcapping", None) or getattr(
        config, "logits_soft_cap", None
    )
    return {"softcap": cap, "temperature": divisor / factor}


def _obstacle(model: Any) -> str | None:
    """Returns why the output layer or the loss cannot be replaced as they are now, if so."""
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or "forward" in vars(head):
        return f"its output layer is a {type(head).__name__}, or is wrapped, and not a plain Linear"
    if type(head.weight) not in (Tensor, torch.nn.Parameter) or head.weight.is_meta:
        return "its output layer's weight is quantized, sharded or not in memory"
    hooks = [*head._forward_hooks.values(), *head._forward_pre_hooks.values()]
    if any(hook is not _withhold_tokens for hook in hooks):
        return "its output layer has hooks, which would see no logits"
    if model.loss_function is not ForCausalLMLoss:
        return "its loss is not that of a causal language model"
    return None


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return (output[0], None, *output[2:])
    return type(output)(**{key: value for key, value in output.items() if key != "logits"})


@functools.cache
def _patched_class(base: Any) -> Any:
    """Unlike a method set on the model, a class serves its copies and replicas too."""
    position = list(inspect.signature(base.forward).parameters).index("labels") - 1

    @functools.wraps(base.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        labels = arguments[position] if len(arguments) > position else options.get("labels")
        if labels is not None and (obstacle := _obstacle(self)):
            warnings.warn(f"softlane cannot fuse this model's loss: {obstacle}", stacklevel=1)
            labels = None
        if labels is None:
            return base.forward(self, *arguments, **options)
        head = self.get_output_embeddings()
        if _withhold_tokens not in head._forward_pre_hooks.values():
            head.register_forward_pre_hook(_withhold_tokens)
        outer, _running.call = getattr(_running, "call", None), _Call(self, head)
        try:
            return _without_logits(base.forward(self, *arguments, **options))
        finally:
            _running.call = outer

    def loss_function(self: Any) -> Any:
        call = getattr(_running, "call", None)
        return (
            call.loss if call is not None and call.model is self else base.loss_function.fget(self)
        )

    members = {
        "forward": forward,
        "loss_function": base.loss_function.getter(loss_function),
        "__reduce_ex__": lambda self, _protocol: (_new_patched, (base,), self.__getstate__()),
        "__module__": base.__module__,
        "_has_softlane_head": True,
    }
    return type(base.__name__, (base,), members)


def _new_patched(base: Any) -> Any:
    """Pickles of patched models name this function and `_withhold_tokens`."""
    return object.__new__(_patched_class(base))


def _probe(model: Any, tokens: Tensor) -> str | None:
    """Feeds known logits through the rest of the model, and returns what is unexpected there."""
    seen, known = [], []

    def record(logits: Tensor, labels: Tensor, *_arguments: Any, **_options: Any) -> Tensor:
        seen.append((logits, labels))
        return logits.new_zeros((), dtype=torch.float32)

    def replace_logits(_head: Any, _inputs: Any, logits: Tensor) -> Tensor:
        known.append(torch.linspace(-100, 100, logits.numel()).view(logits.shape).to(logits))
        return known[-1].clone()

    own_loss = vars(model).pop("_loss_function", None)
    model.loss_function = record
    try:
        with model.get_output_embeddings().register_forward_hook(replace_logits):
            model(input_ids=tokens, labels=tokens)
    finally:
        del model._loss_function
        if own_loss is not None:
            model.loss_function = own_loss
    if len(seen) != 1 or len(known) != 1 or not torch.equal(seen[0][1], tokens):
        return "it does not pass its output layer's logits and its labels to its loss_function"
    options, expected = _logit_options(model), known[0].float()
    if options["softcap"]:
        expected = options["softcap"] * (expected / options["softcap"]).tanh()
    margin = 8 * max(torch.finfo(known[0].dtype).eps, 1e-6)
    found, expected = seen[0][0].float(), expected / options["temperature"]
    if found.shape != expected.shape or not found.allclose(expected, margin, margin):
        return "it changes its logits in a way that softlane does not know"
    return None


def _try_patch(model: Any) -> str | None:
    """Patches the model, unless it returns why not."""
    base: Any = type(model)
    if (
        model.config.is_encoder_decoder
        or "labels" not in inspect.signature(base.forward).parameters
    ):
        return "it is not a causal language model that takes labels"
    if "forward" in vars(model):
        return "its forward has been wrapped already; patch the model before anything else does"
    if obstacle := _obstacle(model):
        return obstacle
    tokens = torch.arange(4, device=model.get_input_embeddings().weight.device)[None] % 2
    if obstacle := _probe(model, tokens):
        return obstacle
    expected = model(input_ids=tokens, labels=tokens)[0].float()
    model.__class__ = _patched_class(base)
    is_same = False
    try:
        is_same = model(input_ids=tokens, labels=tokens)[0].float().allclose(expected, 2e-2, 2e-2)
    finally:
        if not is_same:
            model.__class__ = base
    return None if is_same else "its loss depends on its logits in more ways than one"


def patch(model: _Model) -> _Model:
    """Makes the model compute its loss with `softlane.torch.linear_cross_entropy`, and returns it.

    Given labels, the model then returns no logits. Without labels nothing changes. To check that
    this is safe, the model is run on four tokens.

    Raises:
        ValueError: The model cannot be patched. It is left as it was.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(f"patch: model is a {type(model).__name__}, but must be a PreTrainedModel")
    if getattr(inner, "_has_softlane_head", False):
        return model
    modes = {module: module.training for module in inner.modules()}
    cause = None
    try:
        with torch.no_grad():
            obstacle = _try_patch(inner.eval())
    except Exception as error:
        obstacle, cause = f"a trial with four tokens failed ({error})", error
    finally:
        for module, mode in modes.items():
            module.training = mode
    if obstacle is not None:
        raise ValueError(
            f"patch: cannot fuse the loss of {type(inner).__name__}: {obstacle}"
        ) from cause
    return model
