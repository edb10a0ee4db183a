"""Moves a model's nodes to softlane's ops."""

import importlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

_REPORT = "softlane.converted"
_DEFAULT_DOMAINS = ("", "ai.onnx")
_SOFTMAXES = ("Softmax", "LogSoftmax")
_LOSSES = ("SoftmaxCrossEntropy", "SoftmaxCrossEntropyLoss", "SparseSoftmaxCrossEntropy")
_STANDARD_AND_SPARSE = (*_SOFTMAXES, *_LOSSES[1:], "SparseSoftmaxCrossEntropyGrad")
_MOVED = {(domain, op) for domain in _DEFAULT_DOMAINS for op in _STANDARD_AND_SPARSE} | {
    ("com.microsoft", "SoftmaxCrossEntropy"),
    ("com.microsoft", "SoftmaxCrossEntropyGrad"),
}

_log = logging.getLogger("softlane.onnx")


def convert(model: Any) -> Any:
    """Returns a copy of an `onnx.ModelProto` whose nodes use softlane's ops.

    That covers subgraphs, and functions, which it inlines. What has changed is logged at level
    INFO, and stands in the result's `metadata_props` under "softlane.converted".
    """
    if type(model).__name__ != "ModelProto":
        raise TypeError(
            f"convert: model is a {type(model).__name__}, but must be an onnx.ModelProto, as "
            "onnx.load returns"
        )
    converted = type(model)()
    converted.CopyFrom(model)
    _log.info("%s", convert_in_place(converted))
    return converted


def convert_in_place(model: Any) -> str:
    """Converts `model` itself, and returns a line that says what has changed."""
    changes = _inline_functions(model)
    imports = model.opset_import
    opset = max((entry.version for entry in imports if entry.domain in _DEFAULT_DOMAINS), default=1)
    used = {name for node in _nodes_in(model.graph) for name in node.input}
    used |= {output.name for graph in _graphs_in(model.graph) for output in graph.output}
    for node in filter(_is_movable, _nodes_in(model.graph)):
        if node.op_type in _LOSSES and node.output[1:] and node.output[1] not in used - {""}:
            del node.output[1:]
            changes["unused log_prob dropped"] += 1
        _move(node, opset)
        changes[f"{node.op_type} moved to the domain {node.domain}"] += 1
        if all(entry.domain != node.domain for entry in imports):
            imports.add(domain=node.domain, version=1)
    if not changes:
        return "Changed nothing: no node is left that softlane has an op for"
    summary = "; ".join(f"{change}: {count}" for change, count in sorted(changes.items()))
    entry = next((entry for entry in model.metadata_props if entry.key == _REPORT), None)
    (entry or model.metadata_props.add(key=_REPORT)).value = summary
    return summary


def _graphs_in(scope: Any) -> Iterator[Any]:
    """Yields a graph or a function, and its subgraphs at any depth."""
    yield scope
    for node in scope.node:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs_in(graph)


def _nodes_in(scope: Any) -> Iterator[Any]:
    return (node for graph in _graphs_in(scope) for node in graph.node)


def _is_movable(node: Any) -> bool:
    return (node.domain, node.op_type) in _MOVED


def _inline_functions(model: Any) -> Counter[str]:
    """ONNX Runtime cannot infer the types of a function that has a custom op in it."""
    if not any(_is_movable(node) for function in model.functions for node in _nodes_in(function)):
        return Counter()
    before = len(model.functions)
    model.CopyFrom(importlib.import_module("onnx.inliner").inline_local_functions(model))
    return +Counter({"functions inlined": before - len(model.functions)})


def _move(node: Any, opset: int) -> None:
    node.domain = "softlane.log_prob" if len(node.output) > 1 else "softlane"
    if node.op_type in _SOFTMAXES and opset < 13:
        attribute = node.attribute.add(name="flatten", i=1)
        attribute.type = attribute.INT
    # Older releases of ONNX Runtime cannot infer a custom op's shapes from an input without a name.
    while node.input and not node.input[-1]:
        del node.input[-1]
