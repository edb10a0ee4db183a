"""PyTorch's choice of a dim for a softmax that was given none."""

import warnings


def implicit_dim(op: str, ndim: int, stacklevel: int) -> int:
    """Warns as PyTorch does, and returns the dim. `stacklevel` counts from the caller."""
    warnings.warn(
        f"Implicit dimension choice for {op} has been deprecated. Change the call to include dim=X "
        "as an argument.",
        stacklevel=stacklevel + 1,
    )
    return 0 if ndim in (0, 1, 3) else 1
