#pragma once

#include "tensor/graph.h"

namespace softlane::detail {

/// A view of `x` that autograd knows of. Without a `derivative`, the gradient of `x` is zeros with
/// the view's in their place.
Tensor make_view(const Tensor& x, const Geometry& geometry, const char* name,
                 Derivative derivative = nullptr);

}  // namespace softlane::detail
