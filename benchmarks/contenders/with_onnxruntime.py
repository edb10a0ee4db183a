"""ONNX Runtime. Ops that it lacks are graphs of those it has, and bfloat16 is cast around them."""

from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

from benchmarks.cases import DTYPES, Array, Case
from benchmarks.contenders import Entry

# Each computes `y` from `a` and `b`.
GRAPHS = {
    "softmax": "y = Softmax<axis=1>(a)",
    "log_softmax": "y = LogSoftmax<axis=1>(a)",
    "logsumexp": "y = ReduceLogSumExp<keepdims=0>(a, axes)",
    "softmax_backward": "t = Mul(a, b) s = ReduceSum(t, axes) d = Sub(a, s) y = Mul(b, d)",
    "log_softmax_backward": "s = ReduceSum(a, axes) p = Exp(b) t = Mul(p, s) y = Sub(a, t)",
    "cross_entropy_index": """
        p = Softmax<axis=1>(a) i = Unsqueeze(b, axes) t = GatherElements<axis=1>(p, i)
        l = Log(t) m = ReduceMean<keepdims=0>(l) loss = Neg(m)
        miss = Sub(t, one) d = ScatterElements<axis=1>(p, i, miss) y = Mul(d, scale)""",
    "cross_entropy_dense": """
        l = LogSoftmax<axis=1>(a) t = Mul(l, b) s = ReduceSum<keepdims=0>(t) m = Mul(s, scale)
        loss = Neg(m) p = Exp(l) d = Sub(p, b) y = Mul(d, scale)""",
}
TYPES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16", "int64": "int64"}


def version() -> str:
    """Returns the library's version."""
    return str(ort.__version__)


def _element_type(array: Array) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))


def _model(case: Case, arguments: tuple[Array, ...], result: Array) -> bytes:
    def declare(array: Array, name: str) -> str:
        return f"{TYPES[array.dtype.name]}{list(array.shape)} {name}"

    inputs, casts = [], []
    for name, array in zip("ab", arguments, strict=False):
        inputs.append(declare(array, f"in_{name}"))
        to = onnx.TensorProto.INT64 if array.dtype.kind == "i" else onnx.TensorProto.FLOAT
        casts.append(f"{name} = Cast<to={to}>(in_{name})")
    loss = ", float loss" if case.op.startswith("cross_entropy") else ""
    text = f"""
        <ir_version: 9, opset_import: ["": 18]>
        g ({", ".join(inputs)}) => ({declare(result, "out")}{loss})
        <int64[1] axes = {{1}}, float one = {{1}}, float scale = {{{1 / case.rows:.12e}}}>
        {{ {" ".join(casts)} {GRAPHS[case.op]} out = Cast<to={_element_type(result)}>(y) }}"""
    return bytes(onnx.parser.parse_model(text).SerializeToString())


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry:
    """Returns the calls for one case."""
    shape = case.shape[:1] + case.shape[2:] if case.op == "logsumexp" else case.shape
    out = np.empty(shape, DTYPES[case.dtype])
    options = ort.SessionOptions()
    options.intra_op_num_threads = case.threads
    options.log_severity_level = 3
    session = ort.InferenceSession(_model(case, arguments, out), options, ["CPUExecutionProvider"])
    feeds = dict(zip(("in_a", "in_b"), arguments, strict=False))

    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_input(name, "cpu", 0, _element_type(array), array.shape, array.ctypes.data)
    binding.bind_output("out", "cpu", 0, _element_type(out), out.shape, out.ctypes.data)
    if case.op.startswith("cross_entropy"):
        binding.bind_output("loss")

    def kernel() -> Any:
        session.run_with_iobinding(binding)
        return out

    # `run` cannot return bfloat16, so the bound call stands for it.
    call = kernel if case.dtype == "bfloat16" else lambda: session.run(None, feeds)[0]
    return Entry(call, kernel)
