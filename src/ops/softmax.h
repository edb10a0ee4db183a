// Softmax with a load step, for the front ends that offer attention's options.
#pragma once

#include "softlane/ops.h"

namespace softlane::ops {

struct SoftmaxOptions {
  double scale = 1;
  /// In the shape of the logits: true where they count, or else floating and added to them.
  const View* mask = nullptr;
  /// Whether row i of each matrix in the last two dims sees only its first i + 1 classes.
  bool causal = false;
};

/// softmax(scale * x + mask). With a mask or `causal`, a row in which nothing is left gives zeros.
void masked_softmax(const View& x, const MutableView& out, std::int64_t dim,
                    const SoftmaxOptions& options, const Context& context);

/// The gradient of that `x`.
void scaled_softmax_backward(const View& grad, const View& output, const MutableView& out,
                             std::int64_t dim, double scale, const Context& context);

}  // namespace softlane::ops
