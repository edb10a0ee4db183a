"""XNNPACK's softmax, through a LiteRT model of one op. It works on the interpreter's buffers."""

import importlib.metadata
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry


def version() -> str:
    """Returns the version of the package that holds it."""
    return f"in LiteRT {importlib.metadata.version('ai-edge-litert')}"


def _model(shape: tuple[int, ...]) -> bytes:
    softmax = schema.BuiltinOperator.SOFTMAX
    tensors = [schema.TensorT(shape=list(shape), name=name) for name in ("x", "y")]
    node = schema.OperatorT(
        inputs=[0],
        outputs=[1],
        builtinOptionsType=schema.BuiltinOptions.SoftmaxOptions,
        builtinOptions=schema.SoftmaxOptionsT(beta=1.0),
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=softmax, builtinCode=softmax)],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[1], operators=[node])],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry | None:
    """It has no bfloat16, so it runs those cases in float32."""
    if case.op != "softmax" or len(case.shape) > 2:
        return None
    interpreter = Interpreter(model_content=_model(case.shape), num_threads=case.threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, arguments[0].astype(np.float32))
    interpreter.invoke()
    # The interpreter refuses to run while a view of its buffers is alive.
    result = interpreter.get_tensor(1)

    def kernel() -> Any:
        interpreter.invoke()
        return result

    return Entry(None, kernel)
