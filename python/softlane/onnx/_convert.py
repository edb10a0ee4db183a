"""Moves a model's nodes to softlane's ops, wherever that cannot change what the model computes."""

import importlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from softlane.onnx._functions import Inliner, UnsafeError, import_onnx_opset, key_of
from softlane.onnx._graphs import (
    domain_of,
    graphs_in,
    nodes_in,
    subgraphs_of,
    versions_of,
    without_weights,
)

_REPORT = "softlane.converted"
_LEFT = "left as it is"
_SOFTMAXES = ("Softmax", "LogSoftmax")
_LOSSES = ("SoftmaxCrossEntropy", "SoftmaxCrossEntropyLoss", "SparseSoftmaxCrossEntropy")
# ONNX Runtime runs these by itself. The others are those of its training build.
_STANDARD = (*_SOFTMAXES, "SoftmaxCrossEntropyLoss")
_MOVED = {
    *(
        ("", op)
        for op in (*_STANDARD, "SparseSoftmaxCrossEntropy", "SparseSoftmaxCrossEntropyGrad")
    ),
    ("com.microsoft", "SoftmaxCrossEntropy"),
    ("com.microsoft", "SoftmaxCrossEntropyGrad"),
}
_OWN_DOMAINS = ("softlane", "softlane.log_prob")
_FLOAT16 = 10

_log = logging.getLogger("softlane.onnx")


def convert(model: Any) -> Any:
    """Returns a copy of an `onnx.ModelProto` whose nodes use softlane's ops.

    That covers subgraphs, and functions, which it inlines. A node stays as it is if moving it might
    change what the model computes. What has changed and what has not is logged, at level INFO or
    else WARNING, and stands in the result's `metadata_props` under "softlane.converted".
    """
    if type(model).__name__ != "ModelProto":
        raise TypeError(
            f"convert: model is a {type(model).__name__}, but must be an onnx.ModelProto, as "
            "onnx.load returns"
        )
    converted = type(model)()
    converted.CopyFrom(model)
    summary = convert_in_place(converted)
    _log.log(logging.WARNING if _LEFT in summary else logging.INFO, "%s", summary)
    return converted


def convert_in_place(model: Any) -> str:
    """Converts `model` itself, and returns a line that says what has changed and what has not."""
    changes: Counter[str] = Counter()
    left: Counter[str] = Counter()
    try:
        _check_imports(model)
        changes["ONNX's opset imported"] += import_onnx_opset(model)
    except UnsafeError as reason:
        left[f"the model {_LEFT}, because {reason}"] += 1
    else:
        _convert_nodes(model, changes, left)

    notes = +changes + left
    if not notes:
        return "Changed nothing: no node is left that softlane has an op for"
    summary = "; ".join(f"{note}: {count}" for note, count in sorted(notes.items()))
    entry = next((entry for entry in model.metadata_props if entry.key == _REPORT), None)
    # A second conversion that changes nothing keeps the first one's report.
    if entry is None or +changes:
        (entry or model.metadata_props.add(key=_REPORT)).value = summary
    return summary


def _check_imports(model: Any) -> None:
    versions = versions_of(model)
    if any(versions[domain_of(entry)] != entry.version for entry in model.opset_import):
        raise UnsafeError("it imports two versions of one domain")
    defines_own = any(function.domain in _OWN_DOMAINS for function in model.functions)
    if defines_own or any(versions.get(domain, 1) != 1 for domain in _OWN_DOMAINS):
        raise UnsafeError("it has another use for softlane's domain")


def _convert_nodes(model: Any, changes: Counter[str], left: Counter[str]) -> None:
    functions = set(map(key_of, model.functions))

    def is_movable(node: Any) -> bool:
        return key_of(node)[:2] in _MOVED and key_of(node) not in functions

    try:
        changes["functions inlined"] += Inliner(model, is_movable).run()
    except UnsafeError as reason:
        left[f"each function {_LEFT}, because {reason}"] += 1

    opset = versions_of(model).get("")
    used = Counter(_uses_in(model))
    nodes = [found for found in _nodes_by_place(model.graph, functions) if is_movable(found[0])]
    keeps_more_bits = _float16_check(model, used) if nodes else None
    for node, is_argument in nodes:
        is_standard = node.op_type in _STANDARD
        if is_argument:
            left[f"{node.op_type} {_LEFT}, because its graph is a function's argument"] += 1
        elif is_standard and opset is None:
            left[f"{node.op_type} {_LEFT}, because the model does not import ONNX's opset"] += 1
        elif is_standard and keeps_more_bits and keeps_more_bits(node):
            left[f"{node.op_type} {_LEFT}, because float16 would round what it shares"] += 1
        else:
            if node.op_type in _LOSSES and node.output[1:] and not used[node.output[1]]:
                del node.output[1:]
                changes["unused log_prob dropped"] += 1
            _move(node, is_flat=node.op_type in _SOFTMAXES and (opset or 0) < 13)
            changes[f"{node.op_type} moved to the domain {node.domain}"] += 1
            if node.domain not in versions_of(model):
                model.opset_import.add(domain=node.domain, version=1)


def _nodes_by_place(
    graph: Any, functions: set[Any], is_argument: bool = False
) -> Iterator[tuple[Any, bool]]:
    """Yields each node, and whether its graph is handed to a function that was not inlined."""
    for node in graph.node:
        yield node, is_argument
        for subgraph in subgraphs_of(node):
            yield from _nodes_by_place(
                subgraph, functions, is_argument or key_of(node) in functions
            )


def _uses_in(model: Any) -> Iterator[str]:
    """Yields the name of a value each time that a node reads it or a graph returns it."""
    for root in (model.graph, *(info.algorithm for info in model.training_info)):
        yield from filter(None, (name for node in nodes_in(root) for name in node.input))
        yield from (output.name for graph in graphs_in(root) for output in graph.output)
    for info in model.training_info:
        yield from (binding.value for binding in info.update_binding)


def _float16_check(model: Any, used: Counter[str]) -> Callable[[Any], bool]:
    """Returns a test for a node that may pass float16 values to or from other nodes.

    On a CPU, ONNX Runtime computes a run of float16 nodes in float32, and rounds only at its ends.
    A custom op would end the run, and a sum with a mask of -65504 would then overflow.
    """
    inferred = importlib.import_module("onnx.shape_inference").infer_shapes(without_weights(model))
    types = defaultdict(set)
    for graph in graphs_in(inferred.graph):
        for value in [*graph.input, *graph.output, *graph.value_info]:
            types[value.name].add(value.type.tensor_type.elem_type)
        for tensor in graph.initializer:
            types[tensor.name].add(tensor.data_type)
    everywhere = set().union(*types.values())
    given = {"", *(value.name for value in [*model.graph.input, *model.graph.initializer])}
    returned = Counter(value.name for value in model.graph.output)

    def keeps_more_bits(node: Any) -> bool:
        stands_alone = given.issuperset(node.input) and all(
            used[name] == returned[name] for name in node.output
        )
        # A type that could not be inferred may be any that the model has.
        possible = set().union(*(types[name] for name in [*node.input[:1], *node.output])) - {0}
        return _FLOAT16 in (possible or everywhere) and not stands_alone

    return keeps_more_bits


def _move(node: Any, is_flat: bool) -> None:
    node.domain = _OWN_DOMAINS[len(node.output) > 1]
    if is_flat:
        attribute = node.attribute.add(name="flatten", i=1)
        attribute.type = attribute.INT
    # Older releases of ONNX Runtime cannot infer a custom op's shapes from an input without a name.
    while node.input and not node.input[-1]:
        del node.input[-1]
