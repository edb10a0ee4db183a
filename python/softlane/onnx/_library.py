"""Finds the custom-op library, and loads it."""

import contextlib
from pathlib import Path
from typing import Any

import softlane

_REGISTERED = "softlane.registered"


def library_path() -> str:
    """Returns the path of the shared library, which any of ONNX Runtime's languages can load."""
    path = Path(softlane.__file__).with_name("libsoftlane_onnxruntime.so")
    if not path.exists():
        raise FileNotFoundError(
            f"library_path: {path} is missing; build softlane with SOFTLANE_BUILD_ONNXRUNTIME=ON"
        )
    return str(path)


def register(options: Any) -> Any:
    """Adds softlane's ops to an `onnxruntime.SessionOptions`, if it lacks them, and returns it."""
    if not hasattr(options, "register_custom_ops_library"):
        raise TypeError(
            f"register: options is a {type(options).__name__}, but must be an "
            "onnxruntime.SessionOptions"
        )
    with contextlib.suppress(RuntimeError):
        options.get_session_config_entry(_REGISTERED)
        return options
    options.register_custom_ops_library(library_path())
    options.add_session_config_entry(_REGISTERED, "1")
    return options
