"""oneDNN's softmax primitives, through its C API. ONEDNN_LIBRARY names the shared library."""

import ctypes
import os
from ctypes import byref, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry

try:
    DNNL = ctypes.CDLL(os.environ.get("ONEDNN_LIBRARY") or "libdnnl.so.3")
except OSError as error:
    raise ImportError(str(error)) from error

# From dnnl_types.h.
CPU, IN_ORDER, UNIMPLEMENTED, TRAINING, INFERENCE = 1, 1, 3, 64, 96
SRC, DST, DIFF_SRC, DIFF_DST = 1, 17, 129, 145
DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3}
ALGORITHMS = {"softmax": 0x30000, "log_softmax": 0x30001}


class Argument(ctypes.Structure):
    """dnnl_exec_arg_t."""

    _fields_ = (("role", c_int), ("memory", c_void_p))


def version() -> str:
    """Returns the library's version."""
    DNNL.dnnl_version.restype = ctypes.POINTER(c_int)
    return ".".join(map(str, DNNL.dnnl_version()[:3]))


def _create(function: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    status = getattr(DNNL, f"dnnl_{function}")(byref(handle), *arguments)
    if status != 0:
        kind = NotImplementedError if status == UNIMPLEMENTED else RuntimeError
        raise kind(f"dnnl_{function} returned {status}")
    return handle


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry | None:
    """Returns the calls for one case."""
    algorithm = ALGORITHMS.get(case.op.removesuffix("_backward"))
    if algorithm is None:
        return None
    is_backward = case.op.endswith("_backward")
    out = np.empty_like(arguments[0])
    engine = _create("engine_create", CPU, c_int64(0))
    stream = _create("stream_create", engine, IN_ORDER)
    shape = (c_int64 * 12)(*out.shape)
    layout = _create(
        "memory_desc_create_with_strides", out.ndim, shape, DATA_TYPES[case.dtype], None
    )
    try:
        plan = _create(
            "softmax_forward_primitive_desc_create",
            *(engine, TRAINING if is_backward else INFERENCE, algorithm, layout, layout, 1, None),
        )
        if is_backward:
            plan = _create(
                "softmax_backward_primitive_desc_create",
                *(engine, algorithm, layout, layout, layout, 1, plan, None),
            )
    except NotImplementedError:
        return None
    primitive = _create("primitive_create", plan)
    roles = (DIFF_DST, DST, DIFF_SRC) if is_backward else (SRC, DST)
    memories = [
        _create("memory_create", layout, engine, c_void_p(array.ctypes.data))
        for array in (*arguments, out)
    ]
    bound = (Argument * len(roles))(*map(Argument, roles, memories))

    def run(result: Array, address: c_void_p) -> Array:
        DNNL.dnnl_memory_set_data_handle(memories[-1], address)
        DNNL.dnnl_primitive_execute(primitive, stream, len(roles), bound)
        return result

    def call() -> Array:
        result = np.empty_like(out)
        return run(result, c_void_p(result.ctypes.data))

    out_address = c_void_p(out.ctypes.data)
    return Entry(call, lambda: run(out, out_address))
