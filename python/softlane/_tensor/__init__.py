"""The Python side of the tensor library. Importing it completes the class Tensor."""

import sys

from softlane._tensor import composed, creation, files, kinds, math, methods, selection  # noqa: F401
from softlane._tensor.methods import rebuild

__all__ = ["rebuild"]

# Pickles of format version 1 look for `rebuild` here, and for functions under these names.
for _module in (creation, files, kinds, math):
    sys.modules[_module.__name__.replace("_tensor.", "_")] = _module
# Newer pickles keep to that name.
methods.rebuild.__module__ = __name__
