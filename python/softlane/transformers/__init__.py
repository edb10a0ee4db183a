"""softlane for Hugging Face models: deferred logits for the loss, and decoding in `generate`.

A patched model gets a subclass of its own class. Unlike a method that is set on the model, a class
serves its copies and replicas too.
"""

import copyreg
import functools
from typing import Any, TypeVar

from transformers import PreTrainedModel

from softlane.torch import CallCounts, deferred
from softlane.transformers import _decoding, _generation, _loss

__all__ = ["call_counts", "patch", "unpatch"]

_Model = TypeVar("_Model")


@functools.cache
def _picklable(metaclass: Any) -> Any:
    """A class is pickled by its name, under which a module has only the stock class."""
    own = type(metaclass.__name__, (metaclass,), {})

    def reduce(kind: Any) -> Any:
        choices = vars(kind).get("_softlane_choices")
        return kind.__qualname__ if choices is None else (_patched_class, choices)

    copyreg.pickle(own, reduce)
    return own


@functools.cache
def _patched_class(base: Any, loss: bool, sampling: bool) -> Any:
    """Pickles of patched classes name this function, in this module."""
    choices = base, loss, sampling
    members = {
        "__reduce_ex__": lambda self, _protocol: (_new_patched, choices, self.__getstate__()),
        "__module__": base.__module__,
        "_softlane_choices": choices,
    }
    if loss:
        members |= _loss.members_for(base)
    if sampling:
        members |= _generation.members_for(base)
    metaclass: Any = type(base)
    return _picklable(metaclass)(base.__name__, (base,), members)


def _new_patched(base: Any, loss: bool = True, sampling: bool = False) -> Any:
    """Pickles of patched models name this function, in this module."""
    return object.__new__(_patched_class(base, loss, sampling))


def _withhold_tokens(_layer: Any, _arguments: Any) -> None:
    """Pickles of format versions 1 and 2 have this as a hook on their output layer."""


def _models_in(op: str, model: Any) -> list[Any]:
    """Returns the model itself or the one that a PEFT model wraps, and then those inside it."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(f"{op}: model is a {type(model).__name__}, but must be a PreTrainedModel")
    return [module for module in inner.modules() if isinstance(module, PreTrainedModel)]


def _add(model: Any, loss: bool, sampling: bool) -> None:
    _, had_loss, had_sampling = getattr(model, "_softlane_choices", (None, False, False))
    vars(model).pop("_softlane_choices", None)
    base = vars(type(model)).get("_softlane_choices", [type(model)])[0]
    if (loss and not had_loss) or (sampling and not had_sampling):
        model.__class__ = _patched_class(base, loss or had_loss, sampling or had_sampling)


def patch(model: _Model, *, loss: bool = True, sampling: bool = False) -> _Model:
    """Makes the model use softlane, and returns it. A second call adds to the first.

    Args:
        loss: Whether its output layer defers its logits, as `softlane.torch.defer_logits` has it.
            A loss on them then runs as the fused head.
        sampling: Whether `generate` chooses its tokens with `softlane.torch.sample`, and where it
            can with a `DecodingHead`.

    Raises:
        ValueError: `sampling` is True, but the model cannot generate. It is left as it was.
    """
    outer, *inner = models = _models_in("patch", model)
    if sampling and not any(hasattr(own, "_sample") for own in models):
        raise ValueError(f"patch: sampling is True, but a {type(outer).__name__} cannot generate")
    for own in inner:
        _add(own, False, sampling and hasattr(own, "_sample"))
    _add(outer, loss, sampling and hasattr(outer, "_sample"))
    if loss:
        _loss.start(outer)
        for layer in (layer for own in models for layer in _loss.output_layers(own)):
            deferred.defer_logits(layer)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, and returns the model. One that is not patched stays as it is."""
    models = _models_in("unpatch", model)
    for own in models:
        own.__class__ = vars(type(own)).get("_softlane_choices", [type(own)])[0]
        # Another library may have derived its class from the patched one, as FSDP does.
        if hasattr(own, "_softlane_choices"):
            vars(own)["_softlane_choices"] = None, False, False
    for module in models[0].modules():
        deferred.stop_deferring(module)
        _decoding.forget(module)
    return model


def call_counts() -> CallCounts:
    """Returns the losses and the sampling steps that have run fused, and unfused.

    A call of `generate` that softlane leaves alone counts once, and so does a compiled graph.
    """
    return CallCounts(**deferred.counts)
