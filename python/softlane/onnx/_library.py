"""Finds the custom-op library, and loads it."""

import contextlib
from pathlib import Path
from typing import Any

import softlane

_MICROSOFT_DOMAIN = "softlane.microsoft_domain"
_WITHOUT_ONNX_DOMAIN = "softlane.without_onnx_domain"
_REGISTERED = "softlane.registered"


def library_path() -> str:
    """Returns the path of the shared library, which any of ONNX Runtime's languages can load."""
    path = Path(softlane.__file__).with_name("libsoftlane_onnxruntime.so")
    if not path.exists():
        raise FileNotFoundError(
            f"library_path: {path} is missing; build softlane with SOFTLANE_BUILD_ONNXRUNTIME=ON"
        )
    return str(path)


def register(options: Any, *, microsoft_domain: bool = False, onnx_domain: bool = True) -> Any:
    """Adds softlane's ops to an `onnxruntime.SessionOptions`, if it lacks them, and returns it.

    Args:
        microsoft_domain: Whether SoftmaxCrossEntropy and its gradient load under com.microsoft too,
            without `convert`. Use such options only for models that import that domain: in others,
            ONNX Runtime can no longer find its own fused ops.
        onnx_domain: Whether SparseSoftmaxCrossEntropy and its gradient load under ONNX's domain,
            without `convert`. ONNX Runtime then refuses a model that does not import that domain
            itself, but only in its functions. `convert` mends such a model too.
    """
    if not hasattr(options, "register_custom_ops_library"):
        raise TypeError(
            f"register: options is a {type(options).__name__}, but must be an "
            "onnxruntime.SessionOptions"
        )
    if not _has(options, _REGISTERED):
        if microsoft_domain:
            options.add_session_config_entry(_MICROSOFT_DOMAIN, "1")
        if not onnx_domain:
            options.add_session_config_entry(_WITHOUT_ONNX_DOMAIN, "1")
        options.register_custom_ops_library(library_path())
        options.add_session_config_entry(_REGISTERED, "1")
    elif microsoft_domain and not _has(options, _MICROSOFT_DOMAIN):
        raise ValueError(
            "register: microsoft_domain is True, but these options have been registered without "
            "it; start from new ones"
        )
    elif not onnx_domain and not _has(options, _WITHOUT_ONNX_DOMAIN):
        raise ValueError(
            "register: onnx_domain is False, but these options have been registered with it; "
            "start from new ones"
        )
    return options


def _has(options: Any, key: str) -> bool:
    with contextlib.suppress(RuntimeError):
        options.get_session_config_entry(key)
        return True
    return False
