import ctypes

import numpy as np
import pytest

import softlane.onnx


@pytest.fixture(scope="session")
def session_for(ort, request):
    """Makes a session with softlane's ops. With a provider for CUDA, no node may leave it."""
    provider = request.config.getoption("--provider")

    def session_for(model, threads=0, **choices):
        options = softlane.onnx.register(ort.SessionOptions(), **choices)
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        if provider != "CPUExecutionProvider":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        source = model.SerializeToString() if hasattr(model, "graph") else str(model)
        return ort.InferenceSession(source, options, [provider])

    return session_for


@pytest.fixture(scope="session")
def model_of(onnx, needs):
    """Makes a model of nodes, whose inputs have the types of `feeds` and any shape."""

    def model_of(nodes, feeds, outputs, opset=13):
        if any(x.dtype.name == "bfloat16" for x in feeds.values()) or opset > 20:
            needs("onnx", "1.19")
            needs("onnxruntime", "1.23")
        helper = onnx.helper
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "test", inputs, results)
        return helper.make_model(graph, opset_imports=imports, ir_version=8)

    return model_of


@pytest.fixture(scope="session")
def run(onnx):
    """Runs a session. Unlike its own `run`, this takes and returns bfloat16."""

    def to_array(value):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(data, dtype).reshape(value.shape())

    def run(session, feeds):
        if all(x.dtype.name != "bfloat16" for x in feeds.values()):
            return session.run(None, feeds)
        binding = session.io_binding()
        for name, x in feeds.items():
            code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            binding.bind_input(name, "cpu", 0, code, x.shape, x.ctypes.data)
        for output in session.get_outputs():
            binding.bind_output(output.name)
        session.run_with_iobinding(binding)
        return [to_array(value) for value in binding.get_outputs()]

    return run
