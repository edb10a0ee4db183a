"""Finds the custom-op library, and loads it."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import softlane

_FILE = "libsoftlane_onnxruntime" + (".dll" if sys.platform == "win32" else ".so")
_REGISTERED = "softlane.registered"


def library_path() -> str:
    """Returns the path of the shared library, which any of ONNX Runtime's languages can load."""
    path = Path(softlane.__file__).with_name(_FILE)
    if not path.exists():
        raise FileNotFoundError(
            f"library_path: {path} is missing; build softlane with SOFTLANE_BUILD_ONNXRUNTIME=ON"
        )
    return str(path)


def register(options: Any, *, microsoft_domain: bool = False, onnx_domain: bool = False) -> Any:
    """Adds softlane's ops to an `onnxruntime.SessionOptions`, if it lacks them, and returns it.

    Args:
        microsoft_domain: Whether SoftmaxCrossEntropy and its gradient load under com.microsoft too,
            without `convert`. Use such options only for models that import that domain: in others,
            ONNX Runtime can no longer find its own fused ops.
        onnx_domain: Whether SparseSoftmaxCrossEntropy and its gradient load under ONNX's domain,
            without `convert`. ONNX Runtime then refuses a model that does not import that domain
            itself, but only in its functions.
    """
    if not hasattr(options, "register_custom_ops_library"):
        raise TypeError(
            f"register: options is a {type(options).__name__}, but must be an "
            "onnxruntime.SessionOptions"
        )
    domains = {"microsoft_domain": microsoft_domain, "onnx_domain": onnx_domain}
    is_new = not _has(options, _REGISTERED)
    for name, is_wanted in domains.items():
        if is_wanted and is_new:
            options.add_session_config_entry(f"softlane.{name}", "1")
        elif is_wanted and not _has(options, f"softlane.{name}"):
            raise ValueError(
                f"register: {name} is True, but these options have been registered without it; "
                "start from new ones"
            )
    if is_new:
        options.register_custom_ops_library(library_path())
        options.add_session_config_entry(_REGISTERED, "1")
    return options


def _has(options: Any, key: str) -> bool:
    with contextlib.suppress(RuntimeError):
        options.get_session_config_entry(key)
        return True
    return False
