"""Inlines a model's own functions. ONNX Runtime cannot infer types through one with a custom op.

onnx.inliner renames a function's values, but it drops the defaults of attributes and knows nothing
of opsets. So it gets a copy of the function for each call, in which both are already settled.
"""

import importlib
from collections.abc import Callable
from typing import Any

from softlane.onnx._graphs import domain_of, nodes_in, versions_of, without_weights

Key = tuple[str, str, str]

# The opsets from which these ops mean something else for the same node.
_REDEFINED = {
    "Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "RoiAlign": 16, "DFT": 20,
    "GroupNormalization": 21,
}  # fmt: skip
# ONNX Runtime prefers an op of its own to a function of the same name.
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


class UnsafeError(Exception):
    """Inlining might change what the model computes. The message says why."""


def key_of(entry: Any) -> Key:
    """Returns what a call names a function by. Before IR version 10 there are no overloads."""
    name = entry.op_type if hasattr(entry, "op_type") else entry.name
    return domain_of(entry), name, getattr(entry, "overload", "")


def _schema_version(node: Any, version: int | None) -> int | None:
    defs = importlib.import_module("onnx.defs")
    try:
        return int(defs.get_schema(node.op_type, version or 0, domain_of(node)).since_version)
    except defs.SchemaError:
        return version


def _check_opsets(function: Any, versions: dict[str, int], calls: set[Key]) -> None:
    """ONNX Runtime reads a function's ops at the model's opsets, and ONNX at the function's."""
    own = versions_of(function)
    for node in nodes_in(function):
        there, here = (found.get(domain_of(node)) for found in (versions, own))
        if key_of(node) not in calls and _schema_version(node, here) != _schema_version(
            node, there
        ):
            raise UnsafeError(
                f"{node.op_type} differs between {function.name}'s opset {here} and the model's"
            )


def import_onnx_opset(model: Any) -> bool:
    """Gives a model ONNX's opset if only its functions have it, and returns whether it did.

    With softlane's ops registered, ONNX Runtime cannot load such a model as it is.
    """
    versions = [versions_of(function).get("", 0) for function in model.functions]
    if "" in versions_of(model) or not any(versions):
        return False
    calls = set(map(key_of, model.functions))
    for function, version in zip(model.functions, versions, strict=True):
        _check_opsets(function, versions_of(function) | {"": max(versions)}, calls)
        for node in nodes_in(function):
            if domain_of(node) == "" and version < _REDEFINED.get(node.op_type, 0):
                raise UnsafeError(
                    f"only its functions import ONNX's opset, so ONNX Runtime reads {node.op_type} "
                    f"at its latest and not at {version}"
                )
    model.opset_import.add(domain="", version=max(versions))
    return True


class Inliner:
    """Inlines the functions that hold a wanted node, themselves or through their calls."""

    def __init__(self, model: Any, is_wanted: Callable[[Any], bool]) -> None:
        self._model = model
        self._functions = {key_of(function): function for function in model.functions}
        self._versions = versions_of(model)
        self._copies: list[Any] = []
        self._inlined: set[Key] = set()
        self._needed: set[Key] = set()
        while found := {
            key
            for key, function in self._functions.items()
            if key not in self._needed
            and any(is_wanted(node) or key_of(node) in self._needed for node in nodes_in(function))
        }:
            self._needed |= found

    def run(self) -> int:
        """Returns how many functions it has inlined. After an UnsafeError, nothing has changed."""
        model = self._model
        if not any(key_of(node) in self._needed for node in nodes_in(model.graph)):
            return 0
        draft = without_weights(model)
        self._redirect_calls(draft.graph, ())
        imports = [{"domain": name, "version": number} for name, number in self._versions.items()]
        for scope in (draft, *self._copies):
            del scope.opset_import[:]
            for entry in imports:
                scope.opset_import.add(**entry)
        del draft.functions[:]
        draft.functions.extend(self._copies)
        graph = importlib.import_module("onnx.inliner").inline_local_functions(draft).graph

        for field in ("node", "value_info"):
            model.graph.ClearField(field)
            getattr(model.graph, field).extend(getattr(graph, field))
        for entry in imports[len(versions_of(model)) :]:
            model.opset_import.add(**entry)
        # The callers of a needed function are needed too, so nothing is left that calls one.
        for index in reversed(range(len(model.functions))):
            if key_of(model.functions[index]) in self._needed:
                del model.functions[index]
        return len(self._inlined)

    def _redirect_calls(self, scope: Any, callers: tuple[Key, ...]) -> None:
        for call in list(nodes_in(scope)):
            if (key := key_of(call)) in self._needed:
                copy = self._settled(self._functions[key], call, callers)
                self._redirect_calls(copy, (*callers, key))
                call.op_type = copy.name = f"{copy.name}:{len(self._copies)}"
                del call.attribute[:]
                self._copies.append(copy)
                self._inlined.add(key)

    def _settled(self, function: Any, call: Any, callers: tuple[Key, ...]) -> Any:
        """Returns a copy of the function with the call's attributes in place of its references."""
        if key_of(function) in callers:
            raise UnsafeError(f"{function.name} calls itself")
        if domain_of(function) in _RUNTIME_DOMAINS:
            raise UnsafeError(f"{function.name} is in a domain of ONNX Runtime's own ops")
        for domain, version in versions_of(function).items():
            self._versions.setdefault(domain, version)
        _check_opsets(function, self._versions, set(self._functions))
        values = {value.name: value for value in [*function.attribute_proto, *call.attribute]}
        if any(value.type in (value.GRAPH, value.GRAPHS) for value in values.values()):
            raise UnsafeError(f"{function.name} takes a graph as an attribute")

        copy = type(function)()
        copy.CopyFrom(function)
        del copy.attribute[:], copy.attribute_proto[:]
        for node in nodes_in(copy):
            for index, attribute in reversed(list(enumerate(node.attribute))):
                name, reference = attribute.name, attribute.ref_attr_name
                if reference in values:
                    attribute.CopyFrom(values[reference])
                    attribute.name = name
                elif reference:
                    del node.attribute[index]
        return copy
