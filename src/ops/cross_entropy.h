// The one entry that every form of cross-entropy goes through.
#pragma once

#include <string_view>

#include "core/layout.h"
#include "softlane/ops.h"

namespace softlane::ops {

/// The arguments of a cross-entropy. Those that a form does not have are null.
struct LossCall {
  std::string_view op;
  const View& logits;
  const View& target;
  const LossOptions& options;
  const MutableView* loss = nullptr;
  const MutableView* grad = nullptr;
  /// What the caller knows `grad` as.
  std::string_view grad_name = "grad";
  const View* grad_output = nullptr;
  /// An output if there is a loss, and an input if there is none.
  const View* statistics = nullptr;
};

void run(const LossCall& call, const Context& context);

/// The shape of the loss. Throws if `options.dim` is not a dim of the logits.
Dims loss_shape(std::string_view op, const View& logits, const LossOptions& options);

}  // namespace softlane::ops
