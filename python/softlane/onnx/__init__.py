"""softlane's ops for ONNX Runtime: load them into a session, and point a model at them."""

from softlane.onnx._convert import convert
from softlane.onnx._library import library_path, register

__all__ = ["convert", "library_path", "register"]
