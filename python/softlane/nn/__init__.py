"""Modules, with PyTorch's names and behaviour."""

from softlane.nn import functional
from softlane.nn._layers import CrossEntropyLoss, Linear, LogSoftmax, ReLU, Sequential, Softmax
from softlane.nn._module import Module, Parameter

__all__ = [
    "CrossEntropyLoss",
    "Linear",
    "LogSoftmax",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "Softmax",
    "functional",
]

# Pickles then name the classes as programs do.
for _class in (CrossEntropyLoss, Linear, LogSoftmax, Module, Parameter, ReLU, Sequential, Softmax):
    _class.__module__ = __name__
