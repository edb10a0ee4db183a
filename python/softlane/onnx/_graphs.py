"""Ways to walk an ONNX model, and to hand it to ONNX's own passes without its weights."""

from collections.abc import Iterator
from typing import Any

_ONNX_ALIAS = "ai.onnx"


def domain_of(entry: Any) -> str:
    """Returns the domain of a node, a function or an import. ONNX's own is always ""."""
    return "" if entry.domain == _ONNX_ALIAS else str(entry.domain)


def versions_of(scope: Any) -> dict[str, int]:
    """Returns the version of each domain that a model or a function imports."""
    return {domain_of(entry): entry.version for entry in scope.opset_import}


def subgraphs_of(node: Any) -> Iterator[Any]:
    """Yields the graphs that are a node's attributes."""
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def graphs_in(scope: Any) -> Iterator[Any]:
    """Yields a graph or a function, and its subgraphs at any depth."""
    yield scope
    for node in scope.node:
        for graph in subgraphs_of(node):
            yield from graphs_in(graph)


def nodes_in(scope: Any) -> Iterator[Any]:
    """Yields the nodes of a graph or a function, and those of its subgraphs."""
    return (node for graph in graphs_in(scope) for node in graph.node)


def without_weights(model: Any) -> Any:
    """Returns a copy whose initializers are inputs. ONNX's passes take no model above 2 GB."""
    source = model.graph
    copy = type(model)(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    for field in ("node", "input", "output", "value_info"):
        getattr(copy.graph, field).extend(getattr(source, field))
    inputs = {value.name for value in source.input}
    for tensor in [*source.initializer, *(sparse.values for sparse in source.sparse_initializer)]:
        if tensor.name not in inputs:
            copy.graph.input.add(name=tensor.name).type.tensor_type.elem_type = tensor.data_type
    return copy
