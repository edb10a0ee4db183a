"""The record of how deferred logits came about, from which the real ones are made."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from softlane.torch import _compat
from softlane.torch.deferred._form import Form
from softlane.torch.deferred._origin import Origin


class _Modes:
    """What decides how a step is computed and recorded."""

    def __init__(self, kind: str) -> None:
        self.is_inference, self.is_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.hook = _compat.saved_tensor_hook()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.is_grad))
            stack.enter_context(torch.autocast(*self.autocast, cache_enabled=False))
            if _compat.saved_tensor_hook() not in (None, self.hook):
                # A checkpoint that the step was not part of would not see it again.
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
                )
            yield


class Node:
    """The result of `function(*arguments, **options)`, where a Node stands for its real tensor."""

    def __init__(self, form: Form, meta: Tensor, origins: tuple[Origin, ...], call: Any) -> None:
        self.form, self.meta, self.origins, self.call = form, meta, origins, call
        self.modes = _Modes(form.layer.input.device.type)
        self.children: weakref.WeakSet[Node] = weakref.WeakSet()
        self.real: Tensor | None = None
        # A tensor without data that shares the real one's version counter, and that counter then.
        self.versions: list[tuple[Tensor, int]] = []
        # FSDP's, which have to run before any backward pass that comes through these logits.
        self.hooks: list[Any] = [hook for parent in self.parents() for hook in parent.hooks]
        # See `_losses`.
        self.found: dict[bool, Any] = {}
        for parent in self.parents():
            parent.children.add(self)

    def parents(self) -> list["Node"]:
        """Returns the nodes that it is made from, until it is made."""
        return [] if self.call is None else [x for x in self.call[1] if isinstance(x, Node)]

    def make(self) -> Tensor:
        """Returns the real tensor.

        Every related one that is still in use is made too, before anything can change one of them.
        """
        waiting = [self]
        while waiting:
            node = waiting.pop()
            if node.real is not None:
                continue
            if missing := [parent for parent in node.parents() if parent.real is None]:
                waiting += [node, *missing]
            else:
                node._replay()
                waiting += node.children
        assert self.real is not None
        return self.real

    def _replay(self) -> None:
        function, arguments, options = self.call
        with self.modes.restored():
            real = function(*(x.real if isinstance(x, Node) else x for x in arguments), **options)
        self.real, self.call, self.found = real, None, {}
        if real.requires_grad:
            counter = real.detach()
            counter.data = real.new_empty(0)
            self.versions.append((counter, _compat.version_of(counter)))
            self.pass_hooks_to(real)

    def pass_hooks_to(self, result: Tensor) -> None:
        """For a result whose gradient goes to the layer without passing the deferred tensor."""
        for hook in self.hooks if result.requires_grad else ():
            result.register_hook(hook)
