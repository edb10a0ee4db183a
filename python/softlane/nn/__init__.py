"""Modules, with PyTorch's names and behaviour."""

from softlane.nn import functional
from softlane.nn._layers import (
    CrossEntropyLoss,
    Dropout,
    Flatten,
    Linear,
    LogSoftmax,
    MSELoss,
    NLLLoss,
    ReLU,
    Sequential,
    Sigmoid,
    Softmax,
    Tanh,
)
from softlane.nn._module import Module, Parameter

__all__ = [
    "CrossEntropyLoss",
    "Dropout",
    "Flatten",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "Module",
    "NLLLoss",
    "Parameter",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
]

# Pickles then name the classes as programs do.
for _name in __all__:
    if isinstance(_class := globals()[_name], type):
        _class.__module__ = __name__
